"""The emulator's clock gives the times that its model calls for, whatever this machine does meanwhile."""

import json

import pytest
from clocked import PROGRAMS, dry_run, run_clocked, write_shape
from gpus import CONTEXT, host_experts
from harness import MODELS, run

pytestmark = [pytest.mark.plain_only]

LAUNCH = 5e-6
COPY = 1e9 / 25e9
FILL = 1e9 / 900e9
SMALL_COPY = 2.5e6 / 25e9
# A queue holds 1,024 steps, and makes room for 32 at a time. So the last of 2,000 gets in once 976 to 1,008 have run.
# After how long the calls return and the work ends, how long the first link works, and how often it reads the source.
CASES = {
    "one_link": (LAUNCH, COPY, COPY, 1),
    "two_links": (2 * LAUNCH, 1e9 / 6e9, COPY, 2),
    "two_streams": (2 * LAUNCH, 2 * COPY, 2 * COPY, 2),
    "pageable_copy": (3e9 / 65e9, 3e9 / 65e9, 3e9 / 65e9, 0),
    "beside_gpu": (2 * LAUNCH, COPY, COPY, 1),
    "after_event": (2 * LAUNCH, COPY + FILL, COPY, 1),
    "beside_cpu_arithmetic": (COPY, COPY, COPY, 1),
    "beside_cpu_reads": (3.6e9 / 65e9, 3.6e9 / 65e9, 3.6e9 / 65e9, 1),
    "many_copies": (1007 * (SMALL_COPY + LAUNCH), 2000 * (SMALL_COPY + LAUNCH), 2000 * SMALL_COPY, 2000),
    "large_graph": (992 * (SMALL_COPY + 1e-6), 2000 * (SMALL_COPY + 1e-6), 2000 * SMALL_COPY, 2000),
}


def test_small_programs_take_the_time_worked_out_by_hand():
    result = run("clock_cases", bin_dir=PROGRAMS, env={"KMOE_EMULATE_DRY": "1", "KMOE_EMULATE_LANES": "16,4"})
    assert result.returncode == 0, result.stderr
    found = {case.pop("name"): tuple(case.values()) for case in map(json.loads, result.stdout.splitlines())}
    assert found == {name: pytest.approx(figures, rel=0.002) for name, figures in CASES.items()}


@pytest.mark.parametrize(("host", "ram", "operations"), [("desktop", 65e9, 4e12), ("server", 600e9, 20e12)])
def test_the_daemon_measures_the_models_rates(tmp_path, host, ram, operations):
    report = dry_run(write_shape(tmp_path, "qwen3-235b", 2), "1+1", lanes=(16, 4), host=host)
    assert report["figures"] == "modelled, not measured"
    rates = report["rates"]
    assert (rates["ram"], rates["cpu_bytes"], rates["cpu_operations"]) == (ram, ram, operations)
    for gpu, link in zip(rates["gpus"], (25e9, 6e9), strict=True):
        assert gpu == pytest.approx({"link": link, "memory": 900e9, "gemm": 170e12}, rel=0.05)


def test_the_cpu_takes_as_long_as_its_experts_bytes_and_operations(tmp_path):
    """Three layers' experts, each of 3 x 1,536 x 4,096 weights in 4.5 to 6.6 bits. A prompt skips the last layer's."""
    model, weights = write_shape(tmp_path, "qwen3-235b", 3), 3 * 1536 * 4096
    report = dry_run(model, "2048+1,1+11", "--rules", host_experts(tmp_path, "cpu"), "--chunk", 2048)
    prefill, decode = report["spans"]
    assert prefill["cpu"] == pytest.approx(2 * 2048 * 8 * 2 * weights / 4e12, rel=0.04)
    assert 4.5 < decode["cpu"] * 65e9 * 8 / (12 * 3 * 8 * weights) < 5.3
    assert prefill["experts_copied"] == 0


def test_a_dry_run_takes_as_long_as_one_with_arithmetic(tmp_path):
    flags = (MODELS / "qwen3-moe", "40+4", *CONTEXT, "--gpus", 1, "--rules", host_experts(tmp_path, "cpu"))
    real, dry = (run_clocked(*flags, dry=dry)["spans"][0] for dry in (0, 1))
    assert dry["seconds"] == pytest.approx(real["seconds"], rel=0.02)
    assert dry["gpus"][0]["to_gpu_bytes"] == real["gpus"][0]["to_gpu_bytes"]


def test_the_trace_has_what_the_cpu_and_the_gpu_did(tmp_path):
    trace = tmp_path / "trace.json"
    [span] = dry_run(write_shape(tmp_path, "qwen3-235b", 3), "1000+1", memory="4G", trace=trace)["spans"]
    events = json.loads(trace.read_text().rstrip(",\n") + "]")
    start = max(event["ts"] + event["dur"] for event in events) - 1e6 * span["seconds"]
    for lane, seconds in enumerate((span["cpu"], span["gpus"][0]["kernels"])):
        busy = sum(event["dur"] for event in events if event["tid"] == lane and event["ts"] >= start)
        assert 0 < busy / 1e6 == pytest.approx(seconds, rel=0.02)


def test_figures_repeat_exactly_and_routing_follows_the_seed(tmp_path):
    model = write_shape(tmp_path, "qwen3-235b", 6)
    first, again, other = (dry_run(model, "3000+3", lanes=(16, 4), memory="4G", seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first["spans"] != other["spans"]


@pytest.mark.parametrize(("locality", "hits"), [(0, 1 / 8), (0.67, 0.67)])
def test_made_up_routing_has_the_locality_that_is_asked_for(tmp_path, locality, hits):
    report = dry_run(write_shape(tmp_path, "flash-next", 12), "1000+8", memory="6G", context=4096, locality=locality)
    assert report["lru_hits"] == pytest.approx(hits, abs=0.025)
    assert report["unpriced_kernels"] == ""
