"""Structured output in the daemon: a guided request takes a mask before each token."""

import numpy as np
import pytest
from harness import ONE_CORE, Refused, ids_of, load_case, pb

pytestmark = pytest.mark.threads

CASE = load_case("llama")
PROMPT = CASE.tokens[:20]
VOCABULARY = CASE.logits.shape[1]


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CASE.model, *ONE_CORE, "--ctx", 512, "--cache-tokens", 1024, "--draft-tokens", 3)


def mask_of(ids):
    return np.packbits(np.isin(np.arange(VOCABULARY), ids), bitorder="little").tobytes()


def begin(client, ids, **fields):
    return client.send(generate={"tokens": PROMPT, "ignore_eos": True, "mask": mask_of(ids), **fields})


def next_generated(client, request):
    while (reply := client.receive(request)).HasField("progress"):
        pass
    if reply.HasField("error"):
        raise Refused(reply.error)
    return reply.generated


def guided_reply(client, choices, between=lambda: None):
    request = begin(client, choices[0], max_tokens=len(choices), logprobs=True)
    whole = next_generated(client, request)
    for ids in choices[1:]:
        between()
        assert client.call(guide={"id": request, "mask": mask_of(ids)})[0].found
        whole.MergeFrom(next_generated(client, request))
    return whole


def test_each_token_is_the_likeliest_of_its_mask_and_none_is_drafted(daemon):
    rng = np.random.default_rng(1)
    choices = [rng.choice(VOCABULARY, 5, replace=False) for _ in range(12)] + [[VOCABULARY - 1], [0]] * 6
    before = daemon.client.status().rates.decode_tokens
    reply = guided_reply(daemon.client, choices)
    assert daemon.client.status().rates.decode_tokens - before == len(choices) - 1
    assert (reply.finish_reason, reply.usage.drafted_tokens) == (pb.Generated.LENGTH, 0)
    rows = daemon.client.logits(PROMPT + ids_of(reply))[len(PROMPT) - 1 : -1]
    for token, row, ids in zip(reply.tokens, rows, choices, strict=True):
        assert token.id in ids
        assert row[token.id] == pytest.approx(row[ids].max(), abs=0.02)
        assert token.logprob == pytest.approx(row[token.id] - np.logaddexp.reduce(row), abs=0.02)


def test_others_go_on_while_a_mask_is_late_and_neither_reply_changes(daemon):
    other, choices = daemon.connect(), [range(i, VOCABULARY, 3) for i in range(40)]
    alone, plain = guided_reply(daemon.client, choices), other.generate_ids(PROMPT[:7], 4)

    def interrupt():
        assert other.generate_ids(PROMPT[:7], 4) == plain

    crowded = guided_reply(daemon.client, choices, interrupt)
    assert ids_of(crowded) == ids_of(alone)
    assert [t.logprob for t in crowded.tokens] == pytest.approx([t.logprob for t in alone.tokens], abs=0.02)
    assert other.status().queue.preemptions == 0


@pytest.mark.parametrize(
    ("mask", "words"), [(b"\xff", f"has 1 bytes, and this model's {VOCABULARY} ids"), (mask_of([]), "allows no token")]
)
def test_a_wrong_mask_ends_the_request(daemon, mask, words):
    client = daemon.client
    with pytest.raises(Refused, match=words):
        client.generate(PROMPT, mask=mask)
    request = begin(client, [5])
    next_generated(client, request)
    client.call(guide={"id": request, "mask": mask})
    with pytest.raises(Refused, match=words):
        next_generated(client, request)
    assert not client.call(guide={"id": request, "mask": mask})[0].found


def test_a_mask_for_a_request_that_is_not_guided_ends_it(start_daemon):
    """The reply would take minutes, so it is still running when the mask comes."""
    client = start_daemon(CASE.model, *ONE_CORE, "--ctx", 1 << 17).client
    request = client.send(generate={"tokens": PROMPT, "ignore_eos": True})
    client.send(guide={"id": request, "mask": mask_of([1])})
    with pytest.raises(Refused, match="not due"):
        client.collect(request)


def test_a_mask_that_never_comes_times_out_and_frees_the_pages(daemon):
    with pytest.raises(Refused, match="DEADLINE_EXCEEDED.*mask"):
        daemon.client.collect(begin(daemon.client, [5], mask_timeout_seconds=0.05))
    daemon.client.generate_ids(PROMPT, 1)
    assert daemon.client.status().cache.used_tokens == 0
