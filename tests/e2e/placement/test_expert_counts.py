"""The daemon counts routing, and keeps the counts across restarts."""

import json
import os
import time

import numpy as np
import pytest
from harness import load_case, wait_until
from stalls import TWO_SHARDS, BusyDisk, frozen_worker

CASE = load_case("qwen3-moe")
CONFIG = json.loads((CASE.model / "config.json").read_text())
ONE_PROMPT = [len(CASE.tokens) * CONFIG["num_experts_per_tok"]] * CONFIG["num_hidden_layers"]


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
    assert first.sum(axis=1).tolist() == ONE_PROMPT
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


@pytest.fixture
def disk(tmp_path):
    return BusyDisk(tmp_path)


def test_a_stop_waits_for_a_busy_disk(start_daemon, disk):
    daemon = start_daemon(CASE.model, "--gpus", 0, *disk.flags, env=disk.env)
    daemon.client.logits(CASE.tokens)
    daemon.process.terminate()
    wait_until(disk.files)
    time.sleep(2)  # past the second that a stuck step gets
    disk.switch.unlink()
    assert daemon.wait() == 0
    assert disk.files() == [disk.path]
    assert read_counts(disk.path).sum(axis=1).tolist() == ONE_PROMPT


@pytest.mark.parametrize(("hours", "stays"), [(0, True), (2, False)])
def test_a_save_removes_only_what_an_old_one_left(serve_once, start_daemon, disk, hours, stays):
    daemon = start_daemon(CASE.model, "--gpus", 0, *disk.flags, env=disk.env)
    daemon.client.logits(CASE.tokens)
    daemon.process.terminate()
    wait_until(disk.files)
    daemon.process.kill()
    daemon.wait()
    [left] = disk.files()
    others = [left.with_name(name) for name in ("counts.json.backup", f"{left.name}.copy", "x" + left.name[1:])]
    for path in (left, *others):
        path.touch()
        os.utime(path, (time.time() - hours * 3600,) * 2)
    serve_once(*disk.flags)
    assert set(disk.files()) == {disk.path, *others, *[left] * stays}


def test_a_disk_that_never_answers_keeps_the_old_counts_and_not_the_daemon(serve_once, start_daemon, disk):
    serve_once("--expert-counts", disk.path)
    daemon = start_daemon(CASE.model, "--gpus", 0, *disk.flags, env=disk.env)
    daemon.client.logits(CASE.tokens)
    assert daemon.stop() == 0
    assert read_counts(disk.path).sum(axis=1).tolist() == ONE_PROMPT


def test_an_idle_daemon_saves_and_a_busy_disk_holds_up_no_request(start_daemon, disk):
    daemon = start_daemon(CASE.model, "--gpus", 0, *disk.flags, env=disk.env | {"SHORT_WAITS": "1"})
    daemon.client.logits(CASE.tokens)
    wait_until(disk.files)
    daemon.client.logits(CASE.tokens)
    assert not disk.path.exists()
    disk.switch.unlink()
    wait_until(lambda: disk.path.exists() and (read_counts(disk.path).sum(axis=1) / 2).tolist() == ONE_PROMPT)


def test_a_stop_during_a_stuck_step_keeps_the_counts_of_earlier_requests(start_daemon, tmp_path):
    path = tmp_path / "counts.json"
    daemon = start_daemon(CASE.model, *TWO_SHARDS, "--expert-counts", path, "--drain", 0)
    daemon.client.logits(CASE.tokens)
    with frozen_worker(daemon) as has_ended:
        daemon.client.send(logits={"tokens": CASE.tokens})
        wait_until(lambda: daemon.client.status().queue.running == 1)
        daemon.process.terminate()
        wait_until(has_ended)
    assert daemon.wait() == 0
    assert read_counts(path).sum(axis=1).tolist() == ONE_PROMPT
