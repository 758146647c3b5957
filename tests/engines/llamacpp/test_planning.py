import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigfit.engines.engine import Invocation
from rigfit.engines.llamacpp import ENGINE
from rigfit.errors import RigfitError, UsageError
from rigfit.memory import GIB, PORT
from rigfit.wishes import Offload
from tests.support.commands import value_of


def use(assessment, pool):
    return next(each for each in assessment.fit.pools if each.name == pool)


def test_the_cache_of_a_dense_model_is_its_layers_heads_and_context(case):
    llama = case("llama-8b")
    assert use(llama.assess("-c 8192 -ngl 99"), "gpu0").cache_bytes == 2 * 32 * 8 * 128 * 8192 * 2
    assert use(llama.assess("-c 8192 -ngl 99 -ctk q8_0 -ctv q8_0"), "gpu0").cache_bytes == GIB * 17 // 32


def test_slots_divide_the_context_unless_the_cache_is_unified(case):
    llama = case("llama-8b")
    assert llama.assess("-c 8192 -np 4").fit.context == 2048
    assert llama.assess("-c 8192 -np 4 -kvu").fit.context == 8192


def test_the_environment_counts_as_flags_do(case):
    assert case("llama-8b").assess("", {"LLAMA_ARG_CTX_SIZE": "3072"}).fit.context == 3072


def test_it_listens_on_loopback_and_takes_one_card_when_one_is_enough(case):
    proposal = case("llama-8b", "2x RTX 3090 + 64GiB RAM").propose()
    assert (value_of(proposal.argv, "--host"), value_of(proposal.argv, "--port")) == ("127.0.0.1", PORT)
    assert proposal.assessment.gpus == ("gpu0",)
    assert "CUDA_VISIBLE_DEVICES=0" in proposal.env


def test_as_many_experts_stay_on_the_card_as_fit(case):
    moe = case("qwen3.5-35b-a3b")
    argv = moe.propose(offload=Offload("experts"), context=32768).argv
    moved, written = int(value_of(argv, "--n-cpu-moe")), " ".join(argv[1:]).replace(PORT, "1")
    assert moe.assess(written).fit.verdict == "fits"
    assert moe.assess(written.replace(f"--n-cpu-moe {moved}", f"--n-cpu-moe {moved - 1}")).fit.verdict != "fits"


def test_a_required_context_is_never_shrunk_and_the_refusal_has_figures(case):
    assessment = case("llama-70b", "2x RTX 3090 + 64GiB RAM").propose(context=131072, offload=Offload("off")).assessment
    assert (assessment.fit.verdict, assessment.fit.context) == ("no", 131072)
    (refusal,) = (finding.message for finding in assessment.findings if finding.code == "does-not-fit")
    assert re.search(r"gpu\d.* GiB", refusal)
    assert refusal.count("; or ") >= 1


def test_an_unknown_cache_type_is_bad_usage(case):
    with pytest.raises(UsageError, match="q8_0"):
        case("llama-8b").propose(kv_cache="q9")


FLAGS = "-c -np -ub -b -ngl -ts -mg -sm -dev -ncmoe -ot -ctk -fa --cache-ram --fit-target --spec-draft-n-max"
VALUES = ["0", "1", "3", "-1", "0,0", "1e999", "nan", "9" * 10, "32k", "auto", "none", "(=CPU", "exps=CUDA7", "²", ""]


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(FLAGS.split()), st.sampled_from(VALUES), max_size=3))
def test_any_values_give_a_verdict_or_a_clear_error(case, flags):
    situation = case("qwen3.5-35b-a3b", "2x RTX 3090 + 64GiB RAM").situation
    invocation = Invocation(("llama-server",), tuple(word for pair in flags.items() for word in pair))
    ENGINE.lint(invocation, situation.build)
    try:
        fit = ENGINE.assess(invocation, situation).fit
    except RigfitError as failure:
        assert failure.remedy
    else:
        assert all(pool.used_bytes >= 0 for pool in fit.pools)


LOG = (
    "load_tensors:        CUDA0 model buffer size =  4403.49 MiB",
    "llama_kv_cache:      CUDA0 KV buffer size =  1024.00 MiB",
    "sched_reserve:      CUDA0 compute buffer size =   258.50 MiB",
    "llama_context: n_ctx_seq     = 8192",
)


@given(st.lists(st.tuples(st.sampled_from(LOG), st.integers(0, 60), st.text("9.e- ٣[") | st.just("9" * 9000))))
def test_a_damaged_log_never_raises(damage):
    lines = [line[:cut] + text + line[cut:] for line, cut, text in damage]
    ENGINE.diagnose(lines)
    assert all(pool.used_bytes >= 0 for pool in ENGINE.read_log(lines).pools)
