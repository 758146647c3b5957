import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigfit.config import split_command, with_port
from rigfit.config.commands import pitfalls
from tests.support.configs import load, warnings_of, with_model


@pytest.mark.parametrize(
    ("command", "argv"),
    [
        (" a\tb\nc ", ["a", "b", "c"]),
        ("""a"b c"'d' "" ''""", ["ab cd", "", ""]),
        (r"""'\n\' "\$\`\"\\\n" \q\ r""", ["\\n\\", '$`"\\\\n', "q r"]),
        ("a \\  \n  b\\\nc", ["a", "b", "c"]),
        ("a\n  # b \\\nc # d", ["a", "c", "#", "d"]),
        ("a 'b c", ["a", "b c"]),
        ('~ $HOME * {"k":1}', ["~", "$HOME", "*", "{k:1}"]),
        ("a\xa0b", ["a\xa0b"]),
        ("# nothing", []),
    ],
)
def test_a_command_is_split_without_a_shell(command, argv):
    assert list(split_command(command)) == argv


@given(st.lists(st.text("a \t'\"\\$#`é", max_size=6), max_size=5))
def test_quoted_words_come_back_unchanged_and_without_warnings(words):
    command = shlex.join(words)
    assert list(split_command(command)) == words
    assert not list(pitfalls(command))


@given(st.text("ab \t'\"\\", max_size=20))
def test_splitting_agrees_with_the_standard_library_on_one_line(text):
    command = text + " end"
    unclosed = "unclosed-quote" in [pitfall.code for pitfall in pitfalls(command)]
    if unclosed:
        with pytest.raises(ValueError, match="closing quotation"):
            shlex.split(command)
    else:
        assert list(split_command(command)) == shlex.split(command)


def test_a_fixed_port_leaves_the_text_alone():
    assert (with_port("a ${PORT}", 1), with_port("a ${PORT}", None)) == ("a 1", "a ${PORT}")


def test_each_inline_comment_is_kept_and_reported_on_its_own_line():
    config = load(with_model("cmd: |\n  x ${PORT}\n  # fine\n  -a # one\n  -b\n  -c # two", base="ttl: 1"))
    assert config.models["a"].argv == ("x", "${PORT}", "-a", "#", "one", "-b", "-c", "#", "two")
    assert warnings_of(config) == [("inline-comment", 7), ("inline-comment", 9)]
    assert {finding.model for finding in config.findings} == {"a"}


@pytest.mark.parametrize(
    ("style", "line", "code"),
    [
        (">", "# note", "inline-comment"),
        (">", "-a \\", "stray-backslash"),
        ("|", "--alias 'open", "unclosed-quote"),
        ("|", '--kwargs {"k":1}', "unquoted-json"),
        ("|", "--alias “a”", "curly-quotes"),
        ("|", "–port 1", "curly-quotes"),
        ("|", "-m ~/a.gguf", "shell-syntax"),
        ("|", "-m $HOME/a.gguf", "shell-syntax"),
        ("|", "2>&1", "shell-syntax"),
    ],
)
def test_a_likely_mistake_is_reported_where_it_stands(style, line, code):
    config = load(with_model(f"cmd: {style}\n  x ${{PORT}}\n  {line}\n  -z", base="ttl: 1"))
    assert warnings_of(config) == [(code, 6)]


def test_an_assignment_before_the_program_points_at_env():
    (finding,) = load(with_model("", base="cmd: A=1 x ${PORT}")).findings
    assert "env:" in finding.message


def test_shell_syntax_inside_quotes_is_no_mistake():
    assert not load(with_model("cmd: |\n  sh -c 'A=1 x ${PORT} ~/m $B | tee # c' a#b", base="ttl: 1")).findings
