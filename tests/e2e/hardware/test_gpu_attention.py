"""Attention on emulated GPUs: its kernels on older ones, and when MLA is expanded."""

import os
import subprocess

import numpy as np
import pytest
from gpus import PROGRAMS, final_report, placed, start_emulated
from harness import load_case, logits_error
from model_configs import CONFIGS
from model_shapes import write_model

# No sanitizer sees into emulated kernels.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]


@pytest.mark.parametrize("capability", ["7.0", "7.5", "8.9"])
@pytest.mark.parametrize("program", ["attention", "indexer"])
def test_kernels_agree_with_the_scalar_ones(program, capability):
    """make gpu-NAME runs them as 9.0."""
    env = {**os.environ, "KMOE_EMULATE_CAPABILITY": capability, "KMOE_EMULATE_UNWRITTEN": "1"}
    done = subprocess.run(
        [PROGRAMS.parent / "tests/gpu" / program], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("chunk", "expands"), [(63, False), (64, True)])
def test_mla_is_expanded_for_long_runs(start_daemon, tmp_path, chunk, expands):
    """The second run also expands the first one's latents, and the tokens after it are absorbed."""
    case = load_case("deepseek-v3-q4_k_m")
    assert len(case.tokens) > 2 * chunk
    daemon = start_emulated(start_daemon, tmp_path, case.model, *placed(case.model, 1, 1, "--chunk", chunk))
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    assert ("expand_latents" in final_report(daemon)[0]["launches"]) == expands


@pytest.mark.parametrize(("rank", "expansions"), [(32, 0), (64, 1)])
def test_a_long_slice_of_mla_agrees_with_the_cpu(start_daemon, tmp_path, rank, expansions):
    """A GPU expands once for 1,024 tokens. Where the rank is too small for that to pay, it absorbs 512 at a time."""
    config = CONFIGS["deepseek-v3"] | {
        "num_hidden_layers": 1, "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2,
        "q_lora_rank": 32, "kv_lora_rank": rank, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 32,
    }  # fmt: skip
    model = write_model(tmp_path / "model.gguf", config, mix="F16")
    tokens = np.random.default_rng(0).integers(64, size=540).tolist()
    flags = ("--ctx", 1024, "--chunk", 1024, "--hot-experts", "off", "--threads", 1)
    expected = start_daemon(model, *flags, "--gpus", 0).client.logits(tokens)
    daemon = start_emulated(start_daemon, tmp_path, model, *flags, "--gpus", 1)
    assert logits_error(daemon.client.logits(tokens), expected) < 0.005
    assert final_report(daemon)[0]["launches"].get("expand_latents", 0) == expansions
