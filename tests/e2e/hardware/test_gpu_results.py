"""What GPUs compute, alone and beside the CPU. These run on emulated GPUs and on real ones; see gpus.py."""

import json
import os
import signal

import numpy as np
import pytest
from gpus import DEEP, PROGRAMS, REAL, device_rule, gpu_count, has_experts, host_experts, placed
from harness import CASES, CHUNK, load_case, load_family, logits_error, logprobs_error
from model_configs import CONFIGS
from model_shapes import write_model
from plans import make_plan

# No sanitizer sees into emulated kernels, and test_gpu_emulated.py covers the host's side.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

QUANTISED = ["deepseek-v3-q4_k_m", "qwen3-moe-q4_k_m"]
needs_real_gpu = pytest.mark.skipif(not REAL, reason="it needs a real GPU")


@pytest.fixture
def start(start_daemon):
    env = {"KMOE_EMULATE_UNWRITTEN": "1"}
    return lambda model, *flags, **keywords: start_daemon(model, *flags, bin_dir=PROGRAMS, env=env, **keywords)


def reply(client, tokens, count=6):
    return client.generate(tokens, max_tokens=count, ignore_eos=True, top_logprobs=3, sampling={"temperature": 0})


def dictated(client, case, lengths, count):
    """Masks make replies to starts of the case's prompt go on as it does. Yields (position, token)."""

    def only(position):
        return np.packbits(np.arange(case.logits.shape[1]) == case.tokens[position], bitorder="little").tobytes()

    fields = {"max_tokens": count, "ignore_eos": True, "top_logprobs": 8}
    requests = {n: client.send(generate={"tokens": case.tokens[:n], "mask": only(n), **fields}) for n in lengths}
    for step in range(count):
        for length, request in requests.items():
            while not (reply := client.receive(request)).generated.tokens:
                assert not reply.last, reply
            [token] = reply.generated.tokens
            yield length + step, token
        for length, request in requests.items():
            client.send(guide={"id": request, "mask": only(length + step + 1)})


def logprob_errors(case, tokens, with_top):
    expected = case.logits - np.log(np.exp(case.logits).sum(1, keepdims=True))
    chosen = [(position, each) for position, token in tokens for each in (token, *(token.top if with_top else ()))]
    return np.array([each.logprob - expected[position - 1, each.id] for position, each in chosen])


def dictate(client, case, lengths, count):
    """The worst log-probability's error in such replies."""
    return abs(logprob_errors(case, dictated(client, case, lengths, count), with_top=True)).max()


# The emulator is slow, so there each model takes two of the placements.
PLACEMENTS = [(1, 1), (2, 1), (2, 0.4), (1, 0.4)]


@pytest.mark.parametrize(
    ("name", "gpus", "share"),
    [(name, *place) for i, name in enumerate(CASES) for place in (PLACEMENTS if REAL else PLACEMENTS[i % 2 :: 2])],
)
def test_logits(start, name, gpus, share):
    case = load_case(name)
    if share < 1 and not has_experts(case.model):
        share = 1
    client = start(case.model, *placed(case.model, gpus, share, "--chunk", CHUNK)).client
    host, *on_gpus = client.status().devices
    assert not host.attention_layers and len(on_gpus) == gpus
    assert bool(host.experts) == (share < 1)
    assert logits_error(client.logits(case.tokens), case.logits) <= case.tolerance


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek-v3-fp8", ["--cache-type", "q8_0"]),
        ("kimi-k2-int4", []),
        ("qwen2-moe", []),
        ("glm4-moe", []),
        ("minimax-m2", ["--cache-type", "q8_0"]),
        ("gpt-oss-mxfp4", ["--sequences", 1]),
        ("qwen3-next", []),
        ("qwen3.5-moe", ["--states", 2]),
        ("qwen4-exp", []),
        ("glm-5", []),
        ("glm5-next", []),
        ("deepseek-v3.2", []),
        ("minimax-m3", []),
        ("deepseek-v4", []),
        ("deepseek-v4.1", []),
        ("gemma4-moe", []),
    ],
)
def test_families(start, name, flags):
    """Passes of 65 tokens stream experts, and one of 4 takes the decode kernels. A reply then runs as a graph."""
    case = load_family(name)
    client = start(
        case.model, *placed(case.model, min(gpu_count(), 2), 0.4, "--chunk", 65, "--shards", 2, *flags)
    ).client
    assert client.status().devices[0].experts
    got = client.logits(case.tokens)
    assert logits_error(got, case.logits) <= case.tolerance + 0.025 * ("q8_0" in flags)
    assert dictate(client, case, [62], 4) < 0.1


def test_prompts_around_each_size_at_which_the_path_changes(start, tmp_path):
    """Blocks of tokens, the tensor cores, and streaming, in which this model's experts bring their biases."""
    case = load_family("gpt-oss")
    flags = (*placed(case.model, 1, 1, "--chunk", 72, "--shards", 2), "--rules", host_experts(tmp_path, "cuda:0"))
    assert all(layer["streamed_to"] for layer in make_plan(case.model, *flags)["layers"])
    client = start(case.model, *flags).client
    for length in 1, 2, 3, 4, 5, 7, 8, 9, 31, 32, 33, 63, 64, 65:
        assert logits_error(client.logits(case.tokens[:length]), case.logits[:length]) <= case.tolerance


@pytest.mark.parametrize(("gpus", "shards"), [(1, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("name", [*QUANTISED, "qwen3-moe-wide-experts"])
def test_streamed_prefill(start, tmp_path, name, gpus, shards):
    case = load_case(name)
    rules = host_experts(tmp_path, prefill_device=f"cuda:{gpus - 1}")
    flags = (*placed(case.model, gpus, 1, "--chunk", 96, "--shards", shards), "--rules", rules)
    assert any(layer["streamed_to"] for layer in make_plan(case.model, *flags)["layers"])
    assert logits_error(start(case.model, *flags).client.logits(case.tokens), case.logits) <= case.tolerance


@pytest.mark.parametrize(("gpus", "share"), [(1, 1), (1, 0.4), (2, 0.4)])
@pytest.mark.parametrize("name", QUANTISED)
def test_a_graph_changes_no_bit(start, name, gpus, share):
    case = load_case(name)
    flags = placed(case.model, gpus, share, "--chunk", 47)
    graph, plain = start(case.model, *flags).client, start(case.model, *flags, "--no-graphs").client
    assert graph.status().kernels.graphs and not plain.status().kernels.graphs
    # The reply crosses from one page of the KV cache to the next.
    assert reply(graph, case.tokens[:61]).tokens == reply(plain, case.tokens[:61]).tokens


@pytest.mark.parametrize("name", QUANTISED)
def test_decode_steps_give_the_fixtures_logits(start, name):
    case = load_case(name)
    client = start(case.model, *placed(case.model, 1, 0.4, "--chunk", 1)).client
    assert logits_error(client.logits(case.tokens[:24]), case.logits[:24]) <= case.decode_tolerance


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-moe", "../families/minimax-m3"])
def test_sequences_that_share_passes_do_not_mix(start, name):
    case = load_case(name)
    client = start(case.model, *placed(case.model, 1, 0.4, "--chunk", 47)).client
    assert dictate(client, case, [20, 5, 33], 8) < 0.05


@pytest.mark.parametrize("name", ["qwen3.5", "glm-5", "glm5-next", "deepseek-v4", "deepseek-v4.1"])
def test_states_and_selections_through_drafts_batches_and_a_second_turn(start, tmp_path, without_ties, name):
    """One layer's attention is on the host, so the indexer's top-k and the hyper-connections go there and back."""
    case, rules = load_family(name), tmp_path / "rules.yaml"
    rules.write_text(json.dumps([device_rule(r"\.1\.\w+_attn$", generate_device="cpu")]))
    model = without_ties(case.model)
    flags = (*placed(model, 1, 1, "--ctx", 256, "--chunk", 70), "--rules", rules, "--draft-tokens", 2)
    client, cpu = start(model, *flags).client, start(model, "--gpus", 0, "--threads", 1).client
    seed = 1  # one with a wrong draft, and no tie in the indexer's top-k
    sampling = {"temperature": 1, "seed": seed, "logit_bias": [{"id": token, "bias": 30} for token in (5, 6)]}
    prompt, usages = case.tokens[:118] + [5, 6] * 3, []
    for prompts in [prompt], [prompt[:64] + [7], [5, 6, 5]]:
        fields = {"max_tokens": 10, "ignore_eos": True, "logprobs": True, "sampling": sampling}
        for tokens, request in [(tokens, client.send(generate={"tokens": tokens, **fields})) for tokens in prompts]:
            got = client.collect_generated(request)
            assert logprobs_error(cpu, tokens, got) < 0.05
            usages.append(got.usage)
    assert usages[0].drafted_tokens > usages[0].accepted_tokens and usages[1].cached_tokens == 64


def test_a_graph_with_more_launches_than_any_published_models(start, tmp_path):
    """The host starts on its experts only once the graph's launch has returned."""
    model = write_model(tmp_path / "model.gguf", DEEP, "Q8_0")
    flags = (*placed(model, 1, 1), "--rules", host_experts(tmp_path, "cpu"))
    graph, plain = start(model, *flags).client, start(model, *flags, "--no-graphs").client
    assert reply(graph, [1], 2).tokens == reply(plain, [1], 2).tokens


def test_deferred_experts_change_results_a_little_and_as_on_the_cpu(start, tmp_path):
    case = load_case("qwen3-moe")
    rules = host_experts(tmp_path, prefill_device="cpu")

    def errors(*flags):
        client = start(case.model, "--ctx", 192, "--deferred-experts", 1, *flags).client
        return logprob_errors(case, dictated(client, case, [1], 24), with_top=False)

    on_gpu, on_cpu = errors("--gpus", 1, "--rules", rules), errors("--gpus", 0)
    assert abs(on_gpu - on_cpu).max() < 0.01
    assert 0.02 < np.median(abs(on_gpu)) < 0.5


@needs_real_gpu
@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ("qwen3-30b", {"num_experts": 8}),
        ("qwen3.5-35b", {"num_experts": 8, "full_attention_interval": 2}),
        ("deepseek-v3", {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}),
    ],
)
def test_published_shapes_agree_with_the_cpu(start, tmp_path, shape, changes):
    """Every token takes all 8 experts, so that no tie in a router can excuse a row."""
    model = write_model(
        tmp_path / "model.gguf", CONFIGS[shape] | changes | {"num_hidden_layers": 2, "vocab_size": 4096}
    )
    tokens = np.random.default_rng(0).integers(4096, size=1029).tolist()
    flags = ("--ctx", 2048, "--cache-tokens", 2048, "--hot-experts", "off")
    expected = start(model, *flags, "--gpus", 0).client.logits(tokens)
    # Chunks of 5 take the decode kernels.
    for share, chunk in (1, 512), (0.3, 512), (1, 5), (0.3, 5):
        vram = () if share == 1 else placed(model, 1, share, *flags, "--chunk", chunk)
        daemon = start(model, *flags, "--chunk", chunk, "--gpus", 1, *vram)
        got = daemon.client.logits(tokens)
        assert logits_error(got, expected) < 0.05
        assert daemon.stop() == 0


@needs_real_gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
@pytest.mark.parametrize("name", [*QUANTISED, "qwen3-next", "deepseek-v4"])
def test_compute_sanitizer(start, name, tool):
    """Between them, these models launch every kernel but `embed`."""
    case = load_case(name) if name in QUANTISED else load_family(name)
    # It ends each launch before the next, and a graph would then wait for the host forever.
    flags = (*placed(case.model, 1, 0.4, "--chunk", 96), "--no-graphs")
    daemon = start(case.model, *flags, prefix=["compute-sanitizer", "--tool", tool, "--error-exitcode", 9])
    assert len(reply(daemon.client, case.tokens, 3).tokens) == 3
    os.kill(daemon.client.status().pid, signal.SIGTERM)
    assert daemon.wait() == 0, daemon.log
    assert "SUMMARY: 0 " in daemon.log
