"""Headers like those of published GGUF files. None was read from such a file: they are put together from llama.cpp's
load logs, the converters' source and the models' known sizes.

Keys are under the architecture's prefix. Shapes are outermost first. Vectors and routers are F32,
and other matrices have the file's main type, where their rows allow it.
"""

import ast
from dataclasses import dataclass, field

import numpy as np
import published_deepseek_v41
from model_files import TYPES, Tensor, encode, write_gguf

UNSUFFIXED = ("ssm_a", "ssm_dt", "attn_sinks", ".bias", ".weight", ".scale")


@dataclass
class Header:
    architecture: str
    pre: str  # the pre-tokenizer, or "" for SentencePiece
    keys: str  # "KEY=VALUE ...", where a later one wins
    ends: dict  # the tensors outside the blocks
    blocks: list  # (block numbers, tensors)
    main_type: str = "Q4_K"
    types: dict = field(default_factory=dict)  # by a part of the name

    def metadata(self):
        pairs = (pair.split("=") for pair in self.keys.split())
        tokenizer = {"model": "gpt2", "pre": self.pre} if self.pre else {"model": "llama"}
        return (
            {"general.architecture": self.architecture, "tokenizer.ggml.tokens": ["a", "b", "c"]}
            | {f"{self.architecture}.{key}": ast.literal_eval(value) for key, value in pairs}
            | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
        )

    def type_of(self, name, shape):
        if len(shape) == 1 or any(part in name for part in ("ffn_gate_inp", "conv1d", ".bias")):
            return "F32"
        kind = next((kind for part, kind in self.types.items() if part in name), self.main_type)
        return kind if shape[-1] % TYPES[kind][1] == 0 else "Q5_0"

    def tensors(self):
        shapes = dict(self.ends)
        for numbers, block in self.blocks:
            shapes |= {f"blk.{number}.{name}": shape for number in numbers for name, shape in block.items()}
        tensors = {
            name if name.endswith(UNSUFFIXED) else f"{name}.weight": Tensor(shape, self.type_of(name, shape))
            for name, shape in shapes.items()
        }
        if "rope_freqs" in shapes:  # a plan reads these divisors
            tensors["rope_freqs.weight"] = encode(np.ones(shapes["rope_freqs"], "f4"), "F32")
        return tensors

    def write(self, path):
        return write_gguf(path, self.metadata(), self.tensors())


def ends(vocabulary, hidden, tied=False):
    return {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)} | (
        {} if tied else {"output": (vocabulary, hidden)}
    )


def norms(hidden, second="ffn_norm"):
    return {"attn_norm": (hidden,), second: (hidden,)}


def gqa(hidden, queries, keys, norm=0, biases=False, output="attn_output", attended=0):
    rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    return (
        {name: (count, hidden) for name, count in rows.items()}
        | {output: (hidden, attended or queries)}
        | {f"{name}.bias": (count,) for name, count in rows.items() if biases}
        | {name: (norm,) for name in ("attn_q_norm", "attn_k_norm") if norm}
    )


def mla(hidden, heads, q_rank, nope=128, value=128, split=True):
    queries = heads * (nope + 64)
    ranked = {"attn_q_a": (q_rank, hidden), "attn_q_a_norm": (q_rank,), "attn_q_b": (queries, q_rank)}
    apart = {"attn_k_b": (heads, 512, nope), "attn_v_b": (heads, value, 512)}
    return (
        norms(hidden)
        | (ranked if q_rank else {"attn_q": (queries, hidden)})
        | {"attn_kv_a_mqa": (576, hidden), "attn_kv_a_norm": (512,), "attn_output": (hidden, heads * value)}
        | (apart if split else {"attn_kv_b": (heads * (nope + value), 512)})
    )


def indexer(hidden, heads, q_rank):
    shapes = {"k_norm": (128,), "k_norm.bias": (128,), "proj": (heads, hidden), "attn_k": (128, hidden)}
    return {f"indexer.{name}": shape for name, shape in (shapes | {"attn_q_b": (heads * 128, q_rank)}).items()}


def mlp(hidden, width, suffix="", *stack):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"ffn_{name}{suffix}": (*stack, *shape) for name, shape in shapes.items()}


def moe(hidden, experts, width, shared=0, bias=False, gated=False):
    return (
        {"ffn_gate_inp": (experts, hidden)}
        | mlp(hidden, width, "_exps", experts)
        | (mlp(hidden, shared, "_shexp") if shared else {})
        | ({"exp_probs_b.bias": (experts,)} if bias else {})
        | ({"ffn_gate_inp_shexp": (hidden,)} if gated else {})
    )


def nextn(hidden, vocabulary=0):
    own = {"nextn.embed_tokens": (vocabulary, hidden), "nextn.shared_head_head": (vocabulary, hidden)}
    vectors = {f"nextn.{name}": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
    return {"nextn.eh_proj": (hidden, 2 * hidden)} | vectors | (own if vocabulary else {})


def hybrid(layers, hidden, keys, feed_forward, fused=False, dt="ssm_dt.bias"):
    apart = {"attn_qkv": (8192, hidden), "attn_gate": (4096, hidden)}
    inputs = apart | {"ssm_beta": (32, hidden), "ssm_alpha": (32, hidden)}
    linear = {"ssm_conv1d": (8192, 4), dt: (32,), "ssm_a": (32,), "ssm_norm": (128,), "ssm_out": (hidden, 4096)}
    linear |= {"ssm_in": (12288, hidden), "ssm_ba": (64, hidden)} if fused else inputs
    return [
        (range(layers), norms(hidden, "post_attention_norm") | feed_forward),
        (range(3, layers, 4), gqa(hidden, 8192, keys, norm=256, attended=4096)),
        ([layer for layer in range(layers) if layer % 4 != 3], linear),
    ]


def gpt_oss(layers, experts, output, sinks, norm):
    biases = {f"{name}.bias": (experts, 2880) for name in mlp(0, 0, "_exps")} | {"ffn_gate_inp.bias": (experts,)}
    attention = gqa(2880, 4096, 512, biases=True, output=output) | {f"{output}.bias": (2880,), sinks: (64,)}
    return [(range(layers), norms(2880, norm) | attention | moe(2880, experts, 2880) | biases)]


def compressor(prefix, ratio, width):
    channels = 2 * width if ratio == 4 else width
    shapes = {"kv": (channels, 4096), "gate": (channels, 4096), "ape": (ratio, channels), "norm": (width,)}
    return {f"{prefix}_compressor_{name}": shape for name, shape in shapes.items()}


def hyper_connection(prefix, rows, scales):
    return {f"{prefix}_fn": (rows, 16384), f"{prefix}_base": (rows,), f"{prefix}_scale": (scales,)}


def sizes(layers, context, hidden, width, heads, kv_heads, base, epsilon):
    return (
        f"block_count={layers} context_length={context} embedding_length={hidden} attention.head_count={heads} "
        f"attention.head_count_kv={kv_heads} rope.freq_base={base:f} attention.layer_norm_rms_epsilon={epsilon} "
        + (f"feed_forward_length={width} " if width is not None else "")
    )


def experts(count, used, width=0):
    return f"expert_count={count} expert_used_count={used} " + (f"expert_feed_forward_length={width} " if width else "")


def heads_of(key, value=0):
    return f"attention.key_length={key} attention.value_length={value or key} "


def latent(dense, vocabulary, q_rank, shared, scale):
    return (
        f"leading_dense_block_count={dense} vocab_size={vocabulary} attention.kv_lora_rank=512 rope.dimension_count=64 "
        f"expert_shared_count={shared} expert_weights_scale={scale:f} "
        + (f"attention.q_lora_rank={q_rank} " if q_rank else "")
    )


def absorbed(key, value):
    return heads_of(576, 512) + f"attention.key_length_mla={key} attention.value_length_mla={value} "


def yarn(factor, original, log_multiplier=0):
    return (
        f"rope.scaling.type='yarn' rope.scaling.factor={factor:f} rope.scaling.original_context_length={original} "
        + (f"rope.scaling.yarn_log_multiplier={log_multiplier} " if log_multiplier else "")
    )


def index(heads, top_k):
    return f"attention.indexer.head_count={heads} attention.indexer.key_length=128 attention.indexer.top_k={top_k} "


WEIGHTS_NORM = "expert_weights_norm=True "
SIGMOID = WEIGHTS_NORM + "expert_gating_func=2 "
ONE_GROUP = "expert_group_count=1 expert_group_used_count=1 "
DELTA_NET = heads_of(256) + (
    "ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=16 ssm.time_step_rank=32 ssm.inner_size=4096 "
    "rope.dimension_count=64 "
)
QWEN35 = DELTA_NET + "full_attention_interval=4 rope.dimension_sections=[11,11,10,0] "
QWEN35_EXPERTS = experts(256, 8, 512) + "expert_shared_feed_forward_length=512 "
V3_BLOCKS = [(range(3), mlp(7168, 18432)), (range(3, 61), moe(7168, 256, 2048, 2048, bias=True))]
V3_KEYS = experts(256, 8, 2048) + latent(3, 129280, 1536, 1, 2.5) + SIGMOID + yarn(40, 4096, 0.1)
V4_RATIOS = [0, 0, *[4, 128] * 20, 4, 0]
GLM5_KEYS = (
    experts(256, 8, 2048) + ONE_GROUP + SIGMOID + latent(3, 154880, 2048, 1, 2.5) + absorbed(256, 256)
    + "nextn_predict_layers=1 " + index(32, 2048)
)  # fmt: skip
GLM5_BLOCKS = [
    (range(79), mla(6144, 64, 2048, 192, 256) | indexer(6144, 32, 2048)),
    (range(3), mlp(6144, 12288)),
    (range(3, 79), moe(6144, 256, 2048, 2048, bias=True)),
    ([78], nextn(6144)),
]
FLASH_KEYS = experts(64, 4, 1536) + latent(1, 154880, 768, 1, 1.8) + WEIGHTS_NORM
FLASH_BLOCKS = [
    (range(47), mla(2048, 20, 768, 192, 256)),
    ([0], mlp(2048, 10240)),
    (range(1, 47), moe(2048, 64, 1536, 1536, bias=True)),
]
GPT_OSS_KEYS = heads_of(64) + "attention.sliding_window=128 "
# The types in GLM-5.3-Flash's UD-IQ3_XXS. Those of the experts give its published size; which layers have the finer
# ones is a guess.
GLM5_NEXT_IQ3_XXS = {
    "blk.45.ffn_down_exps": "Q3_K", "blk.45.ffn_gate_exps": "Q2_K", "blk.45.ffn_up_exps": "Q2_K",
    "blk.11.ffn_gate_exps": "IQ3_S", "blk.11.ffn_up_exps": "IQ3_S",
    **{f"blk.{layer}.ffn_down_exps": "IQ4_XS" for layer in (11, 12, 44)}, "down_exps": "IQ3_S", "_exps": "IQ2_S",
    "indexer.proj": "F32", "_ape": "F32",
    **dict.fromkeys(("hc_", "ssm_", "indexer", "attn_q_", "attn_kv_a", "attn_k_b", "attn_v_b", "eh_proj"), "Q8_0"),
}  # fmt: skip


def glm5_next(architecture, layers=45, count=288, dense=3, mtp=1):
    """GLM-5.3-Flash in that mix, with so many layers, experts, dense layers and MTP layers."""
    latent_layers = [layer for layer in range(layers + mtp) if layer % 4 == 3 or layer >= layers]
    kv_heads = ",".join(str(int(layer in latent_layers)) for layer in range(layers + mtp))
    limits = ",".join(["10.0"] * (layers + mtp))
    keys = (
        sizes(layers + mtp, 1048576, 4096, 12288, 64, f"[{kv_heads}]", 1e4, 1e-5) + experts(count, 8, 2048) + ONE_GROUP
        + SIGMOID + latent(dense, 154880, 1536, 1, 2.5) + absorbed(256, 256) + heads_of(512) + index(32, 2048) + f"""
        rope.dimension_count=0 attention.indexer.kpool=4 attention.layer_norm_epsilon=1e-6 ssm.conv_kernel=4
        kda.head_dim=128 kda.gate_lower_bound=-5.0 expert_shared_feed_forward_length=2048 nextn_predict_layers={mtp}
        hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1e-6
        swiglu_clamp_exp=[{limits}] swiglu_clamp_shexp=[{limits}]"""
    )  # fmt: skip
    kda = gqa(4096, 8192, 8192) | {f"ssm_conv1d_{part}": (8192, 1, 4) for part in "qkv"}
    kda |= {"ssm_f_a": (128, 4096), "ssm_f_b": (8192, 128), "ssm_g_a": (128, 4096), "ssm_g_b": (8192, 128)}
    kda |= {"ssm_beta": (64, 4096), "ssm_a": (64,), "ssm_dt.bias": (8192,), "ssm_norm": (128,)}
    attention = mla(4096, 64, 1536, 256, 256) | {"attn_q_b": (16384, 1536), "attn_kv_a_mqa": (512, 4096)}
    pooling = {"indexer_compressor_gate": (128, 4096), "indexer_compressor_ape": (4, 128)}
    blocks = [
        (range(layers), hyper_connection("hc_attn", 24, 3) | hyper_connection("hc_ffn", 24, 3)),
        ([layer for layer in range(layers) if layer not in latent_layers], norms(4096) | kda),
        (latent_layers, attention | indexer(4096, 32, 1536) | pooling),
        (range(dense), mlp(4096, 12288)),
        (range(dense, layers + mtp), moe(4096, count, 2048, 2048, bias=True)),
        (range(layers, layers + mtp), nextn(4096)),
    ]
    return Header(architecture, "glm4", keys, ends(154880, 4096), blocks, "Q6_K", GLM5_NEXT_IQ3_XXS)


def minimax_m3(rope_base, first_indexed, more_keys=""):
    """M3's first files do not list the layers that have an indexer."""
    keys = sizes(60, 1048576, 6144, 12288, 64, 4, rope_base, 1e-6) + experts(128, 4, 3072) + heads_of(128)
    keys += """expert_gating_func=2 rope.dimension_count=64 expert_shared_count=1 expert_weights_scale=2.0
        expert_weights_norm=True leading_dense_block_count=3 attention.indexer.head_count=4
        attention.indexer.key_length=128 attention.indexer.top_k=16 attention.indexer.block_size=128
        attention.indexer.local_blocks=1 """
    index = {"q_proj": (512, 6144), "k_proj": (128, 6144), "q_norm": (128,), "k_norm": (128,)}
    blocks = [
        (range(60), norms(6144) | gqa(6144, 8192, 512, norm=128)),
        (range(first_indexed, 60), {f"indexer.{name}": shape for name, shape in index.items()}),
        (range(3), mlp(6144, 12288)),
        (range(3, 60), moe(6144, 128, 3072, 3072, bias=True)),
    ]
    return Header("minimax-m3", "minimax-m2", keys + more_keys, ends(200064, 6144), blocks, types={"indexer": "F32"})


# fmt: off
HEADERS = {
    "DeepSeek-V2-Lite": Header(
        "deepseek2", "deepseek-llm",
        sizes(27, 163840, 2048, 10944, 16, 16, 1e4, 1e-6) + experts(64, 6, 1408) + latent(1, 102400, 0, 2, 1)
        + heads_of(192, 128) + yarn(40, 4096, 0.0707),
        ends(102400, 2048),
        [(range(27), mla(2048, 16, 0, split=False)), ([0], mlp(2048, 10944)),
         (range(1, 27), moe(2048, 64, 1408, 2816))]),
    "DeepSeek-V2.5": Header(
        "deepseek2", "deepseek-llm",
        sizes(60, 163840, 5120, 12288, 128, 128, 1e4, 1e-6) + experts(160, 6, 1536) + latent(1, 102400, 1536, 2, 16)
        + heads_of(192, 128) + yarn(40, 4096, 0.1),
        ends(102400, 5120),
        [(range(60), mla(5120, 128, 1536, split=False)), ([0], mlp(5120, 12288)),
         (range(1, 60), moe(5120, 160, 1536, 3072))]),
    "DeepSeek-R1": Header(
        "deepseek2", "deepseek-v3", sizes(61, 163840, 7168, 18432, 128, 128, 1e4, 1e-6) + V3_KEYS + heads_of(192, 128),
        ends(129280, 7168), [(range(61), mla(7168, 128, 1536, split=False)), *V3_BLOCKS]),
    "DeepSeek-V3.2": Header(
        "deepseek32", "deepseek-v3",
        sizes(62, 163840, 7168, 18432, 128, 1, 1e4, 1e-6) + V3_KEYS + absorbed(192, 128) + index(64, 2048)
        + "expert_group_count=8 expert_group_used_count=4 nextn_predict_layers=1",
        ends(129280, 7168),
        [(range(62), mla(7168, 128, 1536) | indexer(7168, 64, 1536)), *V3_BLOCKS,
         ([61], V3_BLOCKS[1][1] | nextn(7168))]),
    "DeepSeek-V4-Flash": Header(
        "deepseek4", "joyai-llm",
        sizes(43, 1048576, 4096, None, 64, 1, 1e4, 1e-6) + yarn(16, 65536) + experts(256, 6, 2048) + heads_of(512)
        + index(64, 512) + WEIGHTS_NORM + f"swiglu_clamp_exp={[10.0] * 43}".replace(" ", "") + " "
        + f"attention.compress_ratios={V4_RATIOS}".replace(" ", "") + """
        rope.scaling.yarn_beta_fast=32.0 rope.scaling.yarn_beta_slow=1.0 expert_gating_func=4 rope.dimension_count=64
        attention.q_lora_rank=1024 attention.output_lora_rank=1024 attention.output_group_count=8 hash_layer_count=3
        attention.compress_rope_freq_base=160000.0 expert_shared_count=1 expert_weights_scale=1.5
        attention.sliding_window=128 nextn_predict_layers=1 hyper_connection.count=4
        hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1e-6""",
        ends(129280, 4096) | hyper_connection("output_hc", 4, 1),
        [(range(43), norms(4096) | moe(4096, 256, 2048, 2048) | hyper_connection("hc_attn", 24, 3)
          | hyper_connection("hc_ffn", 24, 3)
          | {"attn_sinks.weight": (64,), "attn_q_a": (1024, 4096), "attn_q_a_norm": (1024,), "attn_q_b": (32768, 1024),
             "attn_kv": (512, 4096), "attn_kv_a_norm": (512,), "attn_output_a": (8192, 4096),
             "attn_output_b": (4096, 8192)}),
         (range(3), {"ffn_gate_tid2eid": (129280, 6)}), (range(3, 43), {"exp_probs_b.bias": (256,)}),
         (range(3, 43, 2), compressor("attn", 128, 512)),
         (range(2, 43, 2), compressor("attn", 4, 512) | compressor("indexer", 4, 128)
          | {"indexer.proj": (64, 4096), "indexer.attn_q_b": (8192, 1024)})],
        "Q8_0", {"tid2eid": "I32", "down_exps": "Q2_K", "_exps": "IQ2_XXS", "hc_": "F16", "compressor": "F16"}),
    "DeepSeek-V4.1-Flash": Header(
        "deepseek41", "joyai-llm",
        sizes(40, 1048576, 5120, None, 64, 1, 1e4, 1e-20) + yarn(16, 65536) + experts(384, 6, 2304) + heads_of(512)
        + index(32, 512) + published_deepseek_v41.GGUF_KEYS,
        ends(129280, 5120) | {"per_layer_token_embd": (sum(published_deepseek_v41.TABLE_ROWS), 256)},
        published_deepseek_v41.GGUF_BLOCKS,
        "Q8_0", {"_exps": "MXFP4", "per_layer": "IQ4_NL", "hc_": "F32", "engram_gate": "F32"}),
    "Kimi-K2-Instruct": Header(
        "deepseek2", "kimi-k2",
        sizes(61, 131072, 7168, 18432, 64, 1, 5e4, 1e-6) + experts(384, 8, 2048) + latent(1, 163840, 1536, 1, 2.827)
        + absorbed(192, 128) + SIGMOID + yarn(32, 4096, 0.1),
        ends(163840, 7168),
        [(range(61), mla(7168, 64, 1536)), ([0], mlp(7168, 18432)),
         (range(1, 61), moe(7168, 384, 2048, 2048, bias=True))]),
    "GLM-4.5-Air": Header(
        "glm4moe", "glm4",
        sizes(47, 131072, 4096, 10944, 96, 8, 1e6, 1e-5) + experts(128, 8, 1408) + heads_of(128) + SIGMOID + """
        rope.dimension_count=64 expert_shared_count=1 leading_dense_block_count=1 expert_weights_scale=1.0
        nextn_predict_layers=1""",
        ends(151552, 4096),
        [(range(47), norms(4096, "post_attention_norm") | gqa(4096, 12288, 1024, biases=True)), ([0], mlp(4096, 10944)),
         (range(1, 47), moe(4096, 128, 1408, 1408, bias=True)), ([46], nextn(4096, 151552))]),
    "GLM-4.7-Flash": Header(
        "deepseek2", "glm4",
        sizes(47, 202752, 2048, 10240, 20, 1, 1e6, 1e-5) + FLASH_KEYS + ONE_GROUP + absorbed(256, 256),
        ends(154880, 2048), FLASH_BLOCKS),
    "GLM-4.7-Flash from Ollama": Header(
        "glm4moelite", "glm4",
        sizes(47, 202752, 2048, 10240, 20, 20, 1e6, 1e-5) + FLASH_KEYS + heads_of(256)
        + "expert_gating_func=2 attention.key_length_mla=576 attention.value_length_mla=512",
        ends(154880, 2048), FLASH_BLOCKS),
    "GLM-5": Header(
        "glm-dsa", "glm4", sizes(79, 202752, 6144, 12288, 64, 1, 1e6, 1e-5) + GLM5_KEYS, ends(154880, 6144),
        GLM5_BLOCKS),
    "GLM-5.2 with an indexer copied to every layer": Header(
        "glm-dsa", "glm4", sizes(79, 1048576, 6144, 12288, 64, 1, 8e6, 1e-5) + GLM5_KEYS, ends(154880, 6144),
        GLM5_BLOCKS),
    "GLM-5.3-Flash": glm5_next("glm5-next"),
    "GLM-5.3-Flash in its first files": glm5_next("glm5next"),
    "MiniMax-M2": Header(
        "minimax-m2", "minimax-m2",
        sizes(62, 196608, 3072, 1536, 48, 8, 5e6, 1e-6) + experts(256, 8, 1536) + heads_of(128)
        + "expert_gating_func=2 rope.dimension_count=64",
        ends(200064, 3072),
        [(range(62), norms(3072) | gqa(3072, 6144, 1024) | {"attn_q_norm": (6144,), "attn_k_norm": (1024,)}
          | moe(3072, 256, 1536, bias=True))]),
    "MiniMax-M3": minimax_m3(5e6, 3),
    "MiniMax-M3.1-Flash": minimax_m3(1e7, 0, "attention.indexer.types=" + str([True] * 60).replace(" ", "")),
    "gpt-oss-20b": Header(
        "gpt-oss", "gpt-4o",
        sizes(24, 131072, 2880, 2880, 64, 8, 15e4, 1e-5) + experts(32, 4, 2880) + GPT_OSS_KEYS + yarn(32, 4096),
        ends(201088, 2880), gpt_oss(24, 32, "attn_output", "attn_sinks.weight", "post_attention_norm"),
        "Q8_0", {"_exps": "MXFP4"}),
    "gpt-oss-120b from Ollama": Header(
        "gptoss", "default",
        sizes(36, 131072, 2880, 2880, 64, 8, 15e4, 1e-5) + experts(128, 4) + GPT_OSS_KEYS
        + "rope.scaling.factor=32.0 rope.scaling.original_context_length=4096",
        ends(201088, 2880), gpt_oss(36, 128, "attn_out", "attn_sinks", "ffn_norm"), "BF16", {"_exps": "MXFP4"}),
    "Qwen1.5-MoE-A2.7B": Header(
        "qwen2moe", "qwen2", sizes(24, 32768, 2048, 5632, 16, 16, 1e6, 1e-6) + experts(60, 4), ends(151936, 2048),
        [(range(24), norms(2048) | gqa(2048, 2048, 2048, biases=True) | moe(2048, 60, 1408, 5632, gated=True))]),
    "Qwen2-0.5B": Header(
        "qwen2", "qwen2", sizes(24, 32768, 896, 4864, 14, 2, 1e6, 1e-6), ends(151936, 896, tied=True),
        [(range(24), norms(896) | gqa(896, 896, 128, biases=True) | mlp(896, 4864))]),
    "Qwen3-30B-A3B": Header(
        "qwen3moe", "qwen2", sizes(48, 40960, 2048, 6144, 32, 4, 1e6, 1e-6) + experts(128, 8, 768) + heads_of(128),
        ends(151936, 2048), [(range(48), norms(2048) | gqa(2048, 4096, 512, norm=128) | moe(2048, 128, 768))]),
    "DeepSeek-R1-0528-Qwen3-8B": Header(
        "qwen3", "qwen2",
        sizes(36, 131072, 4096, 12288, 32, 8, 1e6, 1e-6) + heads_of(128) + yarn(4, 32768)
        + "rope.scaling.yarn_attn_factor=0.8782488562869419",
        ends(151936, 4096), [(range(36), norms(4096) | gqa(4096, 4096, 1024, norm=128) | mlp(4096, 12288))]),
    "Qwen3-Next-80B-A3B": Header(
        "qwen3next", "qwen2",
        sizes(48, 262144, 2048, 5120, 16, 2, 1e7, 1e-6) + experts(512, 10, 512) + DELTA_NET
        + "expert_shared_feed_forward_length=512",
        ends(151936, 2048), hybrid(48, 2048, 512, moe(2048, 512, 512, 512, gated=True), fused=True)),
    "Qwen3.5-9B": Header(
        "qwen35", "qwen35", sizes(32, 262144, 4096, 12288, 16, 4, 1e7, 1e-6) + QWEN35, ends(248320, 4096),
        hybrid(32, 4096, 1024, mlp(4096, 12288))),
    "Qwen3.5-35B-A3B": Header(
        "qwen35moe", "qwen35", sizes(40, 262144, 2048, None, 16, 2, 1e7, 1e-6) + QWEN35 + QWEN35_EXPERTS,
        ends(248320, 2048), hybrid(40, 2048, 512, moe(2048, 256, 512, 512, gated=True))),
    "Qwen3.5-35B-A3B from Ollama": Header(
        "qwen35moe", "qwen35",
        sizes(40, 262144, 2048, 0, 16, str([0, 0, 0, 2] * 10).replace(" ", ""), 1e7, 1e-6) + QWEN35 + QWEN35_EXPERTS
        + """rope.dimension_sections=[11,11,10] mrope_sections=[11,11,10] rope.mrope_section=[11,11,10]
        rope.mrope_interleaved=True ssm.v_head_reordered=True image_token_id=248056 vision.block_count=27
        vision_start_token_id=248053""",
        ends(248320, 2048) | {"v.blk.0.attn_q": (1152, 1152), "mtp.fc": (2048, 4096)},
        hybrid(40, 2048, 512, moe(2048, 256, 512, 512, gated=True), dt="ssm_dt")),
    "gemma-4-26B-A4B": Header(
        "gemma4", "",
        sizes(30, 262144, 2816, 2112, 16, str(([8] * 5 + [2]) * 5).replace(" ", ""), 1e6, 1e-6) + experts(128, 8, 704)
        + heads_of(512) + "attention.sliding_window_pattern=" + str(([True] * 5 + [False]) * 5).replace(" ", "")
        + """ rope.freq_base_swa=10000.0 final_logit_softcapping=30.0 attention.sliding_window=1024
        attention.shared_kv_layers=0 embedding_length_per_layer_input=0 attention.key_length_swa=256
        attention.value_length_swa=256 rope.dimension_count=512 rope.dimension_count_swa=256""",
        ends(262144, 2816, tied=True) | {"rope_freqs": (256,)},
        [(range(30), norms(2816) | mlp(2816, 2112) | dict.fromkeys(
            ("post_attention_norm", "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2",
             "ffn_gate_inp.scale"), (2816,)) | {
            "ffn_gate_inp": (128, 2816), "ffn_gate_up_exps": (128, 1408, 2816), "ffn_down_exps": (128, 2816, 704),
            "ffn_down_exps.scale": (128,), "layer_output_scale": (1,)}),
         ([layer for layer in range(30) if layer % 6 < 5], gqa(2816, 4096, 2048, 256)),
         (range(5, 30, 6), {name: shape for name, shape in gqa(2816, 8192, 1024, 512).items() if name != "attn_v"})]),
    "Mixtral-8x7B of 2023": Header(
        "llama", "", sizes(32, 32768, 4096, 14336, 32, 8, 1e6, 1e-5) + experts(8, 2) + "rope.dimension_count=128",
        ends(32000, 4096),
        [(range(32), norms(4096) | gqa(4096, 4096, 1024) | {"ffn_gate_inp": (8, 4096)}),
         *((range(32), mlp(4096, 14336, f".{expert}")) for expert in range(8))],
        "Q4_0"),
    "granite-3.1-3b-a800m": Header(
        "granitemoe", "refact",
        sizes(32, 131072, 1536, 512, 24, 8, 1e7, 1e-6) + experts(40, 8) + """vocab_size=49155 rope.dimension_count=64
        attention.scale=0.015625 embedding_scale=12.0 residual_scale=0.22 logit_scale=6.0""",
        ends(49155, 1536, tied=True), [(range(32), norms(1536) | gqa(1536, 1536, 512) | moe(1536, 40, 512))]),
    "Llama-3-8B": Header(
        "llama", "llama-bpe",
        sizes(32, 8192, 4096, 14336, 32, 8, 5e5, 1e-5) + "vocab_size=128256 rope.dimension_count=128",
        ends(128256, 4096), [(range(32), norms(4096) | gqa(4096, 4096, 1024) | mlp(4096, 14336))]),
}
# fmt: on
