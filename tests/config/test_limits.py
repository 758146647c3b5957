import pytest

from rigfit.config import limits
from tests.support.configs import OVERSIZED, OVERSIZED_ENVIRON, large_config, load, numbered, refusal


@pytest.mark.parametrize("name", OVERSIZED)
def test_input_past_a_limit_is_refused_and_the_limit_is_named(name):
    assert "limit of" in refusal(OVERSIZED[name](), **OVERSIZED_ENVIRON).cause


def test_five_hundred_large_entries_are_well_within_the_limits():
    assert len(load(large_config(500)).models) == 500


def test_findings_are_bounded():
    assert len(load(numbered("k#: 1\n", limits.MAX_FINDINGS + 10)).findings) == limits.MAX_FINDINGS
