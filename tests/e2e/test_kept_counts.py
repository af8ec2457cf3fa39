"""The daemon counts routing, and keeps the counts across restarts."""

import json

import numpy as np
import pytest
from harness import load_case

CASE = load_case("qwen3-moe")
CONFIG = json.loads((CASE.model / "config.json").read_text())


@pytest.fixture
def serve_once(start_daemon, tmp_path):
    def serve(*flags):
        daemon = start_daemon(CASE.model, "--gpus", 0, *flags, env={"XDG_STATE_HOME": str(tmp_path)})
        daemon.client.logits(CASE.tokens)
        assert daemon.stop() == 0
        return daemon.log

    return serve


def read_counts(path):
    return np.array(json.loads(path.read_text())["counts"])


def test_each_run_adds_to_the_counts_in_the_state_directory(serve_once, tmp_path):
    serve_once()
    [path] = tmp_path.glob("kmoe/*")
    first = read_counts(path)
    assert (
        first.sum(axis=1).tolist() == [len(CASE.tokens) * CONFIG["num_experts_per_tok"]] * CONFIG["num_hidden_layers"]
    )
    serve_once("--threads", 3)
    assert np.array_equal(read_counts(path), 2 * first)


@pytest.mark.parametrize("mode", ["frozen", "off"])
def test_only_learning_writes_the_file(serve_once, tmp_path, mode):
    path = tmp_path / "counts.json"
    serve_once("--expert-counts", path, "--hot-experts", mode)
    assert not any(tmp_path.iterdir())
    serve_once("--expert-counts", path)
    before = path.read_bytes()
    serve_once("--expert-counts", path, "--hot-experts", mode)
    assert path.read_bytes() == before


def test_a_file_that_holds_something_else_is_left_alone(serve_once, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("notes")
    assert f"ignoring the expert counts in {path}" in serve_once("--expert-counts", path)
    assert path.read_text() == "notes"
