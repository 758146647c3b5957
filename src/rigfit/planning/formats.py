"""How each kind of hardware runs each weight format.

The table is a reading of the kernel lists and capability gates in vLLM 0.33.0 (model_executor/kernels/linear,
layers/quantization, layers/fused_moe) and in llama.cpp f5e6915c2 (ggml/src). No cell was measured on a GPU.
Volta is unknown because vLLM's guide asked for capability 7.0 at release 0.11, and asks for 7.5 at 0.21.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from rigfit.hardware import Gpu

Support = Literal["native", "weight-only", "emulated", "unsupported", "unknown"]

SUPPORT_MEANINGS: Mapping[Support, str] = {
    "native": "the hardware multiplies in that format",
    "weight-only": "a kernel unpacks it to 16 bits, so it saves memory and speeds up decoding, but not prompt reading",
    "unknown": "nothing is known of this pairing",
    "emulated": "it runs on a generic, slow path",
    "unsupported": "the engine has no kernel for it",
}
"""From best to worst."""

FAMILIES = (
    *("pascal", "volta", "turing", "ampere", "ada", "hopper", "blackwell"),
    *("rdna3", "rdna4", "cdna2", "cdna3", "cdna4", "apple", "cpu"),
)

_CELLS: Mapping[str, Support] = {"N": "native", "W": "weight-only", "E": "emulated", "-": "unsupported", "?": "unknown"}

# fmt: off
_ROWS = {
    #                            Pas Vol Tur Amp Ada Hop Bla RD3 RD4 CD2 CD3 CD4 App CPU
    ("vllm", "f32"):            "-   ?   N   N   N   N   N   N   N   N   N   N   ?   N",
    ("vllm", "f16"):            "-   ?   N   N   N   N   N   N   N   N   N   N   ?   N",
    ("vllm", "bf16"):           "-   ?   N   N   N   N   N   N   N   N   N   N   ?   N",  # as FP16 before Ampere
    ("vllm", "fp8"):            "-   -   W   W   N   N   N   E   N   E   N   N   ?   W",
    ("vllm", "fp8-block"):      "-   -   W   W   W   N   N   E   E   E   N   N   ?   W",  # Ada tries Marlin first
    ("vllm", "int8"):           "-   -   N   N   N   N   ?   E   E   N   N   N   ?   N",
    ("vllm", "w8a16"):          "-   ?   W   W   W   W   W   W   W   W   W   W   ?   W",
    ("vllm", "int4"):           "-   ?   W   W   W   W   W   W   W   W   W   W   ?   W",
    ("vllm", "w4a8"):           "-   -   -   ?   ?   N   ?   ?   ?   ?   ?   ?   ?   ?",
    ("vllm", "nvfp4"):          "-   -   W   W   W   W   N   E   E   E   E   E   ?   -",
    ("vllm", "mxfp4"):          "-   -   -   W   W   W   N   E   E   E   E   N   ?   W",
    ("llama.cpp", "gguf"):      "W   W   W   W   W   W   W   W   W   W   W   W   W   W",
    ("llama.cpp", "gguf-mxfp4"):"W   W   W   W   W   W   N   W   W   W   W   W   W   W",
    ("llama.cpp", "gguf-nvfp4"):"W   W   W   W   W   W   N   W   W   W   W   W   -   W",
}
# fmt: on

FORMAT_TABLE: Mapping[tuple[str, str], Mapping[str, Support]] = {
    row: dict(zip(FAMILIES, (_CELLS[cell] for cell in cells.split()), strict=True)) for row, cells in _ROWS.items()
}
"""By engine and `Quantization.format`, then by family."""


def family_of(gpu: Gpu | None) -> str | None:
    """The table's column for a GPU, or for the CPU when there is none."""
    if gpu is None:
        return "cpu"
    if gpu.vendor == "apple":
        return "apple"
    architecture = {"cdna": "cdna2", "cdna1": "cdna2"}.get(gpu.architecture or "", gpu.architecture or "")
    return next((family for family in FAMILIES if architecture.startswith(family)), None)


def format_support(engine: str, format: str, gpus: Sequence[Gpu]) -> Support:
    """The worst of what these GPUs offer, since a model runs at the pace of its slowest part."""
    row = FORMAT_TABLE.get((engine, format), {})
    each = [row.get(family_of(gpu) or "", "unknown") for gpu in gpus] or [row.get("cpu", "unknown")]
    return max(each, key=list(SUPPORT_MEANINGS).index)


def native_families(engine: str, format: str) -> tuple[str, ...]:
    """Empty for a format that is weight-only by design."""
    return tuple(family for family, support in FORMAT_TABLE.get((engine, format), {}).items() if support == "native")
