"""The file that kmoe logits writes, and what becomes of the one that it replaces."""

import fcntl
import io
import resource
import signal
import stat
import subprocess

import numpy as np
import pytest
from harness import PATIENCE, load_case, wait_until

TOKENS = [5, 6, 7]


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(load_case("llama").model, "--gpus", 0, "--ctx", 128)


def command(daemon, path, tokens=TOKENS):
    return daemon.command("logits", "--tokens", ",".join(map(str, tokens)), "--output", path)


def write(daemon, path, tokens=TOKENS, **keywords):
    return subprocess.run(command(daemon, path, tokens), timeout=PATIENCE, check=False, **keywords).returncode


def is_right(daemon, file):
    return np.array_equal(np.load(file), daemon.client.logits(TOKENS))


@pytest.mark.parametrize("name", ["logits.npy", "link.npy"])
def test_only_a_whole_result_replaces_the_old_one(daemon, tmp_path, name):
    path, link = tmp_path / "logits.npy", tmp_path / "link.npy"
    path.write_text("old")
    link.symlink_to(path.name)
    assert write(daemon, tmp_path / name, [10**6]) == 1
    assert path.read_text() == "old"
    assert write(daemon, tmp_path / name) == 0
    assert is_right(daemon, path)
    assert link.is_symlink()
    assert set(tmp_path.iterdir()) == {path, link}


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(daemon, tmp_path):
    path = tmp_path / "logits.npy"
    assert write(daemon, path, umask=0o027) == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert write(daemon, path, umask=0o022) == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_a_descriptor_is_written_in_place(daemon, tmp_path, name):
    with (tmp_path / "held").open("w+b") as held:
        assert write(daemon, name, stdout=held) == 0
        held.seek(0)
        assert is_right(daemon, held)
    assert is_right(daemon, io.BytesIO(subprocess.check_output(command(daemon, name), timeout=PATIENCE)))


def test_a_killed_run_does_not_block_one_with_the_same_process_id(daemon, tmp_path):
    path = tmp_path / "logits.npy"
    container = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("process id namespaces are forbidden here")
    daemon.process.send_signal(signal.SIGSTOP)
    with subprocess.Popen([*container, *command(daemon, path)]) as killed:
        try:
            wait_until(lambda: list(tmp_path.iterdir()))
        finally:
            killed.kill()
            killed.wait()
            daemon.process.send_signal(signal.SIGCONT)
    assert not path.exists()
    subprocess.run([*container, *command(daemon, path)], timeout=PATIENCE, check=True)
    assert is_right(daemon, path)
    assert list(tmp_path.iterdir()) == [path], "what the killed run left is gone"


def test_a_running_writers_file_and_the_users_own_are_spared(daemon, tmp_path):
    names = "logits.npy.partial-0123abcd", "logits.npy.partial-notes.md", "other.npy.partial-0123abcd"
    for name in names:
        (tmp_path / name).touch()
    with (tmp_path / names[0]).open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert write(daemon, tmp_path / "logits.npy") == 0
    assert {path.name for path in tmp_path.iterdir()} == {"logits.npy", *names}


@pytest.mark.parametrize("name", ["logits.npy", "link.npy", "x" * 255], ids=["new", "dangling", "long"])
def test_a_full_disk_leaves_no_cut_file(daemon, tmp_path, name):
    (link := tmp_path / "link.npy").symlink_to("logits.npy")
    assert write(daemon, tmp_path / name, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))) == 1
    assert list(tmp_path.iterdir()) == [link]
    assert write(daemon, tmp_path / name) == 0
    assert is_right(daemon, tmp_path / name) and link.is_symlink()
