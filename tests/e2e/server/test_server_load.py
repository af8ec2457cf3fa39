"""Many clients at once: tenants' shares, and more connections than the daemon has descriptors."""

import contextlib
import re
import resource
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ONE_CORE, PATIENCE, Client, Refused, load_case, preloading, run, wait_until
from noise_model import write_noise_model

pytestmark = pytest.mark.threads

CONTEXT = 1 << 18
ENDLESS = {"tokens": [1], "ignore_eos": True}
USUAL_LIMIT = ["prlimit", "--nofile=1024:1024"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_noise_model(tmp_path_factory.mktemp("model"), layers=2)


def send_endless(daemon, count, tenant):
    """Each on a connection of its own, and in the daemon before the next is sent."""
    sent = []
    for _ in range(count):
        client = daemon.connect(rcvhwm=0)
        sent.append((client, client.send(generate=ENDLESS, tenant=tenant)))
        client.status()
    return sent


def test_a_tenant_has_one_share_over_all_its_connections(start_daemon, model):
    daemon = start_daemon(model, *ONE_CORE, "--ctx", CONTEXT, "--sequences", 2, "--drain", 0)
    send_endless(daemon, 6, b"alice")
    wait_until(lambda: daemon.client.status().queue.running == 2)
    assert daemon.client.call(generate={**ENDLESS, "max_tokens": 1}, tenant=b"bob")[-1].usage.generated_tokens == 1
    assert wait_until(lambda: daemon.client.status().queue.finished) == 1
    with pytest.raises(Refused, match="INVALID_ARGUMENT.*tenant is 65"):
        daemon.client.call(generate=ENDLESS, tenant=bytes(65))


@pytest.mark.parametrize("sequences", [1, 4])
def test_a_tenant_cannot_fill_the_queue_against_others(start_daemon, model, sequences):
    daemon = start_daemon(
        model, *ONE_CORE, "--ctx", CONTEXT, "--sequences", sequences, "--max-requests", 4, "--drain", 0
    )
    alice = send_endless(daemon, 4, b"alice")
    wait_until(lambda: daemon.client.status().queue.running == sequences)
    with pytest.raises(Refused, match="BUSY: the daemon has 4"):
        daemon.client.call(generate=ENDLESS, tenant=b"alice")
    bob = send_endless(daemon, 2, b"bob")
    for client, request in alice[2:]:
        with pytest.raises(Refused, match="BUSY: .*gave way"):
            client.collect(request)
    for tenant in b"alice", b"bob":
        with pytest.raises(Refused, match="BUSY: the daemon has 4"):
            daemon.client.call(generate=ENDLESS, tenant=tenant)
    assert all(client.call(cancel={"id": request})[0].found for client, request in alice[:2] + bob)


@pytest.fixture
def held():
    """An ExitStack for more sockets than the usual limit allows."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(before[1], 8192), before[1]))
    with contextlib.ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def connect_idle(held, family, address, count):
    """Returns once the daemon has greeted or closed each."""
    for _ in range(count):
        connection = held.enter_context(socket.socket(family))
        connection.connect(address)
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        assert poller.poll(PATIENCE * 1000)


def test_idle_connections_past_the_limit_keep_nobody_out_and_leave_the_daemon_its_files(start_daemon, held):
    case = load_case("deepseek-v3")
    daemon = start_daemon(case.model, *ONE_CORE, "--offload-disk", "--ram", "1K", prefix=USUAL_LIMIT)
    connect_idle(held, socket.AF_UNIX, str(daemon.folder / "kmoed.sock"), 1100)
    assert daemon.connect().generate_ids(case.tokens, 2) == daemon.client.generate_ids(case.tokens, 2)
    assert daemon.client.status().resident_bytes
    assert daemon.stop() == 0
    assert list(daemon.folder.glob("kmoe/experts-*.json"))


def test_clients_past_the_limit_are_refused_until_there_is_room(start_daemon, model):
    daemon = start_daemon(model, *ONE_CORE, "--ctx", 64, prefix=["prlimit", "--nofile=128:128"])
    clients = [daemon.connect(reconnect_ivl=100) for _ in range(100)]
    waiting = {client: client.send(status={}) for client in clients}
    wait_until(lambda: "connections are being refused" in daemon.log)
    assert "too many connections" in wait_until(lambda: daemon.kmoe("status").stderr)
    while waiting:
        for client in wait_until(lambda: [each for each in waiting if each.socket.poll(0)]):
            assert client.receive(waiting.pop(client)).status.pid == daemon.process.pid
            client.close()


def test_connections_with_no_key_keep_out_neither_local_nor_keyed_clients(start_daemon, model, held, tmp_path):
    for name in "daemon", "friend":
        run("kmoe", "keygen", tmp_path / name, check=True)
    flags = "--secret-key", tmp_path / "daemon", "--allowed-keys", tmp_path / "friend.pub"
    daemon = start_daemon(model, *ONE_CORE, "--ctx", 64, "--listen", "tcp://127.0.0.1:0", *flags, prefix=USUAL_LIMIT)
    endpoint, port = wait_until(lambda: re.search(r"(tcp://127.0.0.1:(\d+))", daemon.log)).groups()
    public, secret, theirs = ((tmp_path / n).read_bytes().split()[1] for n in ("friend.pub", "friend", "daemon.pub"))
    early = Client(endpoint, curve_publickey=public, curve_secretkey=secret, curve_serverkey=theirs, reconnect_ivl=-1)
    held.callback(early.close)
    early.status()
    connect_idle(held, socket.AF_INET, ("127.0.0.1", int(port)), 1100)
    keys = "--key", tmp_path / "friend", "--daemon-key", tmp_path / "daemon.pub"
    for done in daemon.kmoe("status"), run("kmoe", "--connect", endpoint, *keys, "status"):
        assert done.returncode == 0, done.stderr
    assert early.status().pid == daemon.process.pid


def test_a_burst_of_connections_waits_in_the_listen_queue(start_daemon, model, held):
    daemon = start_daemon(model, *ONE_CORE, "--ctx", 64, prefix=USUAL_LIMIT)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(250):
            connection = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
            connection.connect(str(daemon.folder / "kmoed.sock"))
        clients = [daemon.connect(reconnect_ivl=-1) for _ in range(250)]
        requests = [client.send(generate={**ENDLESS, "max_tokens": 2}) for client in clients]
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert all(len(c.collect_generated(r).tokens) == 2 for c, r in zip(clients, requests, strict=True))


def test_tenants_that_crowd_each_other_get_a_reply_or_busy(start_daemon, model):
    daemon = start_daemon(model, "--gpus", 0, "--threads", 2, "--ctx", 64, "--sequences", 2, "--max-requests", 6)

    def keep_asking(number, client):
        served = 0
        while served < 10:
            body = {"generate": {**ENDLESS, "max_tokens": 8}, "tenant": b"%d" % (number % 3)}
            for request in [client.send(**body) for _ in range(1 + number)]:
                try:
                    assert len(client.collect_generated(request).tokens) == 8
                    served += 1
                except Refused as refusal:
                    assert refusal.code == "BUSY"
            client.call(status={"expert_counts": True})

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(keep_asking, range(5), [daemon.connect() for _ in range(5)]))
    wait_until(lambda: not daemon.client.status().cache.used_tokens)


def test_a_blocked_queue_moves_on_though_the_clock_is_set_back(start_daemon, tmp_path):
    flags = *ONE_CORE, "--ctx", 512, "--cache-tokens", 512, "--chunk", 4
    daemon = start_daemon(write_noise_model(tmp_path, vocabulary=20_000), *flags, env=preloading("clock_set_back"))
    stalled = daemon.connect(rcvhwm=1)
    stalled.receive(stalled.send(logits={"tokens": list(range(512))}))
    # Only time makes the stalled request give up the whole KV cache.
    assert len(daemon.client.generate_ids([1], 5)) == 5
    assert daemon.client.status().queue.preemptions == 1
