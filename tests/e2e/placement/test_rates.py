"""The host's rates: when they are measured, and the file that keeps them."""

import copy
import json
import subprocess

import pytest
from gpus import PROGRAMS
from harness import load_case, run
from model_configs import CONFIGS
from model_shapes import write_model
from plans import make_plan

pytestmark = pytest.mark.plain_only

TINY = load_case("qwen3-moe").model
CONFIG = CONFIGS["qwen3-30b"] | {"num_hidden_layers": 1, "vocab_size": 256}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sparse") / "model.gguf", CONFIG, "Q4_K", seed=None)


def plan_in(folder, model, *flags, **settings):
    """Returns the plan, and the devices that were measured for it."""
    env = {"KMOE_EMULATE_DEVICES": "1", "KMOE_EMULATE_MEMORY": "32M"}
    env |= {f"KMOE_EMULATE_{name.upper()}": value for name, value in settings.items()}
    flags = ("--threads", 1, "--ctx", 64, "--expert-counts", folder / "counts.json", *flags)
    plan = make_plan(model, *flags, env=env, bin_dir=PROGRAMS)
    return plan, [device for device in ("cpu", "gpu0") if f"measured the rates of {device}" in plan["log"]]


def sources(plan):
    return [device["rates"]["source"] for device in plan["devices"]]


@pytest.fixture(scope="module")
def first(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    plan, measured = plan_in(folder, model)
    assert measured == ["cpu", "gpu0"]
    return plan, json.loads((folder / "counts.rates.json").read_text())


@pytest.fixture
def kept(first, tmp_path):
    """Writes the first start's file, with changes to a device's record, and returns its path."""

    def write(**changes):
        document = copy.deepcopy(first[1])
        for device, record in zip(("cpu", "gpu0"), document["records"].values(), strict=True):
            record |= {"disturbed": False} | changes.get(device, {})
        (tmp_path / "counts.rates.json").write_text(json.dumps(document))
        return tmp_path / "counts.rates.json"

    return write


def test_a_first_start_with_a_gpu_measures_and_the_next_reads(first, kept, model, tmp_path):
    cpu, gpu = (record["rates"] for record in first[1]["records"].values())
    assert {"ram", "Q4_K bytes", "Q4_K operations"} <= set(cpu) and "Q6_K bytes" not in cpu
    assert 1e7 < cpu["Q4_K bytes"] <= cpu["ram"] < 1e13 and 1e7 < cpu["Q4_K operations"] < 1e14
    assert 1e6 < gpu["link"] < 1e13
    kept()
    plan, measured = plan_in(tmp_path, model)
    assert not measured and sources(plan) == ["measured", "measured"]
    assert [device["rates"] for device in plan["devices"]] == [device["rates"] for device in first[0]["devices"]]
    assert plan["estimates"] == first[0]["estimates"]


@pytest.mark.parametrize(("small", "flags"), [(True, ()), (False, ("--gpus", 0)), (False, ("--hot-experts", "off"))])
def test_nothing_is_measured_where_it_would_not_be_used(model, tmp_path, small, flags):
    plan, measured = plan_in(tmp_path, TINY if small else model, *flags)
    assert not measured and set(sources(plan)) == {"assumed"} and not any(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [("--threads", 2), ("--shards", 2), ("--isa", "scalar")])
def test_rates_hold_only_for_what_they_were_measured_with(kept, model, tmp_path, flags):
    kept()
    assert sources(plan_in(tmp_path, model, "--gpus", 0)[0]) == ["measured"]
    assert sources(plan_in(tmp_path, model, "--gpus", 0, *flags)[0]) == ["assumed"]


@pytest.mark.parametrize("change", [{"disturbed": True}, {"time": 1}, {"time": 1 << 40}], ids=str)
def test_a_doubtful_record_is_measured_again_unless_frozen(kept, model, tmp_path, change):
    slow = dict.fromkeys(("link", "memory", "attention", "gemm"), 1000)
    before = (path := kept(gpu0=change | {"rates": slow})).read_bytes()
    plan, measured = plan_in(tmp_path, model, "--hot-experts", "frozen")
    assert not measured and plan["devices"][1]["rates"]["link"] == 1000 and path.read_bytes() == before
    plan, measured = plan_in(tmp_path, model)
    assert measured == ["gpu0"] and plan["devices"][1]["rates"]["link"] > 1000
    assert plan_in(tmp_path, model)[1] == []


def test_a_busy_machine_is_noticed_and_lowers_no_rate(kept, first, model, tmp_path):
    fast = dict.fromkeys(next(iter(first[1]["records"].values()))["rates"], 10**15)
    path = kept(cpu={"rates": fast})
    flags = ("--gpus", 0, "--threads", 1, "--plan", "--measure", "--expert-counts", tmp_path / "counts.json")
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as other:
        try:
            assert run("kmoed", "--model", model, *flags).returncode == 0
        finally:
            other.kill()
    record = next(iter(json.loads(path.read_text())["records"].values()))
    assert record["disturbed"] and record["rates"] == fast


def test_frozen_uses_no_rate_that_it_cannot_keep(model):
    plan, _ = plan_in(model / "below a file", model, "--hot-experts", "frozen")
    assert sources(plan) == ["assumed", "assumed"] and "the rates in" in plan["log"]


def test_a_failed_measurement_is_a_warning(kept, model, tmp_path):
    kept(gpu0={"rates": {}})
    plan, measured = plan_in(tmp_path, model, fail="cudaHostAlloc")
    assert not measured and sources(plan) == ["measured", "assumed"] and "cannot measure" in plan["log"]


HEAD = '{"format": "kmoe-rates", "version": 1, "records": '
BAD_RATES = ("0", "-1e9", "NaN", "1e999", '"1e9"', "null")


@pytest.mark.parametrize(
    "text",
    [
        "notes",
        HEAD,
        HEAD + "[]}",
        HEAD.replace("1", "2") + "{}}",
        *(HEAD + '{"gpu0": {"rates": {"link": ' + rate + "}}}}" for rate in BAD_RATES),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_and_left_alone(tmp_path, text):
    path = tmp_path / "counts.rates.json"
    path.write_text(text)
    plan, _ = plan_in(tmp_path, TINY, *(["--measure", "--gpus", 0] if text == "notes" else []))
    assert f"ignoring the rates in {path}" in plan["log"] and path.read_text() == text
