"""Gemma 4: the forms of its settings, its dense models, and what kmoe refuses of it."""

import numpy as np
import pytest
from harness import load_family, logits_error, run
from model_files import encode, read_folder, read_gguf, write_folder, write_gguf
from plans import make_plan, run_plan
from published_headers import HEADERS

CASE = load_family("gemma4-moe")


def refusal(model, *flags):
    result = run_plan(model, *flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


def test_as_transformers_saves_it_with_a_vision_tower(cpu_logits, tmp_path):
    config, tensors = read_folder(CASE.model)
    full = {"head_dim": config.pop("global_head_dim"), "num_key_value_heads": config.pop("num_global_key_value_heads")}
    del config["rope_parameters"], config["tie_word_embeddings"], config["layer_types"]  # it has the defaults
    config |= {"per_layer_config": {"02": full}, "use_bidirectional_attention": "vision", "use_double_wide_mlp": False}
    tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
    tensors["model.embed_vision.embedding_projection.weight"] = encode(np.ones((32, 8), "f4"), "F32")
    model = write_folder(tmp_path / "m", {"model_type": "gemma4", "text_config": config}, tensors)
    assert "warning" not in make_plan(model)["log"]
    assert logits_error(cpu_logits(model, CASE.tokens), CASE.logits) <= CASE.tolerance


def test_a_dense_model_is_the_moe_with_silent_experts(cpu_logits, tmp_path):
    config, tensors = read_folder(CASE.model)
    for name in tensors:
        for ending, value in ("layernorm_1.weight", 1), ("post_feedforward_layernorm_2.weight", 0):
            if name.endswith(ending):
                tensors[name] = encode(np.full(config["hidden_size"], value, "f4"), "F32")
    expected = cpu_logits(write_folder(tmp_path / "moe", config, tensors), CASE.tokens)
    assert logits_error(expected, CASE.logits) > 0.1
    dense = {name: t for name, t in tensors.items() if not any(p in name for p in ("experts", "router", "layernorm_"))}
    config |= {"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}
    assert logits_error(cpu_logits(write_folder(tmp_path / "dense", config, dense), CASE.tokens), expected) < 0.01


def test_no_expert_is_deferred_past_a_post_norm(start_daemon):
    fields = {"max_tokens": 6, "ignore_eos": True, "top_logprobs": 3, "sampling": {"temperature": 0}}
    flags = ("--gpus", 0, "--ctx", 192, "--threads", 1, "--speculation", "off", "--deferred-experts")
    plain, deferred = (start_daemon(CASE.model, *flags, n).client.generate(CASE.tokens, **fields) for n in (0, 1))
    assert plain.tokens == deferred.tokens


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size_per_layer_input": 8}, "per-layer embeddings"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "yarn"),
        ({"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "one head_dim"),
        ({"per_layer_config": 3}, "must be an object"),
        ({"num_global_key_value_heads": 3}, "KV heads"),
        ({"global_head_dim": 31}, "must be even"),
        ({"top_k_experts": 9}, "top_k_experts"),
    ],
)
def test_settings_that_are_refused_by_name(tmp_path, change, named):
    config, tensors = read_folder(CASE.model)
    assert named in refusal(write_folder(tmp_path / "m", config | change, tensors))


@pytest.mark.parametrize(
    "key", ["embedding_length_per_layer_input", "attention.shared_kv_layers", "rope.dimension_count"]
)
def test_keys_that_are_refused_by_name(tmp_path, key):
    keys, tensors = read_gguf(CASE.model / "converted.gguf")
    assert key in refusal(write_gguf(tmp_path / "m.gguf", keys | {f"gemma4.{key}": 2}, tensors))


@pytest.mark.parametrize("name", ["rope_freqs.weight", "blk.1.ffn_norm.weight", "blk.0.attn_v.weight"])
def test_no_other_tensor_stands_in_for_a_missing_one(tmp_path, name):
    keys, tensors = read_gguf(CASE.model / "converted.gguf")
    del tensors[name]
    assert f"lacks the tensor {name}" in refusal(write_gguf(tmp_path / "m.gguf", keys, tensors))


def test_rope_scaling_is_refused():
    assert "--rope-scaling" in refusal(CASE.model, "--rope-scaling", '{"rope_type": "linear", "factor": 2}')


def test_quantize_refuses_it_and_writes_nothing(tmp_path):
    result = run("kmoe-convert", "quantize", CASE.model, tmp_path / "m.gguf")
    assert result.returncode == 1 and "post-norms" in result.stderr
    assert not list(tmp_path.iterdir())
    result = run("kmoe-convert", "verify", CASE.model, CASE.model / "converted.gguf")
    assert result.returncode == 1 and "post-norms" in result.stderr


def test_the_published_model_has_its_attention_on_a_gpu(tmp_path):
    """Its full-attention layers have heads of 512 values."""
    plan = make_plan(
        HEADERS["gemma-4-26B-A4B"].write(tmp_path / "m.gguf"), "--gpus", 1, "--vram", "12G", "--ram", "64G"
    )
    assert {layer["attention"] for layer in plan["layers"]} == {"gpu0"}
