"""Qwen3 and Qwen3-MoE in float64, from a GGUF file's tensors: the right logits for models that a test makes up."""

import numpy as np
from model_files import RANDOM_SCALES, TYPES, recorded_blocks


def fields(packed, run, width):
    """Each `run` bytes hold `run` values in their lowest `width` bits, as many in the next bits, and so on."""
    shifts = np.arange(0, 8, width)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << width) - 1).reshape(len(packed), -1)


def decode(tensor):
    _, block_values, block_bytes = TYPES[tensor.type]
    if block_values == 1:
        return tensor.values().astype("f8")
    blocks = np.frombuffer(tensor.contents(), "u1").reshape(-1, block_bytes)
    if tensor.type not in RANDOM_SCALES:
        known = recorded_blocks(tensor.type)
        return np.array([known[bytes(block)] for block in blocks], "f8").reshape(tensor.shape)

    def half(at):
        return blocks[:, at : at + 2].copy().view("f2").astype("f8")

    if tensor.type == "Q8_0":
        values = half(0) * blocks[:, 2:].view("i1")
    elif tensor.type == "Q4_0":
        values = half(0) * (fields(blocks[:, 2:], 16, 4) - 8)
    elif tensor.type == "Q5_0":
        values = half(0) * (fields(blocks[:, 6:], 16, 4) + 16 * fields(blocks[:, 2:6], 1, 1) - 16)
    elif tensor.type == "Q6_K":
        levels = fields(blocks[:, :128], 64, 4) + 16 * fields(blocks[:, 128:192], 32, 2) - 32
        values = half(208) * blocks[:, 192:208].view("i1").repeat(16, 1) * levels
    else:
        a, b, c = np.split(blocks[:, 4:16], 3, 1)
        scales, minimums = np.hstack([a & 63, c & 15 | a >> 6 << 4]), np.hstack([b & 63, c >> 4 | b >> 6 << 4])
        levels = fields(blocks[:, -128:], 32, 4)
        if tensor.type == "Q5_K":
            levels += 16 * fields(blocks[:, 16:48], 32, 1)
        values = half(0) * scales.repeat(32, 1) * levels - half(2) * minimums.repeat(32, 1)
    return values.reshape(tensor.shape)


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


class Reference:
    """`config` is as in config.json. After a run, `peaks` has the largest input and intermediate of any MLP, and
    `margins` each token's least gap between a chosen expert's logit and another's, in standard deviations.
    `states` has the residual stream before each layer and after the last."""

    def __init__(self, config, tensors):
        self.config = config
        self.weights = {name.removesuffix(".weight"): decode(tensor) for name, tensor in tensors.items()}
        self.peaks = np.zeros(2)

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.weights[name]

    def rope(self, x):
        pairs = x.shape[-1] // 2
        angles = np.arange(x.shape[1])[:, None] * self.config["rope_theta"] ** -(np.arange(pairs) / pairs)
        rotated = (x[..., :pairs] + 1j * x[..., pairs:]) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag], -1)

    def attention(self, x, block):
        count, width = len(x), self.config["head_dim"]
        q, k, v = ((x @ self.weights[f"{block}attn_{m}"].T).reshape(count, -1, width).swapaxes(0, 1) for m in "qkv")
        q, k = self.rope(self.norm(q, f"{block}attn_q_norm")), self.rope(self.norm(k, f"{block}attn_k_norm"))
        k, v = k.repeat(len(q) // len(k), 0), v.repeat(len(q) // len(v), 0)
        scores = np.where(np.tri(count), q @ k.swapaxes(1, 2) / width**0.5, -np.inf)
        return (softmax(scores) @ v).swapaxes(0, 1).reshape(count, -1) @ self.weights[f"{block}attn_output"].T

    def network(self, x, gate, up, down):
        gated = x @ gate.T
        inner = gated * (1 + np.tanh(gated / 2)) / 2 * (x @ up.T)
        self.peaks = np.maximum(self.peaks, [abs(x).max(), abs(inner).max()])
        return inner @ down.T

    def feed_forward(self, x, block):
        names = [f"{block}ffn_{name}" for name in ("gate", "up", "down")]
        if names[0] in self.weights:
            return self.network(x, *(self.weights[name] for name in names))
        logits, count = x @ self.weights[f"{block}ffn_gate_inp"].T, self.config["num_experts_per_tok"]
        if count < logits.shape[1]:
            ranked = np.sort(logits)
            self.margins = np.minimum(self.margins, (ranked[:, -count] - ranked[:, -count - 1]) / logits.std())
        scores = softmax(logits)
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        if self.config["norm_topk_prob"]:
            scores /= np.take_along_axis(scores, chosen, 1).sum(1, keepdims=True)
        out = np.zeros_like(x)
        for expert in np.unique(chosen):
            rows = (chosen == expert).any(1)
            matrices = (self.weights[f"{name}_exps"][expert] for name in names)
            out[rows] += scores[rows, expert, None] * self.network(x[rows], *matrices)
        return out

    def logits(self, tokens):
        x, self.margins = self.weights["token_embd"][tokens], np.full(len(tokens), np.inf)
        self.states = [x]
        for layer in range(self.config["num_hidden_layers"]):
            block = f"blk.{layer}."
            x = x + self.attention(self.norm(x, f"{block}attn_norm"), block)
            x = x + self.feed_forward(self.norm(x, f"{block}ffn_norm"), block)
            self.states.append(x)
        return self.norm(x, "output_norm") @ self.weights.get("output", self.weights["token_embd"]).T

    def clear_prompt(self, length, rng, margin=0.1):
        """Random tokens, of which none is within `margin` of a tie."""
        tokens = rng.integers(len(self.weights["token_embd"]), size=length)
        for _ in range(1000):
            self.logits(tokens)
            if not (tied := self.margins < margin).any():
                return tokens.tolist()
            tokens[tied] = rng.integers(len(self.weights["token_embd"]), size=tied.sum())
        raise AssertionError("no prompt is clear of ties")
