"""Tiny models with the keys, names and omissions of published files give the logits of their plain forms."""

import math
import re

import numpy as np
import pytest
from harness import load_family, run
from model_files import Tensor, encode, read_folder, read_gguf, write_folder, write_gguf
from packed import as_fp8, pack_all
from plans import make_plan

TOKENS = list(range(3, 283, 2))


def gguf_of(name):
    """The keys without their prefix, the other keys, and the tensors."""
    metadata, tensors = read_gguf(load_family(name).model / "converted.gguf")
    prefix = metadata["general.architecture"] + "."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return own, {key: value for key, value in metadata.items() if not key.startswith(prefix)}, tensors


@pytest.fixture
def logits_of(cpu_logits, tmp_path):
    """Of a family's GGUF file with other keys, where None removes one, and its tensors passed through `change`."""

    def compute(name, keys=None, change=dict, architecture=None):
        own, others, tensors = gguf_of(name)
        others["general.architecture"] = architecture = architecture or others["general.architecture"]
        own = {f"{architecture}.{key}": value for key, value in (own | (keys or {})).items() if value is not None}
        return cpu_logits(write_gguf(tmp_path / "m.gguf", others | own, change(tensors)), TOKENS)

    return compute


def renaming(*pairs):
    def rename(name):
        for old, new in pairs:
            name = re.sub(old, new, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def assert_rows_agree(got, expected, bound):
    np.testing.assert_array_less(np.linalg.norm(got - expected, axis=1), bound * np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("gating", [None, 0])
def test_a_router_with_a_bias_is_a_sigmoid_where_no_key_says(logits_of, gating):
    expected = logits_of("glm4-moe-lite", {"expert_gating_func": 2})
    np.testing.assert_array_equal(logits_of("glm4-moe-lite", {"expert_gating_func": gating}), expected)


@pytest.mark.parametrize(("name", "announced"), [("deepseek-v4", 1), ("deepseek-v4", 2), ("qwen3.5-moe", 1)])
def test_an_mtp_layer_that_is_announced_and_not_counted_takes_no_layer_away(logits_of, name, announced):
    np.testing.assert_array_equal(logits_of(name, {"nextn_predict_layers": announced}), logits_of(name))


def test_an_mtp_layer_that_is_counted_and_has_no_tensors(logits_of):
    keys = {"nextn_predict_layers": 1, "block_count": int(gguf_of("deepseek-v4")[0]["block_count"]) + 1}
    np.testing.assert_array_equal(logits_of("deepseek-v4", keys), logits_of("deepseek-v4"))


def test_the_latent_norms_take_the_models_epsilon(logits_of):
    """A norm's input times c, with its epsilon times c squared, gives the same. Here every norm's is scaled."""
    rank = int(gguf_of("glm4-moe-lite")[0]["attention.kv_lora_rank"])

    def scaled(factor):
        def change(name, tensor):
            values = tensor.values().copy()
            if re.search(r"token_embd|attn_output|ffn_down|attn_q_a\.", name):
                values *= factor
            values[:rank] *= factor if "attn_kv_a_mqa" in name else 1
            return encode(values)

        keys = {"attention.layer_norm_rms_epsilon": 2.0**-16 * factor**2}
        return logits_of("glm4-moe-lite", keys, lambda tensors: {n: change(n, t) for n, t in tensors.items()})

    np.testing.assert_array_equal(scaled(2.0**-10), scaled(1.0))


@pytest.mark.parametrize("factor", [1 / (1 + 0.1 * math.log(4)), 1.0, 1.25])
def test_yarns_attn_factor_multiplies_the_amplitude(logits_of, cpu_logits, tmp_path, factor):
    config, tensors = read_folder(load_family("qwen3-moe-yarn").model)
    amplitude = np.float32(factor * (1 + 0.1 * math.log(4)))

    def from_folder(**keys):
        changed = config | {"rope_scaling": config["rope_scaling"] | keys}
        return cpu_logits(write_folder(tmp_path / "folder", changed, tensors), TOKENS)

    expected = from_folder(attention_factor=float(amplitude))
    assert_rows_agree(from_folder(attn_factor=factor), expected, 0.002)
    assert_rows_agree(logits_of("qwen3-moe-yarn", {"rope.scaling.yarn_attn_factor": factor}), expected, 0.002)


def test_a_yarn_attn_factor_that_restates_the_amplitude_is_not_applied_twice(logits_of):
    keys = {"rope.scaling.yarn_attn_factor": 1 + 0.1 * math.log(4)}
    np.testing.assert_array_equal(logits_of("qwen3-moe-yarn", keys), logits_of("qwen3-moe-yarn"))


def test_a_conversion_keeps_yarns_attn_factor(tmp_path):
    config, tensors = read_folder(load_family("qwen3-moe-yarn").model)
    config["rope_scaling"]["attn_factor"] = 0.75
    done = run("kmoe-convert", "quantize", write_folder(tmp_path / "m", config, tensors), tmp_path / "m.gguf")
    assert done.returncode == 0, done.stderr
    plan = make_plan(tmp_path / "m.gguf", "--gpus", 0)
    assert plan["settings"]["rope"]["amplitude"] == pytest.approx(0.75 * (1 + 0.1 * math.log(4)))
    assert plan["log"] == ""


@pytest.mark.parametrize("name", ["mixtral", "deepseek-v2", "qwen2-moe"])
@pytest.mark.parametrize(("scales", "shape"), [("tensor", ()), ("tensor", (1,)), ("row", None), ("block", None)])
def test_fp8_whose_configuration_has_no_block_size(cpu_logits, tmp_path, name, scales, shape):
    """Its experts are widened past one block. Each chooses all of them, so that no tie between two can flip."""
    config, tensors = read_folder(load_family(name).model)
    experts = config.get("n_routed_experts") or config.get("num_experts") or config["num_local_experts"]
    config |= {"intermediate_size" if name == "mixtral" else "moe_intermediate_size": 160}
    config |= {"num_experts_per_tok": experts} | ({"topk_method": "greedy"} if "topk_method" in config else {})
    rng = np.random.default_rng(0)
    for key, tensor in tensors.items():
        if "experts." in key:
            size = list(tensor.shape)
            size[bool(re.search("w2|down", key))] *= 5
            tensors[key] = encode(rng.standard_normal(size) * rng.uniform(0.02, 0.1))
    block = {"tensor": (1 << 10, 1 << 10), "row": (1, 1 << 10), "block": (128, 128)}[scales]
    packed, plain = pack_all(
        tensors, as_fp8, lambda key: re.search(r"experts\.|[qo]_proj\.weight", key), block=block, ending="_scale"
    )
    for key in [key for key in packed if key.endswith("_scale") and shape is not None]:
        packed[key].shape = shape
        packed[key.replace("weight_scale", "input_scale")] = Tensor(shape, "F32")
    method = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    got = cpu_logits(write_folder(tmp_path / "fp8", config | method, packed), TOKENS[:7])
    assert_rows_agree(got, cpu_logits(write_folder(tmp_path / "f32", config, plain), TOKENS[:7]), 0.002)


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        tensors[name.replace("attn_q", "attn_qkv")] = Tensor(shape, parts[0].type, b"".join(p.data for p in parts))
    return tensors


@pytest.mark.parametrize("name", ["qwen2-moe", "glm4-moe", "gpt-oss", "qwen3.5-moe", "mixtral"])
def test_a_fused_qkv_projection(logits_of, name):
    np.testing.assert_array_equal(logits_of(name, change=fuse_qkv), logits_of(name))


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_ollamas_linear_attention(logits_of, name):
    own = gguf_of(name)[0]
    heads = [0 if linear else int(own["attention.head_count_kv"]) for linear in own["attention.recurrent_layers"]]
    keys = {"attention.head_count_kv": heads, "attention.recurrent_layers": None, "full_attention_interval": None}
    keys["ssm.v_head_reordered"] = name != "qwen3-next"
    np.testing.assert_array_equal(logits_of(name, keys, renaming((r"ssm_dt\.bias", "ssm_dt"))), logits_of(name))


def test_ollamas_gpt_oss(logits_of):
    keys = dict.fromkeys(["rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"])
    change = renaming(("attn_output", "attn_out"), (r"sinks\.weight", "sinks"), ("post_attention_norm", "ffn_norm"))
    np.testing.assert_array_equal(logits_of("gpt-oss-mxfp4", keys, change, "gptoss"), logits_of("gpt-oss-mxfp4"))


def test_ollamas_glm(logits_of):
    own = gguf_of("glm4-moe-lite")[0]
    keys = {"rope.scaling.type": "", "expert_gating_func": 2}
    for key in "attention.key_length", "attention.value_length":
        keys |= {key: own[f"{key}_mla"], f"{key}_mla": own[key]}
    got = logits_of("glm4-moe-lite", keys, architecture="glm4moelite")
    np.testing.assert_array_equal(got, logits_of("glm4-moe-lite"))


@pytest.mark.parametrize("normalize", [True, False])
def test_ollamas_qwen3_moe(logits_of, normalize):
    keys = {"expert_feed_forward_length": None, "feed_forward_length": 6144, "norm_top_k_prob": normalize}
    expected = logits_of("qwen3-moe-yarn", {"expert_weights_norm": normalize})
    np.testing.assert_array_equal(logits_of("qwen3-moe-yarn", keys), expected)


@pytest.mark.parametrize(("pattern", "windowed"), [(2, 1), (1, 0), (0, 2), ([False, True], 1), ([True, True], 2)])
def test_a_pattern_of_sliding_windows(tmp_path, pattern, windowed):
    metadata, tensors = read_gguf(load_family("gpt-oss").model / "converted.gguf")
    path = write_gguf(tmp_path / "m.gguf", metadata | {"gpt-oss.attention.sliding_window_pattern": pattern}, tensors)
    assert make_plan(path)["settings"]["sliding_window_layers"] == windowed
