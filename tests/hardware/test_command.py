import json
from dataclasses import replace

import pytest

from rigfit.config import read_hardware
from rigfit.hardware import describe, probe
from tests.support.commands import rigfit


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_what_it_prints_reads_back(tmp_path, form):
    phrase = "2x RTX 5090 + MI50 32GB + 24GB GPU"
    shown = rigfit("hardware", "--hardware", phrase, *form)
    (tmp_path / "rig.yaml").write_text(shown.out)
    assert shown.status == 0
    assert read_hardware(str(tmp_path / "rig.yaml")) == replace(describe(phrase), assumptions=())
    assert "No RAM was given" in shown.err


def test_it_probes_this_machine():
    shown = rigfit("hardware", "--json")
    assert shown.status == 0
    assert describe(json.loads(shown.out)).ram.total_bytes == probe().ram.total_bytes


def test_the_summary_names_who_holds_a_card():
    shown = rigfit("hardware", "--hardware", "{ram: 62GiB, gpus: [{name: 3090, used: 2GiB, holders: [kwin]}]}")
    assert shown.out.splitlines()[0] == "# gpu0  RTX 3090  23.6 GiB, 2 GiB held by kwin"


def test_an_unknown_device_is_bad_usage():
    shown = rigfit("hardware", "--hardware", "RTX 3091", "--json")
    assert (shown.status, shown.out) == (2, "")
    assert "RTX 3090" in shown.err
