"""The two installations in examples/, through the commands that their operators would type."""

import json
import re

import pytest

from rigfit.memory import GIB
from tests.support.checkpoints import QUANTIZATIONS, config_folder
from tests.support.commands import best_plan, messages, pool, rigfit, value_of
from tests.support.duo import config_text, weightless_models
from tests.support.outside import ROOT

FOUND_BY_TRIAL = 223_872
VERSION = ("--engine-version", "vllm=0.20.2")
FOUR_CARDS = ("--hardware", "4x RTX 3090 + 256GiB RAM", *VERSION)


def large_model(folder, quantization="w4a16", size=80e9):
    return config_folder(folder, "qwen3.5-122b-a10b", total_size=size, quantization_config=QUANTIZATIONS[quantization])


@pytest.fixture
def quad(tmp_path):
    text = (ROOT / "examples" / "quad.yaml").read_text()
    text = re.sub(r"/models/\S+", str(large_model(tmp_path / "AWQ-4bit")), text)

    def check(*options, without="", held_on=None):
        (tmp_path / "quad.yaml").write_text(text.replace(without, ""))
        desktop = {"used": "2.677GiB", "holders": [{"name": "kwin_wayland", "used": "2.677GiB"}]}
        gpus = [{"name": "RTX 3090", **(desktop if number == held_on else {})} for number in range(6)]
        hardware = json.dumps({"ram": {"total": "256GiB"}, "gpus": gpus})
        arguments = ("--model", "qwen-written", "--hardware", hardware, "--offline", "--json", *VERSION, *options)
        outcome = rigfit("check", tmp_path / "quad.yaml", *arguments)
        return outcome.status, outcome.json["models"]["qwen-written"], messages(outcome.json)

    return check


def test_the_quad_entry_runs_unchanged_on_four_cards_and_leaves_two_idle(quad):
    status, entry, found = quad()
    assert status == 0
    assert entry["argv"][:4] == ["uv", "run", "-m", "vllm.entrypoints.openai.api_server"]
    assert [each["name"] for each in entry["fit"]["pools"]][:4] == ["gpu5", "gpu4", "gpu3", "gpu2"]
    assert "gpu0, gpu1 idle" in found["idle-devices"]


def test_the_checkpoints_size_alone_gives_a_range_that_holds_the_real_context(quad):
    fit = quad()[1]["fit"]
    low, high = fit["context_range"]
    assert low <= FOUND_BY_TRIAL <= high
    assert high - low <= 2 * 87_000  # a GiB of cache per card holds 87,000 tokens
    assert pool(fit, "gpu5")["cache_bytes"] == pytest.approx(2.64 * GIB, abs=GIB)


def test_the_logged_cache_size_gives_the_context_exactly(quad, tmp_path):
    log = tmp_path / "vllm.log"
    log.write_text("(Worker_TP0 pid=7) INFO [gpu_worker.py:440] Available KV cache memory: 2.64 GiB\n")
    assert "learned-from-log" in quad("--log", log)[2]
    fit = quad()[1]["fit"]
    assert (fit["basis"], fit["context"]) == ("measured", FOUND_BY_TRIAL)


def test_a_desktop_on_one_of_the_four_cards_is_named_as_the_obstacle(quad):
    status, entry, found = quad(held_on=3)
    assert (status, entry["fit"]["verdict"]) == (1, "no")
    assert "gpu3" in found["memory-held-by-others"]
    assert "kwin_wayland" in found["memory-held-by-others"]


def test_a_desktop_on_an_idle_card_does_no_harm(quad):
    status, entry, found = quad(held_on=0)
    assert (status, entry["fit"]) == (0, quad()[1]["fit"])
    assert "memory-held-by-others" not in found


def test_the_default_number_of_sequences_is_predicted_to_fail(quad):
    assert "too-many-sequences" not in quad()[2]
    status, _, found = quad(without="--max-num-seqs 2")
    assert status == 1
    assert "--max-num-seqs" in found["too-many-sequences"]


@pytest.mark.parametrize("flag", ["--max-num-batched-tokens 4096", "--attention-backend flashinfer"])
def test_the_flags_that_buy_speed_are_charged_for_their_memory(quad, flag):
    overheads = [pool(quad(without=text)[1]["fit"], "gpu5")["overhead_bytes"] for text in ("", flag)]
    assert overheads[0] > overheads[1]


def test_what_is_switched_off_is_priced_in_context(quad):
    found = quad()[2]
    assert re.search(r"\d{2,3},\d{3}", found["speculation-costs-context"])
    assert "context" in found["expert-parallel-costs-context"]


def test_what_the_operator_did_not_know_is_pointed_out(quad):
    found = quad()[2]
    assert "262,144" in found["smaller-kv-gives-more-context"]
    assert "VLLM_ENABLE_PCIE_ALLREDUCE" in found["unknown-variable"]
    assert any("VLLM_SKIP_P2P_CHECK" in message and "default" in message for message in found.values())


def test_the_model_and_the_hardware_alone_give_a_command_as_good_as_the_operators(tmp_path):
    plan = best_plan(large_model(tmp_path / "m"), "--context", "max", "--concurrency", 2, *FOUR_CARDS)
    argv = plan["argv"]
    assert plan["fit"]["context"] >= FOUND_BY_TRIAL
    assert value_of(argv, "--tensor-parallel-size") == "4"
    assert value_of(argv, "--max-num-seqs") == "2"
    assert (value_of(argv, "--reasoning-parser"), value_of(argv, "--tool-call-parser")) == ("qwen3", "qwen3_coder")
    assert "--enable-prefix-caching" in argv


def test_candidates_are_ranked_by_what_they_are_and_not_by_their_names(tmp_path):
    really_nvfp4 = large_model(tmp_path / "Model-AWQ", "nvfp4")
    really_int4 = large_model(tmp_path / "Model-NVFP4", "gptq")
    too_large = large_model(tmp_path / "Model-AutoRound", "fp8-block", 127e9)

    def ranking(hardware):
        models = (too_large, really_int4, really_nvfp4)
        return rigfit("plan", *models, "--offload", "off", "--hardware", hardware, "--offline", "--json").json["plans"]

    ampere, blackwell = ranking("4x RTX 3090 + 256GiB RAM"), ranking("RTX PRO 6000 + 256GiB RAM")
    assert [plan["model"] for plan in ampere] == [str(really_int4), str(really_nvfp4), str(too_large)]
    assert "format-weight-only" in messages(ampere[1])
    assert ampere[2]["ranking"] == "it does not fit"
    assert (blackwell[0]["model"], blackwell[0]["format_support"]) == (str(really_nvfp4), "native")


@pytest.fixture(scope="module")
def duo_models(tmp_path_factory):
    return weightless_models(tmp_path_factory.mktemp("duo"))


@pytest.fixture
def duo(duo_models, tmp_path, monkeypatch):
    monkeypatch.setenv("RIGFIT_KEY", "key-for-clients")
    monkeypatch.setenv("FLEET_KEY", "key-for-hosts")
    (tmp_path / "duo.yaml").write_text(config_text(duo_models))
    outcome = rigfit("check", tmp_path / "duo.yaml", "--offline", "--json")
    assert outcome.status == 0, messages(outcome.json)
    return outcome.json


def test_tower_keeps_as_many_experts_on_the_gpu_as_fit_beside_the_context_and_the_draft(duo):
    entry = duo["models"]["qwen3.6-35b"]
    card = pool(entry["fit"], "gpu0")
    free = card["capacity_bytes"] - card["weights_bytes"] - card["cache_bytes"] - card["overhead_bytes"]
    assert list(entry["hosts"]) == ["tower"]
    assert 0 < int(value_of(entry["argv"], "--n-cpu-moe")) < 20
    assert 0 < free < 2 * GIB  # a layer's experts take 630 MiB
    assert value_of(entry["argv"], "--spec-type") == "draft-dflash"
    assert "speculation-may-lose" in messages(duo, "qwen3.6-35b")
    assert "offload-is-slow" not in messages(duo, "qwen3.6-35b")


def test_the_fp8_build_on_tower_is_said_to_be_slow_and_the_gguf_better(duo):
    found = messages(duo, "qwen3.6-35b-fp8")
    assert 12 <= float(re.match(r"([\d.]+) GiB", found["offload-is-slow"])[1]) <= 20
    assert "GGUF" in found["offload-is-slow"]
    assert "format-weight-only" in found
    assert value_of(duo["models"]["qwen3.6-35b-fp8"]["argv"], "--kv-offloading-size") == "16"


def test_halos_carve_out_is_a_pool_apart_from_its_ram(duo):
    entry = duo["models"]["ling-3.0-flash"]
    assert pool(entry["fit"], "gpu0")["capacity_bytes"] == 96 * GIB
    assert entry["argv"][0] == "/opt/vllm-rocm/bin/vllm"
    assert json.loads(value_of(entry["argv"], "--speculative-config"))["method"] == "mtp"


def test_a_gtt_of_the_same_size_lies_inside_ram(duo_models):
    halo = {"ram": {"total": "128GiB"}, "gpus": [{"name": "Radeon 8060S", "memory": "96GiB", "shared": True}]}
    plan = best_plan(duo_models["inclusionAI/Ling-3.0-flash-int4"], "--hardware", json.dumps(halo))
    assert [each["name"] for each in plan["fit"]["pools"]] == ["ram"]
    assert plan["claim"]["ram"] > plan["claim"]["gpu0"] > 70 * GIB


def test_halo_gets_its_environment_and_is_told_that_fp8_is_emulated(duo):
    assert {"VLLM_ROCM_USE_AITER=0", "HSA_NO_SCRATCH_RECLAIM=1"} <= set(duo["models"]["qwen3.6-27b-fp8"]["env"])
    assert "format-emulated" in messages(duo, "qwen3.6-27b-fp8")
    assert "format-emulated" not in messages(duo, "ling-3.0-flash")


def test_files_that_live_on_another_host_leave_the_fit_open(monkeypatch):
    monkeypatch.setenv("RIGFIT_KEY", "key-for-clients")
    monkeypatch.setenv("FLEET_KEY", "key-for-hosts")
    outcome = rigfit("check", ROOT / "examples" / "duo.yaml", "--model", "default-small", "--offline", "--json")
    assert (outcome.status, outcome.json["models"]["qwen3.6-35b"]["fit"]) == (0, None)
    assert "tower" in messages(outcome.json)["model-on-another-host"]
