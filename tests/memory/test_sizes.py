import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigfit.memory import GIB, KIB, MIB, format_size, parse_count, parse_size


@pytest.mark.parametrize("text", ["24GiB", "24GB", "24 GiB", "24g", "24Gi", " 24\xa0gb ", "24576MiB", "24.0GiB"])
def test_one_size_has_many_spellings(text):
    assert parse_size(text) == 24 * GIB


def test_fractions_and_bytes():
    assert [parse_size(text) for text in (".5GiB", "2.677GiB", "512 B", "1TB")] == [GIB // 2, 2874406863, 512, 2**40]


@pytest.mark.parametrize(
    "text", ["", "24", "GiB", "-1GiB", "1,5GiB", "1e3MiB", "24 GiB RAM", "２４GiB", "9" * 5000 + "GB"]
)
def test_an_unclear_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 24GiB"):
        parse_size(text)


@pytest.mark.parametrize("text", ["32768", "32k", "32 K", "32,768", "32_768", "0.03125M"])
def test_one_count_has_many_spellings(text):
    assert parse_count(text) == 32768


@pytest.mark.parametrize("text", ["", "k", "-1", "32.768", "32,76", "32kb", "9" * 5000])
def test_an_unclear_count_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 32768"):
        parse_count(text)


def test_a_size_is_shown_in_its_largest_unit():
    sizes = [0, 3 * KIB, 600 * MIB, 2.64 * GIB, 10 * GIB, 100 * GIB, 23.56 * GIB, -2 * GIB]
    shown = ["0 B", "3 KiB", "600 MiB", "2.64 GiB", "10 GiB", "100 GiB", "23.6 GiB", "-2 GiB"]
    assert [format_size(size) for size in sizes] == shown


@given(st.integers(100 * MIB, 2**50))
def test_a_shown_size_reads_back_within_a_percent(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)


@given(st.text("0123456789.,_ kKmMgGiBe-٣", max_size=12))
def test_any_text_is_a_whole_number_or_is_refused_by_name(text):
    for parse in (parse_size, parse_count):
        try:
            value = parse(text)
        except ValueError as failure:
            assert repr(text) in str(failure)
        else:
            assert isinstance(value, int)
            assert value >= 0
