"""Gated residual streams and experts of width 640, in the published weight types, against numpy."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
from gpus import PROGRAMS, placed
from harness import logits_error
from model_files import Tensor, encode, random_bytes, write_gguf
from reference import decode

pytestmark = pytest.mark.sanitizer_every(2)

VOCABULARY, WIDTH, EXPERTS, LAYERS = 96, 640, 2, 2
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=1100).tolist()


@dataclass(frozen=True)
class Shape:
    hidden: int
    streams: int
    rank: int
    down: str
    up: str
    expert_down: str
    tolerance: float
    merged: bool = False  # `inject` is the last rows of `down`
    scale: float = 1  # of `down` and `up`, in a tensor of its own; their stored values are smaller by as much


SHAPES = {
    "floats": Shape(256, 4, 48, "F32", "F32", "F32", 1e-4),
    "floats of odd sizes": Shape(72, 5, 24, "F16", "F16", "F16", 1e-4, merged=True),
    "bf16": Shape(256, 4, 320, "BF16", "BF16", "Q2_0", 0.03),
    "q8_0": Shape(256, 3, 96, "Q8_0", "Q8_0", "IQ4_NL", 0.03, merged=True),
    "wide blocks": Shape(512, 2, 64, "Q4_K", "Q5_0", "Q8_0", 0.03),
    "blocks across streams": Shape(64, 4, 32, "Q6_K", "IQ4_NL", "Q5_0", 0.03, merged=True),
    "scaled": Shape(256, 2, 64, "Q8_0", "Q8_0", "Q8_0", 0.03, scale=3),
    "merged and scaled": Shape(64, 4, 32, "F16", "F16", "F16", 1e-4, merged=True, scale=3),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def keys_of(shape):
    keys = {
        "block_count": LAYERS, "context_length": 2048, "embedding_length": shape.hidden, "attention.head_count": 1,
        "attention.key_length": 32, "attention.layer_norm_rms_epsilon": 1e-6, "expert_count": EXPERTS,
        "expert_used_count": EXPERTS, "expert_feed_forward_length": WIDTH, "expert_shared_feed_forward_length": 0,
        "ssm.conv_kernel": 2, "ssm.state_size": 8, "ssm.group_count": 1, "ssm.time_step_rank": 1, "ssm.inner_size": 8,
        "hyper_connection.count": shape.streams, "hyper_connection.low_rank": shape.rank,
    }  # fmt: skip
    general = {"general.architecture": "qwen4exp", "tokenizer.ggml.model": "no_vocab"}
    return general | {f"qwen4exp.{key}": value for key, value in keys.items()}


class Model:
    """Its token mixers and routers are zeros. So each token is alone, and takes every expert alike."""

    def __init__(self, shape):
        self.shape, self.rng, self.tensors = shape, np.random.default_rng(1), {}
        hidden = shape.hidden
        values = np.tile(self.add("token_embd", (VOCABULARY, hidden), "F32", 1)[:, None], (1, shape.streams, 1))
        mixer = {"attn_qkv": (24, hidden), "attn_gate": (8, hidden), "ssm_beta_alpha": (2, hidden), "ssm_norm": (8,)}
        mixer |= {"ssm_conv1d": (24, 2), "ssm_out": (hidden, 8), "ffn_gate_inp": (EXPERTS, hidden)}
        zeros = {f"{name}.weight": size for name, size in mixer.items()} | {"ssm_a": (1,), "ssm_dt.bias": (1,)}
        for layer in range(LAYERS):
            self.tensors |= {f"blk.{layer}.{name}": Tensor(size, "F32") for name, size in zeros.items()}
            self.read(f"blk.{layer}.hc_attn", values)
            mixed, gains = self.read(f"blk.{layer}.hc_ffn", values)
            values = values + gains[:, :, None] * self.experts(f"blk.{layer}.ffn", mixed)[:, None]
        self.logits = self.read("output_hc", values)[0] @ self.add("output", (VOCABULARY, hidden), "F32").T

    def add(self, name, size, kind, spread=None):
        tensor = Tensor(size, kind, random_bytes(self.rng, size, kind, spread or size[-1] ** -0.5))
        self.tensors[f"{name}.weight"] = tensor
        return decode(tensor).astype("f8")

    def read(self, name, values):
        """A block's input, and what each stream gains of its output."""
        shape, wide, head = self.shape, values[0].size, name == "output_hc"
        spread, merged = shape.streams / wide**0.5 / shape.scale, shape.merged and not head
        normed = (values / np.sqrt((values**2).mean(2, keepdims=True) + 1e-6)).reshape(-1, wide)
        normed *= self.add(f"{name}_norm", (wide,), "F32", 1)
        if merged:
            both = self.add(f"{name}_down_inject", (shape.rank + shape.streams, wide), shape.down, spread)
            down, inject = np.split(both * shape.scale, [shape.rank])
        else:
            down = self.add(f"{name}_down", (shape.rank, wide), shape.down, spread) * shape.scale
            inject = down[:0] if head else self.add(f"{name}_inject", (shape.streams, wide), "BF16", spread)
        up = self.add(f"{name}_up", (wide, shape.rank), shape.up, shape.rank**-0.5 / shape.scale) * shape.scale
        scaled = ("down_inject" if merged else "down", "up") if shape.scale != 1 else ()
        self.tensors |= {f"{name}_{part}.scale": encode([shape.scale]) for part in scaled}
        gates = sigmoid(silu(normed @ down.T / shape.streams) @ up.T)
        return (gates * normed).reshape(values.shape).mean(1), 2 * sigmoid(normed @ inject.T / shape.streams)

    def experts(self, name, inputs):
        hidden = self.shape.hidden
        gate, up = (
            self.add(f"{name}_{m}_exps", (EXPERTS, WIDTH, hidden), "F16", 4 / hidden**0.5) for m in ("gate", "up")
        )
        down = self.add(f"{name}_down_exps", (EXPERTS, hidden, WIDTH), self.shape.expert_down)
        return np.mean([(silu(inputs @ gate[e].T) * (inputs @ up[e].T)) @ down[e].T for e in range(EXPERTS)], 0)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A model's file, and the logits of TOKENS."""

    @functools.cache
    def write(name):
        model = Model(SHAPES[name])
        path = write_gguf(tmp_path_factory.mktemp("model") / "m.gguf", keys_of(model.shape), model.tensors)
        return path, model.logits[TOKENS]

    return write


def assert_each_size(client, expected, counts, tolerance):
    for count in counts:
        assert logits_error(client.logits(TOKENS[:count]), expected[:count]) < tolerance, count


@pytest.mark.parametrize("shards", [3, 1])
@pytest.mark.parametrize("name", SHAPES)
def test_on_the_cpu(start_daemon, written, name, shards):
    """The sizes are around those of the kernels' batches. The last fills a chunk, and so each worker's scratch."""
    model, expected = written(name)
    client = start_daemon(model, "--gpus", 0, "--threads", 2, "--shards", shards, "--ctx", 128, "--chunk", 98).client
    assert_each_size(client, expected, (1, 2, 3, 49, 98), SHAPES[name].tolerance)


def test_a_chunk_of_several_slices(cpu_logits, written):
    model, expected = written("floats of odd sizes")
    assert logits_error(cpu_logits(model, TOKENS, "--chunk", 2048), expected) < 1e-4


@pytest.mark.parametrize("name", SHAPES)
def test_on_gpus(start_daemon, written, name):
    """The longest prompt streams the experts that lie in RAM, in their shards' slices."""
    model, expected = written(name)
    flags = placed(model, 1, 0.4, "--shards", 3, "--chunk", 65)
    client = start_daemon(model, *flags, bin_dir=PROGRAMS, env={"KMOE_EMULATE_UNWRITTEN": "1"}).client
    assert_each_size(client, expected, (1, 5, 65), max(SHAPES[name].tolerance, 0.005))
