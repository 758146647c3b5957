"""Models without weights: GGUFs that the real llama.cpp accepts, config.json folders, and safetensors headers.

A file's data is a hole, so a 350 GiB model takes a few megabytes of disk. Default dimensions are those of the named
public models. The GGUFs use one type throughout with a Q6_K head, so their sizes are near the published files' sizes.
"""

import copy
import json
import math
import struct
from functools import cache
from pathlib import Path

from rigfit.checkpoints.gguf_types import TENSOR_TYPES

_TYPES = {kind.name: (number, kind) for number, kind in TENSOR_TYPES.items()}
_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "Q4_K": 15, "Q5_K": 17, "Q6_K": 18, "IQ4_XS": 30}
_SCALARS = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}
_ELEMENT_BYTES = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "U8": 1, "I8": 1}


def gguf_string(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def gguf_value(value):
    """A value with its type in front. Bytes are taken to be encoded already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", 8) + gguf_string(value)
    if not isinstance(value, list):
        number, layout = _SCALARS[type(value)]
        return struct.pack(f"<I{layout}", number, value)
    if value and isinstance(value[0], str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(gguf_string, value))
    number, layout = (5, "i") if not value or type(value[0]) is int else _SCALARS[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{layout}", 9, number, len(value), *value)


def write_gguf(path, metadata, tensors):
    """`tensors` maps each full name to (type, *dims), the row length first."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    parts += [gguf_string(key) + gguf_value(value) for key, value in metadata.items()]
    data_bytes = 0
    for name, (type_name, *dims) in tensors.items():
        number, kind = _TYPES[type_name]
        parts.append(gguf_string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, number, data_bytes))
        data_bytes += _aligned(math.prod(dims) // kind.block_elements * kind.block_bytes)
    header = b"".join(parts)
    return _write_with_hole(path, header, _aligned(len(header)) + data_bytes)


def _aligned(size):
    return size + -size % 32


def _write_with_hole(path, header, size):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(size)
    return path


@cache
def _vocabulary(size):
    """Byte tokens let llama-server tokenize any text; the rest is filler."""
    real = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    filler = size - len(real)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": gguf_value(real + [f"w{number}" for number in range(filler)]),
        "tokenizer.ggml.token_type": gguf_value([2, 3, 3] + [6] * 256 + [1] * filler),
    }


def _model(
    path, architecture, own, blocks, *, vocabulary, quant="Q4_K", tied=False, ends=None, metadata=None, shards=1
):
    """Blocks map short names to dims; a leading type name overrides `quant`, and vectors are always F32."""
    hidden = own["embedding_length"]
    wide = quant if quant in ("F32", "F16", "BF16", "Q8_0") else "Q6_K"
    if ends is None:
        ends = {"token_embd": (wide if tied else quant, hidden, vocabulary), "output_norm": (hidden,)}
        ends |= {} if tied else {"output": (wide, hidden, vocabulary)}
    named = ends | {f"blk.{index}.{name}": dims for index, block in enumerate(blocks) for name, dims in block.items()}
    tensors = {
        name if name.endswith((".bias", ".ssm_a")) else f"{name}.weight": _typed(dims, quant)
        for name, dims in named.items()
    }
    own = {"block_count": len(blocks), "vocab_size": vocabulary, "attention.layer_norm_rms_epsilon": 1e-6} | own
    settings = {"general.architecture": architecture, "general.file_type": _FILE_TYPES.get(quant, 1)}
    settings |= {f"{architecture}.{key}": value for key, value in own.items()}
    settings |= _vocabulary(vocabulary) | (metadata or {})
    return write_gguf(path, settings, tensors) if shards == 1 else _write_shards(Path(path), settings, tensors, shards)


def _typed(dims, quant):
    type_name, *dims = dims if isinstance(dims[0], str) else ("F32" if len(dims) == 1 else quant, *dims)
    fitting = next(name for name in (type_name, "Q8_0", "F16") if dims[0] % _TYPES[name][1].block_elements == 0)
    return fitting, *dims


def _write_shards(path, settings, tensors, shards):
    names, paths = list(tensors), []
    for number in range(shards):
        split = {"split.no": struct.pack("<IH", 2, number), "split.count": struct.pack("<IH", 2, shards)}
        split["split.tensors.count"] = struct.pack("<Ii", 5, len(names))
        own = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        shard = path.with_name(f"{path.stem}-{number + 1:05}-of-{shards:05}.gguf")
        paths.append(write_gguf(shard, split if number else settings | split, {name: tensors[name] for name in own}))
    return paths[0]


def _sizes(hidden, context, heads, kv_heads, head_dim):
    return {
        "embedding_length": hidden,
        "context_length": context,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
    }


def _routing(experts, used, width):
    return {"expert_count": experts, "expert_used_count": used, "expert_feed_forward_length": width}


def _vectors(length, *names):
    return dict.fromkeys(names, (length,))


def _attention(hidden, heads, kv_heads, head_dim, *, normed=True, gated=False):
    return {
        "attn_norm": (hidden,),
        "attn_q": (hidden, heads * head_dim * (2 if gated else 1)),
        "attn_k": (hidden, kv_heads * head_dim),
        "attn_v": (hidden, kv_heads * head_dim),
        "attn_output": (heads * head_dim, hidden),
    } | (_vectors(head_dim, "attn_q_norm", "attn_k_norm") if normed else {})


def _network(hidden, width, suffix="", copies=()):
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{name}{suffix}": (*dims, *copies) for name, dims in shapes.items()}


def _mixture(hidden, width, experts):
    return {"ffn_gate_inp": ("F32", hidden, experts)} | _network(hidden, width, "_exps", (experts,))


# Every builder below also takes quant="Q4_K", tied, metadata={full key: value} and shards, and gives the (first) file.


def llama_gguf(
    path,
    *,
    layers=32,
    hidden=4096,
    heads=32,
    kv_heads=8,
    feed_forward=14336,
    context=131072,
    vocabulary=128256,
    **options,
):
    """Llama 3.1 8B."""
    head_dim = hidden // heads
    own = _sizes(hidden, context, heads, kv_heads, head_dim) | {"feed_forward_length": feed_forward}
    block = _attention(hidden, heads, kv_heads, head_dim, normed=False) | _network(hidden, feed_forward)
    return _model(path, "llama", own, [block | _vectors(hidden, "ffn_norm")] * layers, vocabulary=vocabulary, **options)


def tiny_gguf(path, **options):
    """A Llama of about 1 MiB, which a real server loads at once."""
    sizes = {"layers": 2, "hidden": 256, "heads": 4, "kv_heads": 2, "feed_forward": 512, "vocabulary": 512}
    return llama_gguf(path, **sizes | {"context": 4096} | options)


def qwen3moe_gguf(
    path,
    *,
    layers=48,
    hidden=2048,
    heads=32,
    kv_heads=4,
    head_dim=128,
    experts=128,
    used=8,
    expert_width=768,
    context=40960,
    vocabulary=151936,
    **options,
):
    """Qwen3-30B-A3B."""
    own = _sizes(hidden, context, heads, kv_heads, head_dim) | _routing(experts, used, expert_width)
    own["feed_forward_length"] = 3 * hidden
    block = _attention(hidden, heads, kv_heads, head_dim) | _vectors(hidden, "ffn_norm")
    block |= _mixture(hidden, expert_width, experts)
    return _model(path, "qwen3moe", own, [block] * layers, vocabulary=vocabulary, **options)


def gemma3_gguf(
    path,
    *,
    layers=62,
    hidden=5376,
    heads=32,
    kv_heads=16,
    head_dim=128,
    feed_forward=21504,
    window=1024,
    context=131072,
    vocabulary=262144,
    **options,
):
    """Gemma 3 27B."""
    own = _sizes(hidden, context, heads, kv_heads, head_dim)
    own |= {"feed_forward_length": feed_forward, "attention.sliding_window": window}
    block = _attention(hidden, heads, kv_heads, head_dim) | _network(hidden, feed_forward)
    block |= _vectors(hidden, "post_attention_norm", "ffn_norm", "post_ffw_norm")
    return _model(path, "gemma3", own, [block] * layers, vocabulary=vocabulary, **{"tied": True} | options)


def qwen35moe_gguf(
    path,
    *,
    mtp=False,
    layers=40,
    hidden=2048,
    heads=16,
    kv_heads=2,
    experts=256,
    used=8,
    expert_width=512,
    value_heads=32,
    context=262144,
    vocabulary=248320,
    **options,
):
    """Qwen3.5 and 3.6 35B-A3B. With quant="Q6_K" it has 28.5 GB."""
    inner = 128 * value_heads
    convolved = inner + 2 * 16 * 128
    own = _sizes(hidden, context, heads, kv_heads, 256) | _routing(experts, used, expert_width)
    own |= {"expert_shared_feed_forward_length": expert_width, "full_attention_interval": 4}
    own |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    own |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    own |= {"ssm.inner_size": inner, "ssm.time_step_rank": value_heads}
    feeding = _vectors(hidden, "post_attention_norm", "ffn_gate_inp_shexp") | _mixture(hidden, expert_width, experts)
    feeding |= _network(hidden, expert_width, "_shexp")
    attending = _attention(hidden, heads, kv_heads, 256, gated=True) | feeding
    recurrent = feeding | _vectors(value_heads, "ssm_dt.bias", "ssm_a")
    recurrent |= {"attn_norm": (hidden,), "attn_qkv": (hidden, convolved), "attn_gate": (hidden, inner)}
    recurrent |= {"ssm_alpha": (hidden, value_heads), "ssm_beta": (hidden, value_heads)}
    recurrent |= {"ssm_conv1d": ("F32", 4, convolved), "ssm_norm": (128,), "ssm_out": (inner, hidden)}
    blocks = [recurrent if (index + 1) % 4 else attending for index in range(layers)]
    if mtp:
        own["nextn_predict_layers"] = 1
        norms = _vectors(hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        blocks.append(attending | norms | {"nextn.eh_proj": ("Q8_0", 2 * hidden, hidden)})
    return _model(path, "qwen35moe", own, blocks, vocabulary=vocabulary, **options)


def deepseek2_gguf(
    path,
    *,
    layers=61,
    dense_layers=3,
    hidden=7168,
    heads=128,
    feed_forward=18432,
    experts=256,
    used=8,
    expert_width=2048,
    context=163840,
    vocabulary=129280,
    **options,
):
    """DeepSeek-V3. llama.cpp takes 26 or 27 layers to mean the Lite model, whose tensors differ."""
    rank, rope, plain, query_rank = 512, 64, 128, 1536
    own = _sizes(hidden, context, heads, 1, rank + rope) | _routing(experts, used, expert_width)
    own |= {"attention.value_length": rank, "attention.kv_lora_rank": rank, "attention.q_lora_rank": query_rank}
    own |= {"attention.key_length_mla": plain + rope, "attention.value_length_mla": plain, "rope.dimension_count": rope}
    own |= {"feed_forward_length": feed_forward, "leading_dense_block_count": dense_layers}
    own |= {"expert_shared_count": 1, "expert_weights_scale": 2.5}
    latent = _vectors(hidden, "attn_norm", "ffn_norm") | {
        "attn_q_a": (hidden, query_rank),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": (query_rank, heads * (plain + rope)),
        "attn_kv_a_mqa": (hidden, rank + rope),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (plain, rank, heads),
        "attn_v_b": (rank, plain, heads),
        "attn_output": (heads * plain, hidden),
    }
    dense = latent | _network(hidden, feed_forward)
    sparse = latent | _mixture(hidden, expert_width, experts) | _network(hidden, expert_width, "_shexp")
    blocks = [dense if index < dense_layers else sparse for index in range(layers)]
    return _model(path, "deepseek2", own, blocks, vocabulary=vocabulary, **options)


def dflash_gguf(
    path,
    *,
    dspark=False,
    layers=5,
    hidden=2048,
    heads=32,
    kv_heads=8,
    feed_forward=6144,
    block_size=16,
    target_layers=(1, 10, 19, 28, 37),
    context=262144,
    vocabulary=248320,
    **options,
):
    """A draft for qwen35moe_gguf. llama.cpp build 9222 does not know this architecture; later ones do."""
    own = _sizes(hidden, context, heads, kv_heads, 128)
    own |= {"feed_forward_length": feed_forward, "block_size": block_size, "target_layers": list(target_layers)}
    ends = {"fc": (len(target_layers) * hidden, hidden)} | _vectors(hidden, "enc.output_norm", "output_norm")
    ends |= dict.fromkeys(("markov_w1", "markov_w2") if dspark else (), (256, vocabulary))
    block = _attention(hidden, heads, kv_heads, 128) | _vectors(hidden, "ffn_norm") | _network(hidden, feed_forward)
    return _model(path, "dflash", own, [block] * layers, vocabulary=vocabulary, ends=ends, **options)


def projector_gguf(path, size_bytes=2**20):
    """Stands for a vision projector by its name and size. No engine would load it."""
    metadata = {"general.architecture": "clip", "general.type": "mmproj"}
    return write_gguf(path, metadata, {"v.patch_embd.weight": ("F16", size_bytes // 2)})


def write_safetensors(path, tensors):
    """`tensors` maps each name to (dtype, *shape)."""
    table, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _ELEMENT_BYTES[dtype]
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    return _write_with_hole(path, struct.pack("<Q", len(text)) + text, 8 + len(text) + end)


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
    block |= _vectors(hidden, "input_layernorm", "post_attention_layernorm")
    shapes = {"model.embed_tokens": (rows, hidden), "model.norm": (hidden,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head": (rows, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": (dtype, *shape) for name, shape in shapes.items()}


def _text(model_type, layers, hidden, heads, kv_heads, vocabulary, context, **more):
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    } | more


def _causal(name, *sizes, **more):
    return {"architectures": [f"{name}ForCausalLM"]} | _text(*sizes, **more)


def _experts(count, used, width):
    return {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width}


def _gated_delta(value_heads):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    return heads | sizes | {"full_attention_interval": 4, "head_dim": 256}


def _seeing(name, text, **tower):
    tower = {"hidden_size": 1152, "intermediate_size": 4304} | tower
    outer = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": text["model_type"][: -len("_text")]}
    return outer | {"text_config": text, "vision_config": tower}


def _qwen35(layers, hidden, heads, kv_heads, value_heads, **network):
    sparse = "num_experts" in network
    text = _text(f"qwen3_5{'_moe' * sparse}_text", layers, hidden, heads, kv_heads, 248320, 262144, **network)
    text |= _gated_delta(value_heads) | {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    text |= {"shared_expert_intermediate_size": network["moe_intermediate_size"]} if sparse else {}
    tower = {"depth": 27, "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}
    return _seeing(f"Qwen3_5{'Moe' * sparse}", text, **tower, num_position_embeddings=2304)


def _mla():
    return {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _windows(size, period, layers):
    kinds = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(layers)]
    return {"sliding_window": size, "layer_types": kinds}


CONFIGS = {
    "tiny": _causal("Llama", "llama", 2, 64, 4, 2, 320, 2048, intermediate_size=128),
    "llama-3.1-8b": _causal("Llama", "llama", 32, 4096, 32, 8, 128256, 131072, intermediate_size=14336),
    "qwen3-8b": _causal("Qwen3", "qwen3", 36, 4096, 32, 8, 151936, 40960, intermediate_size=12288, head_dim=128),
    "qwen3-30b-a3b": _causal("Qwen3Moe", "qwen3_moe", 48, 2048, 32, 4, 151936, 40960, head_dim=128)
    | _experts(128, 8, 768),
    "qwen3-next-80b-a3b": _causal("Qwen3Next", "qwen3_next", 48, 2048, 16, 2, 151936, 262144)
    | _gated_delta(32)
    | _experts(512, 10, 512)
    | {"shared_expert_intermediate_size": 512},
    "qwen3.5-122b-a10b": _qwen35(48, 3072, 32, 2, 64, **_experts(256, 8, 1024)),
    "qwen3.6-35b-a3b": _qwen35(40, 2048, 16, 2, 32, **_experts(256, 8, 512)),
    "qwen3.6-27b": _qwen35(64, 5120, 24, 4, 48, intermediate_size=17408),
    "qwen3.6-27b-dflash": _text("qwen3", 5, 5120, 32, 8, 248320, 262144, intermediate_size=17408, head_dim=128)
    | _windows(2048, 5, 5)
    | {
        "architectures": ["DFlashDraftModel"],
        "block_size": 16,
        "dflash_config": {"target_layer_ids": [1, 16, 31, 46, 61]},
    },
    "llama-3.1-8b-eagle3": _text("llama", 1, 4096, 32, 8, 128256, 2048, intermediate_size=14336)
    | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000},
    "ling-3.0-flash": _causal("BailingMoeV3", "bailing_hybrid", 42, 2560, 32, 32, 157184, 262144, head_dim=128)
    | _mla()
    | _experts(512, 8, 768)
    | {"intermediate_size": 6144, "first_k_dense_replace": 2, "num_shared_experts": 1, "num_nextn_predict_layers": 1}
    | {"layer_group_size": 6, "short_conv_kernel_size": 4, "no_kda_lora": True},
    "deepseek-v2-lite": _causal("DeepseekV2", "deepseek_v2", 27, 2048, 16, 16, 102400, 163840, **_mla())
    | {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_shared_experts": 2}
    | {"intermediate_size": 10944, "first_k_dense_replace": 1},
    "gemma-3-27b": _seeing(
        "Gemma3",
        _text("gemma3_text", 62, 5376, 32, 16, 262208, 131072, intermediate_size=21504, head_dim=128)
        | {"sliding_window": 1024},
        num_hidden_layers=27,
        patch_size=14,
    ),
    "gemma-4-26b-a4b": _seeing(
        "Gemma4",
        _text("gemma4_text", 30, 2816, 16, 8, 262144, 262144, intermediate_size=2112, head_dim=256)
        | _windows(1024, 6, 30)
        | _experts(128, 8, 704)
        | {"global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True, "enable_moe_block": True},
        num_hidden_layers=27,
        patch_size=16,
        hidden_activation="gelu_pytorch_tanh",
    ),
    "gpt-oss-20b": _causal("GptOss", "gpt_oss", 24, 2880, 64, 8, 201088, 131072, intermediate_size=2880, head_dim=64)
    | _windows(128, 2, 24)
    | {"num_local_experts": 32, "num_experts_per_tok": 4}
    | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}},
    "minilm": _text("bert", 6, 384, 12, 12, 30522, 512, intermediate_size=1536)
    | {"architectures": ["BertModel"], "dtype": "float32"},
}


def compressed_tensors(bits=4, kind="int", group_size=32, activation_bits=None, ignore=("lm_head",), **more):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind, "group_size": group_size}}
    group["input_activations"] = activation_bits and {"num_bits": activation_bits, "type": kind}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": list(ignore)} | more


QUANTIZATIONS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False},
    "auto-round": {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"},
    "w4a16": compressed_tensors(),
    "w8a16": compressed_tensors(8, group_size=128),
    "int8": compressed_tensors(8, group_size=None, activation_bits=8),
    "fp8": compressed_tensors(8, "float", None, activation_bits=8),
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
}
