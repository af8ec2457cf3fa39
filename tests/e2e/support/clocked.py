"""Runs the daemon under the emulator's clock (tests/bench/clocked.c), on published models' shapes."""

import json
from dataclasses import replace

from flash_next import flash_next
from harness import BIN, run
from model_configs import CONFIGS
from model_shapes import write_model
from published_headers import HEADERS, gpt_oss

PROGRAMS = BIN.parent / "emulated/tests"
QWEN3_235B = CONFIGS["qwen3-30b"] | {
    "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 64, "moe_intermediate_size": 1536,
    "max_position_embeddings": 262144,
}  # fmt: skip
LAYERS = {"qwen3-235b": 94, "gpt-oss-120b": 36, "deepseek-v3": 61, "flash-next": 48}


def write_shape(folder, name, layers):
    """A sparse file with so many of that model's layers."""
    path = folder / f"{name}-{layers}.gguf"
    if name == "flash-next":
        return flash_next(layers).write(path)
    if name == "gpt-oss-120b":
        small, names = HEADERS["gpt-oss-20b"], ("attn_output", "attn_sinks.weight", "post_attention_norm")
        keys = f"{small.keys} block_count={layers} expert_count=128"
        return replace(small, keys=keys, blocks=gpt_oss(layers, 128, *names)).write(path)
    dense = {"first_k_dense_replace": 3 * layers // LAYERS["deepseek-v3"]}
    config = QWEN3_235B if name == "qwen3-235b" else CONFIGS["deepseek-v3"] | dense
    return write_model(path, config | {"num_hidden_layers": layers}, seed=None)


def try_clocked(model, turns, *flags, **settings):
    """`settings` are the emulator's, as in lanes="16,4"."""
    env = {f"KMOE_EMULATE_{name.upper()}": str(value) for name, value in settings.items()}
    flags = ("--model", model, "--speculation", "off", *flags)
    return run("clocked", turns, *flags, bin_dir=PROGRAMS, env=env)


def run_clocked(model, turns, *flags, **settings):
    result = try_clocked(model, turns, *flags, **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def dry_run(model, turns, *flags, lanes=(16,), memory="24G", context=40960, hot_experts="frozen", **settings):
    """With no arithmetic, on an RTX 4090 for each link, whose rates the daemon measures."""
    flags = (
        "--ctx",
        context,
        "--ngram-table",
        "disk",
        "--measure",
        "--expert-counts",
        model.with_suffix(".counts"),
        *flags,
    )
    gpus = {"devices": len(lanes), "lanes": ",".join(map(str, lanes)), "memory": memory, "capability": 8.9}
    return run_clocked(model, turns, "--hot-experts", hot_experts, *flags, dry=1, **gpus, **settings)


def busy_shares(span):
    """The part of the span in which the CPU, each GPU and each link, towards its GPU, worked."""
    seconds = {"cpu": span["cpu"]}
    for number, gpu in enumerate(span["gpus"]):
        seconds |= {f"gpu{number}": gpu["kernels"], f"link{number}": gpu["to_gpu"]}
    return {part: busy / span["seconds"] for part, busy in seconds.items()}


def branch_spans(model, depths, replies, *flags, steps=10, warm_up=1, **settings):
    """A span of decode for each (depth, replies). The replies share their context, so it is prefilled once.

    Before them, one reply of `warm_up` tokens fills the expert cache."""
    turns, reached = {}, 0
    for depth in depths:
        turns[depth] = f"{max(depth - reached, 1)}+{warm_up}"
        turns |= {(depth, count): f"{count}x1+{steps}" for count in replies}
        reached = max(depth, reached + 1) + warm_up
    spans = dry_run(model, ",".join(turns.values()), *flags, context=reached + 1024, **settings)["spans"]
    return {case: span for case, span in zip(turns, spans, strict=True) if isinstance(case, tuple)}


def branch_rates(*arguments, **keywords):
    """Likewise, in tokens a second."""
    spans = branch_spans(*arguments, **keywords)
    return {case: span["branch_tokens"] / span["seconds"] for case, span in spans.items()}
