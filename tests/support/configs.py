"""Short ways to load a config from text in a test, and configs that are large or too large."""

from textwrap import dedent

import pytest

from rigfit.config import limits, parse_config
from rigfit.errors import ConfigError

TWO_MODELS = """
models:
  a: {cmd: "x ${PORT}", aliases: [first]}
  b: {cmd: "x ${PORT}"}
"""


def load(*parts, **environ):
    return parse_config("".join(dedent(part).strip("\n") + "\n" for part in parts), environ=environ)


def refusal(*parts, **environ):
    with pytest.raises(ConfigError) as raised:
        load(*parts, **environ)
    assert raised.value.file and raised.value.remedy
    return raised.value


def with_model(settings, base="cmd: x ${PORT}"):
    """A config of one model, `a`, whose `settings` begin on line 4."""
    lines = [*base.split("\n"), *dedent(settings).strip("\n").split("\n")]
    return "models:\n  a:\n" + "".join(f"    {line}\n" for line in lines)


def warnings_of(config):
    return [(finding.code, finding.line) for finding in config.findings]


def doubling_macros(seed):
    steps = "".join(f"  m{level}: ${{m{level - 1}}}${{m{level - 1}}}\n" for level in range(1, 60))
    return f"macros:\n  m0: '{seed}'\n{steps}" + with_model("name: ${m59}")


def numbered(template, count):
    return "".join(template.replace("#", str(number)).replace("@", str(number + 1)) for number in range(count))


OVERSIZED = {
    "file": lambda: "#" * (limits.MAX_SOURCE_BYTES + 1),
    "variables": lambda: "a: " + "${env.BIG}" * 100,
    "flow nesting": lambda: "a: " + "[" * 100 + "]" * 100,
    "block nesting": lambda: "a:\n" + "- " * 100_000,
    "nesting by alias": lambda: "a0: &a0 []\n" + numbered("a@: &a@ [*a#]\n", 100),
    "aliases": lambda: "a0: &a0 []\n" + numbered("a@: &a@ [*a#, *a#]\n", 50),
    "values": lambda: numbered("k#: v\n", limits.MAX_VALUES + 1),
    "text by alias": lambda: f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]",
    "macros": lambda: doubling_macros("x"),
    "empty macros": lambda: doubling_macros(""),
    "macros over models": lambda: f"macros: {{m: {'x' * 500_000}}}\nmodels:\n" + numbered("  a#: {name: '${m}'}\n", 20),
    "macro work": lambda: "macros:\n" + numbered("  m#: x\n", 2000) + with_model("name: " + numbered("${m#}", 2000)),
    "parentheses": lambda: TWO_MODELS + f"matrix: {{sets: {{s: {'(' * 1000}}}}}",
    "references": lambda: TWO_MODELS + "matrix:\n  sets:\n    s0: a\n" + numbered("    s@: +s# & a\n", 100),
    "matrix text": lambda: TWO_MODELS + f"matrix: {{sets: {{s: {'a|' * limits.MAX_MATRIX_TEXT}a}}}}",
}
OVERSIZED_ENVIRON = {"BIG": "x" * 100_000}


def large_config(models):
    """Each entry has ten macros in its command, an alias, a variable, filters and metadata."""
    entry = f"""  a#:
    cmd: x ${{PORT}} {numbered("${m#} ", 10)}
    aliases: [b#]
    env: [CUDA_VISIBLE_DEVICES=0]
    filters: {{setParams: {{temperature: 0.6}}}}
    metadata: {{port: "${{PORT}}"}}
"""
    return "macros:\n" + numbered("  m#: --flag-# /some/path/to/a/file\n", 30) + "models:\n" + numbered(entry, models)
