"""`rigfit check --log`, and what happens to learning when the store is damaged."""

import pytest

from rigfit.memory import GIB
from tests.support.checkpoints import config_folder
from tests.support.commands import messages, pool, rigfit, write_config

START = "Initializing a V1 LLM engine (v0.20.2) with config: model='{}', speculative_config=None\n"
CACHE = "Available KV cache memory: 4.50 GiB\n"


@pytest.fixture
def check(tmp_path):
    folder = config_folder(tmp_path / "qwen", "qwen3-8b")

    def run(*options, log=None, encoding="utf-8", flags=("--max-model-len 4096",)):
        models = {f"m{n}": {"cmd": f"vllm serve {folder} {each} --port ${{PORT}}"} for n, each in enumerate(flags)}
        if log is not None:
            (tmp_path / "log").write_text(log, encoding)
            options += ("--log", tmp_path / "log")
        config = write_config(tmp_path, models, hardware="RTX 3090 + 64GiB RAM")
        return rigfit("check", config, "--offline", "--json", "--engine-version", "vllm=0.20.2", *options)

    return run


def bases(outcome):
    return [entry["fit"]["basis"] for entry in outcome.json["models"].values()]


def test_a_log_needs_figures_and_one_owner(check, tmp_path):
    two = ("--max-model-len 4096", "--max-model-len 4096 --enforce-eager")
    assert check("--log", tmp_path / "absent").status == 2
    assert "no memory figures" in check(log="\xff nothing of use\n", encoding="latin-1").err
    assert "--model" in check(log=CACHE, flags=two).err
    assert check("--model", "m1", log=CACHE, flags=two).status == 0
    assert bases(check(flags=two)) == ["predicted", "measured"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_last_launch_of_a_log_counts_however_it_was_saved(check, encoding):
    log = START.format("qwen") + CACHE.replace("4.50", "3.00") + START.format("qwen") + CACHE
    fit = check(log=log.replace("\n", "\r\n"), encoding=encoding).json["models"]["m0"]["fit"]
    assert pool(fit, "gpu0")["cache_bytes"] == 4.5 * GIB


@pytest.mark.parametrize(
    ("log", "doubt"),
    [
        (START.format("org/Small") + "Model loading took 2.9 GiB\n" + CACHE, "org/Small"),
        (CACHE + "Maximum concurrency for 16,384 tokens per request: 2.00x\n", "16,384"),
    ],
)
def test_the_log_of_another_launch_is_refused_unless_the_operator_insists(check, log, doubt):
    refused = check(log=log)
    assert (refused.status, doubt in refused.err, bases(check())) == (2, True, ["predicted"])
    assert doubt in messages(check("--model", "m0", log=log).json)["learned-from-log"]


def test_another_path_or_a_context_that_the_engine_chose_is_no_other_launch(check):
    log = START.format("/mounted/model") + "Model loading took 15.3 GiB\n" + CACHE
    outcome = check(
        log=log + "Maximum concurrency for 32,768 tokens per request: 1.00x\n", flags=["--max-model-len auto"]
    )
    assert (bases(outcome), outcome.json["models"]["m0"]["fit"]["context"]) == (["measured"], 32768)


def test_a_start_that_failed_for_a_small_cache_teaches_the_context_that_fits(check):
    failure = (
        "ValueError: To serve at least one request with the model's max seq len (40960), (5.62 GiB KV cache is needed, "
        "which is larger than the available KV cache memory (4.50 GiB). Based on the available memory, the estimated "
        "maximum model length is 32768.\n"
    )
    outcome = check(log=CACHE + failure, flags=["--max-model-len 40960"])
    found = messages(outcome.json)
    assert (outcome.status, bases(outcome)) == (1, ["measured"])
    assert "log-shows-failure" in found
    assert "--max-model-len 32" in found["does-not-fit"]


def test_a_corrupt_store_is_a_warning_and_is_set_aside(check, rigfit_home):
    check(log=CACHE)
    (store,) = rigfit_home.rglob("rigfit.db")
    store.write_bytes(b"not a database" * 100)
    outcome = check()
    assert (outcome.status, bases(outcome)) == (0, ["predicted"])
    assert "set aside" in messages(outcome.json)["history-lost"]
    assert "history-lost" not in messages(check().json)


def test_a_store_that_cannot_be_written_is_a_warning_and_the_log_still_counts_for_this_run(check, rigfit_home):
    check(log=CACHE)
    (store,) = rigfit_home.rglob("rigfit.db")
    store.unlink()
    store.mkdir()
    outcome = check(log=CACHE)
    assert (outcome.status, bases(outcome)) == (0, ["measured"])
    assert str(store) in messages(outcome.json)["history-lost"]
