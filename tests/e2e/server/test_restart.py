"""Weights that outlive the daemon."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from gpus import PROGRAMS, placed
from harness import ONE_CORE, PATIENCE, Refused, load_case, pb, preloading, wait_until
from noise_model import write_noise_model
from plans import make_plan

CASE = load_case("deepseek-v3")


def answer_and_kill(daemon):
    logits = daemon.client.logits(CASE.tokens[:12])
    daemon.process.kill()
    daemon.wait()
    return logits


@pytest.mark.parametrize("flags", [(), ("--quant", "int8", "--shards", 2)], ids=["plain", "quantised"])
def test_after_a_kill_nothing_is_loaded_and_the_answers_are_the_same(fd_store, flags):
    before = answer_and_kill(fd_store.start(CASE.model, *ONE_CORE, *flags))
    assert fd_store.events == ["FDSTORE", "READY"]
    for other_flags in (), ("--ctx", 64, "--sequences", 3):
        daemon = fd_store.start(CASE.model, *ONE_CORE, *flags, *other_flags)
        load = daemon.client.status().load
        assert (load.adopted, load.done_bytes, fd_store.events) == (True, 0, ["READY"])
        assert np.array_equal(answer_and_kill(daemon), before)


def test_a_default_pool_keeps_its_size_when_free_memory_changes(fd_store, start_daemon, tmp_path):
    model, flags, prompt = load_case("qwen3-moe").model, (*ONE_CORE, "--ctx", 65536), [5] * 65
    host = make_plan(model, *flags, "--cache-tokens", 65536)["devices"][0]
    env = {**preloading("other_meminfo"), "KMOE_MEMINFO": str(tmp_path / "meminfo")}

    def run(start, spare_contexts):
        """The pool's contexts, and the tokens that were cached."""
        free = host["total"] + int(spare_contexts * host["cache"])
        (tmp_path / "meminfo").write_text(f"MemAvailable: {free >> 10} kB\n")
        daemon = start(model, *flags, env=env)
        found = (
            daemon.client.status().cache.total_tokens // 65536,
            daemon.client.generate(prompt, max_tokens=1).usage.cached_tokens,
        )
        assert daemon.stop() == 0
        return found

    assert [run(start_daemon, spare) for spare in (3, 7)] == [(2, 0), (4, 0)]
    got = [run(fd_store.start, spare) for spare in (5, 3, 7, 7, 1.5)]
    assert got == [(3, 0), (3, 64), (3, 64), (3, 64), (2, 0)]


def test_only_the_gpus_are_loaded_again(fd_store):
    flags = placed(CASE.model, 1, 0.5)
    before = answer_and_kill(fd_store.start(CASE.model, *flags, bin_dir=PROGRAMS))
    second = fd_store.start(CASE.model, *flags, bin_dir=PROGRAMS)
    load = second.client.status().load
    assert (load.adopted, load.done_bytes > 0, fd_store.events) == (True, True, ["READY"])
    assert np.array_equal(answer_and_kill(second), before)


def change_a_weight(model, fd_store):
    """With the same size and time."""
    path = next(model.glob("*.safetensors"))
    times = path.stat()
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    return ()


def change_the_version(model, fd_store):
    size = os.fstat(fd_store.kept).st_size
    os.pwrite(fd_store.kept, b"0", size - 4096 + os.pread(fd_store.kept, 4096, size - 4096).rindex(b"kmoe store ") + 11)
    return ()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (change_a_weight, "files have changed"),
        (change_the_version, "another version"),
        (lambda *_: ("--shards", 2), "placement has changed"),
        (lambda *_: ("--quant", "int8"), "placement has changed"),
    ],
    ids=["file", "version", "shards", "quant"],
)
def test_weights_that_do_not_match_are_released_before_the_load(fd_store, start_daemon, tmp_path, change, reason):
    model = shutil.copytree(CASE.model, tmp_path / "model", copy_function=shutil.copyfile)
    answer_and_kill(fd_store.start(model, *ONE_CORE))
    flags = (*ONE_CORE, *change(model, fd_store))
    daemon = fd_store.start(model, *flags)
    assert fd_store.events == ["FDSTOREREMOVE", "FDSTORE", "READY"]
    assert reason in daemon.log
    assert np.array_equal(answer_and_kill(daemon), answer_and_kill(start_daemon(model, *flags)))


def test_a_load_that_does_not_finish_leaves_nothing(fd_store, tmp_path):
    """With int4 and one thread, the load takes long enough to be caught."""
    model = write_noise_model(tmp_path, vocabulary=400_000)
    daemon = fd_store.start(model, *ONE_CORE, "--ctx", 64, "--quant", "int4", wait=False)
    while not (status := daemon.client.status()).load.total_bytes:
        pass
    daemon.process.kill()
    daemon.wait()
    assert status.state == pb.Status.LOADING
    assert fd_store.kept is None
    assert not fd_store.start(model, *ONE_CORE, "--ctx", 64).client.status().load.adopted


def test_a_request_in_flight_fails_clearly_and_a_client_goes_on_with_the_next_daemon(fd_store, tmp_path):
    model, flags = write_noise_model(tmp_path), (*ONE_CORE, "--ctx", 1 << 18)
    daemon = fd_store.start(model, *flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    endless = daemon.command("generate", "--tokens", 1, "--max-tokens", 1 << 18, "--ignore-eos", "--ids")
    with (
        subprocess.Popen(endless, **pipes) as victim,
        subprocess.Popen(daemon.command("top", "--interval", 0.05, "-n", 2000), **pipes) as watcher,
    ):
        assert victim.stdout.readline()
        assert watcher.stdout.readline()
        daemon.process.kill()
        daemon.wait()
        assert "went away before it finished" in victim.communicate(timeout=PATIENCE)[1]
        assert victim.returncode != 0
        fd_store.start(model, *flags, listen=daemon.endpoint)
        assert any("with the weights of an earlier daemon" in line for line in watcher.stdout)
        watcher.kill()


def test_a_stop_lets_running_requests_finish_and_takes_no_more(start_daemon, tmp_path):
    daemon = start_daemon(write_noise_model(tmp_path, 20_000), *ONE_CORE, "--ctx", 512, "--chunk", 4, "--drain", 100)
    slow = daemon.connect(rcvhwm=1)
    request = slow.send(logits={"tokens": list(range(512))})
    wait_until(lambda: daemon.client.status().queue.running)
    daemon.process.terminate()
    wait_until(lambda: "stopping" in daemon.log)
    with pytest.raises(Refused, match="STOPPING"):
        wait_until(lambda: not daemon.client.generate_ids([1], 1))
    assert len(slow.collect_logits(request)) == 512
    assert daemon.wait() == 0
