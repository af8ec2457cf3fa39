"""The Python package, against the real daemon. tests/packages/check builds and installs it."""

import json
import os
import pickle
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from harness import ONE_CORE, PATIENCE, ROOT, ids_of, load_case, logits_error, pb, run, wait_until
from noise_model import ENDLESS_CONTEXT

pytestmark = pytest.mark.plain_only

CASE = load_case("llama")
PROMPT = CASE.tokens[:12]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in "daemon", "friend", "stranger":
        run("kmoe", "keygen", folder / name, check=True)
    return folder


@pytest.fixture(scope="module")
def daemon(start_module_daemon, keys):
    flags = "--listen", "tcp://127.0.0.1:0", "--secret-key", keys / "daemon", "--allowed-keys", keys / "friend.pub"
    daemon = start_module_daemon(CASE.model, *ONE_CORE, "--no-prefix-cache", "--ctx", len(CASE.tokens), *flags)
    daemon.tcp = wait_until(lambda: re.search(r"tcp://127.0.0.1:\d+", daemon.log))[0]
    return daemon


@pytest.fixture
def client(kmoe, daemon):
    return kmoe.Client(daemon.endpoint)


def wait_idle(daemon):
    wait_until(lambda: not ((queue := daemon.client.status().queue).running or queue.waiting))


def test_its_version_is_the_programs(client):
    project = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())["project"]
    assert project["version"] == client.status().daemon_version


def test_status_and_wait(kmoe, client, daemon):
    status = client.wait(0)
    assert (status.state, status.pid) == (kmoe.Status.READY, daemon.process.pid)
    assert status.model.vocabulary == CASE.logits.shape[1]
    assert pickle.loads(pickle.dumps(status)) == status
    assert pickle.loads(pickle.dumps(client)).status().pid == status.pid


def test_logits_and_scores_are_those_of_transformers(client):
    logits = client.logits(np.array(CASE.tokens))
    assert logits.dtype == np.float32 and logits.flags.writeable
    assert logits_error(logits, CASE.logits) < CASE.tolerance
    np.testing.assert_allclose(client.logits(CASE.tokens, last_only=True), logits[-1:], atol=0.02)

    logprobs = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[4:-1]
    expected = logprobs[np.arange(len(logprobs)), CASE.tokens[5:]]
    scores = client.score(CASE.tokens, first=5, top_logprobs=3)
    np.testing.assert_allclose(scores.logprobs, expected, atol=0.02)
    np.testing.assert_allclose(scores.top_logprobs, -np.sort(-logprobs)[:, :3], atol=0.02)
    np.testing.assert_allclose(np.take_along_axis(logprobs, scores.top_ids, 1), scores.top_logprobs, atol=0.02)
    assert scores.perplexity == pytest.approx(np.exp(-expected.mean()), rel=0.02)
    assert scores.usage.prompt_tokens == len(CASE.tokens)
    assert client.score(PROMPT).top_ids.shape == (len(PROMPT) - 1, 0)


def test_logits_that_take_several_replies(kmoe, endless):
    assert np.array_equal(kmoe.Client(endless.endpoint).logits(range(60)), endless.client.logits(range(60)))


def test_each_sampling_field_reaches_the_daemon(client, daemon):
    fields = {"top_k": 2, "top_p": 0.2, "min_p": 0.7, "repetition_penalty": 9, "presence_penalty": -9}
    fields |= {"frequency_penalty": -9, "temperature": 5, "seed": 0, "logit_bias": {7: 9.0}}
    assert set(fields) == set(pb.Sampling.DESCRIPTOR.fields_by_name)
    draw = random.Random(0)
    choices = [[], *([name] for name in fields)]
    choices += [draw.sample(sorted(fields), 4) for _ in range(int(os.environ.get("KMOE_ROUNDS", "4")))]
    replies = []
    for names in choices:
        sampling = {"temperature": 1, "seed": 1, **{name: fields[name] for name in names}}
        replies.append(client.generate(PROMPT, max_tokens=12, ignore_eos=True, **sampling).finish().ids)
        sampling["logit_bias"] = [{"id": i, "bias": bias} for i, bias in sampling.get("logit_bias", {}).items()]
        assert replies[-1] == daemon.client.generate_ids(PROMPT, 12, **sampling), names
    assert replies[0] not in replies[1 : 1 + len(fields)]


@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"top_p": 0}, {"top_k": 9, "seed": 3}])
def test_the_defaults_are_the_commands(client, daemon, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = daemon.kmoe("generate", "--tokens", ",".join(map(str, PROMPT)), "-n", 8, "--json", *flags, check=True)
    assert client.generate(PROMPT, max_tokens=8, **options).finish().ids == json.loads(done.stdout)["tokens"]


def test_a_reply_has_log_probabilities_a_reason_and_usage(client, daemon):
    expected = daemon.client.generate(PROMPT, max_tokens=6, ignore_eos=True, top_logprobs=3)
    reply = client.generate(PROMPT, max_tokens=6, ignore_eos=True, top_logprobs=3)
    assert (reply.finish_reason, reply.usage) == (None, None)
    assert [(token.id, token.logprob, list(token.top.items())) for token in reply] == [
        (token.id, token.logprob, [(top.id, top.logprob) for top in token.top]) for token in expected.tokens
    ]
    assert (reply.finish_reason, reply.stop_token, reply.usage.generated_tokens) == ("length", None, 6)

    ids = ids_of(expected)
    stopped = client.generate(PROMPT, stop_ids={ids[3]}, ignore_eos=True).finish()
    assert stopped.ids == ids[: ids.index(ids[3])]
    assert (stopped.finish_reason, stopped.stop_token.id, stopped.stop_token.logprob) == ("stop", ids[3], None)


def test_threads_and_interleaved_replies_share_a_client(client):
    def start(token):
        return client.generate(PROMPT, max_tokens=5, logit_bias={token: 1e6})

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda token: start(token).finish().ids, range(8, 40))) == [[n] * 5 for n in range(8, 40)]
    assert [(a.id, b.id) for a, b in zip(start(8), start(9), strict=True)] == [(8, 9)] * 5


def leave_by_break(reply):
    for _ in reply:
        break


def leave_by_exception(reply):
    with pytest.raises(KeyError):
        for _ in reply:
            raise KeyError


def leave_the_block(reply):
    with reply:
        next(reply)


@pytest.mark.parametrize("leave", [leave_by_break, leave_by_exception, leave_the_block])
def test_leaving_cancels_a_reply_that_is_still_held(kmoe, endless, leave):
    reply = kmoe.Client(endless.endpoint).generate([1])
    leave(reply)
    wait_idle(endless)
    assert (reply.finish_reason, len(reply.ids), list(reply)) == ("cancelled", 1, [])


def test_dropping_a_reply_cancels_it(kmoe, endless):
    reply = kmoe.Client(endless.endpoint).generate([1])
    wait_until(lambda: endless.client.status().queue.running)
    del reply
    wait_idle(endless)


@pytest.mark.parametrize("method", ["generate", "logits", "score"])
def test_ctrl_c_cancels_a_long_prompt(kmoe, endless, method):
    def interrupt():
        wait_until(lambda: endless.client.status().queue.running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    options = {"last_only": True} if method == "logits" else {}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    # The traceback keeps every frame alive, as an interactive prompt does.
    with pytest.raises(KeyboardInterrupt) as traceback:
        thread.start()
        list(getattr(kmoe.Client(endless.endpoint), method)([1] * 200_000, **options))
    thread.join()
    signal.signal(signal.SIGINT, before)
    wait_idle(endless)
    del traceback


def test_salt_and_deadline(kmoe, endless, monkeypatch):
    def cached(**settings):
        return kmoe.Client(endless.endpoint, **settings).generate([2] * 70, max_tokens=1).finish().usage.cached_tokens

    assert [cached(salt="a"), cached(salt=b"a"), cached(salt="b"), cached()] == [0, 69, 0, 0]
    monkeypatch.setenv("KMOE_SALT", "c")
    assert [cached(), cached(salt="c")] == [0, 69]
    with pytest.raises(kmoe.DeadlineExceeded):
        kmoe.Client(endless.endpoint, deadline=0.02).generate([1]).finish()


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda c: c.generate("It was"), "InvalidArgument", "tokens is 'It was'; give a flat list of token ids"),
        (lambda c: c.logits(np.ones((1, 3), int)), "InvalidArgument", "flat list"),
        (lambda c: c.logits([1.5]), "InvalidArgument", "flat list"),
        (lambda c: c.logits([1 << 40]), "InvalidArgument", "tokens cannot be"),
        (lambda c: c.logits([99999]), "InvalidArgument", "99999"),
        (lambda c: c.logits([]), "InvalidArgument", "token"),
        (lambda c: c.generate([1], top_k=-1), "InvalidArgument", "top_k cannot be -1"),
        (lambda c: c.generate([1], max_tokens=0), "InvalidArgument", "max_tokens is 0"),
        (lambda c: c.generate([1], top_p=2).finish(), "InvalidArgument", "top_p"),
        (lambda c: c.score([1]), "InvalidArgument", "cannot score 1 tokens"),
        (lambda c: c.score([1] * 5000), "ContextExceeded", "5,?000"),
        (lambda c: type(c)("localhost:5555").status(), "InvalidArgument", "is not an endpoint"),
        (lambda c: type(c)(salt="x" * 65), "InvalidArgument", "65 bytes"),
        (lambda c: type(c)(key="alone"), "InvalidArgument", "give both"),
    ],
)
def test_a_mistake_is_explained(kmoe, client, call, kind, words):
    with pytest.raises(getattr(kmoe, kind), match=words):
        call(client)


def test_only_a_listed_key_is_served(kmoe, daemon, keys, monkeypatch):
    with pytest.raises(kmoe.AccessDenied, match=re.escape((keys / "stranger.pub").read_text().strip())):
        kmoe.Client(daemon.tcp, key=keys / "stranger", daemon_key=keys / "daemon.pub").status()
    with pytest.raises(kmoe.DaemonLost, match="the daemon's key is another"):
        kmoe.Client(daemon.tcp, key=keys / "friend", daemon_key=keys / "stranger.pub").status()
    with pytest.raises(kmoe.DaemonLost, match="it needs key and daemon_key"):
        kmoe.Client(daemon.tcp).status()
    monkeypatch.setenv("KMOE_CONNECT", daemon.tcp)
    monkeypatch.setenv("KMOE_KEY", str(keys / "friend"))
    monkeypatch.setenv("KMOE_DAEMON_KEY", str(keys / "daemon.pub"))
    assert kmoe.Client().status().pid == kmoe.Client(daemon.endpoint).status().pid == daemon.process.pid


def test_a_refusal_that_comes_before_the_request_is_explained(kmoe, daemon, keys, monkeypatch):
    def connect_and_dawdle(connection, connect=kmoe._connection.Connection._connect):
        connect(connection)
        socket, monitor = connection._sockets
        assert monitor.poll(PATIENCE * 1000)
        socket.disconnect(daemon.tcp)  # ZeroMQ does this itself, unless the refusal came before connect() returned
        assert not socket.poll(0, zmq.POLLOUT)

    monkeypatch.setattr(kmoe._connection.Connection, "_connect", connect_and_dawdle)
    with pytest.raises(kmoe.AccessDenied, match="does not allow this key"):
        kmoe.Client(daemon.tcp, key=keys / "stranger", daemon_key=keys / "daemon.pub").status()


def test_key_files_as_people_save_them(kmoe, daemon, keys, tmp_path):
    def connect(data, mode=0o600):
        (tmp_path / "key").write_bytes(data)
        (tmp_path / "key").chmod(mode)
        return kmoe.Client(daemon.tcp, key=tmp_path / "key", daemon_key=keys / "daemon.pub")

    line = (keys / "friend").read_text().strip()
    for text in f"\ufeff{line}\r\n", f"# the laptop\r\t{line}\u00a0 since May", line.replace("secret", "Secret"):
        assert connect(text.encode()).status().pid == daemon.process.pid
    for data, mode, words in [
        (line.encode(), 0o644, "chmod o-r"),
        (line.encode("utf-16"), 0o600, "UTF-16"),
        (line[:-1].encode(), 0o600, "line 1: this is not"),
        (f"{line}\n{line}".encode(), 0o600, "has 2 keys"),
        ((keys / "friend.pub").read_bytes(), 0o644, "this is a public key"),
    ]:
        with pytest.raises(kmoe.InvalidArgument, match=words) as raised:
            connect(data, mode)
        assert line.split()[1][:30] not in str(raised.value)


def test_it_looks_where_the_command_looks(kmoe, daemon, endless, monkeypatch, tmp_path):
    monkeypatch.setattr(kmoe._endpoint, "TEMPORARY", str(endless.folder))
    monkeypatch.setattr(kmoe._endpoint, "SYSTEM_SOCKET", daemon.endpoint.removeprefix("ipc://"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(endless.folder))
    client, folder = kmoe.Client(), endless.folder / "kmoe"
    assert client.status().pid == endless.process.pid == json.loads(run("kmoe", "status", "--json").stdout)["pid"]

    monkeypatch.delenv("XDG_RUNTIME_DIR")
    assert client.status().pid == daemon.process.pid
    temporary = folder.rename(endless.folder / f"kmoe-{os.geteuid()}")
    assert client.status().pid == endless.process.pid
    temporary.chmod(0o770)
    assert client.status().pid == daemon.process.pid
    temporary.rename(folder).chmod(0o700)

    monkeypatch.setattr(kmoe._endpoint, "SYSTEM_SOCKET", str(tmp_path / "absent"))
    with pytest.raises(kmoe.NoDaemon, match=r'no daemon is running .* "kmoed --model PATH"'):
        client.status()


def test_a_daemon_that_is_absent_late_silent_killed_and_back(kmoe, start_daemon, noise, private_home):
    endpoint = f"ipc://{private_home}/python.sock"
    client, flags = kmoe.Client(endpoint), (*ONE_CORE, "--ctx", ENDLESS_CONTEXT, "--drain", 0)
    with pytest.raises(kmoe.NoDaemon, match="not ready after 0.01 s: no daemon is listening"):
        client.wait(0.01)
    first = start_daemon(noise, *flags, listen=endpoint, wait=False)
    assert client.wait(PATIENCE).pid == first.process.pid

    reply = client.generate([1])
    next(reply)
    first.process.send_signal(signal.SIGSTOP)
    os.waitpid(first.process.pid, os.WUNTRACED)
    with pytest.raises(kmoe.DaemonLost, match="silent for 0.05 s"):
        kmoe.Client(endpoint, silence_limit=0.05).status()
    first.process.kill()
    first.wait()
    with pytest.raises(kmoe.NoDaemon):
        client.status()

    second = start_daemon(noise, *flags, listen=endpoint)
    with pytest.raises(kmoe.DaemonLost, match="went away before it finished"):
        reply.finish()
    assert reply.finish_reason is None
    again = client.generate([1])
    assert next(again) == reply.tokens[0]
    second.process.terminate()
    with pytest.raises(kmoe.DaemonLost):
        again.finish()
    assert second.wait() == 0


def test_a_closed_port_is_noticed_at_once(kmoe):
    with socket.socket() as unused, pytest.raises(kmoe.NoDaemon, match="no daemon is listening at tcp"):
        unused.bind(("127.0.0.1", 0))
        kmoe.Client(f"tcp://127.0.0.1:{unused.getsockname()[1]}").status()


def last_reply(version=pb.VERSION_CURRENT, **body):
    return pb.Reply(version=version, id=1, last=True, **body).SerializeToString()


@pytest.mark.parametrize(
    ("frame", "kind", "words"),
    [
        (b"\xff\xff", "Error", "does not speak kmoe's protocol"),
        (last_reply(version=2), "Unsupported", "version 2"),
        (last_reply(), "Error", "does not cover"),
        (last_reply(error={"code": "BUSY", "message": "later"}), "Busy", "later"),
        (last_reply(error={"code": "NOT_READY", "message": '"kmoe wait" waits'}), "NotReady", r"Client.wait\(\)"),
    ],
)
def test_replies_that_a_sound_daemon_seldom_sends(kmoe, private_home, frame, kind, words):
    with zmq.Context.instance().socket(zmq.ROUTER) as router:
        router.bind(endpoint := f"ipc://{private_home}/{kind}{len(frame)}.sock")
        reply = kmoe.Client(endpoint).generate([1])
        router.send_multipart([router.recv_multipart()[0], frame])
        with pytest.raises(getattr(kmoe, kind), match=words):
            reply.finish()


def test_a_program_that_ends_in_mid_reply_exits_quietly(kmoe, endless):
    program = "import kmoe; reply = kmoe.Client().generate([1]); print(next(reply).id)"
    env = {**os.environ, "KMOE_CONNECT": endless.endpoint, "PYTHONPATH": os.path.dirname(kmoe.__path__[0])}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "") and int(done.stdout) >= 0
    wait_idle(endless)
