"""Two groups of sequences take turns on CPU and GPU: the logits, and the gain by the emulator's clock."""

import json

import block_drafters
import numpy as np
import pytest
from clocked import branch_spans, busy_shares, write_shape
from gpus import device_rule
from harness import load_family, logits_error, run
from mixed_steps import Rows, eagle, mix_flags, run_mixes
from model_files import write_folder
from mtp_files import deepseek

pytestmark = [pytest.mark.plain_only]

# The second and third passes have the same groups. The fourth has an odd row where its second group begins.
PASSES = [
    [Rows(34, outputs=0)],
    [Rows(1, wrong=1), 1, 2, 1],
    [1, 2, 1, Rows(1, wrong=1)],
    [Rows(3, outputs=1), Rows(2, outputs=0)],
    [1, 1],
]
ON, OFF = ("--batch-overlap", "on"), ("--batch-overlap", "off")


def routers(outcome):
    return sum(gpu.get("router_top_k", 0) for gpu in outcome.launches)


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("gpt-oss", 1),
        ("gemma4-moe", 2),
        ("qwen4-exp", 1),
        ("glm5-next", 2),
        ("deepseek-v4.1", 2),
    ],
)
def test_logits_are_right_and_a_graph_changes_no_bit(tmp_path, name, gpus):
    case = load_family(name)
    flags = (*mix_flags(case.model, gpus, 0.4), *ON)
    graphs = run_mixes(tmp_path, case.model, case.tokens, PASSES, *flags)
    assert logits_error(*graphs.beside(case.logits)) <= case.tolerance
    assert (graphs.captures, graphs.replays) == (2 * gpus, 3 * gpus)
    plain = run_mixes(tmp_path, case.model, case.tokens, PASSES, *flags, "--no-graphs", seed=2)
    assert np.array_equal(plain.logits, graphs.logits)


def mtp(folder):
    return write_folder(folder / "model", *deepseek()), ()


def dspark(folder):
    return block_drafters.deepseek_v4().write(folder, "folder")


@pytest.mark.parametrize(("make", "gpus"), [(mtp, 1), (eagle, 2), (dspark, 2)])
def test_a_drafter_gets_both_groups_rows_and_layers_may_be_on_the_host(tmp_path, make, gpus):
    (model, drafter), rules = make(tmp_path), tmp_path / "rules.yaml"
    on_host = [r"\.0\.self_attn$", r"\.experts$"]
    rules.write_text(json.dumps([device_rule(name, generate_device="cpu") for name in on_host]))
    flags = mix_flags(model, gpus, 1, *drafter, "--rules", rules)
    split, whole = (
        run_mixes(tmp_path, model, range(32), PASSES[1:], *flags, *choice, drafter=True, watchdog=1)
        for choice in (ON, OFF)
    )
    assert logits_error(split.logits, whole.logits) < 2e-3
    assert routers(split) > routers(whole)


# The least speedup of each (depth, replies). Where it is 1, two groups would be slower.
GAINS = {
    ("qwen3-235b", "server"): {(0, 2): 1.1, (0, 8): 1, (16384, 2): 1.2, (16384, 8): 1.2},
    ("flash-next", "desktop"): {(0, 2): 1.1, (0, 4): 1.05},
    ("flash-next", "server"): {(0, 2): 1, (0, 4): 1},
}


@pytest.mark.parametrize(("name", "host"), GAINS)
def test_cpu_and_gpu_work_at_once_where_that_pays(tmp_path, name, host):
    model, gains = write_shape(tmp_path, name, 12), GAINS[name, host]
    depths, replies = (sorted(set(each)) for each in zip(*gains, strict=True))
    whole, chosen = (
        branch_spans(model, depths, replies, *choice, host=host, memory="6G", steps=7) for choice in (OFF, ())
    )
    for case, gain in gains.items():
        assert whole[case]["branch_tokens"] == chosen[case]["branch_tokens"] > 0
        assert whole[case]["seconds"] / chosen[case]["seconds"] > gain - 0.001, case
        before, after = (busy_shares(spans[case]) for spans in (whole, chosen))
        assert gain == 1 or after["cpu"] + after["gpu0"] > max(1, before["cpu"] + before["gpu0"] + 0.1), case


def test_a_gpu_that_fetches_misses_has_no_time_for_a_second_group(tmp_path):
    model, settings = write_shape(tmp_path, "flash-next", 12), {"memory": "6G", "cpu_share": 0.25, "steps": 7}
    chosen, split = (
        branch_spans(model, [0], [2], *choice, hot_experts="learn", **settings)[0, 2] for choice in ((), ON)
    )
    assert chosen["fetched"] and chosen["seconds"] < 0.96 * split["seconds"]


def test_a_wrong_choice_is_refused():
    result = run("kmoed", "--model", "any", "--batch-overlap", "2")
    assert result.returncode == 2 and '--batch-overlap is "2"; write auto, on or off' in result.stderr
