import pytest

from rigfit.checkpoints import read_checkpoint
from tests.support.checkpoints import llama_gguf, tiny_gguf
from tests.support.commands import rigfit, value_of, write_config
from tests.support.hub import running_hub
from tests.support.real_engine import path_with_llama_server


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with_llama_server())
    for quant in ("Q4_K", "Q8_0"):
        tiny_gguf(tmp_path / "tiny" / f"tiny-{quant}.gguf", quant=quant)
    llama_gguf(tmp_path / "large" / "large-Q4_K.gguf")
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("org/tiny", tmp_path / "tiny")
        hub.publish("org/large", tmp_path / "large")
        yield hub


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*.gguf"))


def test_a_hub_model_is_planned_before_it_is_downloaded_and_only_the_best_quant_is_fetched(hub, tmp_path):
    config = write_config(tmp_path, {"m": {"model": "org/tiny"}}, hardware="4GiB RAM")
    before = rigfit("check", config, "--json").json["models"]["m"]
    assert (before["fit"]["verdict"], len(before["missing"]), downloaded(tmp_path)) == ("fits", 1, [])

    assert rigfit("pull", "--config", config).status == 0
    after = rigfit("check", config, "--json", "--offline").json["models"]["m"]
    assert (downloaded(tmp_path), after["missing"], after["fit"]) == (["tiny-Q8_0.gguf"], [], before["fit"])
    assert value_of(after["argv"], "--model", "-m") == read_checkpoint("org/tiny:Q8_0").path
    assert "nothing to fetch" in rigfit("pull", config).out


def test_what_fails_or_cannot_fit_is_reported_and_the_rest_is_fetched(hub, tmp_path):
    models = {"absent": {"model": "org/absent"}, "large": {"model": "org/large"}, "small": {"model": "org/tiny:Q4_K"}}
    outcome = rigfit("pull", write_config(tmp_path, models, hardware="2GiB RAM"), "--json")
    errors = [each["error"] for each in outcome.json["models"].values()]
    assert (outcome.status, downloaded(tmp_path)) == (1, ["tiny-Q4_K.gguf"])
    assert ("org/absent" in errors[0], "does not fit" in errors[1], errors[2]) == (True, True, None)


def test_a_reference_needs_no_config_and_init_finds_it_in_the_cache(hub, tmp_path):
    assert rigfit("pull", "org/tiny:Q4_K").status == 0
    models = rigfit("init", "--output", "-", "--json").json["models"]
    assert [entry["model"] for entry in models.values()] == ["org/tiny:Q4_K"]


def test_a_reference_with_the_hubs_address_gives_a_command_that_can_be_pasted(hub):
    (plan,) = rigfit("plan", "https://huggingface.co/org/tiny:Q4_K", "--json").json["plans"]
    assert value_of(plan["argv"], "--hf-repo") == "org/tiny:Q4_K"


def test_in_a_fleet_only_this_hosts_models_are_fetched(hub, tmp_path):
    hosts = {name: {"url": f"http://{name}.example:1", "hardware": "4GiB RAM"} for name in "ab"}
    models = {"here": {"model": "org/tiny:Q4_K", "hosts": ["a"]}, "there": {"model": "org/tiny:Q8_0", "hosts": ["b"]}}
    config = write_config(tmp_path, models, hosts=hosts, fleetKey="k" * 20)
    assert rigfit("pull", config).status == 2
    assert (rigfit("pull", config, "--as", "a").status, downloaded(tmp_path)) == (0, ["tiny-Q4_K.gguf"])


def test_offline_asks_the_hub_nothing(hub):
    assert rigfit("plan", "org/tiny", "--offline").status == 1
    assert hub.requests == []
