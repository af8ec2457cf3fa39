"""DeepSeek-V4.1: its settings, and plans for layers that share their compressed KV. Its logits are in test_families."""

import json

import numpy as np
import pytest
from gpus import device_rule
from harness import load_family, logits_error
from model_files import encode, read_folder, read_gguf, write_folder, write_gguf
from plans import make_plan, run_plan
from published_deepseek_v41 import CONFIG, KV_SOURCES, RATIOS, TABLE_ROWS, folder_tensors
from published_headers import HEADERS

CASE = load_family("deepseek-v4.1")


def test_the_publishers_nested_settings_with_dspark_and_vision(cpu_logits, tmp_path):
    text, tensors = read_folder(CASE.model)
    config = {key: text.pop(key) for key in ("model_type", "architectures", "quantization_config")}
    text |= {"model_type": "deepseek_v41_text", "num_nextn_predict_layers": 3, "dspark_block_size": 5}
    text["compress_ratios"] += [0, 0, 0]
    others = ("mtp.0.main_norm.weight", "mtp.2.markov_head.head.weight", "layers.0.ffn.gate.bias_vl", "image_start")
    tensors |= {name: encode(np.ones(4)) for name in others}
    model = write_folder(tmp_path, config | {"text_config": text, "vision_config": CONFIG["vision_config"]}, tensors)
    assert "warning" not in make_plan(model)["log"]
    np.testing.assert_array_equal(cpu_logits(model, CASE.tokens), cpu_logits(CASE.model, CASE.tokens))


@pytest.mark.parametrize("chunk", [70, 1])
def test_shared_entries_in_a_q8_kv_cache(cpu_logits, chunk):
    got = cpu_logits(CASE.model, CASE.tokens, "--chunk", chunk, "--cache-type", "q8_0")
    assert logits_error(got, CASE.logits) <= CASE.tolerance


def test_candidates_that_cover_every_entry_are_a_selection_in_one_stage(cpu_logits, tmp_path):
    config, tensors = read_folder(CASE.model)
    changes = {"candidate_topk_blocks": 34}, {"candidate_source_layer_id": -1}, {}
    covering, without, usual = (
        cpu_logits(write_folder(tmp_path, config | change, tensors), CASE.tokens) for change in changes
    )
    np.testing.assert_array_equal(covering, without)
    first_to_choose = config["candidate_topk_blocks"] * config["candidate_block_size"]
    np.testing.assert_array_equal(usual[:first_to_choose], without[:first_to_choose])
    assert (usual != without).any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"compress_ratios": [0, 4, 4, 1, 1, 1, 1]}, "0, 1 or 2 for each layer"),
        ({"compress_ratios": [0, 2, 2]}, "each of the 7 layers"),
        ({"compress_ratios": [0, 2, 1, 1, 1, 1, 1]}, "layer 2 needs a source with its compression ratio of 1"),
        ({"kv_source_layer_ids": [3]}, "layer 1 needs a source"),
        ({"kv_source_layer_ids": None}, "layer 1 needs a source"),
        ({"kv_source_layer_ids": [1, 3, 7]}, "only layers from 0 to 6"),
        ({"kv_source_layer_ids": [1, "3"]}, "only layers from 0 to 6"),
        ({"index_source_layer_ids": [0, 1, 3, 5]}, "whose compression ratio is not 0"),
        ({"index_source_layer_ids": [1, 5]}, "layer 3 is a source"),
        ({"candidate_source_layer_id": 4}, "layer 4 is a source"),
        ({"candidate_source_layer_id": 1}, "layer 3 cannot use the candidates"),
        ({"candidate_topk_blocks": 2}, "must hold the indexer's top 8"),
        ({"gate_temp": 2}, "no temperature"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(tmp_path, change, words):
    config, tensors = read_folder(CASE.model)
    result = run_plan(write_folder(tmp_path, config | change, tensors))
    assert result.returncode == 1
    assert words in result.stderr
    assert result.stderr.count("error") == 1


def test_a_gguf_file_in_an_earlier_layout_is_refused_with_the_remedy(tmp_path):
    """Forks of llama.cpp published files under the same architecture, with other keys."""
    keys, tensors = read_gguf(CASE.model / "converted.gguf")
    keys["deepseek41.kv_source_layer_ids"] = keys.pop("deepseek41.attention.kv_source_layers")
    result = run_plan(write_gguf(tmp_path / "m.gguf", keys, tensors))
    assert result.returncode == 1
    assert "attention.kv_source_layers" in result.stderr and "convert the model again" in result.stderr


def test_the_publishers_folder_keeps_its_size_and_leaves_its_tables_on_disk(tmp_path):
    tensors = folder_tensors()
    plan = make_plan(write_folder(tmp_path, CONFIG, tensors, shards=48), "--gpus", 0, "--ram", "320G", "--ctx", 4096)
    tables = sum(TABLE_ROWS) * (256 + 8)
    assert 1 < plan["devices"][0]["weights"] / (sum(tensor.size for tensor in tensors.values()) - tables) < 1.01
    assert "warning" not in plan["log"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return HEADERS["DeepSeek-V4.1-Flash"].write(tmp_path_factory.mktemp("published") / "m.gguf")


def cache_for_a_token(model, *flags):
    """The plan, and by device the bytes of KV cache that one more token takes."""
    flags = ("--ram", "2T", "--ctx", 65536, "--sequences", 2, "--states", 4, "--chunk", 512, *flags)
    small, large = (make_plan(model, *flags, "--cache-tokens", tokens) for tokens in (65536, 65536 + 64))
    assert [layer["attention"] for layer in small["layers"]] == [layer["attention"] for layer in large["layers"]]
    pairs = zip(small["devices"], large["devices"], strict=True)
    page = {first["name"]: second["cache"] - first["cache"] for first, second in pairs}
    # A GPU's pool does not grow with the KV cache. Each of its pages has a slot in RAM instead.
    pooled = {gpu["name"]: gpu["pool"]["kv_page_bytes"] for gpu in small["devices"][1:] if gpu["pool"]["kv_page_bytes"]}
    page |= pooled | {"cpu": page["cpu"] - sum(pooled.values())}
    return small, {name: size // 64 for name, size in page.items()}


def one_copy_on_each_device(plan):
    """An entry has 512 values, and its key in the indexer 128."""
    expected = {device["name"]: 0 for device in plan["devices"]}
    sources = [max(source for source in KV_SOURCES if source <= layer) for layer in range(2, 40)]
    for device, source in set(zip((layer["attention"] for layer in plan["layers"][2:]), sources, strict=True)):
        expected[device] += (512 + 128) * 2 // RATIOS[source]
    return expected


def test_only_the_source_layers_take_room_for_a_token(published):
    assert cache_for_a_token(published, "--gpus", 0)[1] == {"cpu": 3 * 640 + 1280}


@pytest.mark.parametrize(("gpus", "vram"), [(1, "5G"), (2, "24G"), (4, "5G")])
def test_each_device_has_one_copy_of_the_entries_that_its_layers_share(published, gpus, vram):
    plan, cache = cache_for_a_token(published, "--gpus", gpus, "--vram", vram)
    assert cache == one_copy_on_each_device(plan)
    assert sum(cache.values()) > 3 * 640 + 1280


def test_rules_may_scatter_the_layers_that_share_entries(published, tmp_path):
    rules = tmp_path / "rules.yaml"
    devices = {r"\.(20|3)\.self_attn$": "cpu", r"\.(9|25|39)\.self_attn$": "cuda:0"}
    rules.write_text(json.dumps([device_rule(name, generate_device=device) for name, device in devices.items()]))
    plan, cache = cache_for_a_token(published, "--gpus", 2, "--vram", "24G", "--rules", rules)
    assert cache == one_copy_on_each_device(plan)
    assert cache["cpu"] == 640 + 1280


@pytest.mark.parametrize("vram", range(4000, 9000, 450))
def test_a_gpu_is_filled_with_layers_and_never_overfilled_by_its_copy(published, vram):
    """At this length a copy is larger than a layer. make_plan checks each device's total."""
    flags = ("--ram", "2T", "--ctx", 1 << 20, "--cache-tokens", 1 << 20, "--chunk", 512)
    plan = make_plan(published, *flags, "--gpus", 1, "--vram", f"{vram}M")
    assert plan["layers"][-1]["attention"] != "cpu"
