from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigfit.config import CapacityRouter, Either, Group, GroupRouter, MemoryRouter, Together
from rigfit.config.matrix import may_run_together, natural_order
from tests.support.configs import TWO_MODELS, load, refusal, warnings_of

DECLARED = "models: {a: {model: o/r}}"
FOUR_MODELS = "models: {" + ", ".join(f"{name}: {{proxy: 'http://h'}}" for name in "abcd") + "}"
CAPACITY = "routing: {router: {use: capacity, settings: {capacity: {pools: {vram: 24}}}}}"


def matrix(body):
    return load(FOUR_MODELS, f"matrix: {body}").router


@pytest.mark.parametrize(
    ("parts", "router"),
    [
        ((TWO_MODELS,), GroupRouter),
        ((TWO_MODELS, "routing: {router: {use: memory}}"), MemoryRouter),
        ((DECLARED, "groups: {}\nrouting: {scheduler: {use: fifo}}"), MemoryRouter),
        ((DECLARED, "groups: {g: {members: [a]}}"), GroupRouter),
        ((DECLARED, "routing: {router: {use: group}}"), GroupRouter),
        ((DECLARED, "routing: {router: {settings: {groups: {g: {members: [a]}}}}}"), GroupRouter),
    ],
)
def test_memory_is_the_default_only_with_a_declared_model_and_no_other_router(parts, router):
    assert type(load(*parts).router) is router


def test_ungrouped_models_form_the_default_group_and_an_alias_is_no_member():
    config = load(TWO_MODELS, "groups:\n  g: {members: [b, first], swap: no, persistent: true}\n  empty:")
    assert config.router.groups == {
        "g": Group(("b", "first"), swap=False, persistent=True),
        "empty": Group(swap=False, exclusive=False),
        "(default)": Group(("a",)),
    }
    assert warnings_of(config) == [("unknown-model", 5)]


def test_an_unused_routers_settings_need_not_be_valid():
    config = load(TWO_MODELS, "routing: {router: {settings: {matrix: {vars: {x: nope}}}}}")
    assert (type(config.router), warnings_of(config)) == (GroupRouter, [("ignored-key", 4)])


def test_priorities_go_by_id():
    config = load(TWO_MODELS, "routing: {scheduler: {settings: {fifo: {priority: {b: 5, first: 9}}}}}")
    assert [entry.priority for entry in config.models.values()] == [0, 5]
    assert warnings_of(config) == [("ignored-key", 4)]


def test_the_capacity_router_reads_pools_and_costs():
    config = load(CAPACITY, "models: {a: {proxy: 'http://h', capacities: {vram: 24}, evict_cost: 3}}")
    assert config.router == CapacityRouter({"vram": 24})
    assert (config.models["a"].capacities, config.models["a"].evict_cost) == ({"vram": 24}, 3)


@pytest.mark.parametrize(("taken", "words"), [("vram: 25", "only 24"), ("ram: 1", "`vram`"), ("vram: 0.5", "whole")])
def test_a_model_must_fit_the_pools(taken, words):
    assert words in str(refusal(CAPACITY, f"models: {{a: {{proxy: 'http://h', capacities: {{{taken}}}}}}}"))


def test_and_binds_tighter_than_or_and_a_var_beats_an_id():
    router = matrix("{vars: {a: d}, evict_costs: {a: 5, b: 2}, sets: {s: a | b & (c | a)}}")
    assert router.sets == {"s": Either(("d", Together(("b", Either(("c", "d"))))))}
    assert router.evict_costs == {"d": 5, "b": 2}


def test_sets_are_in_natural_order_with_a_used_set_before_its_user():
    router = matrix("{sets: {z: a & b, s10: a, s2: a, B: a, m: +z | c}}")
    assert list(router.sets) == ["B", "z", "m", "s2", "s10"]
    assert router.sets["m"].parts[0] is router.sets["z"]
    names = ["_a", "1a", "1_", "01", "2", "a", "a-b", "a1", "aB", "ab"]
    assert sorted(set(names), key=natural_order) == names


def test_orphans_are_the_models_in_no_set():
    assert matrix("{sets: {s: a & +auto:orphans, t: b}}").sets["s"] == Together(("a", Either(("c", "d"))))
    assert matrix("{sets: {s: a | b | c | d, t: +auto:orphans}}").sets["t"] == Together(())


def test_a_product_too_large_to_write_out_loads_and_is_searched():
    doubling = ", ".join(f"s{level}: +s{level - 1} & +s{level - 1}" for level in range(1, 50))
    assert may_run_together(matrix(f"{{sets: {{s0: a | b, {doubling}}}}}"), frozenset("ab"))


def _joined(sign, parts):
    families = [family for _, family in parts]
    family = set().union(*families) if sign == "|" else {frozenset().union(*one) for one in product(*families)}
    return f"({f' {sign} '.join(text for text, _ in parts)})", family


_EXPRESSIONS = st.recursive(
    st.sampled_from("abcd").map(lambda name: (name, {frozenset(name)})),
    lambda inner: st.builds(_joined, st.sampled_from("&|"), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=8,
)


@given(_EXPRESSIONS, st.frozensets(st.sampled_from("abcd"), min_size=1))
def test_a_parsed_set_allows_what_its_written_out_product_does(expression, models):
    text, family = expression
    assert may_run_together(matrix(f"{{sets: {{s: {text}}}}}"), models) == any(models <= one for one in family)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("groups: {g: {members: [a]}, h: {members: [a]}}", "twice"),
        ("groups: {g: {}}\nmatrix: {sets: {s: a}}", "exclude"),
        ("groups: {g: {}}\nrouting: {router: {use: group}}", "exclude"),
        ("routing: {router: {use: matrix}}", "no settings"),
        ("routing: {router: {use: groups}}", "memory, group"),
        ("routing: {router: {use: capacity, settings: {capacity: {pools: {a: 1}, costs: {}}}}}", "Only `pools`"),
        ("routing: {scheduler: {settings: {fifo: {priority: {c: 1}}}}}", "no model"),
        ("matrix: {sets: {}}", "needs `sets`"),
        ("matrix: {sets: {s: }}", "ends where"),
        ("matrix: {sets: {s: a &}}", "ends where"),
        ("matrix: {sets: {s: a b}}", "out of place"),
        ("matrix: {sets: {s: a && b}}", "out of place"),
        ("matrix: {sets: {s: (a}}", "not closed"),
        ("matrix: {sets: {s: first}}", "not an alias"),
        ("matrix: {sets: {s: org/a}}", "`vars`"),
        ("matrix: {sets: {s: +t}}", "no set"),
        ("matrix: {sets: {s: +t, t: +s}}", "s -> t -> s"),
        ("matrix: {sets: {s: a}, vars: {x_y: a}}", "cannot name"),
        ("matrix: {sets: {s: a}, vars: {x: first}}", "no model's ID"),
        ("matrix: {sets: {s: a}, evict_costs: {c: 1}}", "no var"),
        ("matrix: {sets: {s: a}, evict_costs: {a: 0}}", "1 or more"),
    ],
)
def test_bad_routing_is_refused(text, words):
    failure = refusal(TWO_MODELS, text)
    assert failure.line >= 4
    assert words in str(failure)
