import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigfit.engines.flags import LIST, SWITCH, Flag, FlagTable

FLAGS = (
    Flag("--ctx-size", ("-c",)),
    Flag("--cache-ram"),
    Flag("--mmap", arity=SWITCH),
    Flag("--no-mmap", arity=SWITCH),
    Flag("--names", arity=LIST),
    Flag("--lora-scaled", arity=2),
)
TABLE = FlagTable(FLAGS)


@pytest.mark.parametrize("line", ["--ctx-size 8", "-c 8", "--ctx-size=8", "--ctx_size 8", "-c 4 --ctx_size=8"])
def test_every_spelling_gives_the_last_value(line):
    assert TABLE.read(line.split()).value("--ctx-size") == "8"


def test_a_negative_number_is_a_value():
    assert TABLE.read(["-c", "-1"]).value("--ctx-size") == "-1"


def test_words_that_no_flag_takes_are_positional():
    arguments = TABLE.read(["--mmap", "a", "--lora-scaled", "x", "1", "b", "--other", "y", "--names", "p", "q"])
    assert arguments.positionals == ("a", "b")
    assert arguments.last("--names").values == ("p", "q")
    assert arguments.value("--other") == "y"


def test_the_later_of_a_switch_and_its_negation_wins():
    assert TABLE.read(["--mmap", "--no-mmap"]).last("--mmap", "--no-mmap").name == "--no-mmap"


def test_only_an_unambiguous_abbreviation_is_expanded():
    table = FlagTable(FLAGS, abbreviations=True)
    assert [found.name for found in table.read(["--ctx", "1", "--c", "2"]).occurrences] == ["--ctx-size", "--c"]
    assert "--ctx-size" not in TABLE.read(["--ctx", "1"])


def test_a_dotted_flag_keeps_its_key_as_written():
    found = FlagTable(FLAGS, dotted=True).read(["--cache_ram.max_size.x=3"]).last("--cache-ram")
    assert (found.key, found.value) == ("max_size.x", "3")


def test_rewriting_keeps_place_and_spelling_and_drops_repeats():
    words = ["-c", "4", "--mmap", "--ctx-size=2", "--cache-ram", "1"]
    changes = {"--ctx-size": "8", "--cache-ram": None, "--no-mmap": "", "--json": '{"a": 1}'}
    assert TABLE.rewrite(words, changes) == ("-c", "8", "--mmap", "--no-mmap", "--json", '{"a": 1}')


def test_spellings_include_aliases_and_underscores():
    assert set(TABLE.spellings("-c")) == {"-c", "--ctx-size", "--ctx_size"}


@given(st.lists(st.sampled_from(["-c", "--names", "--mmap", "--x=", "-1", "a", "", "--", "-", "--lora-scaled"])))
def test_a_value_that_was_set_is_read_back(words):
    assert TABLE.read(TABLE.rewrite(words, {"-c": "7"})).value("--ctx-size") == "7"
