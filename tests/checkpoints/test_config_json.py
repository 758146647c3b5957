import json
from collections import Counter

import pytest

from rigfit.checkpoints import (
    Attention,
    DraftRole,
    LatentAttention,
    Layer,
    MissingModel,
    Recurrent,
    UnreadableModel,
    read_checkpoint,
)
from tests.support.checkpoints import (
    CONFIGS,
    QUANTIZATIONS,
    compressed_tensors,
    config_folder,
    llama_tensors,
    write_safetensors,
)
from tests.support.outside import PUBLIC_DATA, needs_public_data

TINY_TENSORS = llama_tensors(CONFIGS["tiny"])


@pytest.fixture
def read(tmp_path_factory):
    return lambda *model, **options: read_checkpoint(
        str(config_folder(tmp_path_factory.mktemp("m"), *model, **options))
    )


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("ling-3.0-flash", 127_486_405_600),
        ("qwen3.6-27b-dflash", 1_730_213_120),
        ("qwen3.6-35b-a3b", 35.95e9),
        ("qwen3-30b-a3b", 30.53e9),
        ("deepseek-v2-lite", 15.706e9),
        ("gpt-oss-20b", 20.91e9),
    ],
)
def test_parameters_counted_from_the_shape_match_the_published_count(read, model, published):
    assert read(model).weights.parameters == pytest.approx(published, rel=2e-4)


@needs_public_data
@pytest.mark.parametrize(
    ("name", "published_bytes"),
    [
        ("Qwen3.6-35B-A3B-FP8", 37.49e9),
        ("Qwen3.6-35B-A3B", 71.9e9),
        ("Qwen3.6-27B", 51.75 * 2**30),
        ("Ling-3.0-flash", 255e9),
    ],
)
def test_sizes_from_public_configs_match_the_published_sizes(name, published_bytes):
    assert read_checkpoint(str(PUBLIC_DATA / "models" / name)).weights.total_bytes == pytest.approx(
        published_bytes, rel=1e-3
    )


@needs_public_data
def test_every_public_config_is_read_without_doubt():
    folders = [path.parent for path in (PUBLIC_DATA / "models").glob("*/config.json")]
    assert {read_checkpoint(str(folder)).doubts for folder in folders} == {()}


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        (
            "qwen3.5-122b-a10b",
            {Layer(Attention(2, 256, 256)): 12, Layer(None, Recurrent("gdn", 4, 16, 128, 64, 128, 4)): 36},
        ),
        (
            "qwen3-next-80b-a3b",
            {Layer(Attention(2, 256, 256)): 12, Layer(None, Recurrent("gdn", 4, 16, 128, 32, 128, 2)): 36},
        ),
        (
            "ling-3.0-flash",
            {Layer(LatentAttention(512, 64)): 7, Layer(None, Recurrent("kda", 4, 32, 128, 32, 128, 4)): 35},
        ),
        ("gemma-3-27b", {Layer(Attention(16, 128, 128, 1024)): 52, Layer(Attention(16, 128, 128)): 10}),
        ("gemma-4-26b-a4b", {Layer(Attention(8, 256, 256, 1024)): 25, Layer(Attention(2, 512, 512)): 5}),
        ("gpt-oss-20b", {Layer(Attention(8, 64, 64, 128)): 12, Layer(Attention(8, 64, 64)): 12}),
        ("minilm", {Layer(): 6}),
    ],
)
def test_the_layers_of_the_reference_models(read, model, layers):
    assert Counter(read(model).shape.layers) == layers


MAMBA = {"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2}
MAMBA2 = MAMBA | {"mamba_n_heads": 8, "mamba_n_groups": 2}
MAMBA2_STATE = Recurrent("mamba2", 4, 2, 16, 8, 16)
NEMOTRON = {"ssm_state_size": 16, "conv_kernel": 4, "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2}


@pytest.mark.parametrize(
    ("family", "own", "layout", "state"),
    [
        (
            "mamba2",
            {"state_size": 16, "conv_kernel": 4, "num_heads": 8, "n_groups": 2, "limit": [float("inf")]},
            "r r r",
            MAMBA2_STATE,
        ),
        (
            "jamba",
            MAMBA | {"attn_layer_period": 3, "attn_layer_offset": 1},
            "r a r",
            Recurrent("mamba", 4, 0, 16, 128, 1),
        ),
        ("granitemoehybrid", MAMBA2 | {"layer_types": ["mamba", "attention", "mamba"]}, "r a r", MAMBA2_STATE),
        ("bamba", MAMBA2 | {"attn_layer_indices": [2]}, "r r a", MAMBA2_STATE),
        ("falcon_h1", MAMBA2 | {"mamba_d_head": "auto"}, "ar ar ar", MAMBA2_STATE),
        ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*"}, "r  a", Recurrent("mamba2", 4, 2, 16, 8, 32, 4)),
        ("lfm2", {"conv_L_cache": 3, "full_attn_idxs": [1]}, "r a r", Recurrent("shortconv", 3, 0, 0, 64, 1)),
        (
            "kimi_linear",
            {"linear_attn_config": {"full_attn_layers": [3], "num_heads": 2, "head_dim": 8}},
            "r r a",
            Recurrent("kda", 4, 2, 8, 2, 8, 4),
        ),
        ("bailing_hybrid", {"layer_group_size": 2}, "r a a", Recurrent("linear", 1, 4, 16, 4, 16)),
    ],
)
def test_recurrent_families(read, family, own, layout, state):
    checkpoint = read("tiny", model_type=family, num_hidden_layers=3, **own)
    layers = checkpoint.shape.layers
    assert " ".join("a" * bool(layer.attention) + "r" * bool(layer.recurrent) for layer in layers) == layout
    assert (layers[0].recurrent, checkpoint.doubts) == (state, ())


@pytest.mark.parametrize(
    ("own", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 9}, [9, 9, 9, 9]),
        ({"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False}, [None] * 4),
        (
            {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": True, "max_window_layers": 3},
            [None, None, None, 9],
        ),
        ({"model_type": "gemma2"}, [4096, None, 4096, None]),
        ({"model_type": "exaone4", "sliding_window": 9, "sliding_window_pattern": "LLLG"}, [9, 9, 9, None]),
        ({"model_type": "llama4_text"}, [8192, 8192, 8192, None]),
    ],
)
def test_windows(read, own, windows):
    assert [layer.attention.window for layer in read("tiny", num_hidden_layers=4, **own).shape.layers] == windows


def test_layers_that_share_a_cache_keep_nothing(read):
    assert read("gemma-4-26b-a4b", num_kv_shared_layers=10).shape.layers[19:21] == (
        Layer(Attention(8, 256, 256, 1024)),
        Layer(),
    )


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}, 2048),
        ({"type": "linear", "factor": 2}, 4096),
        ({"rope_type": "llama3", "factor": 8.0}, 2048),
    ],
)
def test_rope_scaling_sets_the_context_limit(read, scaling, limit):
    assert read("tiny", rope_scaling=scaling).shape.context_limit == limit


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ({"seq_length": 1024}, {}, 1024),
        ({"model_max_length": 131_072}, {}, 131_072),
        ({"model_max_length": 10**30}, {}, 2048),
        ({}, {"tokenizer_config.json": {"model_max_length": 512}}, 2048),
        ({"position_embedding_type": "absolute"}, {"tokenizer_config.json": {"model_max_length": 2046}}, 2046),
        ({"position_embedding_type": "absolute"}, {"tokenizer_config.json": {"model_max_length": 10**30}}, 2048),
        ({}, {"sentence_bert_config.json": {"max_seq_length": 256}}, 256),
    ],
)
def test_the_context_limit_is_the_one_that_vllm_enforces(tmp_path, own, files, limit):
    config_folder(tmp_path, "tiny", **own)
    for name, document in files.items():
        (tmp_path / name).write_text(json.dumps(document))
    assert read_checkpoint(str(tmp_path)).shape.context_limit == limit


def test_shards_numbered_from_zero_are_all_counted_without_an_index(tmp_path):
    config_folder(tmp_path, "tiny")
    for number in range(3):
        write_safetensors(tmp_path / f"model-0000{number}-of-00002.safetensors", {f"t{number}": ("BF16", 8, 8)})
    assert len(read_checkpoint(str(tmp_path)).tensors) == 3


def test_drafts(read):
    assert read("qwen3.6-27b-dflash").draft == DraftRole("dflash", 16)
    assert read("qwen3.6-27b-dflash", dflash_config={"block_size": 8}, markov_rank=256).draft == DraftRole("dspark", 8)
    assert read("llama-3.1-8b-eagle3").draft == DraftRole("eagle3")
    speculators = {"speculators_model_type": "eagle3", "transformer_layer_config": CONFIGS["tiny"]}
    assert read(speculators).draft == DraftRole("eagle3")
    assert read("tiny").draft is None


@pytest.mark.parametrize(
    ("name", "format", "bits"),
    [
        ("awq", "int4", 4.156),
        ("gptq", "int4", 4.156),
        ("auto-round", "int4", 4.156),
        ("w4a16", "int4", 4.5),
        ("w8a16", "w8a16", 8.125),
        ("int8", "int8", 8),
        ("fp8", "fp8", 8),
        ("fp8-block", "fp8-block", 8),
        ("nvfp4", "nvfp4", 4.5),
    ],
)
def test_each_scheme_quantizes_the_blocks_and_leaves_the_ends(read, name, format, bits):
    checkpoint = read("llama-3.1-8b", quantization_config=QUANTIZATIONS[name])
    ends = 2 * 128256 * 4096
    assert checkpoint.quantization.format == format
    assert checkpoint.weights.total_bytes == pytest.approx(2 * ends + (8.03e9 - ends) * bits / 8, rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        compressed_tensors(ignore=["re:.*self_attn.*"]),
        compressed_tensors(
            ignore=[f"model.language_model.layers.{n}.self_attn.{m}_proj" for n in range(32) for m in "qkvo"]
        ),
        QUANTIZATIONS["nvfp4"] | {"exclude_modules": ["model.layers.*.self_attn*"]},
        QUANTIZATIONS["gptq"] | {"group_size": 40, "dynamic": {"-:.*attn.*": {}}},
        QUANTIZATIONS["awq"] | {"group_size": 40, "modules_to_not_convert": ["self_attn"]},
        QUANTIZATIONS["auto-round"] | {"group_size": 40, "extra_config": {".*self_attn.*": {"bits": 16}}},
    ],
)
def test_modules_left_unquantized_stay_in_16_bits(read, settings):
    networks = 32 * 3 * 4096 * 14336
    expected = 2 * (8_030_261_248 - networks) + networks * 4.5 / 8
    assert read("llama-3.1-8b", quantization_config=settings).weights.total_bytes == expected


def test_a_mixed_checkpoint_takes_the_format_of_most_weights(read):
    layers = {f"model.layers.{n}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for n in range(48)}
    layers["model.layers.0.self_attn.q_proj"] = {"quant_algo": "FP8"}
    quantization = read(
        "qwen3-30b-a3b", quantization_config={"quant_method": "modelopt", "quantized_layers": layers}
    ).quantization
    assert (quantization.format, quantization.label) == ("nvfp4", "ModelOpt NVFP4 + FP8")


def test_kv_schemes_are_found_in_either_file(read, tmp_path):
    assert read(
        "tiny", quantization_config=compressed_tensors(kv_cache_scheme={"num_bits": 8, "type": "float"})
    ).quantization.fp8_kv
    assert not read("tiny", quantization_config=compressed_tensors()).quantization.fp8_kv
    own = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (config_folder(tmp_path, "tiny") / "hf_quant_config.json").write_text(json.dumps(own))
    quantization = read_checkpoint(str(tmp_path)).quantization
    assert (quantization.method, quantization.format, quantization.fp8_kv) == ("modelopt", "fp8", True)


def test_the_index_gives_the_total_and_the_ends_stay_in_16_bits(read):
    weights = read("qwen3.5-122b-a10b", total_size=80e9, quantization_config=QUANTIZATIONS["w4a16"]).weights
    assert (weights.total_bytes, weights.source, weights.embedding_bytes) == (80e9, "index", 248320 * 3072 * 2)
    assert 70e9 < weights.expert_bytes < 76e9


def test_a_total_that_contradicts_the_config_leaves_the_format_unknown(read):
    checkpoint = read("qwen3.5-122b-a10b", total_size=80e9)
    assert (checkpoint.quantization.format, checkpoint.weights.total_bytes) == ("unknown", 80e9)


def test_headers_outrank_the_config(read):
    extra = {
        "model.visual.pos_embed.weight": ("F16", 10, 10),
        "model.layers.1.mlp.experts.7.up_proj.weight": ("F16", 5, 5),
    }
    checkpoint = read("tiny", tensors=llama_tensors(CONFIGS["tiny"], "F16") | extra, shards=3, total_size=1)
    weights = checkpoint.weights
    assert (weights.source, weights.total_bytes) == ("headers", 2 * read("tiny").weights.parameters + 250)
    assert (weights.vision_bytes, weights.expert_bytes, weights.embedding_bytes, weights.head_bytes) == (
        200,
        50,
        40960,
        40960,
    )
    assert checkpoint.quantization.format == "f16"


def test_mtp_layers_count_only_when_their_tensors_are_there(read):
    assert len(read("tiny", num_nextn_predict_layers=1).shape.mtp_layers) == 1
    assert read("tiny", num_nextn_predict_layers=1, tensors=TINY_TENSORS).shape.mtp_layers == ()
    for name in ("mtp.fc.weight", "model.layers.2.eh_proj.weight"):
        checkpoint = read("tiny", tensors=TINY_TENSORS | {name: ("BF16", 64, 128)})
        assert (len(checkpoint.shape.mtp_layers), checkpoint.weights.mtp_bytes) == (1, 16384)


def test_a_second_copy_of_the_weights_is_not_counted(tmp_path):
    alone = read_checkpoint(str(config_folder(tmp_path, "tiny", tensors=TINY_TENSORS, shards=2))).weights
    for name in ("consolidated.safetensors", "old.safetensors"):
        write_safetensors(tmp_path / name, TINY_TENSORS)
        assert read_checkpoint(str(tmp_path)).weights == alone


def test_a_missing_shard_is_named_with_or_without_the_index(tmp_path):
    config_folder(tmp_path, "tiny", tensors=TINY_TENSORS, shards=3)
    for name in ("model-00002-of-00003.safetensors", "model.safetensors.index.json"):
        (tmp_path / name).unlink()
        with pytest.raises(MissingModel, match="shard is missing: model-00002-of-00003"):
            read_checkpoint(str(tmp_path))


def test_what_is_not_known_is_doubted(read):
    assert "wombat is not known" in read("tiny", model_type="wombat").doubts[0]
    assert "unknown type psychic" in read("tiny", layer_types=["psychic"] * 2).doubts[0]
    assert "size is a guess" in read("tiny", quantization_config={"quant_method": "magic"}).doubts[0]


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"hidden_size": None}, "does not give hidden_size"),
        ({"num_hidden_layers": 10**9}, "outside the range of 1 to 1,024"),
        ({"num_attention_heads": "many"}, "num_attention_heads is 'many'"),
        ({"layer_types": ["linear_attention"] * 2}, "recurrent layers of a kind that is not known"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_a_shape_that_cannot_be_read_is_refused(read, own, cause):
    with pytest.raises(UnreadableModel, match=cause):
        read("tiny", **own)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_json_is_read_as_editors_save_it_and_may_be_named_itself(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["tiny"]), encoding=encoding)
    assert read_checkpoint(str(tmp_path / "config.json")).path == str(tmp_path)


def test_per_layer_overrides_say_the_same_as_global_heads(read):
    overrides = {f"{index:02}": {"head_dim": 512, "num_key_value_heads": 2} for index in range(5, 30, 6)}
    saved_anew = read(
        "gemma-4-26b-a4b", global_head_dim=None, num_global_key_value_heads=None, per_layer_config=overrides
    )
    assert (saved_anew.shape, saved_anew.weights) == (read("gemma-4-26b-a4b").shape, read("gemma-4-26b-a4b").weights)


def test_an_index_copied_from_the_original_model_is_set_aside(tmp_path):
    config_folder(tmp_path, "tiny", tensors=TINY_TENSORS, shards=2)
    for number, shard in enumerate(sorted(tmp_path.glob("*.safetensors"))):
        shard.rename(tmp_path / f"quantized-{number}.safetensors")
    assert len(read_checkpoint(str(tmp_path)).tensors) == len(TINY_TENSORS)
