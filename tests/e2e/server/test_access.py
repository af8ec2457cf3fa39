"""Keys for TCP, on the loopback interface, and what the log keeps to itself."""

import contextlib
import re
import stat

import pytest
import zmq
from harness import ONE_CORE, Client, load_case, preloading, run, wait_until

MODEL = load_case("llama").model


@pytest.fixture
def keys(tmp_path):
    for name in "daemon", "friend", "stranger":
        assert run("kmoe", "keygen", tmp_path / name).stdout == (tmp_path / f"{name}.pub").read_text()
    (tmp_path / "allowed").write_text((tmp_path / "friend.pub").read_text())
    return tmp_path


def key_flags(keys):
    return "--secret-key", keys / "daemon", "--allowed-keys", keys / "allowed"


@pytest.fixture
def daemon(start_daemon, keys):
    daemon = start_daemon(MODEL, *ONE_CORE, "--listen", "tcp://127.0.0.1:0", *key_flags(keys))
    daemon.tcp = wait_until(lambda: re.search(r"tcp://127.0.0.1:\d+", daemon.log))[0]
    return daemon


def ask(daemon, keys, name, daemon_key="daemon.pub", env=None):
    flags = ("--key", keys / name, "--daemon-key", keys / daemon_key) if name else ()
    return run("kmoe", "--connect", daemon.tcp, *flags, "generate", "--tokens", 1, "--max-tokens", 2, "--ids", env=env)


def test_only_a_listed_key_is_served(daemon, keys):
    refused = [ask(daemon, keys, "stranger"), ask(daemon, keys, None), ask(daemon, keys, "friend", "stranger.pub")]
    for done, words in zip(refused, ["does not allow this key", "needs --key", "key is another"], strict=True):
        assert (done.returncode != 0, done.stdout) == (True, "")
        assert words in done.stderr
    assert daemon.client.status().queue.finished == 0
    assert (keys / "stranger.pub").read_text().strip() in daemon.log
    assert len(ask(daemon, keys, "friend").stdout.split()) == 2


def test_a_refusal_that_comes_before_the_request_is_explained(daemon, keys):
    assert "does not allow this key" in ask(daemon, keys, "stranger", env=preloading("late_sends")).stderr


def test_an_unlisted_client_gets_not_even_the_status(daemon, keys):
    def connect(name):
        public, secret, theirs = ((keys / n).read_bytes().split()[1] for n in (f"{name}.pub", name, "daemon.pub"))
        return Client(daemon.tcp, curve_publickey=public, curve_secretkey=secret, curve_serverkey=theirs)

    daemon.clients += [stranger := connect("stranger"), plain := Client(daemon.tcp), friend := connect("friend")]
    for refused in stranger, plain:
        refused.socket.sndtimeo = 0
        with contextlib.suppress(zmq.Again):  # the refusal came first
            refused.send(status={})
    wait_until(lambda: "refused a client" in daemon.log)
    assert friend.status().pid == daemon.process.pid
    assert not stranger.socket.poll(200)
    assert not plain.socket.poll(0)


def test_a_change_to_the_list_holds_at_once_however_it_was_saved(daemon, keys):
    line = (keys / "stranger.pub").read_text().strip()
    for text in f"\ufeff{line}\r\n", f"# the laptop\r\t{line}\u00a0 since May", line.replace("public", "Public"):
        (keys / "allowed").write_bytes(text.encode())
        assert ask(daemon, keys, "stranger").returncode == 0
    assert ask(daemon, keys, "friend").returncode != 0
    (keys / "allowed").unlink()
    assert ask(daemon, keys, "stranger").returncode != 0


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda keys: (keys / "allowed").write_text("\n" + (keys / "friend").read_text()), "line 2: this is a secret"),
        (lambda keys: (keys / "allowed").write_text("public short"), "line 1: this is not"),
        (lambda keys: (keys / "allowed").write_text("public key", encoding="utf-16"), "UTF-16"),
        (lambda keys: (keys / "allowed").unlink(), "No such file"),
        (lambda keys: (keys / "daemon").chmod(0o644), "every user can read"),
        (lambda keys: (keys / "daemon").write_text(""), "has 0 keys"),
    ],
)
def test_a_mistake_in_the_keys_is_named(keys, spoil, words):
    spoil(keys)
    done = run("kmoed", "--model", "/nonexistent", "--listen", "tcp://127.0.0.1:0", *key_flags(keys))
    assert words in done.stderr
    assert (keys / "friend").read_text().split()[1] not in done.stderr


def test_keygen_keeps_its_secret_and_replaces_nothing(keys):
    before = (keys / "daemon").read_text()
    assert stat.S_IMODE((keys / "daemon").stat().st_mode) == 0o600
    assert "no key is ever replaced" in run("kmoe", "keygen", keys / "daemon").stderr
    assert (keys / "daemon").read_text() == before
    assert "give both" in run("kmoed", "--model", MODEL, "--secret-key", keys / "daemon").stderr


def test_no_prompt_or_salt_is_logged(start_daemon):
    daemon = start_daemon(MODEL, *ONE_CORE, "--verbose")
    ids = re.findall(r"\d+", daemon.kmoe("tokenize", input="confidential", check=True).stdout)
    daemon.kmoe("--salt", "pepper", "generate", "confidential", "--max-tokens", 2, check=True)
    assert daemon.stop() == 0
    assert "prompt tokens" in daemon.log
    assert not re.search(rf"confidential|pepper|{ids[0]}\D+{ids[1]}\D+{ids[2]}", daemon.log)
