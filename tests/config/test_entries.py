import pytest

from rigfit.config import Capabilities, Filters, MemoryRouter, Timeouts, load_config, parse_config
from rigfit.memory import GIB, MIB
from rigfit.wishes import EngineChoice, Offload, Speculation, Wish
from tests.support.configs import load, refusal, warnings_of, with_model
from tests.support.outside import PUBLIC_DATA, needs_public_data

DECLARED = "model: org/repo"
HOSTS = "hosts: {one: {}, two: {}}"


def entry(settings, base="cmd: x ${PORT}"):
    return load(with_model(settings, base), HOSTS).models["a"]


def test_an_entry_is_written_declared_or_external():
    kinds = [entry("", base).kind for base in ("cmd: x ${PORT}", DECLARED, "proxy: http://h:1")]
    assert kinds == ["written", "declared", "external"]


def test_an_entry_inherits_what_it_does_not_set():
    shared = "globalTTL: 7\nunloadTimeout: 8\nhealthCheckTimeout: 30\nsendLoadingState: comments"

    def inherited(settings):
        found = load(shared, with_model(settings)).models["a"]
        return found.ttl, found.unload_timeout, found.health_check_timeout, found.send_loading_state

    assert inherited("ttl: -1\nunloadTimeout: 0\nhealthCheckTimeout:") == (7, 8, 30, "comments")
    assert inherited("ttl: 0\nunloadTimeout: 1.9\nhealthCheckTimeout: 2\nsendLoadingState: no") == (0, 1, 2, "off")
    assert inherited("sendLoadingState: true")[3] == "text"


def test_nested_settings_reach_the_entry():
    found = entry("""
        timeouts: {connect: 0, idleConn: 5}
        compat: {ignoreWebsockets: on}
        capabilities: {in: [text, video], out: [decisions], embeddings: true, voices: [v], context: 8}
        concurrencyLimit: -3
        memory: {ram: 600 MB, gpu1: 2GiB}
    """)
    assert found.timeouts == Timeouts(connect=0, idle_connection=5)
    assert found.capabilities == Capabilities(("text", "video"), ("decisions",), False, False, True, 8, ("v",))
    assert (found.ignore_websockets, found.concurrency_limit) == (True, 0)
    assert found.memory == {"ram": 600 * MIB, "gpu1": 2 * GIB}
    assert entry("capabilities: {tools: false}").capabilities is None


def test_filters_leave_the_model_alone_and_their_names_become_aliases():
    config = load(
        with_model("""
            aliases: [z, "a:hot"]
            filters:
              strip_params: b, model, a,
              setParams: {model: m, "top_k?": 1, think: off}
              setParamsByID: {a: {t: 0}, "a:hot": {t: 2}, "a:cold": }
        """)
    )
    by_id = {"a": {"t": 0}, "a:hot": {"t": 2}, "a:cold": {}}
    assert config.models["a"].filters == Filters(("a", "b"), {"top_k?": 1, "think": "off"}, by_id)
    assert config.aliases == {"z": "a", "a:hot": "a", "a:cold": "a"}
    assert warnings_of(config) == [("ignored-key", 5)]


def test_comfyui_gets_its_allowances():
    found = load("models: {comfyui_auto: {cmd: 'x ${PORT}', concurrencyLimit: 2}}").models["comfyui_auto"]
    assert (found.ignore_websockets, found.concurrency_limit) == (True, 999)


def test_moving_an_entry_or_renumbering_its_port_does_not_change_it():
    assert load("startPort: 1\n\n", with_model("")).models["a"] == load(with_model("")).models["a"]


def test_a_declared_model_needs_only_its_name():
    config = load(with_model("", DECLARED))
    assert config.models["a"].wish == Wish(("org/repo",))
    assert (config.models["a"].proxy, config.router) == ("http://127.0.0.1:${PORT}", MemoryRouter())


@pytest.mark.parametrize(
    ("setting", "field", "value"),
    [
        ("context: 32k", "context", 32768),
        ("context: 4096", "context", 4096),
        ("context: max", "context", "max"),
        ("kvCache: q8_0", "kv_cache", "q8_0"),
        ("devices: [gpu1, 0]", "devices", ("gpu1", "gpu0")),
        ("devices: cpu", "devices", ("cpu",)),
        ("offload: off", "offload", Offload("off")),
        ("offload: false", "offload", Offload("off")),
        ("offload: experts", "offload", Offload("experts")),
        ("offload: {weights: auto, cache: 16GB}", "offload", Offload("auto", "auto", 16 * GIB)),
        ("speculative: off", "speculation", None),
        ("speculative: auto", "speculation", Speculation()),
        ("speculative: {method: dflash, draft: o/d, tokens: 3}", "speculation", Speculation("dflash", "o/d", 3)),
        ("args: --alias 'a b' ${MODEL_ID}", "args", ("--alias", "a b", "a")),
        ("args: [--temp, 0.60]", "args", ("--temp", "0.60")),
        ("saveConversations: no", "save_conversations", False),
        ("sleep: false", "sleep", False),
    ],
)
def test_a_wish_is_read_as_people_write_it(setting, field, value):
    assert getattr(entry(setting, DECLARED).wish, field) == value


def test_a_models_path_starts_at_home_or_beside_the_config(tmp_path):
    (tmp_path / "here é.gguf").touch()
    text = f"""{HOSTS}
models:
  a: {{model: [~/a.gguf, ./b.gguf, here é.gguf, "org/repo:Q6_K", /c.gguf], speculative: {{draft: ~/d.gguf}}}}
  far: {{model: ~/a.gguf, hosts: one}}
  wide: {{model: ~/a.gguf, span: [one, two]}}
"""
    models = parse_config(text, str(tmp_path / "c.yaml"), {"HOME": "/h"}).models
    beside = (f"{tmp_path}/b.gguf", f"{tmp_path}/here é.gguf")
    assert models["a"].wish.candidates == ("/h/a.gguf", *beside, "org/repo:Q6_K", "/c.gguf")
    assert models["a"].wish.speculation.draft == "/h/d.gguf"
    assert models["far"].wish.candidates == models["wide"].wish.candidates == ("~/a.gguf",)
    assert (models["far"].hosts, models["wide"].span) == (("one",), ("one", "two"))


def test_engines_and_hosts(tmp_path):
    (tmp_path / "my server").touch()
    text = """
engines:
  vllm: {version: 0.20}
  fork: {kind: llama.cpp, command: ~/run --gpu, env: [A=1]}
  spaced: {command: ./my server}
hosts:
  tower: {url: "http://t:1", ssh: me@t, hardware: 2GiB RAM, engines: {llama.cpp: {source: ~/src, ref: 1e10}}}
"""
    config = parse_config(text, str(tmp_path / "c.yaml"), {"HOME": "/h"})
    assert config.engines["vllm"] == EngineChoice("vllm", "vllm", version="0.20")
    assert config.engines["fork"] == EngineChoice("fork", "llama.cpp", ("/h/run", "--gpu"), env=("A=1",))
    assert config.engines["spaced"].command == (f"{tmp_path}/my server",)
    tower = config.hosts["tower"]
    assert (tower.url, tower.ssh, tower.hardware.ram.total_bytes) == ("http://t:1", "me@t", 2 * GIB)
    assert tower.engines["llama.cpp"] == EngineChoice("llama.cpp", "llama.cpp", source="~/src", ref="1e10")


@pytest.mark.parametrize("base", ["cmd: x ${PORT}", "proxy: http://h:1"])
def test_planning_keys_that_llama_swap_ignores_do_not_break_its_file(base):
    config = load(with_model("model: m\ncontext: [anything]\nmemory: 8GB", base))
    assert config.models["a"].wish is None
    assert warnings_of(config) == [("ignored-key", 4), ("ignored-key", 5), ("ignored-key", 6)]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("ttl: -2", "-1 or more"),
        ("ttl: '30'", "no quotes"),
        ("ttl: 5m", "no unit"),
        ("ttl: .nan", "whole number"),
        ("unlisted: maybe", "true or false"),
        ("env: {A: b}", "NAME=value"),
        ("aliases: b", "[a, b]"),
        ("aliases: [b, b]", "twice"),
        ("filters: {stripParams: [a]}", "one text"),
        ("capabilities: {in: [smell]}", "image or video"),
        ("proxy: 127.0.0.1:${PORT}", "http://"),
        ("memory: {ram: 600}", "unit"),
        ("memory: {vram: 1GiB}", "gpu0"),
        ("keep: forever", "always"),
        ("context: 0", "32k"),
        ("concurrency: 0", "1 or more"),
        ("devices: [first]", "gpu0"),
        ("devices: [0, gpu0]", "twice"),
        ("offload: all", "experts"),
        ("speculative: {draft: “d”}", "curly"),
        ("hosts: [tow]", "`two`"),
        ("span: [one]", "two hosts"),
        ("span: [one, one]", "twice"),
        ("span: [one, two]\nhosts: [one]", "exclude"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(setting, words):
    failure = refusal(with_model(setting, DECLARED), HOSTS)
    assert failure.line == 4
    assert words in str(failure)


@needs_public_data
def test_the_reference_setups_load_without_a_warning():
    setups = PUBLIC_DATA.parent / "setups"
    quad = load_config(setups / "quad.yaml")
    duo = load_config(setups / "duo.yaml", environ={"RIGFIT_KEY": "client-key", "FLEET_KEY": "fleet-key"})
    assert quad.findings == duo.findings == ()
    assert quad.secrets == set()
    assert "--enable-expert-parallel" not in quad.models["qwen3.5-122b-a10b-fp4"].argv
    assert duo.secrets == {"client-key", "fleet-key"}
    assert duo.aliases == {"default-small": "qwen3.6-35b", "default-large": "ling-3.0-flash"}
    assert duo.hosts["halo"].hardware.gpus[0].memory_bytes == 96 * GIB
