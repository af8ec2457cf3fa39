"""Published NVFP4, AWQ and GPTQ models at full size, as sparse files with their settings, names and types."""

import json

import pytest
from model_configs import DEEPSEEK_V32, QWEN3_30B, QWEN35_35B
from model_files import Tensor, write_folder
from model_shapes import folder_tensors
from plans import make_plan, weights_held

GIB = 1 << 30


def qwen36_nvfp4(module, rows, cols):
    """nvidia/Qwen3.6-35B-A3B-NVFP4"""
    parts = {"input_scale": Tensor((), "F32")}
    if "experts." in module or "shared_expert." in module or "lm_head" in module:
        parts |= {"weight": Tensor((rows, cols // 2), "U8"), "weight_scale": Tensor((rows, cols // 16), "F8_E4M3")}
        return parts | {"weight_scale_2": Tensor((), "F32")}
    if "_proj" in module and not module.endswith(("in_proj_a.", "in_proj_b.")):
        return parts | {"weight": Tensor((rows, cols), "F8_E4M3"), "weight_scale": Tensor((), "F32")}
    return None


def groups_of_128(rows, cols):
    return {"qzeros": Tensor((cols // 128, rows // 8), "I32"), "scales": Tensor((cols // 128, rows), "F16")}


def deepseek_awq(module, rows, cols):
    """QuantTrio/DeepSeek-V3.2-Exp-AWQ"""
    if "_proj" not in module or any(word in module for word in AWQ["modules_to_not_convert"]):
        return None
    return {"qweight": Tensor((cols, rows // 8), "I32")} | groups_of_128(rows, cols)


def qwen3_gptq(module, rows, cols):
    """Qwen/Qwen3-30B-A3B-GPTQ-Int4"""
    if "_proj" not in module:
        return None
    return {"qweight": Tensor((cols // 8, rows), "I32"), "g_idx": Tensor((cols,), "I32")} | groups_of_128(rows, cols)


MODELOPT = {
    "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "producer": {"name": "modelopt"}, "ignore": ["mtp*"],
    "quantized_layers": {
        "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "model.language_model.layers.0.linear_attn.in_proj_qkv": {"quant_algo": "FP8"},
    },
}  # fmt: skip
AWQ = {
    "quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True,
    "modules_to_not_convert": ["mlp.gate.", "indexer", *(f"model.layers.{layer}." for layer in (0, 1, 2, 60, 61))],
}  # fmt: skip
GPTQ = {
    "bits": 4, "checkpoint_format": "gptq", "damp_percent": 0.01, "desc_act": False, "group_size": 128,
    "model_file_base_name": None, "quant_method": "gptq", "static_groups": False, "sym": True, "true_sequential": True,
}  # fmt: skip


def write_sparse(folder, config, quantisation, pack):
    """Returns the folder, and the bytes of its tensors."""
    tensors = {}
    for name, tensor in folder_tensors(config, seed=None).items():
        module = name.removesuffix("weight")
        parts = len(tensor.shape) == 2 and pack(module, *tensor.shape)
        tensors |= {module + key: part for key, part in parts.items()} if parts else {name: tensor}
    write_folder(folder, config | {"quantization_config": quantisation}, tensors, shards=4)
    if quantisation["quant_method"] == "gptq":
        (folder / "quantize_config.json").write_text(json.dumps(quantisation))
    return folder, sum(tensor.size for tensor in tensors.values())


@pytest.mark.parametrize(
    ("config", "quantisation", "pack"),
    [
        (QWEN35_35B, MODELOPT, qwen36_nvfp4),
        (DEEPSEEK_V32, AWQ, deepseek_awq),
        (QWEN3_30B, GPTQ, qwen3_gptq),
        (QWEN3_30B, GPTQ | {"desc_act": True}, qwen3_gptq),
    ],
    ids=["nvfp4", "awq", "gptq", "gptq-act-order"],
)
def test_weights_take_what_the_files_do(tmp_path, config, quantisation, pack):
    model, stored = write_sparse(tmp_path, config, quantisation, pack)
    plan = make_plan(model, "--gpus", 1, "--vram", "48G", "--ram", "512G", "--ctx", 32768)
    assert 0.99 * stored < weights_held(plan) < 1.015 * stored
    assert all(layer["attention"] != "cpu" for layer in plan["layers"])
    host = plan["devices"][0]
    driver_tables = host["weights"] / 64  # for the pinned store
    assert host["overhead"] - driver_tables < 1.5 * GIB and "warning" not in plan["log"]
