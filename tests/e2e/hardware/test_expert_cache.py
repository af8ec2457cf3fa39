"""The expert cache in VRAM: right logits while experts move, and what status shows of it."""

import bisect
import json
import re

import numpy as np
import pytest
from gpus import CONTEXT, DEEP, placed, start_emulated
from harness import BIN, load_case, load_family, logits_error, run, wait_until
from model_files import write_gguf
from model_shapes import gguf_metadata, gguf_tensors, write_model
from plans import make_plan, vram_for_some_experts
from quantised_folders import write_plain, write_quantised
from rates import with_rates
from reference import Reference

pytestmark = pytest.mark.sanitizer_every(3)

CHUNK = ("--chunk", 72)
SLOW_CPU = {"cpu_bytes": 15e9}
# Its experts are most of its bytes, and more than the least that --ram can give.
WIDE = DEEP | {"num_hidden_layers": 6, "hidden_size": 64, "moe_intermediate_size": 128, "num_experts": 16}


def learning(folder, **rates):
    return (*with_rates(folder, links=(25e9, 25e9), **rates), "--hot-experts", "learn", "--speculation", "off")


def run_subjects(folder, model, tokens, expected, *flags):
    """The worst row's error, and what changing_subjects.c counted."""
    np.array(tokens, "i4").tofile(folder / "tokens")
    files, env = (folder / "tokens", folder / "logits"), {"KMOE_EMULATE_UNWRITTEN": "1"}
    flags = (*flags, "--batch-overlap", "on")
    result = run("changing_subjects", *files, "--model", model, *flags, bin_dir=BIN.parent / "emulated/tests", env=env)
    assert result.returncode == 0, result.stderr
    rows = np.fromfile(folder / "logits", "f4").reshape(-1, 1 + expected.shape[1])
    return logits_error(rows[:, 1:], expected[rows[:, 0].astype(int)]), json.loads(result.stdout)


def experts_in_vram_alone(plan):
    return sum(gpu["experts"] - gpu["pool"]["cached_experts"] for gpu in plan["devices"][1:])


def short_ram(model, flags):
    """About the most --ram with which some experts have no copy there."""
    sizes = range(1 << 27, 1 << 30, 1 << 20)
    enough = bisect.bisect(sizes, False, key=lambda s: not experts_in_vram_alone(make_plan(model, *flags, "--ram", s)))
    return ("--ram", sizes[enough - 1])


@pytest.mark.parametrize(("gpus", "shards", "short"), [(2, 1, True), (1, 2, False)])
def test_logits_are_right_while_experts_move_in_every_step(tmp_path, gpus, shards, short):
    """The CPU is so slow that prompts stream every expert, and the cache so large that their loans leave a part."""
    tensors = gguf_tensors(WIDE, "F32", 1)
    model, reference = write_gguf(tmp_path / "m.gguf", gguf_metadata(WIDE), tensors), Reference(WIDE, tensors)
    tokens = reference.clear_prompt(74, np.random.default_rng(1), margin=0.02)
    flags = (*placed(model, gpus, 0.85, *CHUNK), "--shards", shards, *learning(tmp_path, operations=1e9))
    flags += short_ram(model, flags) if short else ()
    plan = make_plan(model, *flags)
    assert plan["long_pass"] > len(tokens) and bool(experts_in_vram_alone(plan)) == short
    error, counts = run_subjects(tmp_path, model, tokens, reference.logits(tokens), *flags)
    assert error <= 0.005
    assert counts["steps_with_moves"] == counts["steps"], counts
    assert counts["hits"] and counts["misses"] and counts["kept"] and not counts["fetched"], counts


@pytest.mark.parametrize(
    ("case", "flags"),
    [(load_family("gpt-oss"), ("--gpus", 2, "--shards", 2)), (load_case("deepseek-v3"), ("--gpus", 1, "--no-graphs"))],
    ids=["biases", "shared"],
)
def test_a_slow_cpu_shares_its_misses_with_the_link(tmp_path, case, flags):
    flags = (*CONTEXT, *CHUNK, "--ctx", 128, "--cache-tokens", 256, *flags)
    flags += ("--vram", vram_for_some_experts(case.model, *flags, share=0.3), *learning(tmp_path, **SLOW_CPU))
    error, counts = run_subjects(tmp_path, case.model, case.tokens[:74], case.logits, *flags)
    assert error <= case.tolerance
    assert counts["hits"] and 0 < counts["fetched"] < counts["misses"], counts


@pytest.mark.parametrize(("variant", "shards"), [("modelopt", 3), ("gptq-act-order", 2)])
def test_the_link_joins_an_experts_slices_from_several_shards(start_daemon, cpu_logits, tmp_path, variant, shards):
    """These matrices end in a global scale, or in the order of their columns."""
    model, tokens = write_quantised(tmp_path / "packed", variant, "moe"), list(range(3, 11))
    flags = (*CONTEXT, "--gpus", 1, "--shards", shards, "--no-prefix-cache")
    flags += ("--vram", vram_for_some_experts(model, *flags, share=0.3), *learning(tmp_path, **SLOW_CPU))
    daemon = start_emulated(start_daemon, tmp_path, model, *flags, unwritten=1)
    wait_until(lambda: "pinned" in daemon.log)
    expected = cpu_logits(write_plain(tmp_path / "plain", variant, "moe"), tokens)
    assert logits_error(daemon.client.logits(tokens), expected) < 0.03
    assert daemon.client.status().expert_cache.link_misses


def test_uploads_leave_cached_prefixes_whole(start_daemon, tmp_path):
    """The second prompt is a long pass too short to stream. So uploads are chosen for it, to slots that lie in the
    frames of the first one's pages, and its loan has them made at once."""
    config = DEEP | {"num_hidden_layers": 2, "num_experts": 16, "head_dim": 64}
    tensors = gguf_tensors(config, "F32", 1)
    model, reference = write_gguf(tmp_path / "m.gguf", gguf_metadata(config), tensors), Reference(config, tensors)
    tokens = reference.clear_prompt(130, np.random.default_rng(1), margin=0.02)
    flags = (*placed(model, 1, 0.7, "--chunk", 24), *learning(tmp_path))
    client = start_emulated(start_daemon, tmp_path, model, *flags).client
    for prompt in tokens, [7] * 30:
        client.generate(prompt, max_tokens=2, ignore_eos=True)
    reply = client.generate(tokens, max_tokens=1, logprobs=True)
    row = reference.logits(tokens)[-1]
    assert reply.usage.cached_tokens >= 128
    assert reply.tokens[0].logprob == pytest.approx(row.max() - np.log(np.exp(row).sum()), abs=0.005)


@pytest.mark.parametrize("mode", ["learn", "frozen"])
def test_status_top_and_the_metrics_show_the_cache(start_daemon, tmp_path, mode):
    case = load_case("qwen3-moe")
    flags = (*placed(case.model, 1, 0.5), *learning(tmp_path), "--hot-experts", mode)
    daemon = start_emulated(start_daemon, tmp_path, case.model, *flags)
    first = daemon.client.status().expert_cache
    assert first.experts == first.slots == first.uploads > 0 and first.follows_routing == (mode == "learn")
    daemon.client.generate(case.tokens[:1], max_tokens=5, ignore_eos=True)
    status = daemon.client.status()
    cache, model = status.expert_cache, status.model
    assert cache.hits and cache.hits + cache.misses == 5 * model.layers * model.experts_per_token
    assert status.devices[1].experts == cache.experts < cache.slots, "a KV page has taken some slots"
    assert sum(device.experts for device in status.devices) == model.layers * model.experts
    for command in ("status", "top"):
        assert re.search(
            rf"experts  {cache.experts} cached in VRAM, of {cache.slots} slots.*\n +{cache.hits} hits",
            daemon.kmoe(command, check=True).stdout,
        )
    metrics = daemon.kmoe("status", "--prometheus", check=True).stdout
    assert f"kmoe_expert_cache_hits_total {cache.hits}\n" in metrics
    assert f"kmoe_expert_cache_experts {cache.experts}\n" in metrics


def test_a_pass_with_a_dozen_drafts_counts_as_decode(start_daemon, tmp_path):
    """In the prompt each token follows its last one, so the reply begins with a match to draft from."""
    config = DEEP | {"num_hidden_layers": 2, "num_experts": 16, "vocab_size": 16}
    model = write_model(tmp_path / "m.gguf", config, "F32")
    flags = (*placed(model, 1, 0.5), *learning(tmp_path), "--speculation", "lookup", "--draft-tokens", 12)
    client = start_emulated(start_daemon, tmp_path, model, *flags).client
    prompt = [token for other in range(16) for token in (0, other)] + [0]
    usage = client.generate(prompt, max_tokens=14, ignore_eos=True, sampling={"temperature": 1}).usage
    cache, rows = client.status().expert_cache, 13 + usage.drafted_tokens - usage.accepted_tokens
    assert usage.drafted_tokens >= 12 and cache.hits + cache.misses == rows * 2 * config["num_experts_per_tok"]


def test_the_cache_starts_from_the_stored_counts(start_daemon, tmp_path):
    case, caches = load_case("qwen3-moe"), []
    for _ in range(2):
        daemon = start_emulated(start_daemon, tmp_path, case.model, *placed(case.model, 1, 0.5), *learning(tmp_path))
        daemon.client.generate(case.tokens[:1], max_tokens=1)
        caches.append(daemon.client.status().expert_cache)
        assert daemon.stop() == 0
    assert caches[0].misses and not caches[1].misses and caches[1].hits == caches[0].hits + caches[0].misses


def test_frozen_experts_repeat_a_reply_after_another_subject(start_daemon, tmp_path):
    """With these rates, `learn` would keep the prompt's experts and share the misses."""
    case = load_family("gpt-oss")
    flags = (*placed(case.model, 1, 0.5), "--no-prefix-cache", *with_rates(tmp_path, operations=1e9))
    client = start_emulated(start_daemon, tmp_path, case.model, *flags).client
    prompts = case.tokens[:3], [7] * 64, case.tokens[:3]
    first, _, again = (client.generate(p, max_tokens=4, ignore_eos=True, top_logprobs=2) for p in prompts)
    assert again.tokens == first.tokens
    cache = client.status().expert_cache
    assert cache.hits and cache.misses and not cache.kept and not cache.link_misses
