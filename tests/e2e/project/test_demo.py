"""The demo: its script, and the bundled model against what transformers computes for it."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BIN, DEMO_MODEL, PATIENCE, ROOT

pytestmark = pytest.mark.plain_only

REFERENCE = json.loads((ROOT / "tests/fixtures/demo.json").read_text())


def start_demo(model, prompt):
    # A test run in the background would hand down an ignored SIGINT.
    command = ["env", "--default-signal=INT", ROOT / "client/demo/run", BIN, model, prompt]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def finish(demo):
    """The pipes close only when the daemon has gone too."""
    text, log = demo.communicate(timeout=PATIENCE)
    for folder in re.findall(r"ipc://(\S+)/kmoed.sock", log):
        assert not Path(folder).exists()
    return text, log


@pytest.mark.parametrize("prompt", ["It was a fine morning, and", "--help $(false) '%s' \\n and"])
def test_the_demo_continues_its_prompt(prompt):
    demo = start_demo(DEMO_MODEL, prompt)
    text, log = finish(demo)
    assert demo.returncode == 0, log
    assert text.startswith(f"\n{prompt}") and text.removeprefix(f"\n{prompt}").strip()
    assert "ready: tiny-austen" in log


def test_the_demo_ends_with_the_daemons_reason(tmp_path):
    demo = start_demo(tmp_path / "no such.gguf", "Hello")
    text, log = finish(demo)
    assert (demo.returncode, text) == (1, "")
    assert "no such.gguf" in log


def test_ctrl_c_leaves_no_daemon():
    demo = start_demo(DEMO_MODEL, "Hello")
    assert demo.stderr.readline().startswith("kmoed: ")
    os.killpg(demo.pid, signal.SIGINT)
    finish(demo)
    assert demo.returncode == 128 + signal.SIGINT


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(DEMO_MODEL, "--gpus", 0, "--chunk", 1)  # so that no activation is rounded


def test_the_tokenizer_agrees_with_transformers(daemon):
    assert json.loads(daemon.kmoe("tokenize", input=REFERENCE["text"], check=True).stdout) == REFERENCE["tokens"]


def test_the_model_agrees_with_transformers_and_knows_english(daemon):
    tokens = REFERENCE["tokens"]
    logits = daemon.client.logits(tokens[:-1]).astype(np.float64)
    logprobs = logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(1))
    assert np.abs(logprobs - REFERENCE["logprobs"]).max() < 0.01
    assert np.exp(-logprobs.mean()) < 60, "guessing scores 2,048"


def test_the_model_is_small_and_has_what_a_full_one_has():
    assert sum(path.stat().st_size for path in DEMO_MODEL.iterdir()) < 8_000_000
    layers = json.loads((DEMO_MODEL / "config.json").read_text())["num_hidden_layers"]
    with open(DEMO_MODEL / "model.safetensors", "rb") as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert f"model.layers.{layers}.eh_proj.weight" in tensors
    assert "<|assistant|>" in json.loads((DEMO_MODEL / "tokenizer_config.json").read_text())["chat_template"]
