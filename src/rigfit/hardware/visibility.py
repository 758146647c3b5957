"""Which GPUs a process sees, and in what order, given its environment.

The rules are those of the CUDA programming guide ("CUDA Environment Variables"), ROCm's "GPU isolation techniques"
and the Level Zero specification ("Affinity Mask").
"""

import re
from collections.abc import Mapping, Sequence

from rigfit.hardware.machine import Gpu, Machine


def visible_gpus(machine: Machine, env: Mapping[str, str]) -> tuple[Gpu, ...]:
    """Each vendor's GPUs in the order that its runtime numbers them. A GPU of unknown make follows CUDA's rules."""

    def made_by(*vendors: str) -> list[Gpu]:
        return [gpu for gpu in machine.gpus if gpu.vendor in vendors]

    return (
        *_cuda(made_by("nvidia", "unknown"), env),
        *_rocm(made_by("amd"), env),
        *_level_zero(made_by("intel"), env),
        *made_by("apple"),
    )


def _cuda(gpus: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    if env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA's measure of "fastest" is not published. Bandwidth stands in for it; equal cards stay in PCI order.
        gpus = sorted(gpus, key=lambda gpu: (gpu.bandwidth_bytes_per_s or 0, gpu.capability or (0, 0)), reverse=True)
    chosen = _listed(gpus, env.get("CUDA_VISIBLE_DEVICES"))
    return chosen if len(set(chosen)) == len(chosen) else []  # CUDA fails to start when a device is named twice


def _rocm(gpus: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """HIP counts within what the ROCr runtime beneath it lets through."""
    gpus = list(dict.fromkeys(_listed(gpus, env.get("ROCR_VISIBLE_DEVICES"))))
    return list(dict.fromkeys(_listed(gpus, env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")))))


def _level_zero(gpus: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """These two filter, but do not reorder."""
    if mask := env.get("ZE_AFFINITY_MASK"):
        allowed = {entry.strip().partition(".")[0] for entry in mask.split(",")}
        gpus = [gpu for index, gpu in enumerate(gpus) if str(index) in allowed]
    lists = re.findall(r"(?:^|;)level_zero:([\d,]+)", env.get("ONEAPI_DEVICE_SELECTOR", ""))
    return [gpu for index, gpu in enumerate(gpus) if not lists or str(index) in ",".join(lists).split(",")]


def _listed(gpus: list[Gpu], listing: str | None) -> list[Gpu]:
    """The GPUs that a list of indices or UUIDs names, up to its first invalid entry."""
    if listing is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in listing.split(","):
        gpu = _named(gpus, entry.strip(), chosen)
        if gpu is None:
            break
        chosen.append(gpu)
    return chosen


def _named(gpus: Sequence[Gpu], entry: str, chosen: Sequence[Gpu]) -> Gpu | None:
    if re.fullmatch(r"\d{1,9}", entry, re.ASCII):
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    if not entry.startswith("GPU-"):
        return None
    if not any(gpu.uuid for gpu in gpus):  # a description seldom gives UUIDs, so each stands for the next card
        return next((gpu for gpu in gpus if gpu not in chosen), None)
    matches = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None
