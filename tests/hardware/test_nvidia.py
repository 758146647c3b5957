from dataclasses import replace

import pynvml
import pytest

from rigfit.hardware import as_description, describe, sample_gpus
from rigfit.memory import GIB, MIB, Holder
from tests.hardware.rigs import NOT_AVAILABLE, NvidiaCard


def test_an_idle_card_has_cudas_total_and_nothing_held(nvidia):
    machine = nvidia(NvidiaCard()).probe()
    (gpu,) = machine.gpus
    assert (gpu.pool, gpu.name, gpu.memory_bytes, gpu.held_bytes) == ("gpu0", "RTX 3090", 24125 * MIB, 0)
    assert (gpu.capability, gpu.architecture, gpu.driver) == ((8, 6), "ampere", "580.95.05")
    assert (gpu.bandwidth_bytes_per_s, gpu.pcie_bytes_per_s) == (936e9, 23.9e9)
    assert gpu.uuid.startswith("GPU-01")
    assert (machine.os, machine.probed, machine.assumptions) == ("Ubuntu 24.04", True, ())


def test_an_old_drivers_reserve_is_not_taken_for_another_program(nvidia):
    (gpu,) = nvidia(NvidiaCard(), without=["nvmlDeviceGetMemoryInfo_v2"]).probe().gpus
    assert gpu.memory_bytes == pytest.approx(24125 * MIB, abs=MIB)
    assert gpu.held_bytes < MIB


def test_a_desktop_is_named_and_our_engine_is_left_out(tree, nvidia):
    tree.process(10, "kwin_wayland")
    tree.process(11, "firefox")
    card = NvidiaCard(used=20 * GIB + 2741 * MIB, display=1)
    card.compute = [(99, 20 * GIB), (10, 2000 * MIB)]
    card.graphics = [(11, 700 * MIB), (10, 2000 * MIB)]
    prober = nvidia(card)
    (gpu,) = prober.probe([99]).gpus
    assert (gpu.held_bytes, gpu.drives_display) == (2741 * MIB, True)
    assert gpu.holders == (Holder("kwin_wayland", 2000 * MIB, 10), Holder("firefox", 700 * MIB, 11))
    assert prober.process_use([99]) == {"gpu0": 20 * GIB, "ram": 0}


def test_each_probe_is_fresh_but_nvml_starts_once(nvidia):
    card = NvidiaCard()
    prober = nvidia(card)
    assert prober.probe().gpus[0].held_bytes == 0
    card.used = GIB
    assert prober.probe().gpus[0].held_bytes == GIB
    assert pynvml.nvmlLib.starts == 1


def test_a_card_on_a_riser_has_the_risers_speed(nvidia):
    assert nvidia(NvidiaCard(lanes=4)).probe().gpus[0].pcie_bytes_per_s == 6e9


def test_a_card_newer_than_the_catalogue_keeps_what_the_driver_says(nvidia):
    (gpu,) = nvidia(NvidiaCard(name="NVIDIA GeForce RTX 5080 SUPER", capability=(12, 0))).probe().gpus
    assert (gpu.name, gpu.catalogued, gpu.architecture) == ("NVIDIA GeForce RTX 5080 SUPER", False, "blackwell")
    assert gpu.bandwidth_bytes_per_s is None


def test_gb10_is_one_pool_with_the_host_and_uses_per_process_figures(tree, nvidia):
    total = 127600748 * 1024
    tree.meminfo(total, total - 75 * GIB)
    tree.process(99, "vllm", anon=2 * GIB)
    prober = nvidia(NvidiaCard("NVIDIA GB10", total=None, capability=(12, 1), compute=[(99, 70 * GIB)]))
    machine = prober.probe([99])
    assert [pool.name for pool in machine.pools] == ["ram"]
    assert machine.gpus[0].memory_bytes == machine.ram.total_bytes == total // MIB * MIB
    assert (machine.ram.held_bytes, machine.gpus[0].held_bytes) == (3 * GIB, 0)
    assert prober.process_use([99]) == {"gpu0": 70 * GIB, "ram": 72 * GIB}


def test_a_jetson_is_found_without_nvml_and_our_use_is_not_taken_for_others(tree):
    tree.write("proc/device-tree/compatible", "nvidia,p3737-0000+p3701-0005\0nvidia,p3701-0005\0nvidia,tegra234\0")
    tree.write("proc/device-tree/model", "NVIDIA Jetson AGX Orin Developer Kit\0")
    prober = tree.prober()
    (gpu,) = prober.probe().gpus
    assert (gpu.name, gpu.shared, gpu.capability, gpu.memory_bytes) == ("Jetson AGX Orin", True, (8, 7), 64 * GIB)
    tree.meminfo(64 * GIB, 20 * GIB)
    assert prober.probe([99]).ram.held_bytes == 4 * GIB


@pytest.mark.parametrize("place", ["wsl", "container"])
def test_where_the_driver_cannot_attribute_memory_new_use_counts_as_ours(tree, nvidia, place):
    card = NvidiaCard(used=GIB)
    if place == "container":
        tree.link("proc/self/ns/pid", "pid:[4026532781]")
    prober = nvidia(card)
    assert prober.probe().gpus[0].held_bytes == GIB
    card.used = 21 * GIB
    card.compute = [(99, NOT_AVAILABLE)] if place == "wsl" else [(123456, 20 * GIB)]
    machine = prober.probe([99])
    assert machine.gpus[0].held_bytes == GIB
    assert "cannot say who holds the memory of gpu0" in machine.assumptions[0]


def test_a_card_that_fell_off_the_bus_is_left_out_and_the_others_keep_their_index(nvidia):
    machine = nvidia(NvidiaCard(lost=True), NvidiaCard(bus=2)).probe()
    assert [gpu.index for gpu in machine.gpus] == [1]
    assert "card 0 is left out" in machine.assumptions[0]


def test_a_driver_that_does_not_start_is_explained_and_tried_again(nvidia):
    prober = nvidia(NvidiaCard(), start_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    machine = prober.probe()
    assert machine.gpus == ()
    assert "version mismatch" in machine.assumptions[0]
    pynvml.nvmlLib.start_error = 0
    assert len(prober.probe().gpus) == 1


def test_a_card_without_a_driver_is_mentioned(tree):
    tree.pci("0000:01:00.0", 0x10DE, 0x2204, "nouveau")
    assert "Install NVIDIA's driver" in tree.prober().probe().assumptions[0]


def test_mig_is_mentioned(nvidia):
    assert "MIG" in nvidia(NvidiaCard("NVIDIA A100-SXM4-40GB", mig=1)).probe().assumptions[0]


def test_a_probe_survives_a_surprise_from_the_bindings(nvidia, monkeypatch):
    prober = nvidia(NvidiaCard())
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: b"\xf8".decode())
    machine = prober.probe()
    assert (machine.gpus, machine.ram.total_bytes) == ((), 64 * GIB)
    assert "UnicodeDecodeError" in machine.assumptions[0]


def test_vendors_are_pooled_in_pci_order_and_the_description_reads_back(tree, nvidia):
    tree.amdgpu("0000:05:00.0", 0x744C, 110000, 24560 * MIB, 32 * GIB, vram_used=27_123_456)
    tree.process(10, "Xorg")
    desktop = NvidiaCard(bus=1, used=300 * MIB, display=1, graphics=[(10, 290 * MIB)])
    machine = nvidia(desktop, NvidiaCard("NVIDIA Future", bus=0x41, lanes=8)).probe()
    assert [(gpu.pool, gpu.vendor, gpu.index) for gpu in machine.gpus] == [
        ("gpu0", "nvidia", 0),
        ("gpu1", "amd", 0),
        ("gpu2", "nvidia", 1),
    ]
    assert describe(as_description(machine)) == replace(machine, probed=False)


def test_samples_have_llama_swaps_fields_and_missing_sensors_read_zero(nvidia):
    (sample,) = sample_gpus(nvidia(NvidiaCard(used=12 * GIB)))
    assert sample.pop("timestamp").endswith("Z")
    assert sample.pop("uuid").startswith("GPU-")
    assert sample == {
        **{"id": 0, "name": "RTX 3090", "mem_total_mb": 24125, "mem_used_mb": 12288, "mem_util_pct": 50.9},
        **{"temp_c": 61, "vram_temp_c": 0, "gpu_util_pct": 97, "fan_speed_pct": 0, "power_draw_w": 312.5},
    }
