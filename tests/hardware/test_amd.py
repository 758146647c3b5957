from dataclasses import replace

from rigfit.hardware import as_description, describe, sample_gpus, visible_gpus
from rigfit.memory import GIB, MIB, Holder

APU, CARD = "0000:c5:00.0", "0000:03:00.0"


def strix_halo(tree, vram, gtt, ram, target=110501, **used):
    tree.meminfo(ram, ram - 2 * GIB)
    return tree.amdgpu(APU, 0x1586, target, vram, gtt, **used)


def test_a_small_carve_out_with_a_large_gtt_is_one_pool_with_the_host(tree):
    strix_halo(tree, 512 * MIB, 103079215104, 125 * GIB)
    machine = tree.prober().probe()
    (gpu,) = machine.gpus
    assert (gpu.name, gpu.gfx, gpu.architecture) == ("Radeon 8060S", "gfx1151", "rdna3.5")
    assert (gpu.memory_bytes, gpu.shared, gpu.integrated) == (96 * GIB, True, True)
    assert [pool.name for pool in machine.pools] == ["ram"]
    assert machine.ram_bandwidth_bytes_per_s == 256e9


def test_a_large_carve_out_is_a_pool_of_its_own(tree):
    strix_halo(tree, 96 * GIB, 15860 * MIB, 31 * GIB)
    machine = tree.prober().probe()
    assert [(pool.name, pool.total_bytes) for pool in machine.pools] == [("gpu0", 96 * GIB), ("ram", 31 * GIB)]
    assert machine.gpus[0].integrated
    assert describe(as_description(machine)) == replace(machine, probed=False)


def test_gtt_is_capped_by_the_ram_and_by_ttms_limit(tree):
    strix_halo(tree, 512 * MIB, 128 * GIB, 125 * GIB)
    assert tree.prober().probe().gpus[0].memory_bytes == 125 * GIB
    tree.write("sys/module/ttm/parameters/pages_limit", 25165824)
    assert tree.prober().probe().gpus[0].memory_bytes == 96 * GIB


def test_an_apu_is_known_without_kfd(tree):
    strix_halo(tree, 512 * MIB, 62 * GIB, 125 * GIB, target=None)
    (tree.root / "dev/kfd").unlink()
    machine = tree.prober().probe()
    assert (machine.gpus[0].gfx, machine.gpus[0].shared) == ("gfx1151", True)
    assert "/dev/kfd" in machine.assumptions[0]


def test_our_gtt_is_taken_out_of_both_the_cap_and_the_ram(tree):
    strix_halo(tree, 512 * MIB, 96 * GIB, 125 * GIB, gtt_used=71 * GIB)
    tree.meminfo(125 * GIB, 50 * GIB)
    tree.process(99, "llama-server", anon=GIB)
    lines = f"drm-total-gtt:\t{70 * 1024} MiB\ndrm-resident-gtt:\t{70 * 1024} MiB\ndrm-memory-gtt:\t{70 * MIB} KiB\n"
    for descriptor in (4, 7):
        tree.drm_client(99, descriptor, APU, 130, lines)
    prober = tree.prober()
    machine = prober.probe([99])
    assert (machine.gpus[0].held_bytes, machine.ram.held_bytes) == (GIB, 4 * GIB)
    assert prober.process_use([99]) == {"gpu0": 70 * GIB, "ram": 71 * GIB}


def test_a_cards_users_come_from_fdinfo_and_kfd(tree):
    folder = tree.amdgpu(CARD, 0x744C, 110000, 24560 * MIB, 32 * GIB, vram_used=19 * GIB, revision="0xc8")
    tree.write("usr/share/libdrm/amdgpu.ids", "744C,\tCC,\tAMD Radeon RX 7900 XT\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n")
    tree.write(f"{folder}/drm/card1/card1-DP-1/enabled", "enabled\n")
    for pid, name in ((1, "systemd"), (20, "gnome-shell")):
        tree.process(pid, name)
        tree.drm_client(pid, 9, CARD, 17, "drm-memory-vram:\t524288 KiB\ndrm-memory-cpu: \t0 KiB\n")
    prober = tree.prober()
    prober.probe()
    tree.process(99, "vllm")
    tree.drm_client(99, 3, CARD, 40, "drm-memory-vram:\t12 KiB\ndrm-memory-gtt:\t2048 KiB\n")
    tree.write("sys/class/kfd/kfd/proc/99/vram_4001", 18 * GIB)
    (gpu,) = prober.probe([99]).gpus
    assert (gpu.name, gpu.uuid, gpu.drives_display) == ("Radeon RX 7900 XTX", "GPU-000000000000ab01", True)
    assert (gpu.held_bytes, gpu.holders) == (GIB, (Holder("gnome-shell", 512 * MIB, 20),))
    assert prober.process_use([99]) == {"gpu0": 18 * GIB, "ram": 2 * MIB}


def test_a_card_is_named_from_its_target_and_size_only_when_that_is_unambiguous(tree):
    tree.amdgpu(CARD, 0x7551, 120001, 32624 * MIB, 32 * GIB)
    tree.amdgpu("0000:04:00.0", 0x7550, 120001, 16304 * MIB, 32 * GIB)
    tree.amdgpu("0000:05:00.0", 0x740F, 90010, 65520 * MIB, 32 * GIB)
    assert [(gpu.name, gpu.catalogued, gpu.gfx, gpu.architecture) for gpu in tree.prober().probe().gpus] == [
        ("Radeon AI PRO R9700", True, "gfx1201", "rdna4"),
        ("AMD gfx1201", False, "gfx1201", "rdna4"),
        ("Instinct MI210", True, "gfx90a", "cdna2"),
    ]


def test_a_desktop_cpus_graphics_are_left_out_but_still_counted_by_hip(tree):
    tree.amdgpu("0000:02:00.0", 0x164E, 100306, 512 * MIB, 32 * GIB)
    tree.amdgpu(CARD, 0x744C, 110000, 24560 * MIB, 32 * GIB)
    machine = describe(as_description(tree.prober().probe()))
    assert [gpu.gfx for gpu in machine.gpus] == ["gfx1100"]
    assert visible_gpus(machine, {"HIP_VISIBLE_DEVICES": "1"}) == machine.gpus
    assert visible_gpus(machine, {"HIP_VISIBLE_DEVICES": "0"}) == ()


def test_the_slot_decides_the_pcie_rate(tree):
    tree.write("sys/devices/pci0000:00/0000:00:01.1/max_link_speed", "8.0 GT/s PCIe\n")
    tree.write("sys/devices/pci0000:00/0000:00:01.1/max_link_width", "4\n")
    link = {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16}
    tree.amdgpu(CARD, 0x744C, 110000, 24560 * MIB, 32 * GIB, behind="0000:00:01.1", **link)
    assert tree.prober().probe().gpus[0].pcie_bytes_per_s == 3e9


def test_sensors_are_converted_and_a_sleeping_card_is_not_woken(tree):
    folder = tree.amdgpu(CARD, 0x744C, 110000, 24560 * MIB, 32 * GIB, gpu_busy_percent=42)
    for name, value in {"temp1_input": 55000, "temp3_input": 70000, "power1_input": 250_000_000, "pwm1": 51}.items():
        tree.write(f"{folder}/hwmon/hwmon3/{name}", value)
    prober = tree.prober()
    names = ("temp_c", "vram_temp_c", "power_draw_w", "fan_speed_pct", "gpu_util_pct")
    assert [sample_gpus(prober)[0][name] for name in names] == [55, 70, 250, 20, 42]
    tree.write(f"{folder}/power/runtime_status", "suspended\n")
    assert sample_gpus(prober)[0]["temp_c"] == 0


def test_garbled_files_cost_only_that_card(tree):
    tree.amdgpu(CARD, 0x744C, 110000, "N/A", "")
    machine = tree.prober().probe()
    assert machine.gpus == ()
    assert CARD in machine.assumptions[0]
