"""What each request means, and how a wrong one is answered."""

import os
import subprocess
import sys

import numpy as np
import pytest
import zmq
from harness import PATIENCE, ROOT, Refused, generate_protocol, ids_of, load_case, logits_error, pb
from noise_model import write_noise_model

# A dense model, since single rows are compared here, and rounding can send a row to another expert.
CASE = load_case("llama")
PROMPT = CASE.tokens[:20]
VOCABULARY = CASE.logits.shape[1]


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CASE.model, "--gpus", 0, "--ctx", 64, "--chunk", 16, "--threads", 2)


@pytest.fixture
def client(daemon):
    return daemon.connect()


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def refusal(client, **body):
    with pytest.raises(Refused) as caught:
        client.call(**body)
    return caught.value


def test_status_describes_the_daemon_and_counts_its_work(daemon, client):
    before = client.status()
    assert (before.state, before.pid) == (pb.Status.READY, daemon.process.pid)
    assert (before.model.family, before.model.vocabulary) == ("llama", VOCABULARY)
    assert (before.cache.context, before.cache.chunk, before.kernels.threads) == (64, 16, 2)
    assert before.load.done_bytes == before.load.total_bytes > 0
    [host] = before.devices
    assert (host.name, host.attention_layers) == ("host", before.model.layers)

    usage = client.generate(PROMPT, max_tokens=5, ignore_eos=True).usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens) == (20, 0, 5)
    after = client.status()
    assert after.rates.prefill_tokens - before.rates.prefill_tokens == 20
    assert after.rates.decode_tokens - before.rates.decode_tokens == 4
    assert after.rates.passes - before.rates.passes == 3 + 4  # the last token of a greedy request has a pass of its own
    assert (after.queue.finished - before.queue.finished, after.queue.running, after.cache.used_tokens) == (1, 0, 0)


def test_the_tokenizer_is_sent_unless_the_client_has_it(client):
    [whole] = client.call(describe={})
    assert whole.tokenizer.ByteSize() > VOCABULARY
    [known] = client.call(describe={"known_tokenizer_hash": whole.model.tokenizer_hash})
    assert known.model == whole.model
    assert not known.HasField("tokenizer")


def test_greedy_tokens_and_their_logprobs_follow_the_logits(start_daemon, tmp_path):
    client = start_daemon(write_noise_model(tmp_path, vocabulary=1000), "--gpus", 0, "--ctx", 64).client
    reply = client.generate(PROMPT, max_tokens=10, ignore_eos=True, top_logprobs=3)
    rows = log_softmax(client.logits(PROMPT + ids_of(reply)))[len(PROMPT) - 1 : -1]
    for token, row in zip(reply.tokens, rows, strict=True):
        assert token.id == token.top[0].id
        assert token.logprob == pytest.approx(row[token.id], abs=0.005)
        assert [other.logprob for other in token.top] == pytest.approx(np.sort(row)[:-4:-1], abs=0.005)


def test_the_last_row_alone(client):
    assert logits_error(client.logits(CASE.tokens[:64], last_only=True), CASE.logits[63:64]) <= CASE.tolerance


@pytest.mark.parametrize("first", [0, 17, 63])
def test_scores_are_the_prompts_logprobs(client, first):
    tokens = CASE.tokens[:64]
    parts = client.call(score={"tokens": tokens, "first": first})
    start = max(first, 1)
    assert parts[0].position == start
    scored = [token for part in parts for token in part.tokens]
    assert [token.id for token in scored] == tokens[start:]
    expected = log_softmax(client.logits(tokens))[np.arange(start - 1, 63), tokens[start:]]
    assert [token.logprob for token in scored] == pytest.approx(
        expected, abs=0.005 if first < 2 else 0.03
    )  # a pass begins at `first`, and rounds otherwise


def test_a_seed_repeats_a_reply_and_no_seed_does_not(client):
    def reply(**seed):
        return client.generate_ids(PROMPT, 20, temperature=5, **seed)

    assert reply(seed=0) == reply(seed=0) != reply(seed=1)
    assert reply() != reply()


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_narrow_to_greedy(client, narrowing):
    assert client.generate_ids(PROMPT, 10, temperature=5, **narrowing) == client.generate_ids(PROMPT, 10)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, [7, 7, 7, 7]),
        ({"presence_penalty": 1500}, [7, 8, 7, 7]),
        ({"frequency_penalty": 600}, [7, 7, 8, 7]),
        ({"repetition_penalty": 2}, [8, 7, 7, 7]),
    ],
)
def test_bias_and_penalties(client, penalty, expected):
    biases = [{"id": 7, "bias": 5000}, {"id": 8, "bias": 4000}]
    assert client.generate_ids([7], 4, logit_bias=biases, **penalty) == expected


def test_a_stop_id_ends_the_reply_and_is_not_in_it(client):
    whole = client.generate_ids(PROMPT, 12, temperature=5, seed=1)
    reply = client.generate(PROMPT, ignore_eos=True, stop_ids=[whole[8]], sampling={"temperature": 5, "seed": 1})
    assert ids_of(reply) == whole[: whole.index(whole[8])]
    assert (reply.finish_reason, reply.stop_token.id) == (pb.Generated.STOP, whole[8])


def test_each_eos_ends_the_reply_unless_ignored(start_daemon, tmp_path):
    client = start_daemon(write_noise_model(tmp_path, eos=[3, 9]), "--ctx", 64).client
    for eos in (3, 9):
        fields = {"max_tokens": 2, "sampling": {"logit_bias": [{"id": eos, "bias": 100}]}}
        reply = client.generate([1], **fields)
        assert (ids_of(reply), reply.finish_reason, reply.stop_token.id) == ([], pb.Generated.STOP, eos)
        assert ids_of(client.generate([1], ignore_eos=True, **fields)) == [eos, eos]
    assert "no tokenizer" in client.call(describe={})[0].tokenizer_error


@pytest.mark.parametrize("kind", ["generate", "logits", "score"])
def test_a_prompt_over_the_context_is_refused_with_both_numbers(client, kind):
    error = refusal(client, **{kind: {"tokens": CASE.tokens[:65]}})
    assert error.code == "CONTEXT_EXCEEDED"
    assert "65 tokens" in error.message
    assert "context length is 64" in error.message


@pytest.mark.parametrize(("prompt", "limit", "count"), [(60, 100, 4), (60, 0, 4), (60, 2**32 - 1, 4), (64, 5, 1)])
def test_a_full_context_ends_the_reply(client, prompt, limit, count):
    reply = client.generate(CASE.tokens[:prompt], max_tokens=limit, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (count, pb.Generated.LENGTH)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tokens": []}, "empty"),
        ({"tokens": [1, VOCABULARY]}, f"id {VOCABULARY}"),
        ({"tokens": [-1]}, "id -1"),
        ({"stop_ids": [VOCABULARY]}, "stop_ids"),
        ({"stop_ids": [1] * 1025}, "1024"),
        ({"top_logprobs": 65}, "top_logprobs is 65"),
        ({"system_tokens": 1000}, "system_tokens is 1000"),
        ({"lasting_tokens": 1000}, "lasting_tokens is 1000"),
        ({"sampling": {"temperature": -1}}, "temperature is -1"),
        ({"sampling": {"temperature": float("nan")}}, "temperature is nan"),
        ({"sampling": {"top_p": 95}}, "top_p is 95"),
        ({"sampling": {"min_p": 2}}, "min_p is 2"),
        ({"sampling": {"repetition_penalty": -1}}, "repetition_penalty"),
        ({"sampling": {"presence_penalty": float("inf")}}, "presence_penalty"),
        ({"sampling": {"logit_bias": [{"id": -2}]}}, "logit_bias holds the id -2"),
        ({"sampling": {"logit_bias": [{"id": 1, "bias": float("inf")}]}}, "logit_bias"),
        ({"sampling": {"logit_bias": [{"id": i, "bias": -np.inf} for i in range(VOCABULARY)]}}, "bans every token"),
    ],
)
def test_a_wrong_value_is_named(client, fields, words):
    error = refusal(client, generate={"tokens": [1], **fields})
    assert error.code == "INVALID_ARGUMENT"
    assert words in error.message


def test_a_score_needs_something_to_score(client):
    assert "two tokens" in refusal(client, score={"tokens": [1]}).message
    assert "first is 2" in refusal(client, score={"tokens": [1, 2], "first": 2}).message


def with_unknown_field(message):
    message.MergeFromString(b"\xf8\x07\x01")  # field 127
    return message


def serialized(**fields):
    return pb.Request(**{"version": pb.VERSION_CURRENT, "id": 5, **fields}).SerializeToString()


@pytest.mark.parametrize(
    ("frames", "request_id", "code", "words"),
    [
        ([b"GET / HTTP/1.1"], 0, "MALFORMED", "not a Request"),
        ([b"", serialized(status={})], 0, "MALFORMED", "2 frames"),
        ([serialized()], 5, "MALFORMED", "no body"),
        ([serialized(version=2, status={})], 5, "WRONG_VERSION", "version 2"),
        ([serialized() + b"\xfa\x07\x00"], 5, "UNSUPPORTED", "field 127 of Request"),
        ([serialized(logits=with_unknown_field(pb.LogitsRequest()))], 5, "UNSUPPORTED", "of LogitsRequest"),
        ([serialized(generate={"sampling": with_unknown_field(pb.Sampling())})], 5, "UNSUPPORTED", "of Sampling"),
        ([serialized() + b"\xf8\x07\x01" * 4_000_000], 0, "MALFORMED", "too many parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_message_that_is_no_request_gets_an_error(client, frames, request_id, code, words):
    client.socket.send_multipart(frames)
    with pytest.raises(Refused, match=f"{code}: .*{words}"):
        client.collect(request_id)
    assert client.status().state == pb.Status.READY


def test_damaged_requests_each_get_a_last_reply(client):
    random = np.random.default_rng(1)
    sampling = {"temperature": 1, "top_k": 5, "top_p": 0.9, "seed": 3, "logit_bias": [{"id": 2, "bias": 1}]}
    good = [
        serialized(generate={"tokens": PROMPT[:3], "max_tokens": 2, "top_logprobs": 2, "sampling": sampling}),
        serialized(score={"tokens": PROMPT[:3], "first": 1}),
        serialized(describe={"known_tokenizer_hash": "00"}),
    ]
    for turn in range(600):
        damaged = bytearray(good[turn % 3])
        damaged[random.integers(len(damaged))] = random.integers(256)
        client.socket.send(damaged)
        while not pb.Reply.FromString(client.socket.recv()).last:
            pass
    assert client.status().cache.used_tokens == 0


def test_a_request_over_the_size_limit_closes_that_connection_alone(daemon, client):
    sender = daemon.connect()
    sender.status()
    with sender.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        sender.socket.send(bytes((16 << 20) + 1))
        assert monitor.poll(PATIENCE * 1000)
        sender.socket.disable_monitor()
    assert client.status().state == pb.Status.READY


def test_logits_come_in_bounded_messages(start_daemon, tmp_path):
    client = start_daemon(write_noise_model(tmp_path, vocabulary=100_000), "--ctx", 64).client
    parts = client.call(logits={"tokens": list(range(7))})
    assert [(part.position, part.rows) for part in parts] == [(0, 2), (2, 2), (4, 2), (6, 1)]
    assert [part.HasField("usage") for part in parts] == [False, False, False, True]


def test_a_nan_fails_that_request_alone(start_daemon, tmp_path):
    daemon = start_daemon(write_noise_model(tmp_path, nan_token=5), "--ctx", 64, "--cache-tokens", 64)
    client = daemon.client
    before = client.logits([1, 2, 3])
    for kind in ("generate", "logits", "score"):
        error = refusal(client, **{kind: {"tokens": [1, 5] + [2] * 40}})
        assert error.code == "NOT_FINITE"
        assert "NaN" in error.message
        # The KV cache has one page, which now holds NaN beyond these three tokens.
        assert np.array_equal(client.logits([1, 2, 3]), before)
    assert "NaN" in daemon.log


def test_the_example_client_gets_tokens_and_logits(daemon, client, tmp_path):
    generate_protocol(tmp_path)
    command = [sys.executable, ROOT / "client/examples/example_client.py", daemon.endpoint, *map(str, PROMPT)]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, timeout=PATIENCE)
    *tokens, logits = (line.split() for line in output.decode().splitlines())
    assert [int(words[1]) for words in tokens] == ids_of(client.generate(PROMPT, max_tokens=8)) != []
    assert logits_error(np.array([logits[1:]], float), CASE.logits[19:20]) <= CASE.tolerance
