"""Expert deferral changes generated tokens alone: no prompt, and nothing in the prefix cache."""

import numpy as np
import pytest
from harness import ONE_CORE, ids_of, load_case, load_family, logprobs_error

CASES = {"grouped": load_case("qwen3-moe"), "window": load_family("gpt-oss"), "states": load_family("qwen3-next")}
FLAGS = (*ONE_CORE, "--ctx", 256, "--cache-tokens", 1024, "--speculation", "off")


def say(client, prompt, count):
    return client.generate(prompt, max_tokens=count, ignore_eos=True, logprobs=True, sampling={"temperature": 0})


def logprobs(reply):
    return [token.logprob for token in reply.tokens]


@pytest.fixture
def start_both(start_daemon):
    return lambda model, *flags: [start_daemon(model, *FLAGS, *flags, "--deferred-experts", n).client for n in (0, 1)]


# In the first, every token has a pass of its own. In the second, the prompt's last token has.
@pytest.mark.parametrize(("chunk", "length"), [(1, 20), (16, 17), (16, 1)])
def test_a_prompt_is_computed_without_it(start_both, chunk, length):
    case = CASES["grouped"]
    plain, deferring = start_both(case.model, "--chunk", chunk)
    prompt = case.tokens[:length]
    expected, got = (logprobs(say(client, prompt, 2)) for client in (plain, deferring))
    assert got[0] == expected[0]
    assert got[1] != expected[1]
    assert np.array_equal(deferring.logits(prompt), plain.logits(prompt))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_next_turn_reuses_the_prompts_pages_and_not_the_replys(start_both, without_ties, case):
    plain, deferring = start_both(without_ties(case.model))
    prompt = case.tokens[:70]
    history = prompt + ids_of(say(deferring, prompt, 130))
    reply = say(deferring, history, 1)
    assert reply.usage.cached_tokens == 64
    assert logprobs_error(plain, history, reply) < 0.01
    assert say(deferring, [*history, 1, 2], 1).usage.cached_tokens >= 192


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_reply_goes_on_unchanged_when_another_prompt_caches_its_tokens(start_daemon, case):
    client = start_daemon(case.model, *FLAGS, "--deferred-experts", 1).client
    prompt = case.tokens[:70]
    say(client, prompt, 1)
    first = say(client, prompt, 130)
    say(client, prompt + ids_of(first), 1)
    assert logprobs(say(client, prompt, 130)) == logprobs(first)
