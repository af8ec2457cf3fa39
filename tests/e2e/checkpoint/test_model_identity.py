"""Which files the daemon serves, and what it does when they change under it."""

import contextlib
import os
import shutil
import sys

import numpy as np
import pytest
from fd_store import FdStore
from harness import FORBID, ONE_CORE, Refused, load_case, load_family, preloading, wait_until


def stamps(folder):
    stats = {str(path): path.stat() for path in folder.iterdir()}
    return {path: (s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}


def told(model):
    assert len({file.path for file in model.files}) == len(model.files)
    return {file.path: (file.size, file.inode, file.modified_ns, file.changed_ns) for file in model.files}


@pytest.fixture
def folder(tmp_path):
    unread = shutil.ignore_patterns("case.json", "logits.npy")
    return shutil.copytree(load_case("llama").model, tmp_path / "model", ignore=unread)


def test_each_file_is_told_as_it_was_when_opened(start_daemon, folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "generation_config.json").write_text("{}")
    before = stamps(folder)
    monkeypatch.chdir(folder.parent)
    client = start_daemon(folder.name, *ONE_CORE).client
    for path in before:
        os.utime(path, (1, 1))
    assert told(client.status().model) == told(client.call(describe={})[0].model) == before


def test_adopted_weights_are_told_with_the_files_of_this_start(start_daemon, folder, private_home):
    with contextlib.closing(FdStore(private_home / "notices", start_daemon)) as fd_store:
        assert fd_store.start(folder, *ONE_CORE).stop() == 0
        os.utime(folder / "tokenizer.json", (1, 1))
        status = fd_store.start(folder, *ONE_CORE).client.status()
    assert status.load.adopted
    assert told(status.model) == stamps(folder)


def invert_weights(path):
    """Changes signs all over the file, in place, and puts its time back."""
    status, data = path.stat(), np.fromfile(path, np.uint8)
    data[9 + int.from_bytes(data[:8], "little") :: 64] ^= 0x80
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_kept_weights_are_not_adopted_from_an_image_with_the_same_times(start_daemon, folder, private_home):
    def start_in_image(*arguments, env, **keywords):
        return start_daemon(*arguments, env=env | preloading("image_times"), **keywords)

    def adopts():
        daemon = fd_store.start(folder, *ONE_CORE)
        adopted = daemon.client.status().load.adopted
        assert daemon.stop() == 0
        return adopted

    with contextlib.closing(FdStore(private_home / "notices", start_in_image)) as fd_store:
        assert [adopts(), adopts()] == [False, True]
        invert_weights(folder / "model.safetensors")
        assert not adopts()


@pytest.fixture(params=["deepseek-v3-fp8", "gpt-oss-mxfp4"])
def offloaded(start_daemon, tmp_path, request):
    """A daemon that has read no expert yet, its file, and a check of its logits."""
    case = load_family(request.param)
    model = shutil.copytree(case.model, tmp_path / "model", copy_function=shutil.copyfile)
    expected = start_daemon(case.model, *ONE_CORE).client.logits(case.tokens)
    daemon = start_daemon(model, *ONE_CORE, "--offload-disk", "--ram", "1K")

    def check():
        assert np.array_equal(daemon.client.logits(case.tokens), expected)

    return daemon, model / "model.safetensors", check


def test_experts_on_disk_outlast_all_that_changes_no_byte(offloaded):
    daemon, path, check = offloaded
    for change in (
        lambda: os.link(path, path.with_name("backup")),
        lambda: path.chmod(0),
        lambda: os.utime(path),
        lambda: path.rename(path.with_name("moved")),
        lambda: path.write_bytes(bytes(path.with_name("moved").stat().st_size)),
        lambda: shutil.rmtree(path.parent),
    ):
        change()
        check()
        assert not daemon.client.status().fault


def test_changed_experts_on_disk_are_a_fault_until_they_are_put_back(offloaded):
    daemon, path, check = offloaded
    invert_weights(path)
    fault = wait_until(lambda: daemon.client.status().fault)
    assert f"{path} has changed" in fault and "start it again" in fault
    with pytest.raises(Refused, match="INTERNAL.*has changed"):
        check()
    waited = daemon.kmoe("wait")
    assert waited.returncode == 1 and fault in waited.stderr
    assert fault in daemon.kmoe("status").stdout
    assert "kmoe_ready 0" in daemon.kmoe("status", "--prometheus").stdout
    invert_weights(path)
    wait_until(lambda: not daemon.client.status().fault)
    check()


def test_a_change_that_no_notice_tells_of_is_found_by_the_read(offloaded):
    """inotify misses a write through a mapping, as it does one from another host."""
    daemon, path, check = offloaded
    mapped = np.memmap(path, np.uint8)
    mapped[len(mapped) // 4 :: 64] ^= 1
    with pytest.raises(Refused, match="INTERNAL.*has changed"):
        check()
    assert "has changed" in daemon.client.status().fault


def test_a_write_is_told_from_other_changes_before_there_are_checksums(start_daemon, tmp_path):
    case, switch = load_family("deepseek-v3-fp8"), tmp_path / "hold"
    switch.touch()
    env = preloading("held_checksums") | {"HOLD_IF": str(switch)}
    paths, daemons = [], []
    for name in ("linked", "written", "mapped"):  # all at once, since each start waits for its checksums
        model = shutil.copytree(case.model, tmp_path / name, copy_function=shutil.copyfile)
        paths.append(model / "model.safetensors")
        daemons.append(start_daemon(model, *ONE_CORE, "--offload-disk", "--ram", "1K", env=env, wait=False))
    try:
        expected = start_daemon(case.model, *ONE_CORE).client.logits(case.tokens)
        for path, daemon in zip(paths, daemons, strict=True):
            daemon.wait_ready()
            os.link(path, path.with_name("backup"))
            path.chmod(0o600)
            assert np.array_equal(daemon.client.logits(case.tokens), expected)
            assert "still being taken" in daemon.log and not daemon.client.status().fault
        invert_weights(paths[1].with_name("backup"))
        mapped = np.memmap(paths[2], np.uint8)
        mapped[len(mapped) // 4 :: 64] ^= 1
        for daemon in daemons[1:]:
            with pytest.raises(Refused, match="INTERNAL.*has changed"):
                daemon.client.logits(case.tokens)
    finally:
        switch.unlink()
    for daemon in daemons[1:]:
        wait_until(lambda: "before it had checksums" in daemon.client.status().fault)  # noqa: B023
    wait_until(lambda: "have their checksums" in daemons[0].log)
    os.utime(paths[0])
    assert np.array_equal(daemons[0].client.logits(case.tokens), expected)


@pytest.mark.parametrize("touched", [False, True])
def test_a_read_that_keeps_failing_is_a_fault_until_it_works(start_daemon, tmp_path, touched):
    case, switch = load_family("deepseek-v3-fp8"), tmp_path / "failing"
    model = shutil.copytree(case.model, tmp_path / "model", copy_function=shutil.copyfile)
    prefix = [sys.executable, FORBID, "io_uring_setup"]
    env = preloading("failing_reads") | {"FAIL_READS_IF": str(switch)}
    daemon = start_daemon(model, *ONE_CORE, "--offload-disk", "--ram", "1K", prefix=prefix, env=env)
    wait_until(lambda: "have their checksums" in daemon.log)
    expected = daemon.client.logits(case.tokens)
    if touched:
        os.utime(model / "model.safetensors")
    switch.touch()
    with pytest.raises(Refused, match="INTERNAL"):
        daemon.client.logits(case.tokens)
    wait_until(lambda: "model.safetensors: Input/output error" in daemon.client.status().fault)
    switch.unlink()
    wait_until(lambda: not daemon.client.status().fault)
    assert np.array_equal(daemon.client.logits(case.tokens), expected)
