"""Attention on emulated GPUs: its kernels on older ones, and when MLA is expanded."""

import os
import subprocess

import pytest
from gpus import PROGRAMS, final_report, placed, start_emulated
from harness import load_case, logits_error

# No sanitizer sees into emulated kernels.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]


@pytest.mark.parametrize("capability", ["7.0", "7.5", "8.9"])
@pytest.mark.parametrize("program", ["attention", "indexer"])
def test_kernels_agree_with_the_scalar_ones(program, capability):
    """make gpu-NAME runs them as 9.0."""
    env = {**os.environ, "KMOE_EMULATE_CAPABILITY": capability, "KMOE_EMULATE_UNWRITTEN": "1"}
    done = subprocess.run([PROGRAMS.parent / "tests/gpu" / program], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("chunk", "expands"), [(63, False), (64, True)])
def test_mla_is_expanded_for_long_runs(start_daemon, tmp_path, chunk, expands):
    """The second run also expands the first one's latents, and the tokens after it are absorbed."""
    case = load_case("deepseek-v3-q4_k_m")
    assert len(case.tokens) > 2 * chunk
    daemon = start_emulated(start_daemon, tmp_path, case.model, *placed(case.model, 1, 1, "--chunk", chunk))
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    assert ("expand_latents" in final_report(daemon)[0]["launches"]) == expands
