"""The figures of public models as config.json settings, and a `quantization_config` for each format."""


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
