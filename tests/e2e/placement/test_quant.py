"""--quant quantises a model of floats while it loads."""

import numpy as np
import pytest
from harness import Refused, load_case, load_family, logits_error, run
from model_configs import DEEPSEEK_V3, QWEN3_30B
from model_files import encode, write_folder
from model_shapes import folder_tensors
from packed import as_fp8, fp8_config, pack_all
from plans import make_plan

TOKENS = list(range(3, 43))
SIZES = {"vocab_size": 99, "hidden_size": 256, "num_attention_heads": 4, "num_experts_per_tok": 2}
GQA = QWEN3_30B | SIZES | {"num_hidden_layers": 1, "head_dim": 64, "moe_intermediate_size": 512, "num_experts": 2}
# Some of its widths take blocks of 256, some blocks of 32, and some neither.
MLA = DEEPSEEK_V3 | SIZES | {
    "num_hidden_layers": 2, "first_k_dense_replace": 1, "intermediate_size": 136, "q_lora_rank": 96,
    "n_routed_experts": 2, "moe_intermediate_size": 160, "n_group": 1, "topk_group": 1,
}  # fmt: skip


@pytest.mark.parametrize(("config", "fp8"), [(GQA, False), (MLA, True), (MLA, False)], ids=["gqa", "mla-fp8", "mla"])
def test_logits_stray_as_far_as_the_bits_allow(cpu_logits, tmp_path, config, fp8):
    tensors = folder_tensors(config)
    if fp8:
        config, tensors = config | fp8_config([128, 128]), pack_all(tensors, as_fp8)[0]
    model = write_folder(tmp_path / "m", config, tensors)
    exact = cpu_logits(model, TOKENS)
    eight, four = (cpu_logits(model, TOKENS, "--quant", kind) for kind in ("int8", "int4"))
    assert 0 < logits_error(eight, exact) < 0.03
    assert 2 * logits_error(eight, exact) < logits_error(four, exact) < 0.2
    assert logits_error(cpu_logits(model, TOKENS, "--quant", "int4", "--shards", 3, "--chunk", 1), four) < 0.03


def test_threads_change_no_bit(cpu_logits, tmp_path):
    model = write_folder(tmp_path / "m", GQA, folder_tensors(GQA))
    assert np.array_equal(*(cpu_logits(model, TOKENS, "--quant", "int4", "--threads", n) for n in (1, 3)))


def test_what_is_packed_already_is_kept_beside_the_rest(cpu_logits):
    case = load_family("gpt-oss-mxfp4")
    assert logits_error(cpu_logits(case.model, case.tokens, "--quant", "int8"), case.logits) < 0.05


@pytest.mark.parametrize(("kind", "least", "most"), [("int4", 4.8, 4.9), ("int8", 8.5, 8.55)])
def test_the_plan_counts_the_smaller_weights(tmp_path, kind, least, most):
    tensors = folder_tensors(QWEN3_30B, seed=None)
    plan = make_plan(write_folder(tmp_path, QWEN3_30B, tensors), "--gpus", 0, "--ram", "64G", "--quant", kind)
    assert least < 8 * plan["devices"][0]["weights"] / sum(np.prod(each.shape) for each in tensors.values()) < most


def test_a_model_with_nothing_to_quantise_is_refused():
    result = run("kmoed", "--model", load_case("deepseek-v3-q4_k_m").model, "--quant", "int4", "--plan")
    assert result.returncode == 1
    assert "quantised already" in result.stderr


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.self_attn.o_proj.weight"])
def test_nan_among_the_weights_is_not_rounded_away(start_daemon, tmp_path, name, kind):
    tensors = folder_tensors(GQA)
    values = tensors[name].values().copy()
    values[5, 7] = np.nan
    daemon = start_daemon(write_folder(tmp_path / "m", GQA, tensors | {name: encode(values)}), "--quant", kind)
    with pytest.raises(Refused, match="NaN"):
        daemon.client.generate(TOKENS, max_tokens=1)
