"""--cache-ram: conversations outlast the KV pool, and under systemd the daemon."""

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
    def __init__(self, seed, salt=b"", first_turn=FIRST_TURN):
        self.random, self.salt, self.replies = np.random.default_rng(seed), salt, []
        self.prompt = self.random.integers(60, size=first_turn).tolist()

    def send(self, client):
        fields = {"tokens": self.prompt, "max_tokens": 2, "ignore_eos": True, "top_logprobs": 3}
        return client.send(generate=fields | {"sampling": {"temperature": 0}}, cache_salt=self.salt)

    def turn(self, client):
        """Returns the tokens that were cached."""
        reply = client.collect_generated(self.send(client))
        self.replies.append(list(reply.tokens))
        self.prompt = self.prompt + ids_of(reply) + self.random.integers(60, size=2).tolist()
        return reply.usage.cached_tokens


def take_turns(client, count, turns=2, **keywords):
    """The first agent's twin has another salt, and takes its turns at once, so its pages never leave the pool."""
    agents, twin = [Agent(seed, **keywords) for seed in range(count)], Agent(0, b"twin", **keywords)
    for _ in range(turns):
        twin.turn(client)
    assert client.status().cache.tokens_from_ram == 0
    assert [agent.turn(client) for agent in agents] == [0] * count
    shares = [1 / len(agent.prompt) * agent.turn(client) for _ in range(turns - 1) for agent in agents]
    assert agents[0].replies == twin.replies
    assert client.status().cache.tokens_from_ram > 0
    return min(shares)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_eight_agents_find_their_prompts_cached_with_a_gpus_pool_for_two(start_daemon, tmp_path, model):
    flags = (*GPU, *SIZES, *PLAIN, "--rules", experts_in_ram(tmp_path))
    assert all(layer["attention"] != "cpu" for layer in make_plan(model, *flags, "--vram", "1G")["layers"])
    client = start_daemon(model, *flags, bin_dir=PROGRAMS).client
    assert take_turns(client, 8) >= 0.95


@pytest.mark.parametrize("model", (MODELS | MORE_MODELS).values(), ids=MODELS | MORE_MODELS)
def test_and_with_a_cpus(start_daemon, model):
    assert take_turns(start_daemon(model, *ONE_CORE, *SIZES, *PLAIN).client, 8, turns=3) >= 0.95


SHORT = ("--ctx", 128, "--cache-tokens", 192, *PLAIN)


@pytest.mark.parametrize("name", ["deepseek-v4.1", "qwen4-exp"])
def test_pages_that_lie_on_two_gpus(start_daemon, name):
    model = MORE_MODELS[name]
    client = start_daemon(model, *placed(model, 2, 1), *SHORT, bin_dir=PROGRAMS).client
    assert take_turns(client, 3, first_turn=66) > 0.9


@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v3.2"])
def test_pages_that_move_between_frames_and_pinned_ram(start_daemon, tmp_path, name):
    model, flags = load_family(name).model, (*GPU, *PLAIN, "--ctx", 256, "--cache-tokens", 256, "--chunk", 72)
    flags += ("--rules", experts_in_ram(tmp_path))
    flags += ("--vram", least_vram(model, flags, lambda plan: pools(plan)[0]["kv_tokens"] >= 128))
    assert pools(make_plan(model, *flags))[0]["kv_in_ram"]
    assert take_turns(start_daemon(model, *flags, bin_dir=PROGRAMS).client, 4, first_turn=66) > 0.9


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
        return fd_store.start(MODELS[name], *flags, *SIZES, *PLAIN, bin_dir=PROGRAMS if flags == GPU else BIN)

    daemon, agents, twin = start(), [Agent(seed) for seed in range(3)], Agent(0, b"twin")
    assert set(fd_store.files) == {"weights", "kv-tier"} | (set() if flags == GPU else {"kv-pool"})
    for agent in twin, twin, twin, *agents, Agent(9, first_turn=2):
        agent.turn(daemon.client)
    for end in kill, lambda daemon: daemon.stop():
        end(daemon)
        daemon = start()
        assert [agent.turn(daemon.client) for agent in agents] == [KEPT] * 3
    assert agents[0].replies == twin.replies
    assert Agent(0, b"other").turn(daemon.client) == 0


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
