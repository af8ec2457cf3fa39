"""Each family, from a Hugging Face folder and from what llama.cpp's converter makes of it, against transformers."""

import json
import re

import numpy as np
import pytest
from conversions import convert
from harness import CHUNK, FAMILIES, ONE_CORE, load_family, logits_distance, logits_error, run
from model_files import Tensor, encode, read_folder, read_gguf, write_folder, write_gguf


@pytest.fixture
def check(cpu_logits):
    def compare(case, model, *flags):
        assert logits_error(cpu_logits(model, case.tokens, *flags), case.logits) <= case.tolerance

    return compare


# The converter rounds these folders' FP8 weights again, to BF16 and to Q8_0.
ROUNDED_AGAIN = {"deepseek-v3-fp8": 0.02, "deepseek-v4": 0.11}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_in_chunks(check, name):
    case = load_family(name)
    check(case, case.model, "--chunk", CHUNK, "--shards", 3)


@pytest.mark.parametrize("file", [".", "converted.gguf"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_file_form_token_by_token(cpu_logits, name, file):
    case = load_family(name)
    tolerance = case.decode_tolerance if file == "." else ROUNDED_AGAIN.get(name, case.decode_tolerance)
    assert logits_error(cpu_logits(case.model / file, case.tokens, "--chunk", 1), case.logits) <= tolerance


@pytest.mark.parametrize("name", ["deepseek-v2", "gpt-oss", "glm4-moe", "deepseek-v4"])
def test_a_q8_kv_cache_gives_nearly_the_same(cpu_logits, without_ties, name):
    case = load_family(name)
    model = without_ties(case.model)
    for chunk in 70, 1:
        exact, got = (cpu_logits(model, case.tokens, "--chunk", chunk, "--cache-type", t) for t in ("f16", "q8_0"))
        assert 1e-4 < logits_distance(got, exact) < 0.02
        assert logits_error(got, exact) < 0.12  # a row whose attention is sharp


def test_mixtral_in_gguf_with_a_tensor_for_each_expert(check, tmp_path):
    case = load_family("mixtral")
    metadata, tensors = read_gguf(case.model / "converted.gguf")
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{i}"): encode(v, "BF16") for i, v in enumerate(tensors.pop(name).values())}
    check(case, write_gguf(tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize("name", ["mixtral", "minimax-m2"])
def test_block_sparse_experts_as_transformers_holds_them(check, tmp_path, name):
    case = load_family(name)
    config, tensors = read_folder(case.model)
    for module in [name.removesuffix("0.w1.weight") for name in tensors if name.endswith(".0.w1.weight")]:
        count = config["num_local_experts"]
        gate, down, up = (
            np.stack([tensors.pop(f"{module}{e}.w{i}.weight").values() for e in range(count)]) for i in "123"
        )
        tensors |= {
            f"{module}gate_up_proj": encode(np.hstack([gate, up]), "BF16"),
            f"{module}down_proj": encode(down, "BF16"),
        }
    renamed = {name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in tensors.items()}
    check(case, write_folder(tmp_path, config, renamed))


def test_qwen2_moe_in_gguf_does_not_normalise_expert_weights_unless_it_says_to(cpu_logits, tmp_path):
    case = load_family("qwen2-moe")
    metadata, tensors = read_gguf(case.model / "converted.gguf")
    metadata.pop("qwen2moe.expert_weights_norm", None)
    silent = write_gguf(tmp_path / "a.gguf", metadata, tensors)
    normalised = write_gguf(tmp_path / "b.gguf", metadata | {"qwen2moe.expert_weights_norm": True}, tensors)
    assert logits_error(cpu_logits(silent, case.tokens), case.logits) < case.tolerance
    assert logits_distance(cpu_logits(normalised, case.tokens), case.logits) > case.tolerance


def test_glm_with_its_prediction_layer(check, tmp_path):
    case = load_family("glm4-moe")
    metadata, tensors = read_gguf(case.model / "converted.gguf")
    metadata |= {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    check(case, write_gguf(tmp_path / "m.gguf", metadata, tensors | {"blk.2.nextn.enorm.weight": Tensor((32,), "F32")}))


def test_the_text_model_of_a_multimodal_checkpoint(check, tmp_path):
    case = load_family("qwen3.5-moe")
    config, tensors = read_folder(case.model)
    tensors = {re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): t for name, t in tensors.items()}
    tensors["model.visual.blocks.0.attn.qkv.weight"] = Tensor((96, 32), "BF16")
    check(
        case, write_folder(tmp_path, {"model_type": "qwen3_5_moe", "text_config": config, "vision_config": {}}, tensors)
    )


def test_deepseek_v4_in_bf16(check, cpu_logits, tmp_path):
    case = load_family("deepseek-v4")
    check(case, case.model / "resaved")
    cast = convert("cast", case.model, tmp_path / "cast")
    assert {"expert_dtype", "quantization_config"}.isdisjoint(json.loads((cast / "config.json").read_text()))
    assert logits_error(cpu_logits(cast, case.tokens, "--chunk", 1), case.logits) < 0.003


@pytest.mark.parametrize("row", [[0, 4], [-1, 0], [2, 2]])
def test_a_table_of_experts_is_checked(tmp_path, row):
    config, tensors = read_folder(load_family("deepseek-v4").model)
    table = tensors["layers.0.ffn.gate.tid2eid"]
    table.data = table.contents()[:-16] + np.array(row, "i8").tobytes()
    result = run("kmoed", "--model", write_folder(tmp_path, config, tensors), "--gpus", 0)
    assert result.returncode == 1 and "tid2eid gives token 319 the expert" in result.stderr


def test_a_window_layer_keeps_only_its_window(start_daemon):
    def cache(name, *flags):
        daemon = start_daemon(load_family(name).model, "--gpus", 0, "--cache-tokens", 131072, "--sequences", 4, *flags)
        status = daemon.client.status()
        return status.devices[0].cache_bytes / 131072, status.cache.type

    config = json.loads((load_family("gpt-oss").model / "config.json").read_text())
    layer = 2 * config["num_key_value_heads"] * config["head_dim"]
    assert cache("glm4-moe") == (2 * 2 * layer, "f16")
    assert cache("gpt-oss") == (pytest.approx(2 * layer, rel=0.02), "f16")
    assert cache("glm4-moe", "--cache-type", "q8_0") == (2 * 1.5 * layer, "q8_0")  # a head of 16 takes 24 bytes


def test_sequences_that_share_the_pages_of_a_window_do_not_mix(start_daemon, without_ties):
    case = load_family("gpt-oss")
    client = start_daemon(without_ties(case.model), *ONE_CORE, "--ctx", 2048, "--sequences", 3, "--chunk", 50).client
    prompts = [(case.tokens[i:] * 30)[: 700 + 150 * i] for i in range(5)]
    requests = [client.send(logits={"tokens": prompt}) for prompt in prompts]
    together = [client.collect_logits(request) for request in requests]
    for prompt, logits in zip(prompts, together, strict=True):
        assert logits_error(logits, client.logits(prompt)) < 0.001
