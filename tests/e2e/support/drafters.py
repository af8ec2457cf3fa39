"""A small target, EAGLE-3 drafters for it in each published form, and what speculative decoding should make of them,
in float64."""

import collections
import json
import os
from dataclasses import dataclass

import numpy as np
from harness import FAMILIES, ids_of
from model_files import Tensor, encode, write_folder, write_gguf
from model_shapes import gguf_metadata, gguf_tensors
from pytorch_files import write_pytorch
from reference import Reference, softmax

# Every token goes to all experts, so no routing is near a tie.
TARGET = {
    "model_type": "qwen3_moe", "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 2,
    "num_experts_per_tok": 2, "norm_topk_prob": True, "max_position_embeddings": 512, "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}  # fmt: skip
LIKELY = [5, 40, 77]  # tokens with larger rows in every head, so that even a random drafter is often right
# With this, a reply goes back and forth among those.
PENALTY = 2
SAMPLING = {"logit_bias": [{"id": token, "bias": 100} for token in LIKELY], "frequency_penalty": PENALTY}
LAYER_NAMES = {
    "input_layernorm": "attn_norm", "hidden_norm": "attn_norm_2", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}  # fmt: skip
# One for each kind of KV cache and state. KMOE_ROUNDS asks for all that may draft.
DRAFTING_FAMILIES = ["qwen3.5", "gpt-oss", "glm-5", "gemma4-moe"]
if "KMOE_ROUNDS" in os.environ:
    DRAFTING_FAMILIES = [name for name in FAMILIES if name not in ("qwen4-exp", "deepseek-v4", "deepseek-v4.1")]
# Of a drafter with MLA, as Kimi K2.5's. It has no experts, whatever its settings say.
LATENT = {
    "q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16,
    "model_type": "kimi_k2", "num_key_value_heads": 4, "n_routed_experts": 384,
    "n_shared_experts": 1, "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048, "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1,
    "norm_topk_prob": True, "routed_scaling_factor": 2.827, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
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

    def draft_logits(self, tokens, drafts):
        """As Eagle's, for a small model."""
        return self.logits(tokens + drafts)[-1]

    def streams(self, tokens):
        """The input of each layer, and then the last one's output."""
        self.logits(tokens)
        return self.states


@dataclass
class Eagle:
    """`taps` are layers' inputs. `tap_norm` is None, "each" or "joint". With no `head_rows` it has no head."""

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
    head_norms: bool = False
    latent: bool = False
    mask_token: int | None = None  # P-EAGLE's
    biases: bool = False

    def attention_shapes(self, inputs):
        if not self.latent:
            queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
            norms = dict.fromkeys(["q_norm", "k_norm"] * self.head_norms, (self.head_dim,))
            projections = {"q_proj": (queries, inputs), "k_proj": (keys, inputs), "v_proj": (keys, inputs)}
            return projections | {"o_proj": (self.hidden, queries)} | norms
        q_rank, rank, plain, rotated, values = list(LATENT.values())[:5]
        return {
            "q_a_proj": (q_rank, inputs), "q_a_layernorm": (q_rank,),
            "q_b_proj": (self.heads * (plain + rotated), q_rank),
            "kv_a_proj_with_mqa": (rank + rotated, inputs), "kv_a_layernorm": (rank,),
            "kv_b_proj": (self.heads * (plain + values), rank), "o_proj": (self.hidden, self.heads * values),
        }  # fmt: skip

    def __post_init__(self):
        rng, hidden, tokens = np.random.default_rng(1), self.hidden, self.target.config["vocab_size"]
        tapped = self.target.config["hidden_size"]
        shapes = {"fc": (hidden, len(self.taps) * tapped), "norm": (hidden,), "layers.0.hidden_norm": (hidden,)}
        for layer in range(self.layers):
            attention = self.attention_shapes(hidden if layer else 2 * hidden)
            own = {f"self_attn.{name}": shape for name, shape in attention.items()} | {
                "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
                "mlp.gate_proj": (self.width, hidden), "mlp.up_proj": (self.width, hidden),
                "mlp.down_proj": (hidden, self.width),
            }  # fmt: skip
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
        shapes |= {"embed_tokens": (tokens, hidden)} if self.own_embedding else {}
        shapes |= {"lm_head": (self.head_rows, hidden)} if self.head_rows else {}
        shapes |= {"input_norm": (len(self.taps) * tapped,)} if self.tap_norm == "joint" else {}
        shapes |= {f"fc_norm.{i}": (tapped,) for i in range(len(self.taps) * (self.tap_norm == "each"))}
        if self.biases:
            shapes |= {
                f"{name}.bias": shape[:1]
                for name, shape in shapes.items()
                if name.endswith(("q_proj", "k_proj", "v_proj", "o_proj"))
            }
        shapes |= {"mask_hidden": (1, len(self.taps) * tapped)} if self.mask_token else {}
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
            "rms_norm_eps": self.epsilon, "rope_theta": self.base, "attention_bias": self.biases,
        } | (LATENT if self.latent else {})  # fmt: skip

    def folder(self, form):
        """config.json and the tensors, as "original", "specforge", "speculators", "modelopt" or "deepspec" has them."""
        tensors = {
            name + ".weight" * (not name.endswith((".bias", "mask_hidden"))): encode(values)
            for name, values in self.weights.items()
        }
        if len(self.ids) < self.target.config["vocab_size"]:
            covered = np.isin(np.arange(self.target.config["vocab_size"]), self.ids)
            tensors["d2t"] = Tensor(self.ids.shape, "I64", (self.ids - np.arange(len(self.ids))).tobytes())
            tensors["t2d"] = Tensor(covered.shape, "BOOL", covered.tobytes())
        options = {"fc_norm": self.tap_norm == "each", "norm_before_fc": self.tap_norm == "joint"}
        options |= {"norm_output": self.norm_output, "norm_before_residual": self.norm_before_residual}
        config, key = {"draft_vocab_size": len(self.ids)}, "eagle_aux_hidden_state_layer_ids"
        if self.mask_token:
            config["mask_token_id" if form == "speculators" else "ptd_token_id"] = self.mask_token
        if form == "speculators":
            config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", key: list(self.taps)}
            return config | options | {"transformer_layer_config": self.config(), "target_hidden_size": None}, tensors
        if form == "deepspec":
            config = {"architectures": ["Qwen3Eagle3Model"], "model_type": "qwen3", "ttt_length": 7}
            config |= {"target_layer_ids": [tap - 1 for tap in self.taps], "step_loss_decay": 0.8}
            config |= {"num_target_layers": self.target.config["num_hidden_layers"], "draft_num_hidden_layers": 1}
            return self.config() | config | {"target_model_name_or_path": "org/m"}, tensors
        config |= self.config() | {"architectures": ["LlamaForCausalLM" + "Eagle3" * (form != "original")]}
        config |= {name: True for name, value in options.items() if value}
        if form != "modelopt":
            return config, {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        nested = {key: [tap - 1 for tap in self.taps], "use_aux_hidden_state": True, "use_last_layernorm": True}
        nested |= {"next_layer_regular": True, "parallel_draft_step": 1, "parallel_draft_heads_num_layers": 1}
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
        config, tensors = self.folder(form)
        if form != "original":
            return write_folder(folder / form, config, tensors)
        (folder / "config.json").write_text(json.dumps(config))
        return write_pytorch(folder / "pytorch_model.bin", tensors).parent

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.weights[name]

    def features(self, tokens):
        streams = self.target.streams(tokens)
        return self.combine([streams[layer] for layer in self.taps])

    def combine(self, taps):
        if self.tap_norm == "each":
            taps = [self.norm(tap, f"fc_norm.{i}") for i, tap in enumerate(taps)]
        joined = np.hstack(taps)
        return (self.norm(joined, "input_norm") if self.tap_norm == "joint" else joined) @ self.weights["fc"].T

    def linear(self, x, name):
        return x @ self.weights[name].T + self.weights.get(f"{name}.bias", 0)

    def project(self, x, name, heads):
        return self.linear(x, name).reshape(len(x), heads, -1).swapaxes(0, 1)

    def rotate(self, real, imaginary):
        count, pairs = real.shape[-2:]
        rotation = np.exp(1j * np.arange(count)[:, None] * self.base ** -(np.arange(pairs) / pairs))
        return np.ascontiguousarray((real + 1j * imaginary) * rotation).view("f8")

    def grouped_heads(self, x, prefix):
        q, k, v = (self.project(x, f"{prefix}{m}_proj", self.heads if m == "q" else self.kv_heads) for m in "qkv")
        if self.head_norms:
            q, k = self.norm(q, f"{prefix}q_norm"), self.norm(k, f"{prefix}k_norm")
        q, k = (self.rotate(*np.split(heads, 2, -1)) for heads in (q, k))
        return q, *(heads.repeat(self.heads // self.kv_heads, 0) for heads in (k, v))

    def latent_heads(self, x, prefix):
        plain, rank = LATENT["qk_nope_head_dim"], LATENT["kv_lora_rank"]
        q = self.norm(x @ self.weights[f"{prefix}q_a_proj"].T, f"{prefix}q_a_layernorm")
        q, q_rope = np.split(self.project(q, f"{prefix}q_b_proj", self.heads), [plain], -1)
        latent, k_rope = np.split(x @ self.weights[f"{prefix}kv_a_proj_with_mqa"].T, [rank], -1)
        expanded = self.project(self.norm(latent, f"{prefix}kv_a_layernorm"), f"{prefix}kv_b_proj", self.heads)
        k, v = np.split(expanded, [plain], -1)
        q_rope, k_rope = (self.rotate(part[..., ::2], part[..., 1::2]) for part in (q_rope, k_rope))
        return np.dstack([q, q_rope]), np.dstack([k, np.broadcast_to(k_rope, q_rope.shape)]), v

    def attend(self, x, prefix):
        count, (q, k, v) = len(x), (self.latent_heads if self.latent else self.grouped_heads)(x, prefix)
        seen = np.tri(count) - np.tri(count, k=-(self.window or count))
        scores = np.where(seen, q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5, -np.inf)
        return self.linear((softmax(scores) @ v).swapaxes(0, 1).reshape(count, -1), f"{prefix}o_proj")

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

    def draft_logits(self, tokens, drafts):
        """Of the draft that follows the tokens and those drafts."""
        features = self.features(tokens[:-1])
        if self.mask_token:
            mask = self.combine(np.split(self.weights["mask_hidden"], len(self.taps), 1))
            return self.run(np.vstack([features, *[mask] * len(drafts)]), tokens[1:] + [self.mask_token] * len(drafts))[
                0
            ][-1]
        for made in range(len(drafts) + 1):
            logits, left = self.run(features, tokens[1:] + drafts[:made])
            features = np.vstack([features, left[-1]])
        return logits[-1]


def speculate(target, drafter, prompt, count, depth):
    """Greedy decoding of `count` tokens under SAMPLING. Returns the tokens, how many were drafted and accepted, and the
    least lead of any choice that mattered over its runner-up."""
    reply, drafted, accepted, leads = [], 0, 0, []

    def choose(logits, earlier):
        scores = logits[LIKELY] - [PENALTY * earlier.count(token) for token in LIKELY]
        leads.append(np.diff(np.sort(scores))[-1])
        return LIKELY[scores.argmax()]

    while len(reply) < count:
        reply.append(choose(target.logits(prompt + reply)[-1], reply))
    done = 1
    while done < count:
        start, wanted = done, min(depth, count - done - 1)
        while done < start + wanted:
            if choose(drafter.draft_logits(prompt + reply[:start], reply[start:done]), reply[:done]) != reply[done]:
                break
            done += 1
        drafted, accepted, done = drafted + wanted, accepted + done - start, done + 1
    return reply, drafted, accepted, min(leads)


def clear_runs(target, drafter, length, runs, count=16, depth=3):
    """Prompts on which no choice is near a tie, and some drafts are accepted and some not. Each comes with the first
    three results of `speculate`."""
    rng = np.random.default_rng(0)
    for _ in range(50 * runs):
        prompt = rng.integers(target.config["vocab_size"], size=length).tolist()
        *expected, lead = speculate(target, drafter, prompt, count, depth)
        if lead > 0.1 and 1 < expected[2] < expected[1]:
            yield prompt, tuple(expected)
            if not (runs := runs - 1):
                return
    raise AssertionError("too few prompts are clear of ties")


def check_replies(client, runs):
    """Sends the runs' prompts at once, and then again, when their whole pages come from the prefix cache."""
    fields = {"ignore_eos": True, "sampling": SAMPLING}
    for again in False, True:
        bodies = [fields | {"tokens": prompt, "max_tokens": len(tokens)} for prompt, (tokens, _, _) in runs]
        replies = [client.collect_generated(request) for request in [client.send(generate=body) for body in bodies]]
        outcomes = [(ids_of(reply), reply.usage.drafted_tokens, reply.usage.accepted_tokens) for reply in replies]
        assert outcomes == [expected for _, expected in runs]
        assert all((reply.usage.cached_tokens >= 64) == again for reply in replies)


def check_distribution(client, prompt, temperature=1, favoured=(), count=250):
    """Pearson's test of a reply's first three tokens, each one of the two likeliest."""
    chances = {(): 1.0}
    for _ in range(3):
        longer = {}
        for tokens, chance in chances.items():
            row = client.logits([*prompt, *tokens], last_only=True)[0].astype("f8")
            row = (row + 100 * np.isin(np.arange(len(row)), favoured)) / temperature
            best = np.argsort(row)[-2:]
            longer |= {(*tokens, token): chance * own for token, own in zip(best, softmax(row[best]), strict=True)}
        chances = longer
    fields, sampling = {"tokens": prompt, "max_tokens": 4, "ignore_eos": True}, {"temperature": temperature, "top_k": 2}
    sampling["logit_bias"] = [{"id": token, "bias": 100} for token in favoured]
    requests = [client.send(generate=fields | {"sampling": sampling | {"seed": seed}}) for seed in range(count)]
    replies = [client.collect_generated(request) for request in requests]
    seen = collections.Counter(tuple(ids_of(reply)[:3]) for reply in replies)
    assert 0 < sum(r.usage.accepted_tokens for r in replies) < sum(r.usage.drafted_tokens for r in replies)
    assert seen.keys() <= chances.keys()
    # With seven degrees of freedom, one sound sampler in a thousand would pass this value.
    assert sum((seen[tokens] - count * chance) ** 2 / (count * chance) for tokens, chance in chances.items()) < 24.3
