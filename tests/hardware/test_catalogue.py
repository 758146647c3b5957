import json

import pytest

from rigfit.hardware import describe
from rigfit.hardware.catalogue import catalogue, variants_of, visible_bytes
from rigfit.memory import GIB, MIB
from tests.support.outside import PUBLIC_DATA, needs_public_data


def test_every_name_and_alias_finds_its_own_row():
    assert len({device.name for device in catalogue()}) >= 60
    for device in catalogue():
        for name in (device.name, *device.aliases):
            assert device in variants_of(name), name


def test_every_row_has_the_figures_that_planning_needs():
    for device in catalogue():
        assert (device.capability is not None) == (device.vendor == "nvidia"), device
        assert (device.gfx is not None) == (device.vendor == "amd"), device
        assert device.unified or (device.label_bytes and device.bandwidth_bytes_per_s and device.pcie_bytes_per_s)
        assert device.seen_bytes is None or 0.88 < device.seen_bytes / device.label_bytes < 1, device


def test_the_estimate_is_near_what_consumer_cards_report():
    for device in catalogue():
        if device.seen_bytes and device.name.startswith(("RTX", "Radeon RX")):
            assert visible_bytes(device.label_bytes, device.vendor) == pytest.approx(device.seen_bytes, abs=130 * MIB)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("3090", "RTX 3090"),
        ("NVIDIA GeForce RTX 3090", "RTX 3090"),
        ("rtx3090", "RTX 3090"),
        ("RTX_3090 Founders Edition", "RTX 3090"),
        ("3090ti", "RTX 3090 Ti"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop"),
        ("RTX 4090 (mobile)", "RTX 4090 Laptop"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Blackwell"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("Tesla V100-SXM2-32GB", "Tesla V100"),
        ("P40", "Tesla P40"),
        ("7900xtx", "Radeon RX 7900 XTX"),
        ("AMD Radeon RX 7900 XT", "Radeon RX 7900 XT"),
        ("Strix Halo", "Radeon 8060S"),
        ("AMD Radeon(TM) 8060S Graphics", "Radeon 8060S"),
        ("AMD Ryzen AI Max+ 395", "Radeon 8060S"),
        ("GB10 (DGX Spark)", "GB10"),
        ("Intel(R) Arc(TM) B580 Graphics", "Arc B580"),
        ("MacBook Pro M4 Pro", "Apple M4 Pro"),
    ],
)
def test_names_match_loosely(written, name):
    assert variants_of(written)[0].name == name


@pytest.mark.parametrize(
    "written",
    [
        *("RTX 3090 Super", "RTX 3090 Laptop", "RTX 309", "RTX 30900", "RTX 6000", "RTX A5000 Laptop GPU", "7900"),
        *("GTX 780M", "Tesla M4", "Radeon RX 3090", "RTX 2080 Max-Q", "RTX 3090 (Ti or not)", "M4 Ultra", "GPU", ""),
    ],
)
def test_a_near_miss_matches_nothing(written):
    assert variants_of(written) == ()


@needs_public_data
def test_the_devices_of_the_public_launches_are_known_with_their_size():
    gpus = [launch["gpu"] for launch in json.loads((PUBLIC_DATA / "vllm-launches.json").read_text())]
    named = [gpu for gpu in gpus if "not s" not in gpu["name"]]
    assert len(named) > 20
    for gpu in named:
        (described,) = describe(gpu["name"]).gpus
        assert described.catalogued
        if "total_mib" in gpu:
            assert described.memory_bytes == pytest.approx(gpu["total_mib"] * MIB, abs=0.02 * GIB)
