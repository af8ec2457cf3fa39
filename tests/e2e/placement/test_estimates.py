"""The plan's estimates of speed, against sums made by hand, a recorded run and the emulator's clock."""

import re

import pytest
from clocked import dry_run, write_shape
from gpus import PROGRAMS
from model_configs import CONFIGS
from model_shapes import write_model
from plans import make_plan, run_plan
from rates import with_rates

pytestmark = pytest.mark.plain_only

CPU = ("--gpus", 0, "--ram", "64G", "--ctx", 40960)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sparse") / "model.gguf", CONFIGS["qwen3-30b"], seed=None)


def test_a_cpu_reads_its_way_through_decode_and_computes_its_way_through_prefill(model, tmp_path):
    plan = make_plan(model, *CPU, *with_rates(tmp_path, ram=20e9, operations=1e11))
    layers, heads, kv_heads, head_dim, hidden, experts = 48, 32, 4, 128, 2048, 8 * 3 * 768
    weights = layers * hidden * (experts + 2 * (heads + kv_heads) * head_dim)
    assert [row["depth"] for row in plan["estimates"]] == [0, 16384, 24576]
    for row in plan["estimates"]:
        kv_bytes = row["depth"] * layers * kv_heads * head_dim * 4
        keys = layers * heads * head_dim * 2
        attention = max(kv_bytes / 20e9, 2 * keys * row["depth"] / 1e11)
        assert 1 / row["decode"] == pytest.approx(plan["devices"][0]["read_per_token"] / 20e9 + attention, rel=0.03)
        for prompt in row["prefill"]:
            operations = 2 * (weights + keys * (row["depth"] + prompt["tokens"] / 2))
            assert prompt["rate"] == pytest.approx(1e11 / operations, rel=0.03)


def test_an_h100s_rates_give_about_what_it_did(model, tmp_path):
    """Qwen3-30B-A3B, all on the GPU, decoded 478 tokens a second."""
    rates = with_rates(tmp_path, links=[50e9], memory=0.89 * 3352e9, gemm=152e12, attention=71e12)
    first = make_plan(model, "--gpus", 1, "--vram", "80G", "--ram", "64G", *rates)["estimates"][0]
    assert first["decode"] == pytest.approx(478, rel=0.1)


def test_a_faster_link_speeds_up_prefill_and_not_decode(model, tmp_path):
    flags = ("--gpus", 1, "--vram", "8G", "--ram", "64G", "--ctx", 16384)
    slow, fast = (make_plan(model, *flags, *with_rates(tmp_path, [link]))["estimates"][0] for link in (3e9, 25e9))
    assert fast["prefill"][1]["rate"] > 1.5 * slow["prefill"][1]["rate"]
    assert fast["decode"] == pytest.approx(slow["decode"], rel=0.02)


def test_a_kv_cache_in_ram_slows_decode_by_its_time_on_the_link(model, tmp_path):
    flags = ("--gpus", 1, "--vram", "6G", "--ram", "64G", "--ctx", 131072)
    slow, fast = (make_plan(model, *flags, *with_rates(tmp_path, [link]))["estimates"][-1] for link in (5e9, 25e9))
    fetched = (1 / slow["decode"] - 1 / fast["decode"]) / (1 / 5e9 - 1 / 25e9)
    assert 2e9 < slow["depth"] * 48 * 4 * 128 * 4 - fetched < 6e9, "what VRAM holds"


@pytest.mark.parametrize("memory", ["6G", "24G"])
def test_the_clock_agrees(tmp_path, memory):
    model = write_shape(tmp_path, "qwen3-235b", 8)
    env = {"KMOE_EMULATE_DEVICES": "1", "KMOE_EMULATE_MEMORY": memory, "KMOE_EMULATE_CAPABILITY": "8.9"}
    rows = make_plan(model, "--ctx", 32768, "--ram", "1T", *with_rates(tmp_path), env=env, bin_dir=PROGRAMS)[
        "estimates"
    ]
    long, short, reply = dry_run(model, "16384+1,512+1,1+16", memory=memory, context=32768)["spans"]
    assert rows[0]["prefill"][1]["rate"] == pytest.approx(16384 / long["seconds"], rel=0.3)
    assert rows[1]["prefill"][0]["rate"] == pytest.approx(512 / short["seconds"], rel=0.3)
    assert rows[1]["decode"] == pytest.approx(16 / reply["seconds"], rel=0.2)


def test_the_clock_agrees_where_some_layers_are_on_the_cpu(tmp_path):
    model, flags = write_shape(tmp_path, "qwen3-235b", 24), ("--vram", "2G", "--gpus", 1, "--chunk", 512)
    plan = make_plan(model, "--ctx", 8192, "--ram", "1T", *flags, *with_rates(tmp_path))
    assert {layer["attention"] for layer in plan["layers"]} == {"cpu", "gpu0"}
    [span] = dry_run(model, "4096+1", *flags, context=8192)["spans"]
    assert plan["estimates"][0]["prefill"][1]["rate"] == pytest.approx(4096 / span["seconds"], rel=0.2)


@pytest.mark.parametrize("source", ["measured", "assumed"])
def test_the_text_has_the_same_figures_and_their_source(model, tmp_path, source):
    flags = (*CPU, *(with_rates(tmp_path) if source == "measured" else ()))
    text = run_plan(model, *flags).stdout
    for row in make_plan(model, *flags)["estimates"]:
        short, long = (prompt["rate"] for prompt in row["prefill"])
        assert re.search(rf"\n +{row['depth']} +{short:.0f} +{long:.0f} +{row['decode']:.1f}\n", text)
    assert f"cpu, {source}: Q4_K at 65.0 GB/s" in text and ("--measure" in text) == (source == "assumed")
