"""What kmoe understands of each family's published GGUF files, from their full-size headers."""

import math
import re
import shlex
from dataclasses import replace

import pytest
from flash_next import flash_next
from harness import run
from plans import make_plan
from published_headers import HEADERS as OTHER_HEADERS

HEADERS = OTHER_HEADERS | {"Qwen3.8-Flash-Next": flash_next()}


def magnitude(factor, mscale=1):
    return 1 + 0.1 * mscale * math.log(factor)


def rope(dims, base):
    return {"type": "default", "dims": dims, "base": base, "factor": 1, "amplitude": 1}


def yarn(dims, base, factor, original, amplitude=1, beta_fast=32, truncate=True):
    scaling = {"type": "yarn", "factor": factor, "original_context": original, "amplitude": amplitude}
    return rope(dims, base) | scaling | {"beta_fast": beta_fast, "beta_slow": 1, "truncate": truncate}


def routing(scoring, experts, top_k, normalize=True, scale=1, groups=1, top_groups=1):
    return dict(locals())


def model(family, tensors, layers, kv_heads, head_dim, rope, routing=None, dense=0, boost=1, left_out=(), **others):
    """`tensors` is the number in a public load log of a model with these shapes. Where no log was found, it is None, or
    for GLM-4.7-Flash, Qwen1.5-MoE, Gemma 4 and Granite the number that follows from the converter's rules."""
    counts = dict.fromkeys(("linear_attention_layers", "sliding_window_layers", "indexer_layers", "mtp_layers"), 0)
    settings = counts | {"layers": layers, "moe_layers": layers - dense if routing else 0, "kv_heads": kv_heads}
    settings |= {"head_dim": head_dim, "attention_scale": boost**2 / head_dim**0.5} | others
    return family, tensors, settings, rope, routing, list(left_out)


V3 = (61, 1, 192, yarn(64, 1e4, 40, 4096), routing("sigmoid", 256, 8, True, 2.5, 8, 4), 3, magnitude(40))
FLASH = (47, 1, 256, rope(64, 1e6), routing("sigmoid", 64, 4, scale=1.8), 1)
GLM5_ROUTING = routing("sigmoid", 256, 8, scale=2.5)
GPT_OSS_ROPE = yarn(64, 15e4, 32, 4096, magnitude(32), truncate=False)
QWEN35 = (40, 2, 256, rope(64, 1e7), routing("softmax", 256, 8))
# fmt: off
EXPECTED = {
    "DeepSeek-V2-Lite": model(
        "deepseek_v2", 377, 27, 1, 192, yarn(64, 1e4, 40, 4096), routing("softmax", 64, 6, False), 1,
        magnitude(40, 0.707)),
    "DeepSeek-V2.5": model(
        "deepseek_v2", 959, 60, 1, 192, yarn(64, 1e4, 40, 4096), routing("softmax", 160, 6, False, 16, 8, 3), 1,
        magnitude(40)),
    "DeepSeek-R1": model("deepseek_v3", 1025, *V3),
    "DeepSeek-V3.2": model("deepseek_v32", None, *V3, indexer_layers=61, mtp_layers=1),
    "DeepSeek-V4-Flash": model(
        "deepseek_v4", 1328, 43, 1, 512, yarn(64, 16e4, 16, 65536), routing("sqrtsoftplus", 256, 6, scale=1.5),
        sliding_window_layers=43, indexer_layers=21),
    "DeepSeek-V4.1-Flash": model(
        "deepseek_v41_text", 1043, 40, 1, 512, yarn(64, 16e4, 16, 65536), routing("sqrtsoftplus", 384, 6, scale=1.5),
        sliding_window_layers=40, indexer_layers=8, left_out=["40 tensors for images"]),
    "Kimi-K2-Instruct": model(
        "deepseek_v3", 1096, 61, 1, 192, yarn(64, 5e4, 32, 4096, beta_fast=1), routing("sigmoid", 384, 8, scale=2.827),
        1, magnitude(32)),
    "GLM-4.5-Air": model(
        "glm4_moe", 803, 46, 8, 128, rope(64, 1e6), routing("sigmoid", 128, 8), 1, mtp_layers=1,
        left_out=["2 tensors for multi-token prediction"]),
    "GLM-4.7-Flash": model("deepseek_v3", 844, *FLASH),
    "GLM-4.7-Flash from Ollama": model("glm4_moe_lite", 844, *FLASH),
    "GLM-5": model("glm_moe_dsa", 1809, 78, 1, 256, rope(64, 1e6), GLM5_ROUTING, 3, indexer_layers=78, mtp_layers=1),
    "GLM-5.2 with an indexer copied to every layer": model(
        "glm_moe_dsa", 1809, 78, 1, 256, rope(64, 8e6), GLM5_ROUTING, 3, indexer_layers=21, mtp_layers=1,
        left_out=["285 indexer tensors"]),
    **dict.fromkeys(("GLM-5.3-Flash", "GLM-5.3-Flash in its first files"), model(
        "glm5_next_text", 1412, 45, 1, 256, rope(0, 1e4), routing("sigmoid", 288, 8, scale=2.5), 3,
        linear_attention_layers=34, indexer_layers=11, mtp_layers=1)),
    "MiniMax-M2": model("minimax_m2", 809, 62, 8, 128, rope(64, 5e6), routing("sigmoid", 256, 8)),
    **{name: model("minimax_m3_vl_text", None, 60, 4, 128, rope(64, base), routing("sigmoid", 128, 4, scale=2), 3,
                   indexer_layers=indexed)
       for name, base, indexed in (("MiniMax-M3", 5e6, 57), ("MiniMax-M3.1-Flash", 1e7, 60))},
    "gpt-oss-20b": model("gpt_oss", 459, 24, 8, 64, GPT_OSS_ROPE, routing("softmax", 32, 4), sliding_window_layers=12),
    "gpt-oss-120b from Ollama": model(
        "gpt_oss", 687, 36, 8, 64, GPT_OSS_ROPE, routing("softmax", 128, 4), sliding_window_layers=18),
    "Qwen1.5-MoE-A2.7B": model("qwen2_moe", 411, 24, 16, 128, rope(128, 1e6), routing("softmax", 60, 4, False)),
    "Qwen2-0.5B": model("qwen2", 290, 24, 2, 64, rope(64, 1e6)),
    "Qwen3-30B-A3B": model("qwen3_moe", 579, 48, 4, 128, rope(128, 1e6), routing("softmax", 128, 8)),
    "DeepSeek-R1-0528-Qwen3-8B": model("qwen3", 399, 36, 8, 128, yarn(128, 1e6, 4, 32768)),
    "Qwen3-Next-80B-A3B": model(
        "qwen3_next", 807, 48, 2, 256, rope(64, 1e7), routing("softmax", 512, 10), linear_attention_layers=36),
    "Qwen3.5-9B": model("qwen3_5_text", 427, 32, 4, 256, rope(64, 1e7), linear_attention_layers=24),
    "Qwen3.5-35B-A3B": model("qwen3_5_moe_text", 733, *QWEN35, linear_attention_layers=30),
    "Qwen3.5-35B-A3B from Ollama": model(
        "qwen3_5_moe_text", None, *QWEN35, linear_attention_layers=30,
        left_out=["1 tensors for images", "1 tensors for multi-token prediction"]),
    "Qwen3.8-Flash-Next": model(
        "qwen4_exp_text", 1224, 48, 2, 256, rope(64, 1e7), routing("softmax", 512, 10), linear_attention_layers=36,
        indexer_layers=12),
    "gemma-4-26B-A4B": model(
        "gemma4_text", 658, 30, 8, 256, rope(256, 1e4), routing("softmax", 128, 8), sliding_window_layers=25,
        attention_scale=1),
    "Mixtral-8x7B of 2023": model("mixtral", 995, 32, 8, 128, rope(128, 1e6), routing("softmax", 8, 2)),
    "granite-3.1-3b-a800m": model(
        "granitemoe", 322, 32, 8, 64, rope(64, 1e7), routing("softmax", 40, 8), attention_scale=1 / 64),
    "Llama-3-8B": model("llama", 291, 32, 8, 128, rope(128, 5e5)),
}
# fmt: on


@pytest.mark.parametrize("name", HEADERS)
def test_what_kmoe_understands(tmp_path, name):
    family, tensors, settings, rope, routing, left_out = EXPECTED[name]
    assert tensors in (None, len(HEADERS[name].tensors()))
    plan = make_plan(HEADERS[name].write(tmp_path / "sha256-5e5e"), "--gpus", 0, "--ram", "2T", "--ctx", 4096)
    understood = plan["settings"]
    assert plan["family"] == family
    assert understood.pop("hidden") == HEADERS[name].tensors()["token_embd.weight"].shape[-1]
    assert understood.pop("rope") == pytest.approx(rope)
    assert understood.pop("routing", None) == pytest.approx(routing)
    assert understood == pytest.approx(settings)
    assert [re.sub(r".*5e5e: (.*) are left out.*", r"\1", line) for line in plan["log"].splitlines()] == left_out


def test_every_architecture_has_a_header(tmp_path):
    path = replace(HEADERS["Llama-3-8B"], architecture="novel").write(tmp_path / "m.gguf")
    known = re.search("it runs (.*)", run("kmoed", "--model", path, "--plan").stderr)[1].split(", ")
    assert len(known) > 10
    assert set(known) <= {header.architecture for header in HEADERS.values()}


def test_kimis_beta_fast_is_only_a_default(tmp_path):
    """Kimi K2.5 has the same shapes, and its files have the key."""
    header = HEADERS["Kimi-K2-Instruct"]
    path = replace(header, keys=header.keys + " rope.scaling.yarn_beta_fast=32.0").write(tmp_path / "m.gguf")
    assert make_plan(path, "--gpus", 0, "--ram", "2T")["settings"]["rope"]["beta_fast"] == 32


@pytest.mark.parametrize("factor", [1.0, 0.75])
def test_a_yarn_attn_factor_with_two_meanings_is_named_with_a_flag_for_the_other(tmp_path, factor):
    header = HEADERS["DeepSeek-R1-0528-Qwen3-8B"]
    path = replace(header, keys=f"{header.keys} rope.scaling.yarn_attn_factor={factor}").write(tmp_path / "m.gguf")
    plan = make_plan(path, "--gpus", 0, "--ram", "2T")
    assert plan["settings"]["rope"] == pytest.approx(yarn(128, 1e6, 4, 32768, factor * magnitude(4)))
    remedy = shlex.split(re.search("warning: .* give --rope-scaling: (.*)", plan["log"])[1])
    plan = make_plan(path, "--gpus", 0, "--ram", "2T", "--rope-scaling", *remedy)
    assert plan["settings"]["rope"] == pytest.approx(yarn(128, 1e6, 4, 32768, factor))
    assert plan["log"] == ""
