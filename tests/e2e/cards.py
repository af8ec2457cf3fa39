"""The cards that GPU tests run on: emulated ones or, with KMOE_CARDS=real, this machine's."""

import functools
import json
import os
import subprocess

import pytest
from harness import BIN
from plans import make_plan, vram_for_some_experts

REAL = os.environ.get("KMOE_CARDS") == "real"
PROGRAMS = BIN if REAL else BIN.parent / "emulated/bin"
CONTEXT = ("--ctx", 128, "--cache-tokens", 512, "--hot-experts", "off", *(() if REAL else ("--threads", 1)))


@functools.cache
def card_count():
    return len(subprocess.check_output(["nvidia-smi", "-L"]).splitlines()) if REAL else 2


@functools.cache
def placed(model, gpus, share, *flags):
    """Flags that put about that share of the routed experts on that many cards."""
    if gpus > card_count():
        pytest.skip(f"this machine has fewer than {gpus} cards")
    flags = ("--gpus", gpus, *CONTEXT, *flags)
    return (*flags, "--vram", "1G" if share == 1 else vram_for_some_experts(model, *flags, share=share))


def host_experts(folder, prefill_device, layers=r"\d+"):
    """A rules file that keeps those layers' routed experts in RAM."""
    kwargs = {"generate_device": "cpu", "prefill_device": prefill_device}
    path = folder / "rules.yaml"
    path.write_text(json.dumps([{"match": {"name": rf"\.{layers}\.mlp\.experts$"}, "replace": {"kwargs": kwargs}}]))
    return path


def has_experts(model):
    return any(layer["experts"] for layer in make_plan(model, "--gpus", 0)["layers"])


def start_emulated(start_daemon, folder, model, *flags, wait=True, **settings):
    """`settings` are the emulator's, as in capability=7.0."""
    env = {f"KMOE_EMULATE_{name.upper()}": str(value) for name, value in settings.items()}
    env["KMOE_EMULATE_REPORT"] = str(folder / "report.json")
    return start_daemon(model, *flags, bin_dir=PROGRAMS, env=env, wait=wait)


def final_report(daemon):
    """Stops an emulated daemon, and returns what each card did."""
    assert daemon.stop() == 0, daemon.log
    with open(daemon.env["KMOE_EMULATE_REPORT"]) as report:
        return json.load(report)["devices"]
