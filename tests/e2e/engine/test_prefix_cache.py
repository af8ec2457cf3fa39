"""Prefix caching: prompts that begin as an earlier one did."""

import numpy as np
import pytest
from harness import ONE_CORE, Refused, ids_of, load_case, load_family, logprobs_error

CASES = {"latent": load_case("deepseek-v3"), "grouped": load_case("qwen3-moe"), "window": load_family("gpt-oss")}


def random_tokens(case, seed, count):
    return np.random.default_rng(seed).integers(case.logits.shape[1], size=count).tolist()


def say(client, prompt, salt=b""):
    fields = {"tokens": prompt, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
    return client.collect_generated(client.send(generate=fields, cache_salt=salt))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_after_another_prompt_only_a_new_turn_is_computed(start_daemon, without_ties, case):
    client = start_daemon(without_ties(case.model), *ONE_CORE, "--ctx", 256, "--cache-tokens", 1024).client
    history = random_tokens(case, 0, 190)
    history += ids_of(say(client, history))
    assert say(client, random_tokens(case, 1, 10)).usage.cached_tokens == 0
    before, prompt = client.status().rates, history + random_tokens(case, 2, 20)
    reply, after = say(client, prompt), client.status()
    assert reply.usage.cached_tokens == after.rates.cached_tokens == 192
    assert after.rates.prefill_tokens - before.prefill_tokens == len(prompt) - 192
    assert (after.cache.used_tokens, after.cache.kept_tokens) == (0, 192)
    assert logprobs_error(client, prompt, reply) < 0.01


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_interleaved_conversations_match_their_runs_alone_while_the_prefix_cache_evicts(
    start_daemon, without_ties, case
):
    sizes = ("--ctx", 256, "--cache-tokens", 448, "--cache-ram", 0)
    client = start_daemon(without_ties(case.model), *ONE_CORE, *sizes).client
    talks, turns = [random_tokens(case, seed, 100) for seed in range(3)], []
    for turn in range(9):
        prompt = talks[turn % 3] + random_tokens(case, 10 + turn, 30)
        turns.append((prompt, say(client, prompt)))
        talks[turn % 3] = prompt + ids_of(turns[-1][1])
    lost = [(len(prompt) - 31) // 64 * 64 - reply.usage.cached_tokens for prompt, reply in turns[3:]]
    assert max(lost) > 0, "nothing was evicted"
    assert client.status().rates.cached_tokens > 0
    for prompt, reply in turns[3:]:
        assert logprobs_error(client, prompt, reply) < 0.01


def test_prefixes_are_shared_between_clients_but_not_between_salts(start_daemon):
    case = CASES["grouped"]
    daemon, prompt = start_daemon(case.model, *ONE_CORE), random_tokens(case, 0, 70)
    cached = [say(daemon.connect(), prompt, salt).usage.cached_tokens for salt in (b"", b"", b"a", b"a\0", b"a")]
    assert cached == [0, 69, 0, 0, 69]
    command = ("generate", "--tokens", ",".join(map(str, prompt)), "--max-tokens", 1, "--json")
    assert '"cached_tokens":69' in daemon.kmoe("--salt", "a", *command).stdout.replace(" ", "")
    assert '"cached_tokens":0' in daemon.kmoe(*command, env={"KMOE_SALT": "b"}).stdout.replace(" ", "")
    with pytest.raises(Refused, match="cache_salt.*65"):
        say(daemon.client, prompt, bytes(65))


def test_prefix_caching_can_be_turned_off(start_daemon):
    case = CASES["grouped"]
    client = start_daemon(case.model, *ONE_CORE, "--no-prefix-cache").client
    assert [say(client, random_tokens(case, 0, 70)).usage.cached_tokens for _ in range(2)] == [0, 0]


def test_a_recurrent_model_resumes_where_a_request_said_that_others_would_branch(start_daemon):
    assert not start_daemon(load_case("qwen3-moe").model, *ONE_CORE).client.status().cache.wants_branch_points
    client = start_daemon(load_family("qwen3-next").model, *ONE_CORE, "--ctx", 512, "--chunk", 512).client
    assert client.status().cache.wants_branch_points
    prompt = [3 + n * n % 37 for n in range(500)]
    client.generate(prompt, max_tokens=1, system_tokens=140, lasting_tokens=270)
    for shared in 270, 140:
        reply = client.generate(prompt[:shared] + [50] * 70, max_tokens=1)
        assert reply.usage.cached_tokens == shared // 64 * 64
