import pytest

from rigfit.config import Catalog, Filters, Peer, Profile, Selector, Timeouts
from tests.support.configs import TWO_MODELS, load, refusal, warnings_of

PEERS = """
peers:
  p: {proxy: "http://p", models: [far, both]}
  q: {proxy: "http://q", models: [both, add ^x]}
"""


def peer(settings):
    return load(f"peers: {{p: {{proxy: 'http://p', {settings}}}}}").peers["p"]


def test_a_peer_with_only_names_discovers_nothing():
    found = peer("models: [m], apiKey: k, timeouts: {connect: 1}, filters: {stripParams: t}")
    assert found == Peer("http://p", ("m",), None, "k", Filters(("t",)), Timeouts(connect=1, response_header=60))


def test_rules_or_no_list_turn_discovery_on():
    assert peer("").catalog == Catalog((("add", ".*"),))
    found = peer("models: [add ^q, adder, remove big], catalog: {refresh: 10, limit: 0, transitive: true}")
    assert found.models == ("adder",)
    assert found.catalog == Catalog((("add", "^q"), ("remove", "big")), refresh=10, transitive=True)


def test_a_pin_points_at_any_kind_of_name_or_at_nothing():
    pins = {"1": "a", "2": "first", "3": "far", "4": "p/both", "5": "q/unseen", "6": "s", "a": None}
    config = load(
        TWO_MODELS,
        PEERS,
        "selectors: {s: {strategy: warm, targets: [first, b], name: S}}",
        "profiles: {work: {description: d, pins: {1: a, 2: first, 3: far, 4: p/both, 5: q/unseen, 6: s, a: }}}",
        "hooks: {on_startup: {profile: work}}",
    )
    assert (config.profiles, config.startup_profile) == ({"work": Profile(pins, "d")}, "work")
    assert config.selectors == {"s": Selector("warm", ("first", "b"), name="S")}


@pytest.mark.parametrize(
    "router",
    ["groups: {g: {members: [a, b], swap: false}}", "matrix: {sets: {s: a & b}}", "routing: {router: {use: memory}}"],
)
def test_spillover_takes_models_that_can_run_together(router):
    selector = "selectors: {s: {strategy: spillover, targets: [first, b, far], settings: {spillover: 3}}}"
    assert load(TWO_MODELS, PEERS, router, selector).selectors["s"].spillover == 3


def test_a_setting_of_another_strategy_gets_a_warning():
    config = load(TWO_MODELS, "selectors: {s: {strategy: pin, targets: [a], settings: {no_evict: true}}}")
    assert warnings_of(config) == [("ignored-key", 4)]


def test_an_alias_loses_to_an_id():
    config = load("models:\n  a: {proxy: 'http://h', aliases: [b]}\n  b: {proxy: 'http://h'}")
    assert (config.aliases, warnings_of(config)) == ({}, [("shadowed-alias", 2)])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("profiles: {w: [a]}", "no longer a profile"),
        ("profiles: {w: {pins: {}}}", "needs `pins`"),
        ("profiles: {w: {pins: {x: frist}}}", "`first`"),
        ("profiles: {w: {pins: {x: both}}}", "no model"),
        ("profiles: {w: {pins: {p/far: a}}}", "in use"),
        ("hooks: {on_startup: {profile: w}}", "no profile"),
        ("selectors: {first: {strategy: pin, targets: [a]}}", "name of its own"),
        ("selectors: {s: {targets: [a]}}", "needs `strategy`"),
        ("selectors: {s: {strategy: pin, targets: []}}", "needs `targets`"),
        ("selectors: {s: {strategy: pin, targets: [s]}}", "points at the selector"),
        ("selectors: {s: {strategy: pin, targets: [p/unseen]}}", "no model"),
        ("selectors: {s: {strategy: warm, targets: [far]}}", "only local"),
        ("selectors: {s: {strategy: spillover, targets: [a, first]}}", "twice"),
        ("selectors: {s: {strategy: spillover, targets: [a, b]}}", "swap: false"),
        ("selectors: {s: {strategy: spillover, targets: [a, b]}}\nmatrix: {sets: {s: a | b}}", "with &"),
    ],
)
def test_a_name_that_means_nothing_or_two_things_is_refused(text, words):
    assert words in str(refusal(TWO_MODELS, PEERS, text))


def test_a_fit_selector_waits_for_a_router_that_knows_sizes():
    text = "selectors: {s: {strategy: fit, targets: [a]}}\nprofiles: {w: {pins: {x: s}}}"
    config = load(text, TWO_MODELS)
    assert (config.selectors, warnings_of(config)) == ({}, [("ignored-key", 1)])
    assert "s" in load(text, TWO_MODELS, "routing: {router: {use: memory}}").selectors


@pytest.mark.parametrize("name", ["b", "first"])
def test_a_filters_name_must_be_free(name):
    entry = f"  c: {{proxy: 'http://h', filters: {{setParamsByID: {{{name}: {{}}}}}}}}"
    assert refusal(TWO_MODELS + entry).line == 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("models: [m]", "needs `proxy`"),
        ("proxy: 'http://p', models: [remove x]", "nothing to remove"),
        ("proxy: 'http://p', models: [add]", "needs a regular expression"),
        ("proxy: 'http://p', models: [add *]", "not a regular expression"),
        ("proxy: 'http://p', models: ['']", "empty name"),
        ("proxy: 'http://p', catalog: {refresh: 9}", "10 seconds"),
        ("proxy: 'http://p', catalog: {path: models}", "starts with /"),
    ],
)
def test_a_bad_peer_is_refused(settings, words):
    assert words in str(refusal(f"peers: {{p: {{{settings}}}}}"))
