"""The daemon's start and end: its socket, its usage errors, systemd's notices and the signals."""

import contextlib
import os
import re
import select
import signal
import socket
import stat
import time
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT, Client, Refused, load_case, pb, preloading, run, wait_until
from noise_model import write_noise_model
from stalls import TWO_SHARDS, frozen_worker

MODEL = load_case("qwen3-moe").model


def socket_path(daemon):
    return Path(daemon.endpoint.removeprefix("ipc://"))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def stops_in_time(daemon, number=signal.SIGTERM, orderly=True):
    start = time.monotonic()
    daemon.process.send_signal(number)
    assert daemon.process.wait(PATIENCE) == 0, daemon.log
    assert time.monotonic() - start < 2
    assert socket_path(daemon).exists() != orderly


def failure(*arguments, status=1, **keywords):
    done = run("kmoed", *arguments, **keywords)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    return done.stderr


class Manager:
    """Takes notices as systemd does."""

    def __init__(self, path):
        self.env = {"NOTIFY_SOCKET": str(path)}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.socket.settimeout(PATIENCE)

    def read_until(self, line):
        lines = []
        while line not in lines:
            lines += self.socket.recv(8192).decode().splitlines()
        return lines

    def drain(self):
        notices = []
        while select.select([self.socket], [], [], 0)[0]:
            notices.append(self.socket.recv(8192))
        return notices

    def take_one_notice_only(self):
        """Fills the socket's queue but for one place, so that the daemon blocks in its second notice."""
        with contextlib.suppress(BlockingIOError):
            while True:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as filler:
                    filler.sendto(b"", socket.MSG_DONTWAIT, self.env["NOTIFY_SOCKET"])
        self.socket.recv(1)


@pytest.fixture
def manager(private_home):
    manager = Manager(private_home / "notify")
    yield manager
    manager.socket.close()
    (private_home / "notify").unlink()


@pytest.fixture
def loading_daemon(start_daemon, manager):
    """A daemon that stays at the start of its load until the manager reads."""
    manager.take_one_notice_only()
    daemon = start_daemon(MODEL, "--gpus", 0, wait=False, env=manager.env)
    wait_until(lambda: daemon.client.status().load.total_bytes)
    return daemon


def test_the_default_socket_is_for_owner_and_group_and_kmoe_finds_it(start_daemon):
    daemon = start_daemon(MODEL, "--vocab-only", listen=False)
    assert (mode(socket_path(daemon)), mode(socket_path(daemon).parent)) == (0o660, 0o700)
    assert run("kmoe", "wait", "--timeout", 30, env=daemon.env).returncode == 0
    assert mode(socket_path(start_daemon(MODEL, "--vocab-only", "--group-access=no"))) == 0o600


def test_a_socket_folder_that_others_can_write_to_is_refused(tmp_path):
    (tmp_path / "kmoe").mkdir()
    (tmp_path / "kmoe").chmod(0o777)
    assert "only you can write to" in failure("--model", MODEL, env={"XDG_RUNTIME_DIR": str(tmp_path)})


def test_a_second_daemon_is_refused_but_a_killed_ones_place_is_free(start_daemon):
    first = start_daemon(MODEL, "--vocab-only", listen=False)
    assert "another kmoed is there" in failure("--model", MODEL, env=first.env)
    assert first.connect().status().pid == first.process.pid
    first.process.kill()
    first.wait()
    assert socket_path(first).exists()
    assert start_daemon(MODEL, "--vocab-only", listen=first.endpoint).client.status().vocab_only


def test_what_is_already_at_the_path_is_left_alone(private_home):
    path = private_home / "taken"
    path.write_text("notes")
    assert "is not a socket" in failure("--model", MODEL, "--listen", f"ipc://{path}")
    assert path.read_text() == "notes"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen()
        assert "another program's" in failure("--model", MODEL, "--listen", f"ipc://{path}")
        assert path.is_socket()


@pytest.mark.parametrize(
    ("endpoint", "words"),
    [
        ("tcp://*:0", "need keys"),
        ("tcp://0.0.0.0:0", "need keys"),
        ("tcp://[::]:0", "need keys"),
        ("tcp://example.invalid:0", "in digits"),
        ("tcp://127.0.0.1", "needs a port"),
        ("tcp://127.0.0.1:70000", "needs a port"),
        ("/run/kmoed.sock", "write ipc://PATH"),
        ("ipc://@kmoe-test", "abstract"),
        ("ipc:///" + "x" * 107, "108 bytes"),
        ("ipc:///nonexistent/kmoed.sock", "No such file"),
    ],
)
def test_an_open_or_wrong_endpoint_is_refused(endpoint, words):
    # With no such model, a daemon that took the endpoint would still end at once.
    assert words in failure("--model", "/nonexistent", "--listen", endpoint)


def test_loopback_tcp(start_daemon, manager):
    daemon = start_daemon(MODEL, "--gpus", 0, listen="tcp://localhost:0", wait=False, env=manager.env)
    endpoint = manager.read_until("READY=1")[-1].split()[-1]
    assert endpoint.startswith("tcp://127.0.0.1:")
    with contextlib.closing(Client(endpoint)) as client:
        assert client.status().pid == daemon.process.pid
    assert "in use" in failure("--model", MODEL, "--listen", endpoint)


def test_usage():
    assert "--model PATH" in failure(status=2)
    assert "--threads: 0" in failure("--model", MODEL, "--threads", 0, status=2)
    flags = set(re.findall(r"--[a-z-]+", run("kmoed", "--help").stdout))
    assert flags == set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs/daemon.md").read_text()))
    assert run("kmoed", "--version").stdout.startswith("kmoed ")


def test_only_verbose_logs_requests(start_daemon):
    quiet, verbose = start_daemon(MODEL, "--gpus", 0), start_daemon(MODEL, "--gpus", 0, "--verbose")
    for daemon in (quiet, verbose):
        daemon.client.generate_ids([1, 2, 3], 4)
        assert daemon.stop() == 0
    assert "3 prompt tokens" in verbose.log
    assert "prompt tokens" not in quiet.log


def test_a_start_that_cannot_work_says_why(manager, private_home):
    assert "choose among scalar" in failure("--model", MODEL, "--isa", "mmx")
    assert "--deferred-experts is 99" in failure("--model", MODEL, "--deferred-experts", 99)
    assert "/nonexistent" in failure("--model", "/nonexistent", env=manager.env)
    assert any(b"/nonexistent" in manager.socket.recv(8192) for _ in range(3))
    assert not (private_home / "kmoe/kmoed.sock").exists()


def test_with_no_usable_gpu_the_cpu_runs_the_model_unless_gpus_were_asked_for(start_daemon):
    no_gpus = {"CUDA_VISIBLE_DEVICES": "-1"}
    daemon = start_daemon(MODEL, env=no_gpus)
    assert daemon.log.count("the CPU runs the model") == 1
    assert daemon.client.status().kernels.gpus == 0
    assert "--gpus 1 asks for GPUs" in failure("--model", MODEL, "--gpus", 1, env=no_gpus)


def test_a_configuration_file_starts_the_daemon(start_daemon, tmp_path):
    (tmp_path / "model").symlink_to(MODEL)
    (tmp_path / "kmoed.conf").write_bytes(b"\xef\xbb\xbfmodel = model\r\nctx = 100\r\nchunk = 9 # tokens\r\n")
    cache = start_daemon(None, "--config", tmp_path / "kmoed.conf", "--ctx", 80).client.status().cache
    assert (cache.context, cache.chunk) == (80, 9)


def test_names_that_are_not_utf8_do_not_break_the_status(start_daemon, tmp_path):
    model = write_noise_model(tmp_path / os.fsdecode(b"caf\xe9-\xe6\xa8\xa1"))
    assert start_daemon(model, "--ctx", 64).client.status().model.path.endswith("caf?-模")


def test_vocab_only_runs_no_model(start_daemon):
    client = start_daemon(MODEL, "--vocab-only").client
    assert client.call(describe={})[0].HasField("tokenizer")
    with pytest.raises(Refused, match="UNSUPPORTED.*--vocab-only"):
        client.logits([1])


def test_the_load_is_visible_to_clients_and_to_systemd(loading_daemon, manager):
    client = loading_daemon.client
    status = client.status()
    assert status.state == pb.Status.LOADING
    assert status.load.done_bytes < status.load.total_bytes
    assert client.call(describe={})[0].HasField("tokenizer")
    with pytest.raises(Refused, match="NOT_READY"):
        client.logits([1])

    lines = manager.read_until("READY=1")
    loading = next(i for i, line in enumerate(lines) if line.startswith("STATUS=loading: 0 bytes of"))
    assert lines[loading - 1].startswith("EXTEND_TIMEOUT_USEC=")
    assert client.status().state == pb.Status.READY
    stops_in_time(loading_daemon)
    assert manager.read_until("STOPPING=1")[-1] == "STATUS=stopping"


def test_watchdog_pings_stop_while_a_worker_is_stalled(start_daemon, manager, tmp_path):
    env = {**manager.env, "WATCHDOG_USEC": "400000"}
    daemon = start_daemon(write_noise_model(tmp_path, layers=2), *TWO_SHARDS, "--ctx", 1 << 19, wait=False, env=env)
    manager.read_until("READY=1")
    manager.read_until("WATCHDOG=1")
    daemon.client.receive(daemon.client.send(generate={"tokens": [1] * 500_000}))
    manager.drain()
    manager.read_until("WATCHDOG=1")

    with frozen_worker(daemon):
        time.sleep(0.3)
        manager.drain()
        warnings = daemon.log.count("watchdog")
        wait_until(lambda: daemon.log.count("watchdog") >= warnings + 4)
        assert not manager.drain()
        assert daemon.client.status().queue.running == 1
    manager.read_until("WATCHDOG=1")


def test_a_daemon_with_no_model_pings_the_watchdog_too(start_daemon, manager):
    start_daemon(MODEL, "--vocab-only", wait=False, env={**manager.env, "WATCHDOG_USEC": "100000"})
    manager.read_until("READY=1")
    assert manager.read_until("WATCHDOG=1") == ["WATCHDOG=1"]


def test_sigterm_while_loading(loading_daemon, manager):
    loading_daemon.process.terminate()
    wait_until(lambda: "stopping" in loading_daemon.log)
    manager.read_until("STOPPING=1")
    stops_in_time(loading_daemon)
    assert "ready" not in loading_daemon.log
    assert "error" not in loading_daemon.log


def test_sigterm_while_the_load_is_stuck(loading_daemon):
    stops_in_time(loading_daemon, orderly=False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_beside_a_thread_that_started_before_main(start_daemon, number):
    stops_in_time(start_daemon(MODEL, "--gpus", 0, env=preloading("early_thread")), number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_prefill_ends_each_request_with_an_error(start_daemon, tmp_path, number):
    daemon = start_daemon(write_noise_model(tmp_path, layers=2), "--gpus", 0, "--ctx", 1 << 19, "--sequences", 1)
    requests = [daemon.client.send(generate={"tokens": [1] * 500_000}) for _ in range(2)]
    wait_until(lambda: (status := daemon.client.status()).queue.waiting == 1 and status.rates.passes)
    stops_in_time(daemon, number)
    for request in requests:
        with pytest.raises(Refused, match="STOPPING"):
            daemon.client.collect(request)


def test_an_old_daemon_leaves_the_socket_of_the_one_that_took_its_path(start_daemon):
    model = load_case("llama").model
    old = start_daemon(model, "--vocab-only")
    files = [old.folder / "kmoed.sock", old.folder / "kmoed.sock.lock"]
    for path in files:
        path.unlink()
    new = start_daemon(model, "--vocab-only", listen=old.endpoint)
    assert old.stop() == 0
    assert all(path.exists() for path in files)
    assert new.connect().status().pid == new.process.pid
    assert new.stop() == 0
    assert not files[0].exists()
