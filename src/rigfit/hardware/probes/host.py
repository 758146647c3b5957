"""What does not change while rigfit runs: the operating system and the CPU."""

import os
import platform
import re
from pathlib import Path

from rigfit.hardware.probes.cgroups import cpu_limit
from rigfit.hardware.probes.sysfs import read_text


def system_name_and_version(root: Path) -> tuple[str, str]:
    release = dict(re.findall(r"""^(\w+)=["']?(.*?)["']?$""", read_text(root / "etc/os-release"), re.MULTILINE))
    if "NAME" in release:
        return release["NAME"].removesuffix(" GNU/Linux"), release.get("VERSION_ID", "")
    return ("macOS", version) if (version := platform.mac_ver()[0]) else (platform.system(), "")


def under_wsl(root: Path) -> bool:
    return "microsoft" in read_text(root / "proc/sys/kernel/osrelease").lower()


def cpu_field(root: Path, name: str) -> str:
    match = re.search(rf"^{name}\s*: *(.+)$", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return " ".join(match[1].split()) if match else ""


def usable_cores(root: Path) -> int | None:
    """Physical cores that this process may run on, within any CPU quota."""
    allowed = getattr(os, "sched_getaffinity", lambda pid: ())(0)
    topology = (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in allowed)
    cores = len(set(filter(None, map(read_text, topology)))) or len(allowed) or os.cpu_count()
    return min(filter(None, (cores, cpu_limit(root))), default=None)
