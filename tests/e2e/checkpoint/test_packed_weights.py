"""Safetensors weights whose scales lie apart give the logits of the same values in F32, and take no more room."""

import numpy as np
import pytest
from harness import load_family, logits_distance, logits_error, run
from model_configs import DEEPSEEK_V3, QWEN3_30B
from model_files import Tensor, encode, read_folder, write_folder
from model_shapes import folder_tensors, folder_values, listing
from packed import as_fp8, as_int4, compressed_config, fp8_config, pack_all
from plans import make_plan

TOKENS = list(range(3, 73))
# Its kv_a_proj_with_mqa is 576 by 200. No width is a multiple of 128, and heads straddle the blocks of kv_b_proj.
ODD = DEEPSEEK_V3 | {
    "vocab_size": 99, "hidden_size": 200, "intermediate_size": 136, "num_hidden_layers": 2, "first_k_dense_replace": 1,
    "num_attention_heads": 3, "q_lora_rank": 72, "qk_nope_head_dim": 48, "v_head_dim": 48, "n_routed_experts": 4,
    "moe_intermediate_size": 300, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
}  # fmt: skip
EVEN = QWEN3_30B | {
    "vocab_size": 99, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 64,
    "moe_intermediate_size": 384, "num_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip


@pytest.fixture
def check(cpu_logits, tmp_path):
    """The scales go last, which puts them in another shard."""

    def compare(config, quantisation, packed, plain, tolerance):
        expected = cpu_logits(write_folder(tmp_path / "plain", config, plain), TOKENS)
        packed = dict(sorted(packed.items(), key=lambda item: "_scale" in item[0]))
        model = write_folder(tmp_path / "packed", config | quantisation, packed, shards=4)
        for flags in ("--chunk", 68), ("--chunk", 1, "--shards", 3):
            got = cpu_logits(model, TOKENS, *flags)
            assert logits_distance(got, expected) < tolerance and logits_error(got, expected) < 1.5 * tolerance

    return compare


# The tolerance covers MLA's transposed keys, which are rounded to BF16.
@pytest.mark.parametrize(
    ("block", "kind"), [((128, 128), "F32"), ((64, 32), "BF16"), ((8, 128), "F8_E8M0"), ((24, 64), "F16")]
)
def test_fp8_in_blocks_of_the_size_that_the_configuration_gives(check, block, kind):
    check(ODD, fp8_config(block), *pack_all(folder_tensors(ODD), as_fp8, block=block, kind=kind), 0.01)


# In these two, the other weights are F32, since some CPUs round the inputs of a BF16 head.
@pytest.mark.parametrize("block", [(1, 9999), (9999, 9999)], ids=["each row", "whole"])
def test_fp8_from_compressed_tensors(check, block):
    packed, plain = pack_all(folder_tensors(EVEN, "F32"), as_fp8, block=block, ending="_scale")
    packed["model.layers.0.self_attn.q_proj.input_scale"] = encode(np.ones(1))
    check(EVEN, compressed_config("float-quantized"), packed, plain, 0.001)


def test_fp8_experts_as_stacks(check):
    tensors = folder_tensors(EVEN, "F32")
    gate, up, down = (folder_values(tensors, name, shape) for name, _, shape in listing(EVEN) if "*" in name)
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    stacks = {"gate_up_proj": np.hstack([gate, up]), "down_proj": down}
    tensors |= {f"model.layers.0.mlp.experts.{name}": encode(values) for name, values in stacks.items()}
    check(EVEN, fp8_config([128, 128]), *pack_all(tensors, as_fp8), 0.001)


@pytest.mark.parametrize(("group", "kind"), [(32, "BF16"), (128, "F16")])
def test_int4(check, group, kind):
    check(
        EVEN,
        compressed_config("pack-quantized"),
        *pack_all(folder_tensors(EVEN), as_int4, group=group, kind=kind),
        0.02,
    )


@pytest.mark.parametrize("kind", ["BF16", "MXFP4"])
def test_experts_of_gpt_oss_that_take_several_reads(cpu_logits, tmp_path, kind):
    """Its experts, with each unit repeated many times and down's share of it divided, compute the same."""
    case, times = load_family("gpt-oss" if kind == "BF16" else "gpt-oss-mxfp4"), 512
    config, tensors = read_folder(case.model)
    for name, tensor in tensors.items():
        if ".experts." not in name or name.endswith("down_proj_bias"):
            continue
        values = tensor.values() if tensor.type == "BF16" else np.frombuffer(tensor.data, "u1").reshape(tensor.shape)
        axis = 2 if name.endswith(("gate_up_proj", "down_proj_blocks", "down_proj_scales")) else 1
        values = np.concatenate([values] * times, axis)
        if tensor.type == "BF16":
            tensors[name] = encode(values / (times if "down" in name else 1), "BF16")
        else:
            tensors[name] = Tensor(
                values.shape, "U8", (values - np.uint8(9 * name.endswith("down_proj_scales"))).tobytes()
            )
    model = write_folder(tmp_path, config | {"intermediate_size": config["intermediate_size"] * times}, tensors)
    assert logits_error(cpu_logits(model, case.tokens[:12], "--shards", 3), case.logits[:12]) < case.tolerance


@pytest.mark.parametrize(("kind", "most"), [("FP8", 1.01), ("INT4", 1.001)])
def test_weights_do_not_swell(tmp_path, kind, most):
    config = QWEN3_30B | {"num_hidden_layers": 4}
    tensors = folder_tensors(config, seed=None)
    for name in [name for name in tensors if "_proj" in name]:
        rows, cols = tensors.pop(name).shape
        if kind == "FP8":
            tensors |= {
                name: Tensor((rows, cols), "F8_E4M3"),
                f"{name}_scale_inv": Tensor((rows // 128, cols // 128), "F32"),
            }
        else:
            tensors |= {
                f"{name}_packed": Tensor((rows, cols // 8), "I32"),
                f"{name}_scale": Tensor((rows, cols // 32), "BF16"),
            }
    stored = sum(tensor.size for tensor in tensors.values())
    held = make_plan(write_folder(tmp_path, config, tensors), "--gpus", 0, "--ram", "64G")["devices"][0]["weights"]
    assert stored < held < most * stored + (4 << 20)


def test_nan_among_fp8_weights_is_named(tmp_path):
    config, tensors = read_folder(load_family("deepseek-v3-fp8").model)
    name = "model.layers.1.self_attn.o_proj.weight"
    tensors[name].data = tensors[name].data[:-1] + b"\xff"
    done = run("kmoed", "--model", write_folder(tmp_path, config, tensors), "--gpus", 0)
    assert done.returncode == 1
    assert f"{name} holds NaN" in done.stderr
