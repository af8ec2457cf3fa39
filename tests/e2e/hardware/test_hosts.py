"""One binary on hosts that are less than this one: an older CPU, or fewer cores than threads."""

import os
import platform
import shutil
import sys

import pytest
from harness import FORBID, HAS_AMX, ONE_CORE, cpu_ticks, load_case, logits_error

# Sanitizers do not run under QEMU.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="it needs qemu-user")
@pytest.mark.parametrize(("cpu", "kernels"), [("Haswell", "avx2"), ("Nehalem", "scalar")])
def test_a_cpu_without_avx512(start_daemon, cpu, kernels):
    case, prefix = load_case("qwen3-moe-q4_k_m"), ["qemu-x86_64", "-cpu", cpu]
    daemon = start_daemon(case.model, "--gpus", 0, "--threads", 1, "--ctx", 64, "--chunk", 7, prefix=prefix)
    assert f"CPU kernels: {kernels}\n" in daemon.log
    assert logits_error(daemon.client.logits(case.tokens[:8]), case.logits[:8]) <= case.tolerance
    forced = start_daemon(case.model, "--isa", "avx512", prefix=prefix, wait=False)
    assert forced.wait() == 1
    assert 'no "avx512" kernels' in forced.log


def test_more_threads_than_cores_do_not_spin_against_each_other(start_daemon):
    """The reply takes under a second of CPU time. With a time slice spun at each barrier, it would take minutes."""
    case, prefix = load_case("qwen3-moe-q4_k_m"), ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    assert start_daemon(case.model, "--gpus", 0, "--ctx", 64, prefix=prefix).client.status().kernels.threads == 1
    daemon = start_daemon(case.model, "--gpus", 0, "--ctx", 512, "--threads", 16, prefix=prefix)
    assert len(daemon.client.generate([1], max_tokens=400, ignore_eos=True).tokens) == 400
    assert cpu_ticks(daemon.process.pid) < 1000


@pytest.mark.skipif(not HAS_AMX, reason="this CPU has no AMX")
def test_amx_that_linux_does_not_grant(start_daemon):
    case, prefix = load_case("qwen3-moe-q4_k_m"), [sys.executable, FORBID, "AMX"]
    assert "CPU kernels: amx\n" in start_daemon(case.model, *ONE_CORE).log
    daemon = start_daemon(case.model, *ONE_CORE, prefix=prefix)
    assert "CPU kernels: avx512+vnni+vbmi+bf16\n" in daemon.log and daemon.log.count("AMX") == 1
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    forced = start_daemon(case.model, "--isa", "amx", prefix=prefix, wait=False)
    assert forced.wait() == 1 and "Linux does not grant it" in forced.log
