import sys

import pytest

from rigfit.hardware.probes.apple import output_of
from rigfit.hardware.probes.prober import Prober
from rigfit.memory import GIB, MIB


def test_an_arc_card_is_known_by_its_id_and_integrated_graphics_take_no_pool(tree):
    tree.pci("0000:00:02.0", 0x8086, 0xA780, "i915")
    tree.pci("0000:04:00.0", 0x8086, 0xE20B, "xe")
    tree.process(20, "Xorg")
    tree.drm_client(20, 5, "0000:04:00.0", 3, "drm-total-vram0:\t900 MiB\ndrm-resident-vram0:\t300 MiB\n")
    machine = tree.prober().probe()
    (gpu,) = machine.gpus
    assert (gpu.pool, gpu.name, gpu.held_bytes, gpu.holders[0].name) == ("gpu0", "Arc B580", 300 * MIB, "Xorg")
    assert 11 * GIB < gpu.memory_bytes < 12 * GIB
    assert "integrated" in machine.assumptions[0]


def test_an_8_gb_a770_is_told_by_its_window(tree):
    resource = "0x00000000fb000000 0x00000000fbffffff 0x0000000000140204\n"
    resource += "0x0000007c00000000 0x0000007dffffffff 0x000000000014220c"
    tree.pci("0000:04:00.0", 0x8086, 0x56A0, "i915", resource=resource)
    assert 7 * GIB < tree.prober().probe().gpus[0].memory_bytes < 8 * GIB


def test_an_intel_card_of_unknown_size_is_not_guessed(tree):
    folder = tree.pci("0000:04:00.0", 0x8086, 0xE2FF, "xe")
    machine = tree.prober().probe()
    assert machine.gpus == ()
    assert "memory size is not known" in machine.assumptions[0]
    tree.write(f"{folder}/tile0/physical_vram_size_bytes", hex(32 * GIB))
    assert not tree.prober().probe().gpus[0].catalogued


def mac(tree, chip, metal="", wired_limit_mb="0"):
    replies = {"machdep.cpu.brand_string": chip, "iogpu.wired_limit_mb": wired_limit_mb}
    return Prober(tree.root, run=lambda argv: replies.get(argv[-1], metal)).probe()


@pytest.mark.parametrize(
    ("replies", "expected"),
    [({"metal": "55662788608"}, 55662788608), ({"wired_limit_mb": "57344"}, 56 * GIB), ({}, 48 * GIB)],
)
def test_a_macs_budget_is_metals_answer_or_the_raised_limit_or_the_usual_share(tree, replies, expected):
    (gpu,) = mac(tree, "Apple M4 Max", **replies).gpus
    assert (gpu.name, gpu.shared, gpu.memory_bytes, gpu.bandwidth_bytes_per_s) == (
        "Apple M4 Max",
        True,
        expected,
        546e9,
    )


def test_an_intel_mac_has_no_gpu_to_plan_for(tree):
    assert mac(tree, "Intel(R) Core(TM) i9-9980HK CPU @ 2.40GHz").gpus == ()


def test_a_query_that_fails_reads_as_nothing():
    assert output_of([sys.executable, "-S", "-c", "print(5); raise SystemExit(1)"]) == ""
    assert output_of(["/no/such/program"]) == ""
