"""Experts move between RAM and emulated GPUs between decode steps. expert_moves.c does the moving."""

import json
import os
import subprocess

import numpy as np
import pytest
from gpus import CONTEXT, host_experts
from harness import BIN, load_case, load_family, logits_error

CASES = {"plain": load_case("qwen3-moe"), "shared": load_case("deepseek-v3"), "biases": load_family("gpt-oss")}


# With experts in RAM in every layer, no GPU starts with any. With layer 1 alone, the other layers' stay on the GPUs.
@pytest.mark.parametrize(
    ("name", "gpus", "shards", "layers"),
    [("plain", 1, 1, r"\d+"), ("plain", 2, 2, "1"), ("shared", 2, 2, r"\d+"), ("biases", 2, 1, r"\d+")],
)
def test_moves_keep_the_logits_right_with_no_new_graph(tmp_path, name, gpus, shards, layers):
    case, tokens, logits = CASES[name], tmp_path / "tokens", tmp_path / "logits"
    np.array(case.tokens[:20], "i4").tofile(tokens)
    rules = host_experts(tmp_path, "cpu", layers)
    flags = ("--model", case.model, *CONTEXT, "--gpus", gpus, "--vram", "1G", "--rules", rules)
    flags += ("--shards", shards, "--speculation", "off")
    command = [BIN.parent / "emulated/tests/expert_moves", tokens, logits, *map(str, flags)]
    env = os.environ | {"KMOE_EMULATE_UNWRITTEN": "1", "XDG_STATE_HOME": str(tmp_path)}
    counts = json.loads(subprocess.check_output(command, env=env))
    assert counts["cached"] > counts["evicted"] > 0
    assert (counts["captures"], counts["replays"]) == (2 * gpus, gpus * (counts["steps"] + 1))
    assert logits_error(np.fromfile(logits, "f4").reshape(20, -1), case.logits[:20]) <= case.tolerance
