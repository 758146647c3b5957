import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.configs import load, refusal, warnings_of, with_model

_TEXTS = st.lists(st.sampled_from(["${a}", "${b}", "${c}", "${MODEL_ID}", "${", "}", "a", "-"]), max_size=4).map(
    "".join
)
_DEFINITIONS = st.dictionaries(st.sampled_from("abc"), _TEXTS).map(
    lambda macros: {name: text.replace(f"${{{name}}}", "=") for name, text in macros.items()}
)


@settings(max_examples=150)
@given(_DEFINITIONS, _DEFINITIONS, _TEXTS)
def test_expansion_equals_substituting_each_macro_once_from_last_to_first(shared, own, text):
    expected = text
    for name, value in reversed(({"MODEL_ID": "m"} | shared | own).items()):
        expected = expected.replace(f"${{{name}}}", value)
    source = json.dumps({"macros": shared, "models": {"m": {"proxy": "http://h", "macros": own, "name": text}}})
    if re.search(r"\$\{[\w-]+\}", expected):
        assert "unknown macro" in refusal(source).cause
    else:
        assert load(source).models["m"].name == expected


def test_a_lone_macro_keeps_its_type_inside_and_outside_models():
    config = load(
        "macros: {n: 30, again: '${n}', flag: true}\nstartPort: ${n}",
        with_model("ttl: ${again}\nunlisted: ${flag}\nmetadata: {x: ['${n}', 'n${n}', '${flag}!'], '${n}': 1}"),
    )
    entry = config.models["a"]
    assert (entry.port, entry.ttl, entry.unlisted) == (30, 30, True)
    assert entry.metadata == {"x": [30, "n30", "true!"], "${n}": 1}


def test_the_port_stays_only_where_a_launch_fills_it_in():
    entry = load(
        with_model("""
            cmdStop: stop ${PORT} ${PID}
            env: ["P=${PORT}"]
            checkEndpoint: /${PORT}
            name: at ${PORT}
            metadata: {port: "${PORT}"}
            filters: {setParamsByID: {"${MODEL_ID}-${PORT}": {}}}
        """)
    ).models["a"]
    assert entry.stop_argv == ("stop", "${PORT}", "${PID}")
    assert (entry.env, entry.check_endpoint, entry.proxy) == (("P=${PORT}",), "/${PORT}", "http://localhost:${PORT}")
    assert (entry.name, entry.metadata, entry.aliases) == ("at 5800", {"port": 5800}, ("a-5800",))


def test_written_entries_take_ports_in_byte_order_and_declared_ones_follow():
    config = load("""
        models:
          A: {model: org/repo}
          a2: {cmd: "x ${PORT}"}
          a10: {cmd: "x ${PORT}"}
          a0: {cmd: x, proxy: "http://h:1"}
          Z: {cmd: "x ${PORT}"}
    """)
    ports = [(entry.id, entry.port) for entry in config.models.values()]
    assert ports == [("A", 5803), ("a2", 5802), ("a10", 5801), ("a0", None), ("Z", 5800)]


def test_unused_macros_comment_lines_and_unknown_top_level_keys_may_hold_anything():
    config = load("x-a: ${no}\nmacros: {unused: '${no}'}", with_model("cmdStop: |\n  y\n  # ${no}"))
    assert config.models["a"].stop_argv == ("y",)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("macros: {a b: 1}", 1, "cannot name"),
        (f"macros: {{{'a' * 64}: 1}}", 1, "63"),
        ("macros: {PID: 1}", 1, "reserved"),
        ("macros: {a: [1]}", 1, "a list"),
        ("macros: {a: }", 1, "empty"),
        ("macros: {a: 2025-01-01}", 1, "date"),
        ("macros: {a: 'x${a}'}", 1, "itself"),
        ("macros: [a]", 1, "mapping"),
        ("x: &x {a: 1}\nmacros: {<<: *x}", 2, "<<"),
        ("macros: {a: '${b}', b: 1}\n" + with_model("name: ${a}"), 5, "move `b` up"),
        ("macros: {models_dir: 1}\n" + with_model("name: ${model_dir}"), 5, "models_dir"),
        (with_model("description: |\n  one\n  ${HOME}"), 6, "${env.HOME}"),
        (with_model("name: ${PID}"), 4, "cmdStop"),
        (with_model("unheard: ${x}"), 4, "unknown macro"),
        (with_model("filters: {setParamsByID: {'${x}': {}}}"), 4, "unknown macro"),
        (with_model("filters: {setParamsByID: {a: {}, '${MODEL_ID}': {}}}"), 4, "both become"),
        (with_model("", base="cmd: x"), 2, "proxy uses ${PORT}"),
        (with_model("env: ['P=${PORT}']", base="proxy: http://h"), 4, "whose cmd uses it"),
        ("logLevel: ${MODEL_ID}", 1, "inside a model"),
        ("startPort: 65536\n" + with_model(""), 3, "startPort"),
    ],
)
def test_a_bad_macro_is_refused_with_its_line(text, line, words):
    failure = refusal(text)
    assert failure.line == line
    assert words in str(failure)


def test_variables_enter_the_raw_text_and_those_in_comments_do_not_count():
    config = load(
        "# ${env.UNSET} ${env.UNUSED}\nstartPort: ${env.N}  # ${env.UNSET}\napiKeys: [${env.ID}]",
        "models:\n  ${env.ID}:\n    cmd: x ${PORT}${env.EMPTY}",
        N="70", ID="m", EMPTY="", UNUSED="u",
    )  # fmt: skip
    assert (config.models["m"].port, config.api_keys) == (70, ("m",))
    assert config.variables == {"N": "70", "ID": "m", "EMPTY": ""}


def test_a_variables_backslashes_survive_in_a_command_and_in_double_quotes():
    entry = load(with_model('name: "${env.V}"\nenv:\n- V=${env.V}', base="cmd: x ${PORT} ${env.V}"), V='a\\"').models[
        "a"
    ]
    assert (entry.argv[-1], entry.name, entry.env) == ('a\\"', 'a\\"', ('V=a\\\\\\"',))


@pytest.mark.parametrize(("environ", "words"), [({}, "V is not set"), ({"V": "a\nb"}, "line break")])
def test_an_unusable_variable_is_refused_even_on_a_commands_comment_line(environ, words):
    failure = refusal(with_model("cmdStop: |\n  y\n  # ${env.V}"), **environ)
    assert failure.line == 6
    assert words in failure.cause


def test_an_empty_key_from_the_environment_does_not_open_the_gateway_in_silence():
    assert warnings_of(load("apiKeys: [${env.API_KEY}]", API_KEY="")) == [("empty-secret", 1)]
    assert refusal("apiKeys:\n- ${env.API_KEY}", API_KEY="").line == 2
