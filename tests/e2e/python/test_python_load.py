"""The Python package with more requests in flight than it could have connections."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ONE_CORE, PATIENCE, load_case, wait_until

pytestmark = pytest.mark.plain_only

MANY = """
import kmoe, os
client = kmoe.Client()
start = lambda token: client.generate([1], max_tokens=3, logit_bias={token: 1e6})
replies = [start(token) for token in range(100, 1000)]
if not (child := os.fork()):
    os._exit(start(9).finish().ids != [9] * 3)
assert os.waitpid(child, 0)[1] == 0
for _ in range(3):
    assert [next(reply).id for reply in reversed(replies)] == list(range(999, 99, -1))
assert all(reply.finish().finish_reason == "length" for reply in replies)
"""


def test_900_requests_under_the_usual_limit_of_descriptors(kmoe, endless):
    env = {**os.environ, "KMOE_CONNECT": endless.endpoint, "PYTHONPATH": os.path.dirname(kmoe.__path__[0])}
    command = ["prlimit", "--nofile=1024:1024", sys.executable, "-c", MANY]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def one_connection(kmoe, monkeypatch):
    monkeypatch.setattr(kmoe._connection, "_UNSHARED_CONNECTIONS", 1)


def test_threads_that_share_a_connection_each_get_their_own_reply(kmoe, endless, one_connection):
    def ask(token):
        return kmoe.Client(endless.endpoint).generate([1], max_tokens=9, logit_bias={token: 1e6}).finish().ids

    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(ask, range(100, 300))) == [[token] * 9 for token in range(100, 300)]


def test_on_a_shared_connection_a_cancel_ends_one_request_and_a_lost_daemon_all(
    kmoe, start_daemon, noise, one_connection
):
    daemon = start_daemon(noise, *ONE_CORE, "--ctx", 1 << 18)
    replies = [kmoe.Client(daemon.endpoint).generate([1]) for _ in range(4)]
    wait_until(lambda: daemon.client.status().queue.running == 4)
    replies.pop().cancel()
    del replies[0]
    wait_until(lambda: daemon.client.status().queue.finished == 2)
    assert next(replies[0]) == next(replies[1])
    daemon.process.kill()
    daemon.wait()
    for reply in replies:
        with pytest.raises(kmoe.DaemonLost, match="went away"):
            reply.finish()


def test_wait_tells_of_a_fault(kmoe, start_daemon, tmp_path):
    path = shutil.copyfile(load_case("deepseek-v3-q4_k_m").model, tmp_path / "m.gguf")
    client = kmoe.Client(start_daemon(path, *ONE_CORE, "--offload-disk", "--ram", "1K").endpoint)
    os.truncate(path, 100)
    wait_until(lambda: client.status().fault)
    with pytest.raises(kmoe.Error, match="cannot compute: .*m.gguf has changed"):
        client.wait()
