"""The GPUs that GPU tests run on: emulated ones or, with KMOE_TEST_GPUS=real, this machine's."""

import bisect
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import BIN
from model_configs import CONFIGS
from plans import make_plan, vram_for_some_experts

REAL = os.environ.get("KMOE_TEST_GPUS") == "real"
PROGRAMS = BIN if REAL else BIN.parent / "emulated/bin"
CONTEXT = ("--ctx", 192, "--cache-tokens", 512, "--hot-experts", "off", *(() if REAL else ("--threads", 1)))
# A pass of this model has more launches than that of any published one.
DEEP = CONFIGS["qwen3-30b"] | {
    "num_hidden_layers": 200, "vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": 16, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip


@functools.cache
def gpu_count():
    return len(subprocess.check_output(["nvidia-smi", "-L"]).splitlines()) if REAL else 2


@functools.cache
def placed(model, gpus, share, *flags):
    """Flags that put about that share of the routed experts on that many GPUs."""
    if gpus > gpu_count():
        pytest.skip(f"this machine has fewer than {gpus} GPUs")
    flags = ("--gpus", gpus, *CONTEXT, *flags)
    if share == 1:
        return (*flags, "--vram", "1G")
    small = (*flags, "--vram", vram_for_some_experts(model, *flags, share=share))
    plan = make_plan(model, *small)
    if (
        plan["devices"][0]["experts"]
        and plan["head"] != "cpu"
        and any(layer["streamed_to"] for layer in plan["layers"])
    ):
        return small
    # This model's experts are so small that they all fit in the room for its KV pages and staging.
    return (*flags, "--vram", "1G", "--rules", Path(__file__).with_name("even_experts_in_ram.yaml"))


def pools(plan):
    return [device["pool"] for device in plan["devices"][1:]]


def least_vram(model, flags, enough, unit=1 << 10):
    """The least --vram whose plan has all attention on GPUs and is `enough`."""

    def serves(size):
        plan = make_plan(model, *flags, "--vram", size, refusable=True)
        return bool(plan) and all(layer["attention"] != "cpu" for layer in plan["layers"]) and enough(plan)

    sizes = range(unit << 6, unit << 16, unit)
    return sizes[bisect.bisect(sizes, False, key=serves)]


def device_rule(name, **devices):
    return {"match": {"name": name}, "replace": {"kwargs": devices}}


def experts_in_ram(folder, prefill_device="cpu"):
    """With all else on one GPU. Then no result depends on the size of the pool."""
    path = folder / "rules.yaml"
    experts = device_rule(r"\.experts$", generate_device="cpu", prefill_device=prefill_device)
    path.write_text(json.dumps([experts, device_rule(r"^model\.layers\.\d+$|^lm_head$", generate_device="cuda:0")]))
    return path


def host_experts(folder, prefill_device, layers=r"\d+"):
    """A rules file that keeps those layers' routed experts in RAM."""
    rule = device_rule(rf"\.{layers}\.mlp\.experts$", generate_device="cpu", prefill_device=prefill_device)
    path = folder / "rules.yaml"
    path.write_text(json.dumps([rule]))
    return path


def has_experts(model):
    return any(layer["experts"] for layer in make_plan(model, "--gpus", 0)["layers"])


def start_emulated(start_daemon, folder, model, *flags, wait=True, env=(), **settings):
    """`settings` are the emulator's, as in capability=7.0."""
    env = dict(env) | {f"KMOE_EMULATE_{name.upper()}": str(value) for name, value in settings.items()}
    env["KMOE_EMULATE_REPORT"] = str(folder / "report.json")
    return start_daemon(model, *flags, bin_dir=PROGRAMS, env=env, wait=wait)


def final_report(daemon):
    """Stops an emulated daemon, and returns what each GPU did."""
    assert daemon.stop() == 0, daemon.log
    with open(daemon.env["KMOE_EMULATE_REPORT"]) as report:
        return json.load(report)["devices"]
