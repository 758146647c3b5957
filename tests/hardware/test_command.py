import json
from dataclasses import replace

import pytest

from rigfit.cli import main
from rigfit.config import read_hardware
from rigfit.hardware import describe, probe


def run(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["hardware", *words])
    return stop.value.code, *capsys.readouterr()


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_what_it_prints_reads_back(capsys, tmp_path, form):
    phrase = "2x RTX 5090 + MI50 32GB + 24GB GPU"
    status, out, err = run(capsys, "--hardware", phrase, *form)
    (tmp_path / "rig.yaml").write_text(out)
    assert status == 0
    assert read_hardware(str(tmp_path / "rig.yaml")) == replace(describe(phrase), assumptions=())
    assert "No RAM was given" in err


def test_it_probes_this_machine(capsys):
    status, out, _ = run(capsys, "--json")
    assert status == 0
    assert describe(json.loads(out)).ram.total_bytes == probe().ram.total_bytes


def test_the_summary_names_who_holds_a_card(capsys):
    _, out, _ = run(capsys, "--hardware", "{ram: 62GiB, gpus: [{name: 3090, used: 2GiB, holders: [kwin]}]}")
    assert out.splitlines()[0] == "# gpu0  RTX 3090  23.6 GiB, 2 GiB held by kwin"


def test_an_unknown_device_is_bad_usage(capsys):
    status, out, err = run(capsys, "--hardware", "RTX 3091", "--json")
    assert (status, out) == (2, "")
    assert "RTX 3090" in err
