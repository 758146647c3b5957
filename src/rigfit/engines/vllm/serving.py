"""The choices in a proposal that need no search: parsers, loader, speculation, and what the hardware requires."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rigfit.checkpoints import Checkpoint
from rigfit.engines.engine import Situation
from rigfit.engines.vllm.command import compact_json
from rigfit.engines.vllm.devices import STRIX_HALO_ENVIRONMENT, lacks_bfloat16, refuses_float16
from rigfit.engines.vllm.names import accepted
from rigfit.engines.vllm.settings import model_class
from rigfit.engines.vllm.versions import rules_of
from rigfit.errors import RigfitError
from rigfit.hardware import Gpu
from rigfit.wishes import Speculation

FAST_LOADERS = ("instanttensor", "fastsafetensors")  # each is both a package and a --load-format
_USUAL_SHARD_BYTES = 5e9

# By model type: the reasoning parser and the tool parser, as in vllm-project/recipes and the parsers' own docstrings.
_PARSERS = (
    (r"qwen3_5", "qwen3", "qwen3_coder"),
    (r"qwen3", "qwen3", "hermes"),
    (r"qwen2", None, "hermes"),
    (r"gpt_oss", "openai_gptoss", "openai"),
    (r"gemma4", "gemma4", "gemma4"),
    (r"bailingmoev3", "ling3", "ling3"),
    (r"glm4_moe_lite", "glm45", "glm47"),
    (r"glm4_moe", "glm45", "glm45"),
    (r"minimax_m2", "minimax_m2", "minimax_m2"),
    (r"seed_oss", "seed_oss", "seed_oss"),
    (r"nemotron_h", "nemotron_v3", "qwen3_coder"),
    (r"mi[sx]tral|ministral", None, "mistral"),
    (r"llama4", None, "llama4_pythonic"),
)
# A chat template shows how the model really writes a call, whatever family it was tuned from.
_TOOL_MARKS = (
    ("<function=", "qwen3_coder"),
    ("<|python_tag|>", "llama3_json"),
    ("Environment: ipython", "llama3_json"),
)
_DRAFT_METHODS = {"draft": "draft_model"}


@dataclass(frozen=True, slots=True)
class Choice:
    flags: Mapping[str, str]
    reason: str
    env: tuple[str, ...] = ()


def serving_choices(situation: Situation, speculation: Speculation | None) -> Iterator[Choice]:
    checkpoint, build = situation.checkpoint, situation.build
    if checkpoint.shape.encoder:
        return
    reasoning, tools = _parsers(checkpoint)
    if reasoning in accepted(build, "reasoning-parser"):
        yield Choice(
            {"--reasoning-parser": str(reasoning)}, f"The `{reasoning}` parser sets the model's reasoning apart."
        )
    if tools in accepted(build, "tool-parser"):
        flags = {"--enable-auto-tool-choice": "", "--tool-call-parser": str(tools)}
        yield Choice(flags, f"The `{tools}` parser reads the model's tool calls.")
    if rules_of(build.version).aligned_states or not any(layer.recurrent for layer in checkpoint.shape.layers):
        yield Choice({"--enable-prefix-caching": ""}, "Prefix caching spares a conversation from being read again.")
    if speculation is not None:
        yield from _speculation(speculation, situation)


def hardware_choices(gpus: Sequence[Gpu], situation: Situation) -> Iterator[Choice]:
    if old := next(filter(lacks_bfloat16, gpus), None):
        dtype, name = ("float32", "float32") if refuses_float16(situation.checkpoint) else ("half", "float16")
        yield Choice({"--dtype": dtype}, f"{old.name} has no bfloat16, so the model runs in {name}.")
    if any(gpu.gfx in ("gfx1150", "gfx1151") for gpu in gpus):
        reason = "On this Radeon, AITER's kernels and HIP graphs are off, and known hangs in loading are worked around."
        yield Choice({"--enforce-eager": ""}, reason, STRIX_HALO_ENVIRONMENT)
    if loader := _fast_loader(gpus, situation):
        yield Choice({"--load-format": loader}, f"{loader} is installed, and loads the weights faster.")


def _fast_loader(gpus: Sequence[Gpu], situation: Situation) -> str | None:
    """fastsafetensors copies a whole file to each card, beside the weights (model_loader/weight_utils.py)."""
    if not gpus or any(gpu.vendor != "nvidia" or gpu.shared for gpu in gpus):
        return None
    build, weights_bytes = situation.build, situation.checkpoint.weights.total_bytes
    room_bytes = min(gpu.memory_bytes - gpu.held_bytes for gpu in gpus) - weights_bytes / len(gpus)
    possible = build.packages & accepted(build, "loader")
    if room_bytes < min(weights_bytes, _USUAL_SHARD_BYTES):
        possible -= {"fastsafetensors"}
    return next((name for name in FAST_LOADERS if name in possible), None)


def _parsers(checkpoint: Checkpoint) -> tuple[str | None, str | None]:
    """Ling 3 shares its model type with an older design, so the class name is matched too."""
    names = (checkpoint.architecture, model_class(checkpoint).lower())
    family = (row[1:] for row in _PARSERS if any(re.match(row[0], name) for name in names))
    reasoning, tools = next(family, (None, None))
    template = checkpoint.chat_template
    if template is None:
        return reasoning, tools
    if reasoning in (None, "qwen3") and "enable_thinking" not in template:  # it always thinks, or it never does
        reasoning = "deepseek_r1" if "<think>" in template.rpartition("add_generation_prompt")[2] else None
    marked = next((parser for mark, parser in _TOOL_MARKS if mark in template), None)
    if tools in (None, "hermes"):
        tools = marked or ("hermes" if "<tool_call>" in template else None)
    return reasoning, tools


def _speculation(wish: Speculation, situation: Situation) -> Iterator[Choice]:
    checkpoint, draft = situation.checkpoint, situation.draft
    method = _automatic_method(situation) if wish.method == "auto" else wish.method
    if method is None:
        yield Choice({}, "Speculation is off: there is no draft, and n-gram drafts slow a mixture of experts down.")
        return
    if method not in rules_of(situation.build.version).speculation:
        known = ", ".join(sorted(rules_of(situation.build.version).speculation))
        raise RigfitError(f"vLLM {situation.build.version} has no `{method}` speculation.", f"It has {known}.")
    if draft is None and method != "ngram" and not (method == "mtp" and checkpoint.shape.mtp_layers):
        lacking = "MTP layers, and this checkpoint has none" if method == "mtp" else "a draft model"
        raise RigfitError(f"`{method}` speculation needs {lacking}.", "Name one with `draft:`, or use `method: ngram`.")
    tokens = wish.tokens or _automatic_tokens(method, situation)
    config: dict[str, object] = {"method": _DRAFT_METHODS.get(method, method), "num_speculative_tokens": tokens}
    if draft is not None and method != "ngram":
        config["model"] = draft.path or draft.reference
    yield Choice({"--speculative-config": compact_json(config)}, f"Speculation drafts {tokens} tokens with {method}.")


def _automatic_method(situation: Situation) -> str | None:
    shape, draft = situation.checkpoint.shape, situation.draft
    if draft is not None:
        return draft.draft.method if draft.draft else "draft"
    return "mtp" if shape.mtp_layers else None if shape.experts else "ngram"


def _automatic_tokens(method: str, situation: Situation) -> int:
    """Each drafted token may wake other experts, so a mixture of them gets short drafts."""
    shape, role = situation.checkpoint.shape, situation.draft.draft if situation.draft else None
    if method == "mtp" and len(shape.mtp_layers) > 1:
        return len(shape.mtp_layers)  # more must be a multiple of their number
    if role and role.block_size:
        return max(1, min(role.block_size - 1, 3 if shape.experts else 7))
    return 2 if shape.experts else 3
