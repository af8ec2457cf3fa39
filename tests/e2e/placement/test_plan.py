"""--plan, on sparse files with full-size headers and on the tiny models."""

import json
import re

import pytest
from harness import MODELS, load_case, run
from model_configs import CONFIGS
from model_files import Tensor, write_folder, write_gguf
from model_shapes import gguf_metadata, gguf_tensors, write_model
from plans import make_plan, run_plan, vram_for_some_experts, weights_held

GIB = 1 << 30
TINY = load_case("qwen3-moe").model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return {name: write_model(folder / f"{name}.gguf", config, seed=None) for name, config in CONFIGS.items()}


def assert_held_once(plan, model):
    """Panels and derived matrices add little to the file's size."""
    held = weights_held(plan)
    assert 0.995 < held / model.stat().st_size < 1.005


def assert_dense_on_gpus(plan):
    assert "cpu" not in {plan["head"]} | {
        layer[part] for layer in plan["layers"] for part in ("attention", "feed_forward")
    }


def test_deepseek_v2_of_136_gib_fits_120g_of_ram_and_two_24g_gpus(tmp_path):
    config = CONFIGS["deepseek-v2"]
    tensors = gguf_tensors(config, seed=None)
    for layer in range(1, 19):
        tensors[f"blk.{layer}.ffn_up_exps.weight"].type = "Q6_K"
    model = write_gguf(tmp_path / "model.gguf", gguf_metadata(config), tensors)
    assert model.stat().st_size > 136 * GIB
    plan = make_plan(model, "--ram", "120G", "--gpus", 2, "--vram", "24G")
    host, *gpus = plan["devices"]
    assert host["total"] < 120 * GIB
    assert [23.9 * GIB < gpu["total"] <= 24 * GIB for gpu in gpus] == [True, True]
    assert plan["context"] >= 98304
    assert_dense_on_gpus(plan)
    assert_held_once(plan, model)


PUBLISHED = json.loads((MODELS.parent / "published/shapes.json").read_text())
DELTA_STATE = 32 * (128 * 128 + 3 * 384) * 4


# The parameters in all and for a token, in billions, as the publishers give them; the bytes of a token and of a state.
@pytest.mark.parametrize(
    ("name", "total", "active", "token", "state"),
    [
        ("Qwen3-Next-80B-A3B", 80, 3, 12 * 2048, 36 * DELTA_STATE),
        ("Qwen3.5-9B", 9, 8, 8 * 4096, 24 * DELTA_STATE),
        ("Qwen3.5-35B-A3B", 35, 3, 10 * 2048, 30 * DELTA_STATE),
        ("DeepSeek-V3.2", 671, 37, 61 * (576 + 128) * 2, 0),
        ("GLM-5", 744, 40, 78 * (576 + 128) * 2, 0),
        ("DeepSeek-V4-Flash", 284, 13, 21 * (512 + 128) * 2 / 4 + 20 * 512 * 2 / 64, (21 * 640 + 20 * 512) * 24),
    ],
)
def test_published_models_with_states_and_indexes(tmp_path, name, total, active, token, state):
    tensors = {
        key.replace("#", str(layer)): Tensor(tuple(shape), "I64" if "tid2eid" in key else "BF16")
        for key, shape, layers in PUBLISHED[name]["tensors"]
        for layer in layers
    }
    model = write_folder(tmp_path, PUBLISHED[name]["config"], tensors)

    def host(tokens, states):
        flags = ("--ctx", 65536, "--cache-tokens", tokens, "--sequences", 2, "--states", states)
        return make_plan(model, "--gpus", 0, "--ram", "2T", *flags)["devices"][0]

    small = host(65536, 4)
    assert small["weights"] / 2e9 == pytest.approx(total, rel=0.015)
    assert small["read_per_token"] / 2e9 == pytest.approx(active, abs=1)
    assert (host(131072, 4)["cache"] - small["cache"], host(65536, 5)["cache"] - small["cache"]) == (
        65536 * token,
        state,
    )
    plan = make_plan(model, "--ram", "2T", "--gpus", 1, "--vram", "80G")
    assert_dense_on_gpus(plan)
    assert plan["sequences"] * 2 <= plan["states"] if state else not plan["states"]


def test_deepseek_v3_fits_384g_of_ram_and_one_24g_gpu_at_32768_tokens(models):
    plan = make_plan(models["deepseek-v3"], "--ram", "384G", "--gpus", 1, "--vram", "24G", "--ctx", 32768)
    host, gpu = plan["devices"]
    assert host["total"] < 384 * GIB
    assert host["cache"] + gpu["cache"] == pytest.approx(plan["cache_tokens"] * 61 * (512 + 64) * 2, rel=0.01)
    assert gpu["pool"]["kv_tokens"] >= 32768
    assert host["experts"] + gpu["experts"] == 58 * 256
    assert {layer["streamed_to"] for layer in plan["layers"][3:]} == {"gpu0"}
    assert 1 <= (gpu["overhead"] - (704 << 20)) / ((host["weights"] + host["cache"]) / 512) < 1.05, "page tables"
    assert_dense_on_gpus(plan)
    assert_held_once(plan, models["deepseek-v3"])


@pytest.mark.parametrize("sizes", [[8, 24], [24, 8], [12, 16, 6], [6, 8, 10, 12, 16, 24, 11, 8]])
def test_unequal_gpus_are_all_filled_and_all_take_layers(models, sizes):
    plan = make_plan(models["deepseek-v2"], "--ram", "200G", "--vram", ",".join(f"{size}G" for size in sizes))
    for size, gpu in zip(sizes, plan["devices"][1:], strict=True):
        assert 0.99 * size * GIB < gpu["total"] <= size * GIB
    assert len({layer["attention"] for layer in plan["layers"]}) == len(sizes)
    assert_dense_on_gpus(plan)


def test_a_gpu_too_small_for_all_attention_takes_what_it_can(models):
    plan = make_plan(models["deepseek-v3"], "--ram", "400G", "--vram", "8G")
    on_gpu = [layer["attention"] == "gpu0" for layer in plan["layers"]]
    assert 20 < sum(on_gpu) < 61
    assert on_gpu == sorted(on_gpu)


def test_bytes_read_for_a_token_are_the_dense_weights_and_the_chosen_experts(models):
    tensors = gguf_tensors(CONFIGS["qwen3-30b"], seed=None)
    experts = sum(tensor.size for name, tensor in tensors.items() if "_exps" in name) * 8 / 128
    dense = sum(tensor.size for name, tensor in tensors.items() if "_exps" not in name and "embd" not in name)
    host, gpu = make_plan(models["qwen3-30b"], "--ram", "64G", "--vram", "8G")["devices"]
    assert host["read_per_token"] + gpu["read_per_token"] == pytest.approx(dense + experts, rel=1e-3)
    assert host["read_per_token"] == pytest.approx(experts * host["experts"] / (48 * 128), rel=0.02)


@pytest.mark.parametrize(
    ("limit", "flags", "context"),
    [
        (131072, ("--ram", "64G"), 131072),
        (40960, ("--ram", "64G"), 40960),
        (202752, ("--ram", "64G"), 202752),
        (1 << 20, ("--ram", "256G"), 262144),
        (262144, ("--ram", "32G"), 98304),  # the KV cache takes 96 KiB a token, and half of what is spare
        (262144, ("--ram", "21.5G"), 49152),
        (262144, ("--ram", "64G", "--cache-tokens", 100000), 100000),
        (262144, ("--ram", "64G", "--ctx", 50000), 50000),
    ],
)
def test_the_default_context_is_the_models_own_as_far_as_memory_allows(tmp_path, limit, flags, context):
    model = write_model(tmp_path / "m.gguf", CONFIGS["qwen3-30b"] | {"max_position_embeddings": limit}, seed=None)
    plan = make_plan(model, "--gpus", 0, *flags)
    assert plan["context"] == context <= plan["cache_tokens"]
    assert "warning" not in plan["log"]


@pytest.mark.parametrize("vram", ["8G", "12G", "24G", "32G", "80G"])
@pytest.mark.parametrize("name", ["qwen3-30b", "qwen3.5-35b", "deepseek-v3"])
def test_a_longer_default_context_does_not_slow_short_conversations(models, name, vram):
    plan, short = (make_plan(models[name], "--ram", "512G", "--vram", vram, *ctx) for ctx in ((), ("--ctx", 32768)))
    if plan["context"] >= 32768:
        assert plan["devices"][0]["read_per_token"] <= 1.015 * short["devices"][0]["read_per_token"]
        assert plan["chunk"] == short["chunk"] and plan["cache_tokens"] >= short["cache_tokens"]
        assert plan["context"] >= min(short["cache_tokens"] - 16384, CONFIGS[name]["max_position_embeddings"])


def test_the_table_shows_what_the_json_holds(models):
    flags = ("--ram", "120G", "--gpus", 2, "--vram", "24G")
    plan, table = make_plan(models["deepseek-v2"], *flags), run_plan(models["deepseek-v2"], *flags).stdout
    for device in plan["devices"]:
        weights, read = (f"{device[key] / GIB:.1f} GiB" for key in ("weights", "read_per_token"))
        assert re.search(rf"^{device['name']} +{weights} .* {device['experts']} +{read}$", table, re.M)
    rows = re.findall(r"^(\d+)(?:-(\d+))? +(\w+)", table, re.M)
    shown = [device for first, last, device in rows for _ in range(int(first), int(last or first) + 1)]
    assert shown == [layer["attention"] for layer in plan["layers"]]


def test_a_refusal_gives_need_supply_and_a_size_that_fits(models):
    flags = (models["deepseek-v3"], "--vram", "24G", "--ctx", 4096)
    result = run_plan(*flags, "--json", "--ram", "128G")
    assert result.returncode == 1
    nearest = json.loads(result.stdout)
    assert not nearest["fits"]
    assert nearest["refusal"] in result.stderr
    need = nearest["devices"][0]["weights"] / GIB
    assert f"needs {need:.1f} GiB for weights, and --ram allows 128.0 GiB" in result.stderr
    size = int(re.search(r"would fit with --ram (\d+)G", result.stderr)[1])
    make_plan(*flags, "--ram", f"{size}G")
    assert run_plan(*flags, "--ram", f"{size - 1}G").returncode == 1


def test_a_refusal_names_the_longest_context_that_fits(models):
    flags = (models["deepseek-v2"], "--gpus", 2, "--vram", "24G", "--ram", "95G")
    result = run_plan(*flags, "--ctx", 16000000, "--chunk", 512)
    context = int(re.search(r"would fit with --ctx (\d+)", result.stderr)[1])
    assert make_plan(*flags, "--ctx", context, "--chunk", 512)["context"] == context
    assert run_plan(*flags, "--ctx", context + 1, "--chunk", 512).returncode == 1


def test_the_daemon_refuses_a_model_too_large_for_the_machine_before_loading(tmp_path):
    huge = CONFIGS["deepseek-v3"] | {"n_routed_experts": 1024}
    model = write_model(tmp_path / "huge.gguf", huge, mix="F32", seed=None)
    result = run("kmoed", "--model", model, "--gpus", 0)
    assert result.returncode == 1
    assert re.search(r"does not fit: the host needs 9\.\d TiB .* It would fit with", result.stderr)
    assert "load" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus", 8], "describe the GPUs by --vram"),
        (["--gpus", 3, "--vram", "8G,8G"], "--vram gives 2 sizes for --gpus 3"),
        (
            ["--gpus", 0, "--ctx", 512, "--cache-tokens", 100],
            "--cache-tokens 100 cannot hold one sequence of --ctx 512",
        ),
    ],
)
def test_options_that_contradict_each_other_are_refused(flags, message):
    result = run_plan(TINY, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-moe-q4_k_m"])
def test_a_small_budget_leaves_part_of_a_layers_experts_on_the_cpu(name):
    flags = (load_case(name).model, "--gpus", 1, "--ctx", 256, "--chunk", 64)
    plan = make_plan(*flags, "--vram", vram_for_some_experts(*flags))
    assert_dense_on_gpus(plan)
    assert all(layer["experts"].keys() in ({"cpu", "gpu0"}, set()) for layer in plan["layers"])


@pytest.mark.parametrize("name", ["deepseek-v3-q4_k_m", "granite-moe", "llama"])
def test_two_gpus_both_get_layers(name):
    plan = make_plan(load_case(name).model, "--gpus", 2, "--vram", "8G")
    assert {layer["attention"] for layer in plan["layers"]} == {"gpu0", "gpu1"}
    assert plan["devices"][0]["experts"] == 0


@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ("qwen3-30b", {"head_dim": 576}, "head size is 576"),
        ("qwen3-30b", {"moe_intermediate_size": 100}, "expert width is 100"),
        ("deepseek-v2-lite", {"kv_lora_rank": 768}, "kv_lora_rank is 768"),
        ("deepseek-v2-lite", {"qk_rope_head_dim": 320}, "qk_rope_head_dim is 320"),
        ("qwen3-30b", {"num_experts": 2050, "num_hidden_layers": 1}, "number of experts is 2050"),
        ("deepseek-v2-lite", {"hidden_size": 2052}, "hidden size is 2052"),
    ],
)
def test_a_model_past_the_gpu_kernels_limits_stays_on_the_cpu(tmp_path, shape, change, reason):
    model = write_model(tmp_path / "model.gguf", CONFIGS[shape] | change, seed=None)
    plan = make_plan(model, "--vram", "24G", "--ram", "64G")
    assert [device["name"] for device in plan["devices"]] == ["cpu"]
    assert plan["log"].count(f"the CPU runs this model: its {reason}") == 1
    asked = run_plan(model, "--vram", "24G", "--ram", "64G", "--gpus", 1)
    assert asked.returncode == 1
    assert f"cannot run on GPUs: its {reason}" in asked.stderr


def counts_file(path, counts, **changes):
    document = {"format": "kmoe-expert-counts", "version": 1, "model": "qwen3_moe-48x128x2048", "counts": counts}
    path.write_text(json.dumps(document | changes))
    return path


def test_the_most_used_experts_go_to_the_gpu(models, tmp_path):
    counts = [[(1 + (expert * 37 + layer) % 128) ** 3 for expert in range(128)] for layer in range(48)]
    flags = (models["qwen3-30b"], "--vram", "12G", "--ram", "64G", "--expert-counts", tmp_path / "counts.json")
    counts_file(tmp_path / "counts.json", counts)
    hot, cold = make_plan(*flags), make_plan(*flags, "--hot-experts", "off")
    for row, layer in zip(counts, hot["layers"], strict=True):
        assert min(row[e] for e in layer["experts"]["gpu0"]) > max(row[e] for e in layer["experts"]["cpu"])
    assert hot["devices"][0]["read_per_token"] < cold["devices"][0]["read_per_token"] / 4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": 2}, "another version of kmoe wrote it"),
        ({"model": "deepseek_v3-61x256x7168"}, "it is another model's"),
        ({"format": None}, "not a file of expert counts"),
        ({"counts": [list(range(128))] * 47}, "its counts are damaged"),
        ({"counts": [list(range(128))] * 47 + [[-1] * 128]}, "its counts are damaged"),
    ],
)
def test_counts_that_cannot_be_used_give_a_warning_and_the_plain_plan(models, tmp_path, changes, reason):
    path = counts_file(tmp_path / "counts.json", **{"counts": [list(range(128))] * 48} | changes)
    plan = make_plan(models["qwen3-30b"], "--vram", "12G", "--ram", "64G", "--expert-counts", path)
    assert reason in plan["log"]
    assert all(max(layer["experts"]["gpu0"]) < min(layer["experts"]["cpu"]) for layer in plan["layers"])
