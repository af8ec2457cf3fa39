"""DFlash, DFlash2 and DSpark in float64, and DeepSeek-V4's and V4.1's layers without compressed KV, which DSpark uses.

Weights have GGUF's names. A drafter projects the target's hidden states to a context, whose keys and values every layer
attends to. Its rows are a block: the anchor, which is the last token, and then mask tokens."""

from dataclasses import dataclass

import numpy as np
from reference import softmax

EPSILON = 1e-6


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def rms_norm(x, weight=1):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight


def turns(positions, dims, theta):
    return np.exp(1j * positions[:, None] * theta ** -(np.arange(0, dims, 2) / dims))


def attend(q, k, v, visible, sinks=None):
    """q is [heads][rows][width], k and v are [KV heads][keys][width], and the result is as q."""
    k, v = k.repeat(len(q) // len(k), 0), v.repeat(len(q) // len(v), 0)
    scores = np.where(visible, q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5, -np.inf)
    if sinks is None:
        return softmax(scores) @ v
    return softmax(np.dstack([scores, np.broadcast_to(sinks[:, None, None], (*q.shape[:2], 1))]))[..., :-1] @ v


@dataclass
class Blocks:
    """What all block drafters have. `taps` are the layers whose inputs they read."""

    weights: dict
    taps: list[int]
    rows: int
    mask: int
    from_anchor: bool  # the anchor's row gives a draft too

    def block(self, states, anchor, target):
        """From the target's states [layers + 1][positions][hidden]: each draft's row for the heads."""
        w = self.weights
        context = rms_norm(np.hstack([states[tap] for tap in self.taps]) @ w["fc"].T, w["enc.output_norm"])
        embedded = w.get("token_embd", target["token_embd"])[[anchor] + [self.mask] * (self.rows - 1)]
        embedded[1:] = w.get("mask_embedding", embedded[1:])
        return self.layers(embedded, context)[0 if self.from_anchor else 1 :]

    def logits(self, row, previous, target):
        """Afterwards `margins` has each token's distance from the edge of DFlash2's candidates."""
        w, self.margins = self.weights, np.full(len(target["output"]), np.inf)
        normed = rms_norm(row, w["output_norm"])
        logits = w.get("output", target["output"]) @ normed
        if "markov_w1" in w:
            logits += w["markov_w2"] @ w["markov_w1"][previous]
        if "selector_hidden" in w:
            edges = w["selector_successor"] @ (w["selector_predecessor"][previous] * (w["selector_hidden"] @ normed))
            first_out, last_in = np.sort(logits)[-self.top_k - 1 :][:2]
            self.margins = np.maximum(logits - first_out, last_in - logits)
            logits = np.where(logits >= last_in, logits + edges, -np.inf)
        if "d2t" not in w:
            return logits
        whole = np.full(len(target["output"]), -np.inf)
        whole[w["d2t"]] = logits
        return whole

    def confidence(self, row, previous):
        w = self.weights
        features = np.append(self.for_confidence(row), w["markov_w1"][previous])[: w["conf_proj"].size]
        return sigmoid(w["conf_proj"] @ features + w.get("conf_proj.bias", 0)).item()

    def for_confidence(self, row):
        return rms_norm(row, self.weights["output_norm"])


@dataclass
class GroupedBlocks(Blocks):
    """Layers as Qwen3's. For each, `windows` has 0 or its window, and `causal` whether the block is."""

    windows: list[int]
    causal: list[bool]
    head_dim: int
    rope_dims: int
    theta: float
    clamped: bool = False  # gpt-oss's SwiGLU, as in MiniMax-M3
    top_k: int = 0  # of DFlash2's selector

    def linear(self, x, name):
        return x @ self.weights[name].T + self.weights.get(f"{name}.bias", 0)

    def heads(self, x, name, positions=None):
        x = self.linear(x, name).reshape(len(x), -1, self.head_dim).swapaxes(0, 1)
        if positions is None:
            return x
        x, half = rms_norm(x, self.weights[f"{name}_norm"]), self.rope_dims // 2
        rotated = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns(positions, self.rope_dims, self.theta)
        return np.dstack([rotated.real, rotated.imag, x[..., 2 * half :]])

    def attention(self, x, context, layer):
        both, name = np.vstack([context, x]), f"blk.{layer}.attn_"
        keys = np.arange(len(both))
        own = keys[len(context) :, None]
        visible = (keys > own - (self.windows[layer] or np.inf)) & ((keys <= own) | (not self.causal[layer]))
        q, k, v = self.heads(x, name + "q", own[:, 0]), self.heads(both, name + "k", keys), self.heads(both, name + "v")
        return self.linear(np.hstack(attend(q, k, v, visible)), name + "output")

    def mlp(self, x, _, layer):
        gate, up, down = (self.weights[f"blk.{layer}.ffn_{name}"] for name in ("gate", "up", "down"))
        g, u = x @ gate.T, x @ up.T
        if self.clamped:
            g, u = np.minimum(g, 7), np.clip(u, -7, 7) + 1
        return (g * sigmoid(g * (1.702 if self.clamped else 1)) * u) @ down.T

    def convolved(self, block, x, context, layer, name):
        """DFlash2 has a convolution before each block and one after it, both with coefficients from its input."""
        if f"{name}_conv_base" not in self.weights:
            return block(x, context, layer)
        base = self.weights[f"{name}_conv_base"]
        dynamic = (x @ self.weights[f"{name}_conv_proj"].T).reshape(len(x), *base.shape[:2], -1)
        taps = base + dynamic.repeat(base.shape[2] // dynamic.shape[3], 3)

        def convolve(x, side):
            return sum(taps[:, side, k] * (np.eye(len(x), k=-k) @ x) for k in range(base.shape[1]))

        return convolve(block(convolve(x, 0), context, layer), 1)

    def layers(self, x, context):
        for layer in range(len(self.windows)):
            for block, name in (self.attention, f"blk.{layer}.attn"), (self.mlp, f"blk.{layer}.ffn"):
                x = x + self.convolved(block, rms_norm(x, self.weights[f"{name}_norm"]), context, layer, name)
        return x


@dataclass
class GemmaBlocks(Blocks):
    """Gemma 4's layers of full attention: values are the keys' projection, and RoPE rotates a quarter of the pairs."""

    head_dim: int
    theta: float

    def heads(self, x, name):
        return rms_norm((x @ self.weights[name].T).reshape(len(x), -1, self.head_dim).swapaxes(0, 1))

    def rope(self, x, positions):
        half, angles = self.head_dim // 2, turns(positions, self.head_dim, self.theta)
        angles[:, half // 4 :] = 1
        rotated = (x[..., :half] + 1j * x[..., half:]) * angles
        return np.dstack([rotated.real, rotated.imag])

    def layers(self, x, context):
        x, positions = x * x.shape[1] ** 0.5, np.arange(len(context) + len(x))
        for layer in range(sum(name.endswith(".attn_norm") for name in self.weights)):
            w = {name.removeprefix(f"blk.{layer}."): values for name, values in self.weights.items()}
            normed = rms_norm(x, w["attn_norm"])
            v = self.heads(np.vstack([context, normed]), f"blk.{layer}.attn_k")
            q = self.rope(self.heads(normed, f"blk.{layer}.attn_q") * w["attn_q_norm"], positions[len(context) :])
            out = attend(q * self.head_dim**0.5, self.rope(v * w["attn_k_norm"], positions), v, True)
            x = x + rms_norm(np.hstack(out) @ w["attn_output"].T, w["post_attention_norm"])
            g, u = (rms_norm(x, w["ffn_norm"]) @ w[name].T for name in ("ffn_gate", "ffn_up"))
            gelu = g * sigmoid(2 * (2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))
            x = (x + rms_norm((gelu * u) @ w["ffn_down"].T, w["post_ffw_norm"])) * w["layer_output_scale"]
        return x


class DeepSeekLayers:
    """`config` is as in config.json."""

    def __init__(self, config, weights, top_k):
        self.config, self.weights, self.top_k = config, weights, top_k
        self.single_pass = config["model_type"] != "deepseek_v4"

    def rope(self, x, positions, sign=1):
        dims = self.config["qk_rope_head_dim"]
        pairs = np.ascontiguousarray(x[..., -dims:]).view("c16")
        rotated = pairs * turns(sign * positions, dims, self.config["rope_theta"])
        return np.concatenate([x[..., :-dims], rotated.view("f8")], -1)

    def attention(self, x, context, w):
        """With a context, all rows see each other and the window before the first."""
        both, window = x if context is None else np.vstack([context, x]), self.config["sliding_window"]
        keys = np.arange(len(both))
        own = keys[-len(x) :]
        visible = keys >= own[0] - window
        if context is None:
            visible = (keys <= own[:, None]) & (keys > own[:, None] - window)
        q = rms_norm(x @ w["attn_q_a"].T, w["attn_q_a_norm"]) @ w["attn_q_b"].T
        q = q.reshape(len(x), -1, self.config["head_dim"]).swapaxes(0, 1)
        kv = self.rope(rms_norm(both @ w["attn_kv"].T, w["attn_kv_a_norm"]), keys)[None]
        out = attend(self.rope(q if self.single_pass else rms_norm(q), own), kv, kv, visible, w["attn_sinks"])
        groups = np.split(np.hstack(self.rope(out, own, -1)), self.config["o_groups"], 1)
        matrices = np.split(w["attn_output_a"], len(groups))
        return np.hstack([group @ m.T for group, m in zip(groups, matrices, strict=True)]) @ w["attn_output_b"].T

    def experts(self, x, _, w):
        def mlp(gate, up, down):
            limit = self.config["swiglu_limit"]
            g = np.minimum(x @ gate.T, limit)
            return (g * sigmoid(g) * np.clip(x @ up.T, -limit, limit)) @ down.T

        scores = np.sqrt(np.logaddexp(0, x @ w["ffn_gate_inp"].T))
        biased = scores + w["exp_probs_b.bias"]
        scores *= biased >= np.sort(biased)[:, -self.top_k, None]
        scores *= self.config["routed_scaling_factor"] / scores.sum(1, keepdims=True)
        names = [f"ffn_{name}" for name in ("gate", "up", "down")]
        routed = (scores[:, e, None] * mlp(*(w[f"{n}_exps"][e] for n in names)) for e in range(scores.shape[1]))
        return mlp(*(w[f"{name}_shexp"] for name in names)) + sum(routed)

    def mixes(self, streams, w, name):
        """mHC's factors for reading and for writing, and the matrix from stream to stream."""
        count, epsilon = streams.shape[1], self.config["hc_eps"]
        scales = w[f"{name}_scale"].repeat([count, count, count * count][: len(w[f"{name}_scale"])])
        logits = rms_norm(streams.reshape(len(streams), -1)) @ w[f"{name}_fn"].T * scales + w[f"{name}_base"]
        read = sigmoid(logits[:, :count]) + epsilon
        if logits.shape[1] == count:
            return read
        matrix = softmax(logits[:, 2 * count :].reshape(-1, count, count)) + epsilon
        for axis in ([2, 1] * self.config["hc_sinkhorn_iters"])[1:]:
            matrix /= matrix.sum(axis, keepdims=True) + epsilon
        return read, 2 * sigmoid(logits[:, count : 2 * count]), matrix

    def run(self, x, context=None):
        """The head's input before its norm. `states` gets the mean of the streams before each layer and after all."""
        streams = x[:, None].repeat(self.config["hc_mult"], 1)
        earlier, self.states = np.eye(1, streams.shape[1]), [x]
        for layer in range(sum(name.endswith(".attn_norm") for name in self.weights)):
            w = {name.removeprefix(f"blk.{layer}."): values for name, values in self.weights.items()}
            for block, name in (self.attention, "attn"), (self.experts, "ffn"):
                read, write, matrix = self.mixes(streams, w, f"hc_{name}")
                x = ((earlier if self.single_pass else read)[..., None] * streams).sum(1)
                out = block(rms_norm(x, w[f"{name}_norm"]), context, w)
                streams, earlier = write[..., None] * out[:, None] + matrix.swapaxes(1, 2) @ streams, read
            self.states.append(streams.mean(1))
        read = earlier if self.single_pass else self.mixes(streams, self.weights, "output_hc")
        return (read[..., None] * streams).sum(1)

    def logits(self, tokens):
        final = self.run(self.weights["token_embd"][tokens])
        return rms_norm(final, self.weights["output_norm"]) @ self.weights["output"].T


@dataclass
class DeepSeekBlocks(Blocks):
    stages: DeepSeekLayers

    def layers(self, x, context):
        return self.stages.run(x, context)

    def for_confidence(self, row):
        return row
