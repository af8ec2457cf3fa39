"""--cache-ram: conversations outlast the KV pool, and under systemd the daemon.

With KMOE_LONG=1, the long conversations run on an emulated GPU too, which takes about six minutes."""

import os
import random

import numpy as np
import pytest
from gpus import PROGRAMS, experts_in_ram, least_vram, placed, pools
from harness import BIN, ONE_CORE, ids_of, load_case, load_family
from plans import make_plan, run_plan

pytestmark = pytest.mark.plain_only

GQA = load_case("qwen3-moe").model
MODELS = {
    "GQA": GQA,
    "MLA": load_case("deepseek-v3").model,
    "window": load_family("gpt-oss").model,
    "sparse": load_family("deepseek-v3.2").model,
    "recurrent": load_family("qwen3-next").model,
}
MORE_MODELS = {name: load_family(name).model for name in ("deepseek-v4", "deepseek-v4.1", "qwen4-exp", "minimax-m3")}
# The pool holds two conversations.
SIZES = ("--ctx", 256, "--cache-tokens", 512)
PLAIN = ("--speculation", "off")
GPU = ("--gpus", 1, "--threads", 1, "--hot-experts", "off")
FIRST_TURN, KEPT = 194, 192


class Agent:
    def __init__(self, seed, salt=b"", first_turn=FIRST_TURN, system=(), reply=2, added=2):
        self.random, self.salt, self.replies = np.random.default_rng(seed), salt, []
        self.reply, self.added = reply, added
        self.prompt = [*system, *self.random.integers(60, size=first_turn).tolist()]

    def send(self, client):
        fields = {"tokens": self.prompt, "max_tokens": self.reply, "ignore_eos": True, "top_logprobs": 3}
        return client.send(generate=fields | {"sampling": {"temperature": 0}}, cache_salt=self.salt)

    def turn(self, client):
        """Returns the tokens that were cached."""
        reply = client.collect_generated(self.send(client))
        self.replies.append(list(reply.tokens))
        self.prompt = self.prompt + ids_of(reply) + self.random.integers(60, size=self.added).tolist()
        return reply.usage.cached_tokens


def take_turns(client, count, turns, **keywords):
    """Returns the least share of a later turn's prompt that was cached. The first agent's twin has another salt, and
    takes its turns at once, so its pages never leave the pool: their log-probabilities must have the same bits."""
    agents, twin = [Agent(seed, **keywords) for seed in range(count)], Agent(0, b"twin", **keywords)
    for _ in range(turns):
        twin.turn(client)
    assert client.status().cache.tokens_from_ram == 0
    assert agents[0].turn(client) == 0
    assert max(agent.turn(client) for agent in agents[1:]) <= len(keywords.get("system", ()))
    shares = []
    for agent in agents * (turns - 1):
        length, restored = len(agent.prompt), client.status().cache.tokens_from_ram
        cached = agent.turn(client)
        assert cached == (length - agent.added - 1) // 64 * 64
        assert client.status().cache.tokens_from_ram > restored
        shares.append(cached / length)
    assert agents[0].replies == twin.replies
    return min(shares)


def long_conversations(start_daemon, model, *flags, **keywords):
    """Eight agents grow from 2,112 tokens to 2,280 in five turns, after a system prompt of 1,000 that they share."""
    client = start_daemon(model, *flags, *PLAIN, "--ctx", 2304, "--cache-tokens", 2 * 2304, **keywords).client
    system = np.random.default_rng(100).integers(60, size=1000).tolist()
    share = take_turns(client, 8, 5, system=system, first_turn=1112, reply=10, added=30)
    print(f"at least {share:.1%} of each later prompt was cached")
    assert share >= 0.95


def short_conversations(start_daemon, model, *flags, agents=2):
    take_turns(start_daemon(model, *flags, *PLAIN, bin_dir=PROGRAMS).client, agents, 2, first_turn=65, reply=1)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_eight_agents_find_their_prompts_cached_with_a_pool_for_two(start_daemon, model):
    long_conversations(start_daemon, model, *ONE_CORE)


@pytest.mark.parametrize("model", MORE_MODELS.values(), ids=MORE_MODELS)
def test_and_with_compressed_or_indexed_keys(start_daemon, model):
    assert take_turns(start_daemon(model, *ONE_CORE, *SIZES, *PLAIN).client, 8, 3) >= 0.95


POOL_FOR_ONE = ("--ctx", 128, "--cache-tokens", 128)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_gpus_pages_and_states_come_back(start_daemon, tmp_path, model):
    flags = (*GPU, "--rules", experts_in_ram(tmp_path))
    assert all(layer["attention"] != "cpu" for layer in make_plan(model, *flags, *SIZES, "--vram", "1G")["layers"])
    if os.environ.get("KMOE_LONG"):
        long_conversations(start_daemon, model, *flags, bin_dir=PROGRAMS)
    else:
        short_conversations(start_daemon, model, *flags, *POOL_FOR_ONE)


SHORT = ("--ctx", 128, "--cache-tokens", 192, *PLAIN)


@pytest.mark.parametrize("name", ["deepseek-v4.1", "qwen4-exp"])
def test_pages_that_lie_on_two_gpus(start_daemon, name):
    model = MORE_MODELS[name]
    short_conversations(start_daemon, model, *placed(model, 2, 1), *POOL_FOR_ONE)


@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v3.2"])
def test_pages_that_move_between_frames_and_pinned_ram(start_daemon, tmp_path, name):
    model, flags = load_family(name).model, (*GPU, *PLAIN, "--ctx", 256, "--cache-tokens", 256, "--chunk", 72)
    flags += ("--rules", experts_in_ram(tmp_path))
    flags += ("--vram", least_vram(model, flags, lambda plan: pools(plan)[0]["kv_tokens"] >= 128))
    assert pools(make_plan(model, *flags))[0]["kv_in_ram"]
    short_conversations(start_daemon, model, *flags, agents=4)


@pytest.mark.parametrize(
    "drafter", [GQA, MODELS["window"], load_family("qwen3.5").model], ids=["GQA", "window", "state"]
)
def test_a_drafters_rows_come_back_too(start_daemon, drafter):
    drafting = ("--draft-model", drafter, "--speculation", "mtp", "--draft-tokens", 1)
    client = start_daemon(load_case("llama").model, *ONE_CORE, *SHORT, *drafting).client
    agent, *others = [Agent(seed, first_turn=66) for seed in range(4)]
    prompt, rows = agent.prompt + [1, 2, 3], []
    for between in [], others:
        for each in *between, agent:
            each.turn(client)
        computed = client.status().rates.prefill_tokens
        rows.append(client.collect_logits(client.send(logits={"tokens": prompt, "last_only": True, "draft": True})))
        assert client.status().rates.prefill_tokens - computed < 64
    assert client.status().cache.tokens_from_ram == 64
    assert np.array_equal(*rows)


def test_the_size_is_a_limit_and_0_turns_it_off(start_daemon):
    for size, cached in ("0", 0), ("100K", 0), ("8M", KEPT):
        daemon, agents = start_daemon(GQA, *ONE_CORE, *SIZES, "--cache-ram", size), [Agent(seed) for seed in range(8)]
        for agent in agents:
            agent.turn(daemon.client)
        assert agents[0].turn(daemon.client) == cached
        cache = daemon.client.status().cache
        assert cache.ram_bytes <= cache.max_ram_bytes and (cache.ram_bytes > 0) == (size != "0")
    assert f"of 8.0 MiB, {KEPT} tokens restored" in daemon.kmoe("status").stdout
    assert f"kmoe_cache_ram_restored_tokens_total {KEPT}\n" in daemon.kmoe("status", "--prometheus").stdout


def test_the_default_is_half_of_what_is_spare():
    plan = make_plan(GQA, "--gpus", 0, "--ram", "8G")
    assert 3.9 * 2**30 < plan["cache_ram_bytes"] <= 4 * 2**30
    assert make_plan(GQA, "--gpus", 0, "--no-prefix-cache")["cache_ram_bytes"] == 0
    assert 0 < make_plan(GQA, "--gpus", 0, "--cache-ram", "1000T")["cache_ram_bytes"] < 1000 * 2**40
    assert "give it a unit" in run_plan(GQA, "--cache-ram", 24).stderr


def kill(daemon):
    daemon.process.kill()
    daemon.wait()


@pytest.mark.parametrize(
    ("name", "flags"), [("GQA", ONE_CORE), ("window", ONE_CORE), ("recurrent", ONE_CORE), ("recurrent", GPU)]
)
def test_systemd_keeps_the_conversations_through_a_kill_and_a_stop(fd_store, name, flags):
    def start():
        return fd_store.start(MODELS[name], *flags, *SHORT, bin_dir=PROGRAMS if flags == GPU else BIN)

    daemon, agents, twin = start(), [Agent(seed, first_turn=65) for seed in range(2)], Agent(0, b"twin", 65)
    assert set(fd_store.files) == {"weights", "kv-tier"} | (set() if flags == GPU else {"kv-pool"})
    for agent in twin, twin, twin, *agents, Agent(9, first_turn=2):
        agent.turn(daemon.client)
    for end in kill, lambda daemon: daemon.stop():
        end(daemon)
        daemon = start()
        assert [agent.turn(daemon.client) for agent in agents] == [64] * 2
    assert agents[0].replies == twin.replies
    assert Agent(0, b"other", 65).turn(daemon.client) == 0


def test_what_is_cleared_stays_gone_after_a_restart(fd_store):
    daemon, agents = fd_store.start(MODELS["recurrent"], *ONE_CORE, *SIZES), [Agent(seed) for seed in range(4)]
    for agent in agents:
        agent.turn(daemon.client)
    shown = daemon.kmoe("cache").stdout
    assert "has no --cache-dir" in shown and " 0 tokens" not in shown and " 0 bytes" not in shown
    assert daemon.kmoe("cache", "--clear").stdout == "memory   cleared\n"
    assert "0 tokens kept in the KV pool, and 0 bytes in the RAM tier" in daemon.kmoe("cache").stdout
    kill(daemon)
    client = fd_store.start(MODELS["recurrent"], *ONE_CORE, *SIZES).client
    assert [agent.turn(client) for agent in agents] == [0] * 4
    assert agents[0].turn(client) == KEPT


def test_a_pool_in_ram_is_adopted_as_it_lies(fd_store):
    daemon, agent = fd_store.start(GQA, *ONE_CORE, *SIZES), Agent(0)
    agent.turn(daemon.client)
    kill(daemon)
    client = fd_store.start(GQA, *ONE_CORE, *SIZES).client
    assert client.status().cache.kept_tokens >= KEPT
    assert agent.turn(client) == KEPT
    assert client.status().cache.ram_bytes == client.status().cache.tokens_from_ram == 0


@pytest.mark.parametrize(
    ("flags", "cached"),
    [
        (("--cache-type", "q8_0"), [0, 0]),
        (("--rope-scaling", "linear", "--rope-scale", 2), [0, 0]),
        (("--quant", "int8"), [0, 0]),
        (("--cache-ram", 0), [0, 0]),
        (("--cache-tokens", 1024), [KEPT, 0]),
        (("--cache-ram", "8M", "--shards", 2), [KEPT, KEPT]),
    ],
    ids=["type", "rope", "quant", "off", "pool", "harmless"],
)
def test_what_another_setting_makes_useless_is_released(fd_store, flags, cached):
    daemon, agents = fd_store.start(GQA, *ONE_CORE, *SIZES), [Agent(seed) for seed in range(4)]
    for agent in agents:
        agent.turn(daemon.client)
    kill(daemon)
    daemon = fd_store.start(GQA, *ONE_CORE, *SIZES, *flags)
    assert [agent.turn(daemon.client) for agent in (agents[0], agents[-1])] == cached
    assert daemon.log.count("that systemd kept is released") == cached.count(0)


def test_kills_at_seeded_points_change_no_answer(fd_store):
    """Each request runs alone, in passes that begin at the same tokens however much was cached, so no bit differs."""
    flags = (MODELS["recurrent"], *ONE_CORE, *SIZES, *PLAIN, "--chunk", 4)
    daemon, agents, points = fd_store.start(*flags), [Agent(seed) for seed in range(4)], random.Random(0)
    twins = [Agent(seed, b"twin") for seed in range(4)]
    for victim in agents:
        passes = daemon.client.status().rates.passes + points.randrange(3 if victim.replies else FIRST_TURN // 4)
        victim.send(daemon.client)
        while daemon.client.status().rates.passes < passes:
            pass
        kill(daemon)
        daemon = fd_store.start(*flags)
        for agent in *agents, *twins:
            agent.turn(daemon.client)
    assert [agent.replies for agent in agents] == [twin.replies for twin in twins]
