"""Models without weights. A file's data is a hole, so a 350 GiB model takes a few megabytes of disk."""

from tests.support.checkpoints.configs import CONFIGS, QUANTIZATIONS, compressed_tensors
from tests.support.checkpoints.files import gguf_string, gguf_value, write_gguf, write_safetensors
from tests.support.checkpoints.folders import config_folder, llama_tensors
from tests.support.checkpoints.ggufs import (
    deepseek2_gguf,
    dflash_gguf,
    gemma3_gguf,
    llama_gguf,
    projector_gguf,
    qwen3moe_gguf,
    qwen35moe_gguf,
    tiny_gguf,
)

__all__ = [
    "CONFIGS",
    "QUANTIZATIONS",
    "compressed_tensors",
    "config_folder",
    "deepseek2_gguf",
    "dflash_gguf",
    "gemma3_gguf",
    "gguf_string",
    "gguf_value",
    "llama_gguf",
    "llama_tensors",
    "projector_gguf",
    "qwen3moe_gguf",
    "qwen35moe_gguf",
    "tiny_gguf",
    "write_gguf",
    "write_safetensors",
]
