"""Checkpoint folders: config.json, with an index or weightless safetensors if asked."""

import copy
import json
from pathlib import Path

from tests.support.checkpoints.configs import CONFIGS
from tests.support.checkpoints.files import write_safetensors


def config_folder(folder, model, *, total_size=None, quantization_config=None, tensors=None, shards=1, **changes):
    """`model` is a name in CONFIGS, or a config. `changes` go to the text model's settings."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(CONFIGS[model] if isinstance(model, str) else model)
    config.get("text_config", config).update(changes)
    if quantization_config:
        config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))
    weight_map = {}
    for number in range(shards if tensors else 0):
        name = f"model-{number + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        own = dict(list(tensors.items())[number::shards])
        write_safetensors(folder / name, own)
        weight_map |= dict.fromkeys(own, name)
    if total_size or shards > 1:
        index = {"metadata": {"total_size": int(total_size or 0)}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def llama_tensors(config, dtype="BF16"):
    """The tensor table of a Llama checkpoint with this config."""
    hidden, width, rows = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {"self_attn.q_proj": (hidden, hidden), "self_attn.o_proj": (hidden, hidden)}
    block |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    block |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
    block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {"model.embed_tokens": (rows, hidden), "model.norm": (hidden,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head": (rows, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": (dtype, *shape) for name, shape in shapes.items()}
