"""Block drafters and their targets with seeded weights, as their publishers and llama.cpp's converter write them."""

import functools
import re
import zlib
from dataclasses import dataclass

import numpy as np
from block_reference import Blocks, DeepSeekBlocks, DeepSeekLayers, GemmaBlocks, GroupedBlocks
from harness import logits_error
from model_configs import QWEN3_30B
from model_files import Tensor, encode, write_folder, write_gguf
from model_shapes import convert_tensors, folder_tensors
from mtp_files import draft_logits
from reference import Reference

HIDDEN, VOCABULARY, MASK, RANK = 64, 96, 90, 32
# Every token takes every expert, so no router has a tie.
QWEN = QWEN3_30B | {
    "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 4, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 32, "moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2,
}  # fmt: skip
DEEPSEEK = {
    "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2,
    "o_lora_rank": 32, "sliding_window": 20, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096, "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    "compress_ratios": [0] * 5, "compress_rope_theta": 160000, "index_topk": 8, "index_head_dim": 16,
    "index_n_heads": 2, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_hash_layers": 0,
    "moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 4, "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "routed_scaling_factor": 1.5, "swiglu_limit": 1.5,
    "dspark_block_size": 5, "dspark_noise_token_id": MASK, "dspark_target_layer_ids": [1, 2],
    "dspark_markov_rank": RANK,
}  # fmt: skip
LAYERS = {
    "model_type": "qwen3", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 96,
    "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "max_position_embeddings": 4096, "layer_types": ["full_attention"] * 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500}, "sliding_window": None,
    "use_sliding_window": False, "attention_bias": False,
}  # fmt: skip
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24, "use_sliding_window": True}

# From GGUF's names to the publishers'. The first pattern that matches counts.
GROUPED_NAMES = {
    r"blk\.(\d+)\.attn_norm": r"layers.\1.input_layernorm.weight",
    r"blk\.(\d+)\.ffn_norm": r"layers.\1.post_attention_layernorm.weight",
    r"blk\.(\d+)\.attn_conv_base": r"layers.\1.attention_conv.base_kernel",
    r"blk\.(\d+)\.attn_conv_proj": r"layers.\1.attention_conv.kernel_projection.weight",
    r"blk\.(\d+)\.ffn_conv_base": r"layers.\1.mlp_conv.base_kernel",
    r"blk\.(\d+)\.ffn_conv_proj": r"layers.\1.mlp_conv.kernel_projection.weight",
    r"blk\.(\d+)\.attn_(._norm)": r"layers.\1.self_attn.\2.weight",
    r"blk\.(\d+)\.attn_(.).*\.bias": r"layers.\1.self_attn.\2_proj.bias",
    r"blk\.(\d+)\.attn_(.).*": r"layers.\1.self_attn.\2_proj.weight",
    r"blk\.(\d+)\.ffn_(.*)": r"layers.\1.mlp.\2_proj.weight",
    "enc.output_norm": "hidden_norm.weight", "output_norm": "norm.weight", "fc": "fc.weight", "d2t": "d2t",
    "token_embd": "embed_tokens.weight", "output": "lm_head.weight", "(markov_w.)": r"markov_head.\1.weight",
    "conf_proj": "confidence_head.proj.weight", "conf_proj.bias": "confidence_head.proj.bias",
    "selector_hidden": "candidate_selector.hidden_projection.weight",
    "selector_(.*)": r"candidate_selector.\1_codebook",
}  # fmt: skip
GEMMA_NAMES = {
    r"blk\.(\d+)\.ffn_norm": r"layers.\1.pre_feedforward_layernorm.weight",
    r"blk\.(\d+)\.post_attention_norm": r"layers.\1.post_attention_layernorm.weight",
    r"blk\.(\d+)\.post_ffw_norm": r"layers.\1.post_feedforward_layernorm.weight",
    r"blk\.(\d+)\.layer_output_scale": r"layers.\1.layer_scalar",
}
DEEPSEEK_NAMES = {
    "attn_q_a": "attn.wq_a.weight", "attn_q_a_norm": "attn.q_norm.weight", "attn_q_b": "attn.wq_b.weight",
    "attn_kv": "attn.wkv.weight", "attn_kv_a_norm": "attn.kv_norm.weight", "attn_output_(.)": r"attn.wo_\1.weight",
    "attn_sinks": "attn.attn_sink", "ffn_gate_inp": "ffn.gate.weight", "exp_probs_b.bias": "ffn.gate.bias",
    **{f"ffn_{name}_shexp": f"ffn.shared_experts.w{i + 1}.weight" for i, name in enumerate(("gate", "down", "up"))},
    **{f"ffn_{name}_exps": f"ffn.experts.#.w{i + 1}.weight" for i, name in enumerate(("gate", "down", "up"))},
    "(hc_.*)": r"\1", "output_hc_(.*)": r"hc_head_\1", "token_embd": "embed.weight", "output": "head.weight",
    "output_norm": "norm.weight", "fc": "main_proj.weight", "enc.output_norm": "main_norm.weight",
    "(markov_w.)": r"markov_head.\1.weight", "conf_proj": "confidence_head.proj.weight", "(.*_norm)": r"\1.weight",
}  # fmt: skip


def renamed(name, names):
    return next(match.expand(new) for pattern, new in names.items() if (match := re.fullmatch(pattern, name)))


def draw(shapes, salt):
    """Values that F32 holds exactly. Norms and scales are near 1, and a matrix keeps the size of its input."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(f"{salt} {name}".encode())).normal(size=shape)
        if name.endswith(("norm", "scale", "conv_base")):
            values = 1 + noise / 4
        else:
            values = noise if len(shape) == 1 or name == "token_embd" else noise * shape[-1] ** -0.5
        weights[name] = values.astype("f4").astype("f8")
    return weights


def in_each_layer(shapes, layers):
    return {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in shapes.items()}


def shared_shapes(hidden, vocabulary, taps, rank):
    """`rank` is that of DSpark's Markov head, or 0."""
    shapes = {"fc": (hidden, taps * hidden), "enc.output_norm": (hidden,), "output_norm": (hidden,)}
    markov = {"markov_w1": (vocabulary, rank), "markov_w2": (vocabulary, rank), "conf_proj": (1, hidden + rank)}
    return shapes | markov if rank else shapes


def grouped_shapes(config, taps, rank=0, selector=None):
    """`selector` is DFlash2's dflash_config."""
    hidden, vocabulary, width, inner = (
        config[k] for k in ("hidden_size", "vocab_size", "head_dim", "intermediate_size")
    )
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    layer = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    layer |= {"attn_output": (hidden, queries), "attn_q_norm": (width,), "attn_k_norm": (width,)}
    layer |= {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    layer |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    shapes = shared_shapes(hidden, vocabulary, taps, rank) | ({"conf_proj.bias": (1,)} if rank else {})
    if selector:
        kernel, rank = selector["conv_kernel_size"], selector["selector_rank"]
        for block in "attn", "ffn":
            layer[f"{block}_conv_base"] = 2, kernel, hidden
            layer[f"{block}_conv_proj"] = 2 * kernel * hidden // selector["conv_group_size"], hidden
        shapes |= {f"selector_{side}": (vocabulary, rank) for side in ("predecessor", "successor")}
        shapes["selector_hidden"] = rank, hidden
    return shapes | in_each_layer(layer, config["num_hidden_layers"])


def deepseek_shapes(config, layers, experts):
    hidden, width, rank, inner = (
        config[k] for k in ("hidden_size", "head_dim", "q_lora_rank", "moe_intermediate_size")
    )
    heads, streams, grouped = (
        config["num_attention_heads"],
        config["hc_mult"],
        config["o_groups"] * config["o_lora_rank"],
    )
    layer = {"attn_q_a": (rank, hidden), "attn_q_a_norm": (rank,), "attn_q_b": (heads * width, rank)}
    layer |= {"attn_kv": (width, hidden), "attn_kv_a_norm": (width,), "attn_sinks": (heads,)}
    layer |= {"attn_output_a": (grouped, heads * width // config["o_groups"]), "attn_output_b": (hidden, grouped)}
    layer |= {"ffn_gate_inp": (experts, hidden), "exp_probs_b.bias": (experts,)}
    for name, shape in ("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner)):
        layer |= {f"ffn_{name}_shexp": shape, f"ffn_{name}_exps": (experts, *shape)}

    def mixing(name, rows, kinds):
        return {f"{name}_fn": (rows, streams * hidden), f"{name}_base": (rows,), f"{name}_scale": (kinds,)}

    for block in "attn", "ffn":
        layer |= {f"{block}_norm": (hidden,)} | mixing(f"hc_{block}", streams * (2 + streams), 3)
    head = mixing("output_hc", streams, 1) if config["model_type"] == "deepseek_v4" else {}
    return in_each_layer(layer, layers) | head | {"output_norm": (hidden,)}


def deepseek_name(name, config, stages=0):
    """With `stages`, of a drafter's tensor. The first stage has its projection, and the last its heads."""
    layer, own = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*)", name).groups()
    own = renamed(own, DEEPSEEK_NAMES)
    if not stages:
        return f"layers.{layer}.{own}" if layer else own
    if config["model_type"] != "deepseek_v4":
        own = own.replace("markov_w1", "embed").replace("markov_w2", "head")
    return f"mtp.{layer or (0 if own.startswith('main') else stages - 1)}.{own}"


def deepseek_tensors(weights, config, stages=0):
    tensors = {}
    for name, values in weights.items():
        own = deepseek_name(name, config, stages)
        parts = {own.replace("#", str(e)): v for e, v in enumerate(values)} if "#" in own else {own: values}
        tensors |= {part: encode(v) for part, v in parts.items()}
    return tensors


def tensor_of(values):
    return Tensor(values.shape, "I64", values.tobytes()) if values.dtype == "i8" else encode(values)


@dataclass
class Pair:
    """A target and its drafter. `folder` and `gguf` are the drafter's settings and tensors in the two formats."""

    target: Reference | DeepSeekLayers
    target_folder: tuple[dict, dict]
    drafter: Blocks
    folder: tuple[dict, dict] | None  # None if the target's folder has it
    gguf: tuple[dict, dict]

    def write(self, top, form):
        """The target's path, and the flags that give it the drafter as a "folder" or as "gguf"."""
        if form == "gguf":
            return write_folder(top / "m", *self.target_folder), (
                "--draft-model",
                write_gguf(top / "d.gguf", *self.gguf),
            )
        flags = ("--draft-model", write_folder(top / "d", *self.folder)) if self.folder else ()
        return write_folder(top / "m", *self.target_folder), flags

    def rows(self, tokens):
        """Those of the block whose anchor is the last token."""
        self.target.logits(tokens[:-1])
        return self.drafter.block(self.target.states, tokens[-1], self.target.weights)


def block_error(client, pair, tokens):
    """Of the block after these tokens. Each row follows the likeliest token of the row before."""
    got = draft_logits(client, tokens)
    previous = [tokens[-1], *got.argmax(1)[:-1]]
    rows = zip(pair.rows(tokens), previous, strict=True)
    expected = np.array([pair.drafter.logits(row, token, pair.target.weights) for row, token in rows])
    both = np.isfinite(got) & np.isfinite(expected)
    # Rounding may swap the last of DFlash2's candidates with the next.
    assert ((np.isfinite(got) | np.isfinite(expected)) & ~both).sum() <= 2
    return logits_error(np.where(both, got, 0), np.where(both, expected, 0))


def gguf_of(drafter, config, keys):
    keys = keys | {
        "block_count": sum(name.endswith(".attn_norm") for name in drafter.weights), "context_length": 4096,
        "embedding_length": HIDDEN, "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"], "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"], "attention.layer_norm_rms_epsilon": 1e-6,
        "target_layers": np.array(drafter.taps, "i4"),
    }  # fmt: skip
    keys = {f"dflash.{key}": value for key, value in keys.items()}
    tensors = {
        name if name.endswith(("d2t", ".bias", "conv_base")) else f"{name}.weight": tensor_of(values)
        for name, values in drafter.weights.items()
    }
    return keys | {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": MASK}, tensors


@functools.cache
def qwen_target():
    tensors = folder_tensors(QWEN, "F32")
    return Reference(QWEN, convert_tensors(QWEN, tensors)), (QWEN, tensors)


def grouped_pair(config, keys, weights, block, from_anchor, windows=(0, 0), causal=(False, False), **others):
    """`keys` are GGUF's, beside those that every such drafter has."""
    others = {"head_dim": 16, "rope_dims": 16, "theta": 500} | others
    drafter = GroupedBlocks(weights, [1, 3, 4], block, MASK, from_anchor, windows, causal, **others)
    keys = keys | {"block_size": block, "feed_forward_length": 96, "rope.freq_base": 500.0}
    if any(windows):
        keys |= {"attention.sliding_window": max(windows), "attention.sliding_window_pattern": np.array(windows, "?")}
    offsets = {"d2t": weights["d2t"] - np.arange(len(weights["d2t"]))} if "d2t" in weights else {}
    tensors = {renamed(name, GROUPED_NAMES): tensor_of(values) for name, values in (weights | offsets).items()}
    return Pair(*qwen_target(), drafter, (config, tensors), gguf_of(drafter, LAYERS, keys))


def dflash():
    """z-lab's, with a sliding layer, which is causal, and with biases as for gpt-oss."""
    own = {"block_size": 16, "mask_token_id": MASK, "target_layer_ids": [0, 2, 3]}
    config = LAYERS | WINDOWED | {"architectures": ["DFlashDraftModel"], "dflash_config": own, "num_target_layers": 4}
    shapes = grouped_shapes(LAYERS, 3)
    shapes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items() if re.search("attn_(.|output)$", name)}
    return grouped_pair(
        config | {"attention_bias": True}, {}, draw(shapes, "dflash"), 16, False, (24, 0), (True, False)
    )


def dflash2():
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 48}
    own = sizes | {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [0, 2, 3]}
    config = LAYERS | WINDOWED | {"architectures": ["DFlash2DraftModel"], "dflash_config": own, "is_causal": False}
    weights = draw(grouped_shapes(LAYERS, 3, selector=own), "h")
    weights["selector_predecessor"] *= 8
    return grouped_pair(config, sizes | {"attention.causal": False}, weights, 8, False, (24, 0), top_k=48)


def deepspec_config(architecture, rank):
    heads = {"markov_head_type": "vanilla", "confidence_head_with_markov": True} if rank else {}
    return heads | {
        "architectures": [architecture], "block_size": 7, "mask_token_id": MASK, "target_layer_ids": [0, 2, 3],
        "num_target_layers": 4, "markov_rank": rank, "enable_confidence_head": rank > 0, "num_anchors": 512,
    }  # fmt: skip


def dspark(rank=RANK):
    """As DeepSeek publishes them for Qwen3."""
    keys = {"sample_from_anchor": True, "has_confidence_head": rank > 0}
    weights = draw(grouped_shapes(LAYERS, 3, rank), "dspark")
    return grouped_pair(LAYERS | deepspec_config("Qwen3DSparkModel", rank), keys, weights, 7, True)


def random_dspark(hidden, vocabulary, target_layers):
    """The folder of one with the published proportions, for timing."""
    config = LAYERS | deepspec_config("Qwen3DSparkModel", 256) | {
        "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": 5,
        "layer_types": ["full_attention"] * 5, "num_attention_heads": hidden // 64, "num_key_value_heads": 4,
        "head_dim": 128, "num_target_layers": target_layers,
        "target_layer_ids": np.linspace(1, target_layers - 3, 5, dtype=int).tolist(),
    }  # fmt: skip
    weights = draw(grouped_shapes(config, 5, 256), "timing")
    return config, {renamed(name, GROUPED_NAMES): encode(values, "BF16") for name, values in weights.items()}


def deepspec_dflash():
    """DeepSeek's DFlash is its DSpark without the heads, so its anchor's row gives a draft, as z-lab's does not."""
    return dspark(rank=0)


def gemma4():
    """DeepSeek's DSpark for Gemma 4. This one's confidence head reads only the hidden state."""
    sizes = LAYERS | {"head_dim": 32, "num_key_value_heads": 1}
    shapes = {name: shape for name, shape in grouped_shapes(sizes, 3, RANK).items() if not name.endswith("attn_v")}
    shapes |= in_each_layer(
        {"post_attention_norm": (HIDDEN,), "post_ffw_norm": (HIDDEN,), "layer_output_scale": (1,)}, 2
    )
    shapes |= {"token_embd": (VOCABULARY, HIDDEN), "output": (VOCABULARY, HIDDEN), "conf_proj": (1, HIDDEN)}
    weights = draw(shapes, "gemma b")
    for name in "token_embd", "blk.0.attn_q_norm", "blk.1.attn_q_norm":
        weights[name] /= 8
    drafter = GemmaBlocks(weights, [1, 3, 4], 7, MASK, True, 32, 500)
    config = {key: value for key, value in LAYERS.items() if key not in ("hidden_act", "use_sliding_window")}
    config |= deepspec_config("Gemma4DSparkModel", RANK) | {
        "model_type": "gemma4_text", "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True,
        "hidden_activation": "gelu_pytorch_tanh", "hidden_size_per_layer_input": 0, "sliding_window": 24,
        "enable_moe_block": False, "confidence_head_with_markov": False, "tie_word_embeddings": False,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500},
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000},
        },
    }  # fmt: skip
    keys, tensors = gguf_of(drafter, sizes, {
        "block_size": 7, "feed_forward_length": 96, "rope.freq_base": 500.0, "rope.dimension_count": 32,
        "embedding_scale": 8.0, "attention.scale": 1.0, "hidden_activation": "gelu_pytorch_tanh",
    })  # fmt: skip
    tensors["rope_freqs.weight"] = encode(np.repeat([1, 1e30], [4, 12]))
    folder = {renamed(name, GROUPED_NAMES | GEMMA_NAMES): encode(values) for name, values in weights.items()}
    return Pair(*qwen_target(), drafter, (config, folder), (keys, tensors))


def speculators():
    """DSpark in the speculators format, with an embedding of its own and a head for two thirds of the tokens."""
    config = {
        "architectures": ["DSparkDraftModel"], "speculators_model_type": "dspark", "transformer_layer_config": LAYERS,
        "aux_hidden_state_layer_ids": [1, 3, 4], "block_size": 6, "mask_token_id": MASK, "draft_vocab_size": 64,
        "markov_rank": RANK, "sliding_window_non_causal": False, "target_hidden_size": None,
    }  # fmt: skip
    own = {"token_embd": (VOCABULARY, HIDDEN), "output": (64, HIDDEN), "markov_w2": (64, RANK)}
    weights = draw(grouped_shapes(LAYERS, 3, RANK) | own, "speculators") | {"d2t": np.arange(64) * 3 // 2}
    return grouped_pair(config, {"sample_from_anchor": False, "has_confidence_head": True}, weights, 6, False)


def minimax_config(text):
    text = text | {"model_type": "minimax_m3_vl_text", "hidden_act": "swigluoai", "use_gemma_norm": True}
    text |= {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "num_local_experts": 128, "num_experts_per_tok": 4}
    text |= {"layer_types": ["sliding_attention"] * text["num_hidden_layers"], "dspark_block_size": 7}
    text |= {"dspark_use_dense_ffn": True, "dspark_markov_head_type": "vanilla", "dspark_hybrid_context_fusion": False}
    return {"architectures": ["DSparkMiniMaxDraftModel"], "model_type": "minimax_m3_vl", "text_config": text}


def minimax_name(name):
    name = re.sub(r"^(layers\.\d+)", r"\1.decoder_layer", name)
    return "language_model.model.dspark." + re.sub("^norm", "final_norm", name)


def minimax():
    """MiniMax-M3.1's has that family's norms, RoPE and activation, and keeps settings of its experts."""
    text = {key: value for key, value in LAYERS.items() if key not in ("use_sliding_window", "rope_parameters")}
    text |= {"intermediate_size": 32, "dspark_ffn_hidden_size": 96, "sliding_window": 24, "rope_theta": 500}
    text |= {"rotary_dim": 8, "partial_rotary_factor": 0.5, "dspark_markov_rank": RANK, "dspark_noise_token_id": MASK}
    config = minimax_config(text | {"dspark_target_layer_ids": [0, 2, 3]})
    keys = {"hidden_activation": "swigluoai", "rope.dimension_count": 8, "sample_from_anchor": True}
    weights = draw(grouped_shapes(LAYERS, 3, RANK), "minimax")
    pair = grouped_pair(config, keys, weights, 7, True, (24, 24), rope_dims=8, clamped=True)
    centred = {minimax_name(n): encode(t.values() - n.endswith("norm.weight")) for n, t in pair.folder[1].items()}
    pair.folder = config, centred
    return pair


def deepseek_pair(config, taps, experts, top_k):
    """The drafter's two stages lie in the model's checkpoint."""
    ends = {"token_embd": (VOCABULARY, HIDDEN), "output": (VOCABULARY, HIDDEN)}
    target = DeepSeekLayers(config, draw(deepseek_shapes(config, 3, 4) | ends, "target"), 4)
    weights = draw(deepseek_shapes(config, 2, experts) | shared_shapes(HIDDEN, VOCABULARY, 2, RANK), "stages")
    drafter = DeepSeekBlocks(weights, taps, 5, MASK, True, DeepSeekLayers(config, weights, top_k))
    keys = {
        "block_size": 5, "rope.dimension_count": 8, "rope.freq_base": 10000.0, "attention.q_lora_rank": 32,
        "attention.sliding_window": 20, "expert_count": experts, "expert_used_count": top_k, "expert_shared_count": 1,
        "expert_feed_forward_length": 32, "expert_weights_scale": 1.5, "expert_weights_norm": True,
        "expert_gating_func": 4, "swiglu_clamp_exp": np.full(2, 1.5, "f4"), "swiglu_clamp_shexp": np.full(2, 1.5, "f4"),
        "attention.output_group_count": 2, "attention.output_lora_rank": 32, "hyper_connection.count": 4,
        "attention.compress_ratios": np.zeros(2, "i4"), "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6, **({"hyper_connection.single_pass": True} if target.single_pass else {}),
    }  # fmt: skip
    tensors = deepseek_tensors(target.weights, config) | deepseek_tensors(weights, config, 2)
    return Pair(target, (config, tensors), drafter, None, gguf_of(drafter, config, keys))


def deepseek_v4():
    """Its settings name the layers whose outputs it reads, and announce one MTP layer whatever the stages."""
    return deepseek_pair(DEEPSEEK | {"model_type": "deepseek_v4", "num_nextn_predict_layers": 1}, [2, 3], 4, 4)


def deepseek_v41():
    """Its settings name the layers whose inputs it reads, and it has fewer experts than the model."""
    own = {"model_type": "deepseek_v41", "num_nextn_predict_layers": 2, "candidate_source_layer_id": -1}
    return deepseek_pair(DEEPSEEK | own | {"dspark_n_routed_experts": 3, "dspark_num_experts_per_tok": 2}, [1, 2], 3, 2)


PAIRS = {
    make.__name__: functools.cache(make)
    for make in (dspark, deepseek_v41, dflash2, dflash, minimax, speculators, deepseek_v4, gemma4, deepspec_dflash)
}
