"""Clients that leave, stall, cancel or crowd each other."""

import itertools
import re
import shutil
import subprocess
import time
from pathlib import Path

import crowd
import numpy as np
import pytest
from harness import ONE_CORE, SAME_IN_ANY_BATCH, Refused, cpu_ticks, load_case, logprobs_error, pb, wait_until
from noise_model import write_noise_model

pytestmark = pytest.mark.threads

# So long that neither of these requests would end within any test.
CONTEXT = 1 << 20
ENDLESS_REPLY = {"tokens": [1], "ignore_eos": True}
ENDLESS_PROMPT = {"tokens": [1] * (CONTEXT - 1)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_noise_model(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture
def daemon(start_daemon, model):
    flags = ["--gpus", 0, "--ctx", CONTEXT, "--chunk", 16, "--sequences", 1, "--threads", 2, "--drain", 0]
    return start_daemon(model, *flags)


def wait_finished(daemon, count):
    wait_until(lambda: daemon.client.status().queue.finished == count)
    return daemon.client.status()


def wait_still(daemon):
    """Returns the status once no pass has run for a while."""

    def still():
        before = daemon.client.status()
        time.sleep(0.2)
        return before.rates.passes == daemon.client.status().rates.passes > 0 and before

    return wait_until(still)


@pytest.mark.parametrize("body", [ENDLESS_PROMPT, ENDLESS_REPLY], ids=["prefill", "decode"])
def test_a_client_that_goes_frees_its_pages(daemon, body):
    leaver = daemon.connect()
    leaver.receive(leaver.send(generate=body))
    assert daemon.client.status().cache.used_tokens > 0
    leaver.close()
    status = wait_finished(daemon, 1)
    assert (status.cache.used_tokens, status.queue.running) == (0, 0)
    assert status.rates.prefill_tokens + status.rates.decode_tokens < CONTEXT // 4


def test_a_queued_request_hears_progress_and_costs_nothing_once_its_client_goes(daemon):
    holder, leaver = daemon.connect(rcvhwm=0), daemon.connect()
    holder.receive(holder.send(generate=ENDLESS_REPLY))
    assert leaver.receive(leaver.send(generate={"tokens": [1] * 100})).progress.queued
    assert daemon.client.status().queue.waiting == 1
    leaver.close()
    status = wait_finished(daemon, 1)
    assert (status.queue.running, status.queue.waiting, status.rates.prefill_tokens) == (1, 0, 1)


def test_after_a_client_is_killed_in_mid_reply_the_next_is_served(daemon):
    expected = daemon.client.generate_ids([2, 3], 10)
    command = daemon.command("generate", "--tokens", 1, "--max-tokens", CONTEXT, "--ignore-eos", "--ids")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
        assert victim.stdout.readline()
        victim.kill()
    assert daemon.client.generate_ids([2, 3], 10) == expected
    assert wait_finished(daemon, 3).cache.used_tokens == 0
    assert daemon.log.count("loaded") == 1


def test_cancel_ends_a_request_of_the_same_connection_only(daemon):
    client = daemon.connect()
    request = client.send(generate=ENDLESS_REPLY)
    client.receive(request)
    assert not daemon.client.call(cancel={"id": request})[0].found
    assert client.call(cancel={"id": request})[0].found
    with pytest.raises(Refused, match="CANCELLED"):
        client.collect(request)
    assert wait_finished(daemon, 1).cache.used_tokens == 0
    assert not client.call(cancel={"id": request})[0].found
    assert client.unclaimed[request] == []


def test_an_id_that_is_in_flight_ends_both_requests(daemon):
    client = daemon.connect()
    request = client.send(generate=ENDLESS_REPLY)
    client.socket.send(pb.Request(version=pb.VERSION_CURRENT, id=request, status={}).SerializeToString())
    with pytest.raises(Refused, match=f"have the id {request}"):
        client.collect(request)
    assert wait_finished(daemon, 1).queue.running == 0


def test_requests_past_the_limit_are_refused_as_busy(daemon):
    client = daemon.connect()
    requests = [client.send(generate=ENDLESS_REPLY) for _ in range(257)]
    with pytest.raises(Refused, match="BUSY: this connection has 256"):
        client.collect(requests[-1])
    client.close()
    assert wait_finished(daemon, 256).queue.waiting == 0


def test_the_queue_has_a_limit_for_all_clients(start_daemon, model):
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 1 << 18, "--max-requests", 2)
    for client in daemon.connect(), daemon.connect():
        client.receive(client.send(generate=ENDLESS_REPLY))
    with pytest.raises(Refused, match="BUSY: the daemon has 2"):
        daemon.client.generate([1])


def test_a_connection_has_a_limit_on_its_prompts_tokens(daemon):
    client, body = daemon.connect(), pb.GenerateRequest(**ENDLESS_PROMPT)
    requests = [client.send(generate=body) for _ in range(17)]
    with pytest.raises(Refused, match="BUSY: this connection has 16777200 prompt tokens"):
        client.collect(requests[-1])


def test_a_deadline_ends_a_request_at_any_stage(daemon):
    for body in ENDLESS_PROMPT, ENDLESS_REPLY:
        with pytest.raises(Refused, match="DEADLINE_EXCEEDED"):
            daemon.client.call(generate=body, timeout_seconds=0.1)
    assert wait_finished(daemon, 2).cache.used_tokens == 0
    holder = daemon.connect(rcvhwm=0)
    holder.receive(holder.send(generate=ENDLESS_REPLY))
    assert "ran out in the queue" in daemon.kmoe("--deadline", 0.05, "generate", "--tokens", 1).stderr
    with pytest.raises(Refused, match="INVALID_ARGUMENT.*timeout_seconds"):
        daemon.client.call(generate=ENDLESS_REPLY, timeout_seconds=float("nan"))


def test_a_slow_reader_is_paused_delays_no_one_and_loses_nothing(start_daemon, tmp_path):
    model = write_noise_model(tmp_path, vocabulary=20_000)
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 512, "--cache-tokens", 512, "--chunk", 4)
    tokens = list(range(512))
    slow = daemon.connect(rcvhwm=1)
    request = slow.send(logits={"tokens": tokens})
    assert wait_still(daemon).rates.prefill_tokens < 256
    # The paused request holds the whole KV cache, and has to give it up.
    assert len(daemon.client.generate_ids([1], 5)) == 5
    assert np.array_equal(slow.collect_logits(request), daemon.client.logits(tokens))


def test_a_paused_client_that_goes_frees_its_pages(daemon):
    slow = daemon.connect(rcvhwm=1)
    slow.send(generate=ENDLESS_REPLY)
    assert wait_still(daemon).queue.running == 1
    slow.close()
    assert wait_finished(daemon, 1).cache.used_tokens == 0


def test_a_client_that_only_sends_is_told_what_was_ignored(start_daemon, tmp_path):
    shutil.copytree(load_case("llama").model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("A long template makes large replies. " * 10_000)
    daemon = start_daemon(tmp_path, "--vocab-only")
    flooder = daemon.connect(rcvhwm=1, sndhwm=0)
    size = daemon.client.call(describe={})[0].ByteSize()
    for _ in range((180 << 20) // size):
        flooder.send(describe={})
    wait_until(lambda: "reads no replies" in daemon.log)
    assert daemon.client.status().vocab_only
    while (reply := pb.Reply.FromString(flooder.socket.recv())).id:
        assert reply.HasField("description")
    assert reply.error.code == pb.Error.BUSY
    assert "ignored" in reply.error.message


def test_conversations_that_overflow_the_kv_cache_each_match_their_run_alone(start_daemon, without_ties):
    case = load_case("deepseek-v3")
    client = start_daemon(
        without_ties(case.model), "--gpus", 0, "--ctx", 192, "--cache-tokens", 192, "--chunk", 32
    ).client
    prompts = [case.tokens[start : start + 40] for start in (0, 20, 50)]
    fields = {"max_tokens": 100, "ignore_eos": True, "logprobs": True, "sampling": {"temperature": 1, "seed": 1}}
    requests = [client.send(generate={"tokens": prompt, **fields}) for prompt in prompts]
    replies = [client.collect_generated(request) for request in requests]
    assert client.status().rates.prefill_tokens > 3 * 40, "nothing was evicted"
    for prompt, reply in zip(prompts, replies, strict=True):
        assert logprobs_error(client, prompt, reply) < 0.01


def test_clients_that_misbehave_spoil_no_other_reply_and_leave_nothing_behind(start_daemon):
    flags = *ONE_CORE, *SAME_IN_ANY_BATCH, "--ctx", crowd.CONTEXT, "--cache-tokens", 1024
    daemon = start_daemon(load_case("qwen3-moe").model, *flags)
    assert len(crowd.Crowd(daemon, prompts=4).run(10, 1)) == 5
    wait_until(lambda: not (queue := daemon.client.status().queue).running + queue.waiting)
    assert daemon.client.status().cache.used_tokens == 0


def thread_counts(daemon, field):
    """A number in /proc's status of each thread, by the thread's id."""
    paths = Path(f"/proc/{daemon.process.pid}/task").glob("*/status")
    return {int(path.parent.name): int(re.search(rf"^{field}:\s*(\d+)", path.read_text(), re.M)[1]) for path in paths}


def test_memory_is_flat_over_a_thousand_requests(start_daemon, model):
    """An allocator's high-water mark rises in bursts that depend on timing. A leak grows in every thousand."""
    # ASan's quarantine would hold on to freed memory, and its timer would give some back at any moment.
    env = {"ASAN_OPTIONS": "quarantine_size_mb=0:allocator_release_to_os_interval_ms=-1"}
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 1024, env=env)

    def resident_kib_after(count):
        for turn in range(count):
            client = daemon.connect()
            if turn % 2:
                client.generate([1] * 20, stop_ids=list(range(64)) * 16, top_logprobs=5)
            else:
                client.logits([1] * 20)
            client.close()
        return thread_counts(daemon, "VmRSS")[daemon.process.pid]

    sizes = map(resident_kib_after, (200, 1000, 1000, 1000))
    assert any(after - before < 1500 for before, after in itertools.pairwise(sizes))


def test_an_idle_daemon_uses_no_cpu(daemon):
    def activity():
        return cpu_ticks(daemon.process.pid), thread_counts(daemon, "voluntary_ctxt_switches")

    if "libtsan" in Path(f"/proc/{daemon.process.pid}/maps").read_text():
        pytest.skip("ThreadSanitizer has a thread that ticks")
    daemon.client.generate_ids([1, 2], 50)
    time.sleep(1.2)  # past the request's one pending keep-alive
    before = activity()
    time.sleep(1.2)
    assert activity() == before
