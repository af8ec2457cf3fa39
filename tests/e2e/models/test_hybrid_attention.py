"""Gated DeltaNet, sparse attention and compressed KV: long prompts, prefix caching, drafts and preemption."""

import functools

import numpy as np
import pytest
from conversions import widen
from harness import (
    HYBRID_FAMILIES,
    ONE_CORE,
    ids_of,
    load_family,
    logits_distance,
    logits_error,
    logprobs_error,
    row_errors,
)
from model_files import read_folder, write_folder

# Prompts this long take minutes under a sanitizer.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

TOLERANCE = 0.03
each_family = pytest.mark.parametrize("name", HYBRID_FAMILIES)


def long_record(name):
    record = np.load(load_family(name).model / "long.npz")
    return record["tokens"].tolist(), record["positions"], record["logits"].astype("f4")


@pytest.fixture(scope="module")
def widened(tmp_path_factory):
    """A family's model with F32 weights, so that no batch rounds its activations."""

    @functools.cache
    def make(name):
        return write_folder(
            tmp_path_factory.mktemp(name), *widen(load_family(name).model, tmp_path_factory.mktemp(name))
        )

    return make


def say(client, prompt, count=8, **sampling):
    return client.generate(prompt, max_tokens=count, ignore_eos=True, logprobs=True, sampling=sampling)


def assert_as_alone(client, prompt, reply):
    assert logprobs_error(client, prompt, reply) < 0.01


@each_family
@pytest.mark.parametrize("chunk", [1, 61, 1500])
def test_thousands_of_positions(cpu_logits, widened, name, chunk):
    """The last chunk has several slices, and none ends with a page or a block of compressed KV."""
    tokens, positions, expected = long_record(name)
    got = cpu_logits(widened(name), tokens, "--chunk", chunk)[positions]
    assert logits_error(got, expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek-v3.2", {"index_topk": 4096}),
        ("glm-5", {"index_topk": 32}),
        ("qwen4-exp", {"indexer_budget": 12}),
        ("qwen4-exp", {"indexer_compress_ratio": 2}),
        ("glm5-next", {"index_topk": 28}),
        ("glm5-next", {"index_kpool_always_select_tail": False}),
        ("glm5-next", {"swiglu_limit": 10}),
        ("glm5-next", {"linear_attn_config": {"num_heads": 2, "head_dim": 32, "gate_lower_bound": -5}}),
        ("deepseek-v4", {"index_topk": 12}),
        ("deepseek-v4", {"sliding_window": 21}),
        ("deepseek-v4", {"compress_rope_theta": 10000}),
        ("deepseek-v4", {"hc_sinkhorn_iters": 1}),
        ("deepseek-v4.1", {"index_topk": 10}),
        ("deepseek-v4.1", {"sliding_window": 21}),
        ("deepseek-v4.1", {"candidate_topk_blocks": 7}),
        ("deepseek-v4.1", {"candidate_block_size": 8}),
        ("deepseek-v4.1", {"compress_rope_theta": 10000}),
    ],
)
def test_the_records_tell_the_settings_apart(cpu_logits, widened, tmp_path, name, change):
    (config, tensors), (tokens, positions, expected) = read_folder(widened(name)), long_record(name)
    config.get("text_config", config).update(change)
    got = cpu_logits(write_folder(tmp_path, config, tensors), tokens)[positions]
    assert logits_distance(got, expected) > TOLERANCE


@each_family
def test_a_second_turn_computes_only_its_new_tokens(start_daemon, widened, name):
    client, tokens = start_daemon(widened(name), *ONE_CORE, "--ctx", 1024).client, long_record(name)[0]
    history = tokens[:300] + ids_of(say(client, tokens[:300], 30))
    say(client, tokens[1000:1100])
    # The whole reply comes back, or it is rewritten from the prompt's last tokens on.
    for prompt, cached in (history + tokens[400:440], 320), (tokens[:296] + tokens[500:560], 256):
        before = client.status().rates.prefill_tokens
        reply = say(client, prompt)
        assert (reply.usage.cached_tokens, client.status().rates.prefill_tokens - before) == (
            cached,
            len(prompt) - cached,
        )
        assert_as_alone(client, prompt, reply)


@each_family
def test_a_rejected_draft_leaves_no_trace(start_daemon, name):
    """With three tokens to choose from, there are always n-gram drafts, and many are wrong."""
    model, prompt = load_family(name).model, [5, 6, 7, 6, 5, 5, 7] * 3
    sampling = {"temperature": 1, "seed": 1, "logit_bias": [{"id": token, "bias": 30} for token in (5, 6, 7)]}
    plain, drafted = (
        say(start_daemon(model, *ONE_CORE, "--ctx", 256, *flags).client, prompt, 140, **sampling)
        for flags in (("--speculation", "off"), ("--draft-tokens", 5))
    )
    assert 0 < drafted.usage.accepted_tokens < drafted.usage.drafted_tokens - 40
    assert drafted.tokens == plain.tokens


@each_family
def test_sequences_in_a_batch_match_their_runs_alone_while_they_preempt(start_daemon, widened, name):
    flags = ("--ctx", 320, "--cache-tokens", 448, "--chunk", 50, "--states", 8)
    client, tokens = start_daemon(widened(name), *ONE_CORE, *flags).client, long_record(name)[0]
    prompts = [tokens[start : start + length] for start, length in ((0, 100), (0, 120), (200, 3), (300, 60), (400, 41))]
    fields = {"max_tokens": 150, "ignore_eos": True, "logprobs": True}
    requests = [client.send(generate={"tokens": prompt, **fields}) for prompt in prompts]
    replies = [client.collect_generated(request) for request in requests]
    assert client.status().queue.preemptions
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_as_alone(client, prompt, reply)


def test_a_scan_of_many_tokens_in_bf16_selects_as_one_token_does(cpu_logits, tmp_path):
    """Some CPUs round the scan from position 8,192 on. That changes only the choices that are near a tie."""
    config, tensors = widen(load_family("minimax-m3").model, tmp_path)
    config["text_config"] |= {"max_position_embeddings": 16384, "num_hidden_layers": 2, "moe_layer_freq": [0, 0]}
    # With one indexer, in the last layer, a choice moves no row but its own.
    config["text_config"]["sparse_attention_config"] |= {
        "sparse_attention_freq": [0, 1],
        "sparse_disable_index_value": [0, 1],
    }
    tensors = {name: t for name, t in tensors.items() if ".layers.2." not in name and ".layers.3." not in name}
    model, tokens = write_folder(tmp_path, config, tensors), np.random.default_rng(0).integers(3, 256, 8700)
    many, few = (cpu_logits(model, tokens.tolist(), "--chunk", n)[8192:] for n in (512, 7))
    assert np.quantile(row_errors(many, few), 0.9) < 0.01
