"""Asks kmoed for plans."""

import json

from harness import run

PARTS = ("weights", "cache", "workspace", "staging", "overhead")


def run_plan(model, *flags, env=None, **keywords):
    """The machine's own GPUs are hidden, unless `env` shows them."""
    env = {"CUDA_VISIBLE_DEVICES": "", **(env or {})}
    return run("kmoed", "--model", model, "--plan", *flags, env=env, **keywords)


def make_plan(model, *flags, refusable=False, **keywords):
    """The JSON of a plan that fits, with what kmoed logged as "log". With `refusable`, None if it does not fit."""
    result = run_plan(model, "--json", *flags, **keywords)
    if refusable and "does not fit" in result.stderr:
        return None
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert plan["fits"]
    for device in plan["devices"]:
        assert sum(device[part] for part in PARTS) == device["total"] <= device["supply"]
    return plan | {"log": result.stderr}


def refusal(model, *flags):
    """Why kmoed makes no plan."""
    result = run_plan(model, *flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


def vram_for_some_experts(model, *flags, share=0.5):
    """A --vram that holds all attention, the head, staging, and about that share of the routed experts. `flags` give
    --gpus and --ctx."""

    def enough(size):
        plan = make_plan(model, *flags, "--vram", size)
        experts = [device["experts"] for device in plan["devices"]]
        dense = {plan["head"]} | {layer["attention"] for layer in plan["layers"]}
        streams = not experts[0] or all(gpu["staging"] for gpu in plan["devices"] if gpu["name"] in dense)
        return "cpu" not in dense and streams and sum(experts[1:]) >= share * sum(experts)

    low, high = 1 << 16, 1 << 38
    while high > low * 1.002:
        middle = int((low * high) ** 0.5)
        low, high = (low, middle) if enough(middle) else (middle, high)
    # Where the room for KV pages and staging holds the rest, the share leaps to the whole.
    return high if share == 1 or make_plan(model, *flags, "--vram", high)["devices"][0]["experts"] else low


def weights_held(plan):
    """Their bytes, but for the copies of experts in the GPUs' pools."""
    return sum(device["weights"] for device in plan["devices"]) - sum(
        gpu["pool"]["weights"] for gpu in plan["devices"][1:]
    )
