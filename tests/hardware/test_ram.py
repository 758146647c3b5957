import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from rigfit.hardware import hardware_snapshot, probe, process_use, sample_host
from rigfit.hardware.probes import ram
from rigfit.hardware.telemetry import CpuMeter
from rigfit.memory import GIB, MIB

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_our_anonymous_locked_and_shared_memory_is_not_held_but_mapped_files_were_never_counted(tree):
    tree.meminfo(64 * GIB, 44 * GIB)
    tree.process(98, "worker", anon=4 * GIB, file=30 * GIB, shmem=2 * GIB)
    tree.process(99, "worker", anon=4 * GIB, file=6 * GIB, shmem=2 * GIB, locked=6 * GIB)
    prober = tree.prober()
    assert prober.probe().ram.held_bytes == 20 * GIB
    assert prober.probe([98, 99, 12345]).ram.held_bytes == 4 * GIB


def test_the_tightest_cgroup_v2_ancestor_limits_ram_and_cores(tree):
    tree.write("proc/self/cgroup", "0::/user.slice/rigfit.service\n")
    tree.write("sys/fs/cgroup/user.slice/rigfit.service/memory.max", "max\n")
    tree.write("sys/fs/cgroup/user.slice/memory.max", 8 * GIB)
    tree.write("sys/fs/cgroup/user.slice/memory.current", 7 * GIB)
    tree.write("sys/fs/cgroup/user.slice/memory.stat", f"anon {3 * GIB}\ninactive_file {3 * GIB}\nactive_file {GIB}\n")
    tree.write("sys/fs/cgroup/user.slice/cpu.max", "50000 100000\n")
    tree.process(99, "llama-server", anon=2 * GIB)
    machine = tree.prober().probe([99])
    assert (machine.ram.total_bytes, machine.ram.held_bytes, machine.cpu_cores) == (8 * GIB, GIB, 1)


def test_a_cgroup_v1_container_finds_its_limit_at_the_top_of_the_mount(tree):
    tree.write("proc/self/cgroup", "4:memory:/docker/0123abcd\n2:cpu,cpuacct:/docker/0123abcd\n")
    tree.write("sys/fs/cgroup/memory/memory.limit_in_bytes", 4 * GIB)
    tree.write("sys/fs/cgroup/memory/memory.usage_in_bytes", 3 * GIB)
    tree.write("sys/fs/cgroup/memory/memory.stat", f"inactive_file 0\ntotal_inactive_file {2 * GIB}\n")
    tree.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n")
    pool = tree.prober().probe().ram
    assert (pool.total_bytes, pool.held_bytes) == (4 * GIB, GIB)
    tree.write("sys/fs/cgroup/memory/memory.limit_in_bytes", 9223372036854771712)
    assert tree.prober().probe().ram.total_bytes == 64 * GIB


def test_a_full_host_limits_a_roomy_cgroup(tree):
    tree.meminfo(64 * GIB, 5 * GIB)
    tree.write("proc/self/cgroup", "0::/\n")
    tree.write("sys/fs/cgroup/memory.max", 32 * GIB)
    pool = tree.prober().probe().ram
    assert (pool.total_bytes, pool.capacity_bytes) == (32 * GIB, 5 * GIB)


def test_the_zfs_cache_counts_as_free(tree):
    tree.meminfo(64 * GIB, 30 * GIB)
    tree.write("proc/spl/kstat/zfs/arcstats", f"name type data\nc_min 4 {2 * GIB}\nsize 4 {32 * GIB}\n")
    assert tree.prober().probe().ram.held_bytes == 4 * GIB


def test_without_proc_psutil_answers(tmp_path):
    assert ram.machine_ram(tmp_path).limit_bytes == psutil.virtual_memory().total
    assert ram.resident_bytes(tmp_path, [os.getpid(), 2**22 + 1]) > 10 * MIB


_ENGINE = """
import mmap, os, sys
weights = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, prot=mmap.PROT_READ)
cache = b"x" * (32 << 20)
worker = sys.argv[2] == "fork" and os.fork()
sum(weights[::4096])
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.read()
if worker:
    os.wait()
"""


@contextmanager
def engine(tmp_path, mode):
    """Real processes that map 64 MiB of weights and fill 32 MiB of their own."""
    (tmp_path / "weights").write_bytes(bytes(64 * MIB))
    argv = [sys.executable, "-S", "-c", _ENGINE, tmp_path / "weights", mode]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield [int(child.stdout.readline()) for _ in range(2 if mode == "fork" else 1)]


@linux_only
@pytest.mark.parametrize("mode", ["alone", "fork"])
def test_real_processes_count_mapped_weights_and_shared_pages_once(tmp_path, mode):
    with engine(tmp_path, mode) as pids:
        assert 96 * MIB <= process_use(pids)["ram"] <= 112 * MIB
    assert process_use(pids) == {"ram": 0}


def test_cpu_use_is_measured_between_samples():
    meter = CpuMeter()
    assert meter.percent_per_core([{"user": 10, "idle": 90}]) == [10]
    assert meter.percent_per_core([{"user": 13, "guest": 3, "idle": 90, "iowait": 1}]) == [75]
    assert meter.percent_per_core([{"user": 13, "guest": 3, "idle": 90, "iowait": 1}]) == [0]


def test_this_machine_can_be_probed_and_sampled():
    machine = probe([os.getpid()])
    assert 0 < machine.ram.capacity_bytes <= machine.ram.total_bytes <= psutil.virtual_memory().total
    assert machine.cpu_cores >= 1
    sample = sample_host()
    assert len(sample["cpu_util_per_core"]) == os.cpu_count()
    assert 0 < sample["mem_used_mb"] < sample["mem_total_mb"]
    assert {"timestamp", "mem_free_mb", "swap_total_mb", "swap_used_mb", "load_avg_15", "net_io"} < set(sample)
    assert hardware_snapshot()["memory"] == {"capacity_bytes": machine.ram.total_bytes}
