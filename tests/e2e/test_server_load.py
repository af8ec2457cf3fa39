"""Many clients at once: tenants' shares, and more connections than the daemon has descriptors."""

import pytest
from harness import ONE_CORE, Refused, wait_until
from noise_model import write_noise_model

CONTEXT = 1 << 18
ENDLESS = {"tokens": [1], "ignore_eos": True}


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
