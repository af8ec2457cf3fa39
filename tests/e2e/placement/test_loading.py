"""Loading on hosts that forbid what the loader would use, and what a load costs in memory."""

import os
import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import FORBID, load_case
from model_configs import QWEN3_30B
from model_files import write_folder
from model_shapes import folder_tensors, write_model

# What is forbidden, and what its warning calls it.
WARNINGS = {
    "io_uring_setup": "io_uring is not",
    "io_uring_enter": "io_uring is not",
    "mbind": "mbind",
    "mlock": "mlock",
    "O_DIRECT": "O_DIRECT",
    "MADV_COLLAPSE": r"MADV_COLLAPSE.*echo advise \| sudo tee \S+/shmem_enabled",
}
MEDIUM = QWEN3_30B | {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 2, "num_experts": 16}
SHARED_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
FAULTS_ARE_HUGE = SHARED_PAGES.exists() and not re.search(r"\[(never|deny)", SHARED_PAGES.read_text())
SANITIZED = bool(os.environ.get("SANITIZE"))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, start_module_daemon):
    """A model of several files with several reads in each, and its logits where nothing is forbidden."""
    folder = write_folder(tmp_path_factory.mktemp("sharded"), MEDIUM, folder_tensors(MEDIUM), shards=3)
    return folder, start_module_daemon(folder, "--gpus", 0, "--ctx", 64, "--shards", 2).client.logits(range(32))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86-64's numbers")
@pytest.mark.parametrize("forbidden", [*WARNINGS, ",".join(WARNINGS)])
def test_what_the_host_forbids_costs_one_warning(start_daemon, sharded, forbidden):
    model, expected = sharded
    prefix = [sys.executable, FORBID, forbidden]
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 64, "--shards", 2, prefix=prefix)
    assert np.array_equal(daemon.client.logits(range(32)), expected)
    for name in forbidden.split(","):
        if name == "MADV_COLLAPSE" and FAULTS_ARE_HUGE:
            assert name not in daemon.log
        elif name != "mlock" or not SANITIZED:  # a sanitizer answers mlock itself
            assert len(re.findall(f"warning: .*{WARNINGS[name]}", daemon.log)) == 1, daemon.log


def test_a_model_may_have_more_files_than_a_process_may_open(start_daemon, tmp_path):
    folder = write_folder(tmp_path, MEDIUM, folder_tensors(MEDIUM, seed=None), shards=110)
    daemon = start_daemon(folder, "--gpus", 0, "--ctx", 64, prefix=["prlimit", "--nofile=64"])
    assert not daemon.client.logits([1]).any()


def test_the_end_of_a_load_is_logged_with_its_rate(start_daemon):
    model = load_case("qwen3-moe-q4_k_m").model
    daemon = start_daemon(model, "--gpus", 0)
    load = daemon.client.status().load
    assert 0.98 * model.stat().st_size < load.done_bytes == load.total_bytes < 1.02 * model.stat().st_size
    assert re.search(r"loaded [\d.]+ MiB in [\d.]+ s, at [\d.]+ \w+/s", daemon.log), daemon.log


@pytest.mark.skipif(SANITIZED, reason="a sanitizer has memory of its own")
def test_a_load_holds_no_second_copy_of_the_weights(start_daemon, tmp_path):
    model = write_model(tmp_path / "m.gguf", QWEN3_30B | {"vocab_size": 1000, "num_hidden_layers": 2}, seed=None)
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 64, "--cache-tokens", 64)
    daemon.client.logits(range(64))
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) << 10
    assert model.stat().st_size > 512 << 20
    assert 0 < peak - model.stat().st_size < 512 << 20
