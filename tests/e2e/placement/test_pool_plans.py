"""Plans in which KV pages, staging and cached experts share a GPU's memory, from full-size headers."""

import pytest
from clocked import write_shape
from model_shapes import write_from_header
from plans import make_plan, run_plan
from published_headers import HEADERS, SIGMOID, Header, ends, experts, gqa, heads_of, mlp, moe, norms, sizes

GIB = 1 << 30
# Each header, the bytes of a token's KV cache, and its layers with experts.
MODELS = {
    "Qwen3-235B": (
        Header(
            "qwen3moe", "qwen2",
            sizes(94, 262144, 4096, 12288, 64, 4, 5e6, 1e-6) + experts(128, 8, 1536) + heads_of(128),
            ends(151936, 4096), [(range(94), norms(4096) | gqa(4096, 8192, 512, norm=128) | moe(4096, 128, 1536))]),
        94 * 2048, 94),
    "GLM-4.7": (
        Header(
            "glm4moe", "glm4",
            sizes(92, 202752, 5120, 12288, 96, 8, 1e6, 1e-5) + experts(160, 8, 1536) + heads_of(128) + SIGMOID
            + " rope.dimension_count=64 expert_shared_count=1 leading_dense_block_count=3 expert_weights_scale=2.5",
            ends(151552, 5120),
            [(range(92), norms(5120, "post_attention_norm") | gqa(5120, 12288, 1024, norm=128, biases=True)),
             (range(3), mlp(5120, 12288)), (range(3, 92), moe(5120, 160, 1536, 1536, bias=True))]),
        92 * 4096, 89),
}  # fmt: skip
GPU = ("--gpus", 1, "--vram", "24G")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return {name: write_from_header(folder / f"{name}.gguf", spec[0], "Q4_K_M", None) for name, spec in MODELS.items()}


@pytest.mark.parametrize("context", [1024, 8192, 32768, 40960, 65536, 100000, 131072])
@pytest.mark.parametrize(
    ("name", "ram"), [("Qwen3-235B", "128G"), ("Qwen3-235B", "192G"), ("GLM-4.7", "192G"), ("GLM-4.7", "256G")]
)
def test_every_context_keeps_streaming_and_attention_on_one_24g_gpu(models, name, ram, context):
    plan = make_plan(models[name], *GPU, "--ram", ram, "--ctx", context)
    assert {layer[part] for layer in plan["layers"] for part in ("attention", "feed_forward")} == {"gpu0"}
    assert [layer["streamed_to"] for layer in plan["layers"] if layer["experts"]] == ["gpu0"] * MODELS[name][2]
    assert plan["chunk"] >= min(context, 2048) and plan["long_pass"] >= min(context, 16384)


def test_layers_that_a_long_context_pushes_to_the_cpu_still_stream(models):
    plan = make_plan(models["GLM-4.7"], "--gpus", 1, "--vram", "12G", "--ram", "256G", "--ctx", 131072)
    layers = [(layer["attention"], layer["streamed_to"]) for layer in plan["layers"] if layer["experts"]]
    assert set(layers) == {("cpu", "gpu0"), ("gpu0", "gpu0")}


def test_a_default_kv_cache_leaves_a_small_gpu_room_for_a_long_pass(tmp_path):
    flags = (write_shape(tmp_path, "flash-next", 48), "--gpus", 1, "--vram", "8G", "--ram", "128G", "--ctx", 131072)
    default, large = make_plan(*flags), make_plan(*flags, "--cache-tokens", 524288, "--chunk", 4096)
    assert default["long_pass"] >= 16384 > large["long_pass"]
    assert f"streamed once for up to {default['long_pass']} tokens" in run_plan(*flags).stdout


def test_sliding_windows_take_fewer_sequences_rather_than_the_vram_of_layers(tmp_path):
    model = HEADERS["gemma-4-26B-A4B"].write(tmp_path / "model.gguf")
    flags = (model, "--gpus", 1, "--vram", "12G", "--ram", "64G", "--ctx", 131072)
    default, many = make_plan(*flags), make_plan(*flags, "--sequences", 64)
    assert (default["sequences"], many["sequences"]) == (8, 64)
    assert [{layer["attention"] for layer in plan["layers"]} for plan in (default, many)] == [{"gpu0"}, {"cpu", "gpu0"}]


def test_decode_is_not_given_for_more_hits_than_the_cached_experts_allow(tmp_path):
    model = HEADERS["Kimi-K2-Instruct"].write(tmp_path / "model.gguf")
    for vram, hit_rates in ("12G", []), ("24G", [0.5, 0.7, 0.9]):
        plan = make_plan(model, "--gpus", 1, "--vram", vram, "--ram", "1T", "--ctx", 8192, "--chunk", 512)
        assert plan["devices"][1]["experts"]
        assert [row["hit_rate"] for row in plan["estimates"][0]["decode_at"]] == hit_rates


@pytest.mark.parametrize("name", MODELS)
def test_an_unused_context_costs_no_experts_and_the_plan_says_what_a_full_one_does(models, name):
    flags, token = (models[name], *GPU, "--ram", "512G"), MODELS[name][1]
    short, long = (make_plan(*flags, "--ctx", context)["devices"][1] for context in (8192, 131072))
    assert long["experts"] == long["pool"]["cached_experts"] >= 0.98 * short["experts"]
    pool = short["pool"]
    assert pool["displaced_experts"] / pool["cached_experts"] == pytest.approx(8192 * token / pool["bytes"], rel=0.1)
    assert not pool["kv_in_ram"]
    pool = long["pool"]
    assert pool["displaced_experts"] == pytest.approx(pool["cached_experts"], abs=2)
    assert pool["kv_tokens"] * token == pytest.approx(pool["bytes"], rel=0.01)
    assert pool["kv_in_ram"] == (131072 - pool["kv_tokens"]) * token > 0
    table = run_plan(*flags, "--ctx", 131072).stdout
    assert f"displaces {pool['displaced_experts']} of them. Past {pool['kv_tokens']} tokens" in table
    assert f"stays in RAM ({pool['kv_in_ram'] / GIB:.1f} GiB at full context)" in table


@pytest.mark.parametrize("name", MODELS)
def test_the_default_context_suits_an_agent(models, name):
    assert make_plan(models[name], *GPU, "--ram", "256G")["context"] == 131072


def test_the_plan_says_when_it_needs_more_than_the_ram_option(models):
    flags = (models["GLM-4.7"], *GPU, "--ctx", 131072, "--ram")
    total = make_plan(*flags, "192G")["devices"][0]["total"]
    assert total > 192 * GIB and f"needs {total / GIB:.1f} GiB of RAM in all" in run_plan(*flags, "192G").stdout
    assert "in all" not in run_plan(*flags, "512G").stdout


def test_as_ram_shrinks_only_the_shortfall_lives_in_vram_alone(models):
    flags = (models["Qwen3-235B"], *GPU, "--ctx", 16384, "--cache-tokens", 16384, "--chunk", 2048)
    plans = {ram: make_plan(*flags, "--ram", f"{ram}G")["devices"] for ram in (160, 136, 130, 115)}
    pools = [gpu["pool"]["bytes"] for _, gpu in plans.values()]
    assert pools == sorted(set(pools), reverse=True) and pools[-1] <= 1.01 * GIB
    for ram, (host, gpu) in plans.items():
        assert host["weights"] <= ram * GIB and gpu["total"] > 23.9 * GIB
