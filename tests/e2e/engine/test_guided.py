"""Structured output in the daemon: a guided request takes a mask before each token, or masks with drafts."""

import collections
import itertools

import numpy as np
import pytest
from drafters import DRAFTING_FAMILIES
from harness import ONE_CORE, Refused, ids_of, load_case, load_family, pb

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


def reply_with_drafts(client, allowed, choose_drafts, count, **fields):
    """allowed(tokens) gives the ids that may follow, and choose_drafts(tokens, proposal) the drafts."""
    request, whole = begin(client, allowed([]), max_tokens=count, guide_drafts=True, **fields), pb.Generated()
    while not whole.finish_reason:
        whole.MergeFrom(part := next_generated(client, request))
        if part.HasField("proposal"):
            tokens = ids_of(whole)
            ids = list(choose_drafts(tokens, part.proposal))[: part.proposal.max_drafts]
            drafts = [{"id": id, "mask": mask_of(allowed(tokens + ids[: i + 1]))} for i, id in enumerate(ids)]
            assert client.call(guide={"id": request, "mask": mask_of(allowed(tokens)), "drafts": drafts})[0].found
    return whole


def two_after(tokens):
    """A grammar in which each token decides which two may follow it."""
    first = (tokens[-1] * 7 if tokens else 0) % 5
    return [first + 10, first + 11]


def first_allowed(tokens, _):
    for _ in range(3):
        tokens = [*tokens, two_after(tokens)[0]]
    return tokens[-3:]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 3, "seed": 5, "presence_penalty": 0.3}])
def test_drafts_from_either_side_change_no_token_and_no_probability(daemon, sampling):
    plain, guessed, proposed = (
        reply_with_drafts(daemon.client, two_after, choose, 60, sampling=sampling, logprobs=True)
        for choose in (lambda *_: [], first_allowed, lambda _, proposal: proposal.ids)
    )
    assert list(plain.tokens) == list(guessed.tokens) == list(proposed.tokens)
    assert all(id in two_after(ids_of(plain)[:i]) for i, id in enumerate(ids_of(plain)))
    assert plain.usage.drafted_tokens == 0
    assert 0 < guessed.usage.accepted_tokens < guessed.usage.drafted_tokens and proposed.usage.accepted_tokens


@pytest.mark.parametrize("name", DRAFTING_FAMILIES)
def test_a_drafter_recovers_from_the_drafts_that_masks_reject(start_daemon, name):
    """The model drafts for itself, and so is right but for near ties, and for each sixth token, which a mask forces."""
    model, proposals = load_family(name).model, {}
    flags = "--draft-model", model, "--speculation", "mtp", "--draft-tokens", 3
    client = start_daemon(model, *ONE_CORE, "--ctx", 128, *flags).client

    def allowed(tokens):
        return [len(tokens)] if len(tokens) % 6 == 5 else range(VOCABULARY)

    def take_all(tokens, proposal):
        proposals[len(tokens)] = proposal.ids[: 5 - len(tokens) % 6]
        return proposal.ids

    reply = reply_with_drafts(client, allowed, take_all, 72, top_logprobs=2)
    tokens, usage = ids_of(reply), reply.usage
    assert 30 < usage.accepted_tokens < usage.drafted_tokens
    for start, ids in proposals.items():
        wrong = [reply.tokens[at] for at, id in enumerate(ids, start) if id != tokens[at]]
        assert not wrong or wrong[0].top[0].logprob - wrong[0].top[1].logprob < 0.1


def test_sampling_with_drafts_follows_the_masked_distribution(daemon):
    """Pearson's test of a reply's first three tokens."""
    client, count, chances = daemon.client, 200, {}
    for picks in itertools.product(range(2), repeat=3):
        tokens, chance = [], 1.0
        for pick in picks:
            weights = np.exp(client.logits(PROMPT + tokens, last_only=True)[0][two_after(tokens)] / 2)
            tokens, chance = [*tokens, two_after(tokens)[pick]], chance * weights[pick] / weights.sum()
        chances[tuple(tokens)] = chance
    replies = [
        reply_with_drafts(client, two_after, first_allowed, 4, sampling={"temperature": 2, "seed": seed})
        for seed in range(count)
    ]
    seen = collections.Counter(tuple(ids_of(reply)[:3]) for reply in replies)
    assert 0 < sum(r.usage.accepted_tokens for r in replies) < sum(r.usage.drafted_tokens for r in replies)
    assert seen.keys() <= chances.keys()
    # With seven degrees of freedom, one sound sampler in a thousand would pass this value.
    assert sum((seen[tokens] - count * chance) ** 2 / (count * chance) for tokens, chance in chances.items()) < 24.3


@pytest.mark.parametrize(
    ("guide_drafts", "drafts", "words"),
    [
        (False, [{"id": 1, "mask": mask_of([1])}], "set guide_drafts"),
        (True, [{"id": 1, "mask": mask_of([1])}] * 4, "4 drafts .* max_drafts, 3"),
        (True, [{"id": VOCABULARY, "mask": mask_of([1])}], f"a draft holds the id {VOCABULARY}"),
        (True, [{"id": 1}], "the mask has 0 bytes"),
    ],
)
def test_wrong_drafts_end_the_request(daemon, guide_drafts, drafts, words):
    client = daemon.client
    request = begin(client, [5], guide_drafts=guide_drafts)
    for _ in range(1 + guide_drafts):
        next_generated(client, request)
    client.call(guide={"id": request, "mask": mask_of([1]), "drafts": drafts})
    with pytest.raises(Refused, match=words):
        next_generated(client, request)
    with pytest.raises(Refused, match="guide_drafts is set without a mask"):
        client.generate(PROMPT, guide_drafts=True)
