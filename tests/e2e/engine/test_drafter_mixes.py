"""Drafters change no reply among many: with shared prompts, cancellations, a full context and a full KV pool."""

import os
import random

import numpy as np
import pytest
from block_drafters import PAIRS
from drafters import LIKELY, TARGET, Eagle, Target
from gpus import PROGRAMS
from harness import BIN, ONE_CORE, Refused, ids_of

ROUNDS = int(os.environ.get("KMOE_ROUNDS", "0"))
KINDS = [*PAIRS, "eagle", "p-eagle", "small"]
CONTEXT = 200


def write_pair(folder, kind):
    if kind in PAIRS:
        return PAIRS[kind]().write(folder, "folder")
    target = Target()
    if kind == "small":
        drafter = Target(TARGET | {"num_hidden_layers": 1}, seed=1).write(folder / "d.gguf")
    else:
        drafter = Eagle(target, window=24, mask_token=90 * (kind == "p-eagle")).write(folder, "speculators")
    return target.write(folder / "m.gguf"), ("--draft-model", drafter)


def draw_request(rng, common):
    """The tokens that it may choose are few, so that many drafts are right. Some replies end with the context."""
    prompt = common[: rng.choice([1, 64, 70, 130, 170])] + [rng.randrange(90) for _ in range(rng.choice([0, 3, 20]))]
    sampling = {"logit_bias": [{"id": token, "bias": 100} for token in LIKELY], "seed": rng.randrange(99)}
    sampling |= {"temperature": rng.choice([0, 3]), "frequency_penalty": rng.choice([0, 0.5])}
    count = min(rng.choice([2, 12, 40]), CONTEXT - len(prompt))
    return {"tokens": prompt, "max_tokens": count, "ignore_eos": True, "logprobs": True, "sampling": sampling}


def check_reply(plain, request, reply):
    """Rounding depends on the batch, and may decide a near tie. Up to there, the log-probabilities are the same."""
    expected = plain.generate(**request)
    same = np.cumprod(np.equal(ids_of(reply), ids_of(expected)[: len(reply.tokens)])).sum()
    for got, wanted in zip(reply.tokens[:same], expected.tokens, strict=False):
        assert got.logprob == pytest.approx(wanted.logprob, abs=0.1)
    return same == len(reply.tokens)


@pytest.mark.parametrize("seed", range(ROUNDS) if ROUNDS else [0, 7])
def test_replies_are_those_without_drafts(start_daemon, tmp_path, seed):
    rng, gpus = random.Random(seed), seed // len(KINDS) % 3
    model, flags = write_pair(tmp_path, KINDS[seed % len(KINDS)])
    plain = start_daemon(model, *ONE_CORE, "--ctx", CONTEXT, "--speculation", "off").client
    flags += ("--gpus", gpus, "--vram", "1G") if gpus else ONE_CORE
    flags += ("--ctx", CONTEXT, "--cache-tokens", rng.choice([256, 384, 1024]), "--chunk", rng.choice([7, 40, 128]))
    flags += ("--sequences", rng.choice([2, 6]), *rng.choice([(), ("--draft-tokens", 3), ("--draft-tokens", 12)]))
    client = start_daemon(model, *flags, bin_dir=PROGRAMS if gpus else BIN).client
    common = [rng.randrange(90) for _ in range(CONTEXT)]
    requests = [draw_request(rng, common) for _ in range(5 if gpus else 16)]
    sent, results = [client.send(generate=request) for request in requests], []
    for number, request in enumerate(requests):
        if number % 4 == 1 and number + 1 < len(sent):
            client.call(cancel={"id": sent[number + 1]})
        try:
            results.append(check_reply(plain, request, client.collect_generated(sent[number])))
        except Refused as refusal:
            assert number % 4 == 2 and "cancel" in str(refusal)
    assert results.count(False) <= 1 and client.status().rates.drafted_tokens
