"""A small target, EAGLE-3 drafters for it in each published form, and what speculative decoding should make of them,
in float64."""

from dataclasses import dataclass

import numpy as np
from model_files import Tensor, encode, write_folder, write_gguf
from model_shapes import gguf_metadata, gguf_tensors
from reference import Reference, softmax

# Every token goes to all experts, so no routing is near a tie.
TARGET = {
    "model_type": "qwen3_moe", "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 2,
    "num_experts_per_tok": 2, "norm_topk_prob": True, "max_position_embeddings": 512, "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}  # fmt: skip
LIKELY = [5, 40, 77]  # tokens with larger rows in every head, so that even a random drafter is often right
LAYER_NAMES = {
    "input_layernorm": "attn_norm", "hidden_norm": "attn_norm_2", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip
GLOBAL_NAMES = {"embed_tokens": "token_embd", "lm_head": "output", "norm": "output_norm", "fc": "fc"}


def favouring(head, rows):
    """Three rows that sum to zero, so that one of them is nearly always the largest."""
    head = head * 0.3
    head[rows] = 10 * (head[rows] - head[rows].mean(0))
    return head


class Target(Reference):
    def __init__(self, config=TARGET, seed=0):
        rng = np.random.default_rng(seed)
        self.tensors = gguf_tensors(config, "F32", seed)
        self.tensors["token_embd.weight"] = encode(rng.normal(size=self.tensors["token_embd.weight"].shape))
        self.tensors["output.weight"] = encode(favouring(self.tensors["output.weight"].values(), LIKELY))
        super().__init__(config, self.tensors)

    def write(self, path, keys=()):
        return write_gguf(path, gguf_metadata(self.config) | dict(keys), self.tensors)

    def streams(self, tokens):
        """The input of each layer, and then the last one's output."""
        streams, self.margins = [self.weights["token_embd"][tokens]], np.inf
        for layer in range(self.config["num_hidden_layers"]):
            x, block = streams[-1], f"blk.{layer}."
            x = x + self.attention(self.norm(x, f"{block}attn_norm"), block)
            streams.append(x + self.feed_forward(self.norm(x, f"{block}ffn_norm"), block))
        return streams


@dataclass
class Eagle:
    """`taps` are layers' inputs. `tap_norm` is None, "each" or "joint". Without `head_rows` it has the target's head."""

    target: Target
    taps: tuple = (2, 4, 5)
    hidden: int = 32
    layers: int = 1
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 8
    width: int = 64
    base: float = 500.0
    epsilon: float = 1e-5
    window: int = 0
    own_embedding: bool = False
    head_rows: int = 48
    tap_norm: str | None = None
    norm_before_residual: bool = False
    norm_output: bool = False

    def __post_init__(self):
        rng, hidden, tokens = np.random.default_rng(1), self.hidden, self.target.config["vocab_size"]
        tapped, queries, keys = (
            self.target.config["hidden_size"],
            self.heads * self.head_dim,
            self.kv_heads * self.head_dim,
        )
        shapes = {"fc": (hidden, len(self.taps) * tapped), "norm": (hidden,), "layers.0.hidden_norm": (hidden,)}
        for layer in range(self.layers):
            inputs = hidden if layer else 2 * hidden
            own = {
                "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "self_attn.q_proj": (queries, inputs),
                "self_attn.k_proj": (keys, inputs), "self_attn.v_proj": (keys, inputs),
                "self_attn.o_proj": (hidden, queries), "mlp.gate_proj": (self.width, hidden),
                "mlp.up_proj": (self.width, hidden), "mlp.down_proj": (hidden, self.width),
            }  # fmt: skip
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
        shapes |= {"embed_tokens": (tokens, hidden)} if self.own_embedding else {}
        shapes |= {"lm_head": (self.head_rows, hidden)} if self.head_rows else {}
        shapes |= {"input_norm": (len(self.taps) * tapped,)} if self.tap_norm == "joint" else {}
        shapes |= {f"fc_norm.{i}": (tapped,) for i in range(len(self.taps) * (self.tap_norm == "each"))}
        self.weights = {
            name: (rng.normal(1, 0.3, shape) if len(shape) == 1 else rng.normal(0, shape[1] ** -0.5, shape)).astype(
                "f4"
            )
            for name, shape in shapes.items()
        }
        others = rng.permutation(np.setdiff1d(np.arange(tokens), LIKELY))
        self.ids = np.sort([*LIKELY, *others[: (self.head_rows or tokens) - len(LIKELY)]])
        if self.head_rows:
            self.weights["lm_head"] = favouring(self.weights["lm_head"], np.searchsorted(self.ids, LIKELY))

    def config(self):
        """The layers' own settings."""
        sliding = {"layer_types": ["sliding_attention"] * self.layers, "sliding_window": self.window}
        return (sliding if self.window else {}) | {
            "model_type": "llama", "vocab_size": self.target.config["vocab_size"], "hidden_size": self.hidden,
            "num_hidden_layers": self.layers, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim, "intermediate_size": self.width, "max_position_embeddings": 2048,
            "rms_norm_eps": self.epsilon, "rope_theta": self.base,
        }  # fmt: skip

    def folder(self, form):
        """config.json and the tensors, as "specforge", "speculators" or "modelopt" has them."""
        tensors = {f"{name}.weight": encode(values) for name, values in self.weights.items()}
        if len(self.ids) < self.target.config["vocab_size"]:
            covered = np.isin(np.arange(self.target.config["vocab_size"]), self.ids)
            tensors["d2t"] = Tensor(self.ids.shape, "I64", (self.ids - np.arange(len(self.ids))).tobytes())
            tensors["t2d"] = Tensor(covered.shape, "BOOL", covered.tobytes())
        options = {"fc_norm": self.tap_norm == "each", "norm_before_fc": self.tap_norm == "joint"}
        options |= {"norm_output": self.norm_output, "norm_before_residual": self.norm_before_residual}
        config, key = {"draft_vocab_size": len(self.ids)}, "eagle_aux_hidden_state_layer_ids"
        if form == "speculators":
            config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", key: list(self.taps)}
            return config | options | {"transformer_layer_config": self.config(), "target_hidden_size": None}, tensors
        config |= self.config() | {"architectures": ["LlamaForCausalLMEagle3"]}
        config |= {name: True for name, value in options.items() if value}
        if form == "specforge":
            return config, {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        nested = {key: [tap - 1 for tap in self.taps], "use_aux_hidden_state": True, "use_last_layernorm": True}
        return config | {"eagle_config": nested}, tensors

    def gguf(self, kind="F32"):
        """The keys and tensors that llama.cpp's converter writes."""
        keys = {"target_layers": np.array(self.taps, "i4"), "target_hidden_size": self.target.config["hidden_size"]}
        keys |= {"norm_before_residual": self.norm_before_residual, "norm_before_fc": self.tap_norm == "joint"}
        keys |= {"attention.value_length": self.head_dim, "rope.dimension_count": self.head_dim}
        tensors = {"d2t": Tensor(self.ids.shape, "I64", self.ids.tobytes())} if self.head_rows else {}
        for name, values in self.weights.items():
            if name.endswith(("q_proj", "k_proj")):
                values = values.reshape(-1, 2, self.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            own = (
                GLOBAL_NAMES
                | {"input_norm": "enc.output_norm"}
                | {f"layers.0.{a}": f"blk.0.{b}" for a, b in LAYER_NAMES.items()}
            )
            tensors[f"{own[name]}.weight"] = encode(values, kind if values.ndim == 2 else "F32")
        metadata = gguf_metadata(self.config() | {"model_type": "eagle3"})
        return metadata | {f"eagle3.{key}": value for key, value in keys.items()}, tensors

    def write(self, folder, form):
        if form == "gguf":
            return write_gguf(folder / "eagle3-m.gguf", *self.gguf())
        return write_folder(folder / form, *self.folder(form))

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.weights[name]

    def features(self, tokens):
        streams = self.target.streams(tokens)
        taps = [streams[layer] for layer in self.taps]
        if self.tap_norm == "each":
            taps = [self.norm(tap, f"fc_norm.{i}") for i, tap in enumerate(taps)]
        joined = np.hstack(taps)
        return (self.norm(joined, "input_norm") if self.tap_norm == "joint" else joined) @ self.weights["fc"].T

    def attend(self, x, prefix):
        count, pairs = len(x), self.head_dim // 2
        q, k, v = (
            (x @ self.weights[f"{prefix}{m}_proj"].T).reshape(count, -1, 2 * pairs).swapaxes(0, 1) for m in "qkv"
        )
        rotation = np.exp(1j * np.arange(count)[:, None] * self.base ** -(np.arange(pairs) / pairs))
        q, k = ((heads[..., :pairs] + 1j * heads[..., pairs:]) * rotation for heads in (q, k))
        k, v = (heads.repeat(self.heads // self.kv_heads, 0) for heads in (k, v))
        seen = np.tri(count) - np.tri(count, k=-(self.window or count))
        scores = np.where(seen, (q @ k.conj().swapaxes(1, 2)).real / self.head_dim**0.5, -np.inf)
        return (softmax(scores) @ v).swapaxes(0, 1).reshape(count, -1) @ self.weights[f"{prefix}o_proj"].T

    def run(self, features, next_tokens):
        """Each row's logits, in the target's vocabulary, and the features that it leaves for a further draft."""
        embedded = self.weights.get("embed_tokens", self.target.weights["token_embd"])[next_tokens]
        normed = self.norm(features, "layers.0.hidden_norm")
        x = normed if self.norm_before_residual else features
        for layer in range(self.layers):
            prefix = f"layers.{layer}."
            inputs = self.norm(x if layer else embedded, f"{prefix}input_layernorm")
            x = x + self.attend(inputs if layer else np.hstack([inputs, normed]), f"{prefix}self_attn.")
            matrices = (self.weights[f"{prefix}mlp.{name}_proj"] for name in ("gate", "up", "down"))
            x = x + self.target.network(self.norm(x, f"{prefix}post_attention_layernorm"), *matrices)
        logits = np.full((len(x), self.target.config["vocab_size"]), -np.inf)
        logits[:, self.ids] = self.norm(x, "norm") @ self.weights.get("lm_head", self.target.weights["output"]).T
        return logits, self.norm(x, "norm") if self.norm_output else x

    def logits(self, tokens):
        return self.run(self.features(tokens[:-1]), tokens[1:])[0]

    def drafts(self, tokens, count):
        """The logits of so many greedy drafts after the tokens."""
        features, following = self.features(tokens[:-1]), tokens[1:]
        for _ in range(count):
            logits, left = self.run(features, following)
            yield logits[-1]
            features, following = np.vstack([features, left[-1]]), [*following, logits[-1].argmax()]


def speculate(target, drafts, prompt, count, depth):
    """Greedy decoding of `count` tokens, where `drafts(tokens, n)` gives the logits of n drafts. Returns the tokens,
    how many were drafted and accepted, and the least lead of any choice that mattered over its runner-up."""
    tokens, drafted, accepted, leads = list(prompt), 0, 0, []

    def choose(logits):
        leads.append(np.diff(np.sort(logits)[-2:])[0])
        return int(logits.argmax())

    while len(tokens) < len(prompt) + count:
        tokens.append(choose(target.logits(tokens)[-1]))
    done = len(prompt) + 1
    while done < len(tokens):
        wanted = min(depth, len(tokens) - done - 1)
        drafted += wanted
        for logits in drafts(tokens[:done], wanted):
            if choose(logits) != tokens[done]:
                break
            accepted, done = accepted + 1, done + 1
        done += 1
    return tokens[len(prompt) :], drafted, accepted, min(leads)


def clear_runs(target, drafts, length, runs, count=16, depth=3):
    """Prompts on which no choice is near a tie, each with the first three results of `speculate`."""
    rng = np.random.default_rng(0)
    for _ in range(50 * runs):
        prompt = rng.integers(target.config["vocab_size"], size=length).tolist()
        *expected, lead = speculate(target, drafts, prompt, count, depth)
        if lead > 0.1:
            yield prompt, tuple(expected)
            if not (runs := runs - 1):
                return
    raise AssertionError("too few prompts are clear of ties")
