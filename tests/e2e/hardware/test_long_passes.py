"""Prompts that go through the model layer by layer, with experts streamed to emulated GPUs."""

import json

import pytest
from block_drafters import PAIRS, block_error
from gpus import DEEP, device_rule, final_report, start_emulated
from harness import load_case, load_family, logits_error, logprobs_error
from model_files import write_folder
from model_shapes import write_model
from mtp_files import draft_logits, qwen
from plans import make_plan
from rates import with_rates

GREEDY = {"ignore_eos": True, "logprobs": True, "sampling": {"temperature": 0}}


@pytest.fixture
def start(start_daemon, tmp_path):
    """All routed experts are in RAM, and each layer's are streamed to its own GPU. The CPU is slow, so most are."""
    rules = tmp_path / "rules.yaml"

    def started(model, gpus, chunk, *flags, context=192, placing=None):
        rules.write_text(json.dumps(placing or [device_rule(r"\.experts$", generate_device="cpu")]))
        flags = ("--gpus", gpus, "--chunk", chunk, "--ctx", context, "--cache-tokens", 768, "--vram", "1G", *flags)
        flags += (*with_rates(tmp_path, (25e9, 25e9), operations=5e11), "--threads", 1, "--rules", rules)
        daemon = start_emulated(start_daemon, tmp_path, model, *flags, unwritten=1, races=1)
        daemon.plan = make_plan(model, *flags)
        assert daemon.plan["long_pass"] == context
        return daemon

    return started


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("gpt-oss", 1), ("qwen4-exp", 1), ("glm-5", 2), ("deepseek-v4.1", 2), ("gemma4-moe", 2)],
)
def test_what_a_chunk_keeps_between_layers(start, name, gpus):
    """Windows, states, n-gram rows, gated streams, selections, shared entries, hyper-connections and post-norms."""
    case = load_family(name)
    daemon = start(case.model, gpus, 36)
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    streamed_to = {layer["streamed_to"] for layer in daemon.plan["layers"]} - {None}
    groups = [gpu["launches"].get("list_experts") for gpu in final_report(daemon)]
    assert streamed_to and all(groups[int(name.removeprefix("gpu"))] for name in streamed_to)


def test_a_gpu_whose_experts_are_all_streamed_to_another(start, start_daemon, tmp_path):
    """It sends a chunk's routed rows beside its work on the next chunk."""
    model = write_model(tmp_path / "model.gguf", DEEP | {"num_hidden_layers": 3, "num_experts_per_tok": 4}, "F32")
    experts = device_rule(r"\.experts", generate_device="cpu", prefill_device="cuda:1")
    daemon = start(model, 2, 40, placing=[experts, device_rule(r"layers\.", generate_device="cuda:0")])
    assert {(layer["feed_forward"], layer["streamed_to"]) for layer in daemon.plan["layers"]} == {("gpu0", "gpu1")}
    tokens = [n * n % 64 for n in range(100)]
    expected = start_daemon(model, "--gpus", 0, "--threads", 1).client.logits(tokens)
    assert logits_error(daemon.client.logits(tokens), expected) < 0.02


@pytest.mark.parametrize("name", ["qwen3-next", "deepseek-v4.1"])
def test_a_gpu_with_layers_of_its_own_takes_the_experts_of_one_on_the_cpu(start, name):
    """A chunk's sums for that layer lie where its residual stream will."""
    case = load_family(name)
    experts = device_rule(r"\.experts$", generate_device="cpu", prefill_device="cuda:0")
    daemon = start(case.model, 1, 36, placing=[experts, device_rule(r"layers\.1$", generate_device="cpu")])
    assert [(layer["feed_forward"], layer["streamed_to"]) for layer in daemon.plan["layers"][1:3]] == [
        ("cpu", "gpu0"),
        ("gpu0", "gpu0"),
    ]
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance


def test_a_reply_and_a_short_prompt_run_between_its_layers(start, start_daemon):
    """The short prompt streams too, through the memory where the long one has its next experts."""
    case = load_case("qwen3-moe")
    client = start(case.model, 1, 66, "--speculation", "off").client
    reply = client.send(generate={"tokens": case.tokens[5:8], "max_tokens": 12, **GREEDY})
    long, short = (client.send(logits={"tokens": case.tokens[:count]}) for count in (134, 64))
    assert logits_error(client.collect_logits(long), case.logits) <= case.tolerance
    assert logits_error(client.collect_logits(short), case.logits[:64]) <= case.tolerance
    cpu = start_daemon(case.model, "--gpus", 0, "--threads", 1).client
    assert logprobs_error(cpu, case.tokens[5:8], client.collect_generated(reply)) < 0.05


def test_the_next_turn_resumes_from_a_checkpoint_inside_a_chunk(start, start_daemon, without_ties):
    case = load_family("qwen3-next")
    model = without_ties(case.model)
    client, cpu = start(model, 1, 36).client, start_daemon(model, "--gpus", 0, "--threads", 1).client
    first = client.generate(case.tokens[:100], max_tokens=2, **GREEDY)
    assert client.generate(case.tokens[:100], max_tokens=2, **GREEDY).tokens == first.tokens
    prompt = case.tokens[:70] + case.tokens[:40]
    second = client.generate(prompt, max_tokens=2, **GREEDY)
    assert second.usage.cached_tokens == 64
    assert max(logprobs_error(cpu, case.tokens[:100], first), logprobs_error(cpu, prompt, second)) < 0.05


def test_window_pages_are_used_again_within_a_pass(start, start_daemon, without_ties):
    """The prompt has 7 pages, and the pool of window pages 6."""
    case = load_family("gpt-oss")
    model, tokens = without_ties(case.model), (case.tokens * 3)[:400]
    client = start(model, 1, 48, "--sequences", 1, context=448).client
    expected = start_daemon(model, "--gpus", 0, "--threads", 1, "--ctx", 448).client.logits(tokens)
    assert logits_error(client.logits(tokens), expected) <= case.tolerance


def test_a_tight_ram_option_leaves_it_its_mailboxes(start):
    """--ram bounds the weights alone, and the store's 2 MiB fill this."""
    assert start(load_case("qwen3-moe").model, 1, 36, "--ram", "2M").plan["devices"][0]["weights"] == 2 << 20


def test_the_mtp_layer_follows_each_chunk(start, start_daemon, tmp_path):
    model, tokens = write_folder(tmp_path, *qwen()), [n * n % 60 for n in range(70)]
    expected = draft_logits(start_daemon(model, "--gpus", 0, "--threads", 1).client, tokens)
    assert logits_error(draft_logits(start(model, 1, 24).client, tokens), expected) < 0.03


@pytest.mark.parametrize(("kind", "gpus"), [("dflash", 1), ("deepseek_v41", 2)])
def test_a_block_drafter_gets_the_features_of_each_chunk(start, tmp_path, kind, gpus):
    pair, tokens = PAIRS[kind](), [n * n % 61 for n in range(70)]
    model, flags = pair.write(tmp_path, "folder")
    assert block_error(start(model, gpus, 24, *flags).client, pair, tokens) < 0.01


def test_a_cancelled_prompt_changes_no_bit_of_the_next(start, tmp_path):
    """Its copies for the next layer are under way, into memory that a longer prompt's rows then take."""
    model = write_model(tmp_path / "model.gguf", DEEP | {"num_hidden_layers": 6}, "Q8_0")
    client, tokens = start(model, 1, 48, "--no-prefix-cache").client, [n * n % 64 for n in range(140)]
    before = client.logits(tokens, last_only=True)
    request = client.send(logits={"tokens": tokens[:70], "last_only": True})
    reply = client.receive(request)
    assert reply.WhichOneof("body") == "progress"
    client.call(cancel={"id": request})
    while not reply.last:
        reply = client.receive(request)
    assert (client.logits(tokens, last_only=True) == before).all()
