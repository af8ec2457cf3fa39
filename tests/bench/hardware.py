"""Prints the tables of docs/hardware.md, from kmoed --plan on files with published models' shapes and no weights."""

import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from model_configs import DEEPSEEK_V2_LITE, DEEPSEEK_V3, QWEN3_30B
from model_files import Tensor, write_gguf
from model_shapes import gguf_metadata, gguf_tensors
from plans import make_plan

Config = dict[str, Any]
GIB = 1 << 30
CONTEXT = 32768
GPUS = {"No GPU": [], "12 GB": [12], "24 GB": [24], "2 × 24 GB": [24, 24], "96 GB": [96]}
MACHINES = [16, 32, 64, 96, 128, 192, 256, 384, 512, 768]  # GiB of RAM
GPU_RESERVE, RAM_RESERVE, RAM_SHARE = 1, 2, 0.97  # GiB of each GPU, and of RAM beside the kernel's own share

QWEN3_235B = QWEN3_30B | {
    "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 94, "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}  # fmt: skip
QWEN3_480B = QWEN3_30B | {
    "hidden_size": 6144, "intermediate_size": 8192, "num_hidden_layers": 62, "num_attention_heads": 96,
    "num_key_value_heads": 8, "moe_intermediate_size": 2560, "num_experts": 160,
}  # fmt: skip
KIMI_K2 = DEEPSEEK_V3 | {
    "vocab_size": 163840, "num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1,
    "topk_group": 1,
}  # fmt: skip
GLM_FLASH = KIMI_K2 | {
    "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47,
    "num_attention_heads": 20, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rope_scaling": None,
    "moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4,
}  # fmt: skip
GQA = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8}
GLM_AIR = GQA | {
    "model_type": "glm4moe", "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
    "num_hidden_layers": 46, "num_attention_heads": 96, "head_dim": 128, "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408, "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8,
}  # fmt: skip
GLM = GLM_AIR | {
    "hidden_size": 5120, "intermediate_size": 12288, "num_hidden_layers": 92, "first_k_dense_replace": 3,
    "moe_intermediate_size": 1536, "n_routed_experts": 160,
}  # fmt: skip
MINIMAX_M2 = GQA | {
    "model_type": "minimax-m2", "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
    "num_hidden_layers": 62, "num_attention_heads": 48, "head_dim": 128, "moe_intermediate_size": 1536,
    "num_experts": 256, "num_experts_per_tok": 8,
}  # fmt: skip
GPT_OSS_120B = GQA | {
    "model_type": "gpt-oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
    "num_hidden_layers": 36, "num_attention_heads": 64, "head_dim": 64, "moe_intermediate_size": 2880,
    "num_experts": 128, "num_experts_per_tok": 4,
}  # fmt: skip
GPT_OSS_20B = GPT_OSS_120B | {"num_hidden_layers": 24, "num_experts": 32}

# The name, the shapes, the publisher's count of parameters in billions, which checks the shapes, and the mixes.
MODELS: list[tuple[str, Config, float, list[str]]] = [
    ("DeepSeek-V2-Lite", DEEPSEEK_V2_LITE, 15.7, ["Q4_K_M"]),
    ("gpt-oss-20b", GPT_OSS_20B, 20.9, ["MXFP4"]),
    ("GLM-4.7-Flash", GLM_FLASH, 30, ["Q4_K_M"]),
    ("Qwen3-30B-A3B", QWEN3_30B, 30.5, ["Q4_K_M", "Q8_0"]),
    ("GLM-4.5-Air", GLM_AIR, 106, ["Q4_K_M"]),
    ("gpt-oss-120b", GPT_OSS_120B, 116.8, ["MXFP4"]),
    ("MiniMax-M2", MINIMAX_M2, 230, ["Q4_K_M"]),
    ("Qwen3-235B-A22B", QWEN3_235B, 235, ["Q2_K", "Q4_K_M"]),
    ("GLM-4.5", GLM, 355, ["Q4_K_M"]),
    ("Qwen3-Coder-480B", QWEN3_480B, 480, ["Q4_K_M"]),
    ("DeepSeek-V3", DEEPSEEK_V3, 671, ["Q2_K", "Q4_K_M", "Q8_0"]),
    ("Kimi K2", KIMI_K2, 1026, ["Q2_K", "Q4_K_M"]),
]


def family_keys(config: Config) -> Config:
    """What model_shapes leaves out, as it does not know these families."""
    family, routing = config["model_type"], {"expert_gating_func": 2, "rope.dimension_count": 64}
    keys = {"glm4moe": routing, "minimax-m2": routing, "gpt-oss": {"attention.sliding_window": 128}}.get(family, {})
    return {f"{family}.{key}": value for key, value in keys.items()}


def add_family_vectors(config: Config, tensors: dict[str, Tensor]) -> None:
    """Likewise: biases, norms and sinks."""
    family = config["model_type"]
    for name, tensor in list(tensors.items()):
        block, _, part = name.removesuffix(".weight").rpartition(".")
        vectors = {}
        if part == "ffn_norm" and family in ("glm4moe", "gpt-oss"):
            tensors[f"{block}.post_attention_norm.weight"] = tensors.pop(name)
        elif part == "ffn_gate_inp" and family in ("glm4moe", "minimax-m2"):
            vectors["exp_probs_b.bias"] = tensor.shape[:1]
        elif part in ("attn_q", "attn_k") and family == "minimax-m2":
            vectors[f"{part}_norm.weight"] = tensor.shape[:1]
        elif family == "gpt-oss" and block and len(tensor.shape) > 1:
            vectors = {f"{part}.bias": tensor.shape[:-1], "attn_sinks.weight": (config["num_attention_heads"],)}
        elif family == "glm4moe" and part in ("attn_q", "attn_k", "attn_v"):
            vectors[f"{part}.bias"] = tensor.shape[:1]
        tensors |= {f"{block}.{vector}": Tensor(shape, "F32") for vector, shape in vectors.items()}


def model_tensors(config: Config, mix: str) -> dict[str, Tensor]:
    """MXFP4 and Q2_K are the routed experts' types. With Q2_K their down projections are Q3_K, as in --quant Q2_K."""
    tensors: dict[str, Tensor] = gguf_tensors(config, {"MXFP4": "Q8_0", "Q2_K": "Q4_K_M"}.get(mix, mix), seed=None)
    for name, tensor in tensors.items():
        if "_exps" in name and mix in ("MXFP4", "Q2_K"):
            tensor.type = "Q3_K" if mix == "Q2_K" and "down" in name else mix
    add_family_vectors(config, tensors)
    return tensors


@dataclass
class Need:
    ram: float  # GiB
    read: float  # GB of the host's weights, for one token
    split: bool  # some attention found no room on the GPUs


@dataclass
class Row:
    name: str
    mix: str
    billions: float
    size: float  # GiB
    needs: list[Need]  # for each of GPUS


def plan(model: Path, vram_sizes: list[int]) -> Need:
    gpus = ["--vram", ",".join(f"{size - GPU_RESERVE}G" for size in vram_sizes)] if vram_sizes else ["--gpus", "0"]
    lengths = ["--ctx", CONTEXT, "--cache-tokens", CONTEXT]
    result = make_plan(model, "--ram", "2T", "--threads", 16, "--shards", 1, *lengths, *gpus)
    host = result["devices"][0]
    split = bool(vram_sizes) and any(layer["attention"] == "cpu" for layer in result["layers"])
    return Need(host["total"] / GIB, host["read_per_token"] / 1e9, split)


def measure(folder: Path, name: str, config: Config, billions: float, mix: str) -> Row:
    tensors = model_tensors(config, mix)
    counted = sum(math.prod(tensor.shape) for tensor in tensors.values()) / 1e9
    if abs(counted / billions - 1) > 0.01:
        raise ValueError(f"{name} has {counted:.1f} billion parameters here, not {billions}; correct its shapes")
    model = write_gguf(folder / "model.gguf", gguf_metadata(config) | family_keys(config), tensors)
    return Row(name, mix, billions, model.stat().st_size / GIB, [plan(model, sizes) for sizes in GPUS.values()])


def largest(rows: list[Row], ram: int, column: int) -> str:
    """Among those of about 4 bits a weight, the one with the most parameters."""
    fitting = [row for row in rows if row.needs[column].ram <= ram * RAM_SHARE - RAM_RESERVE]
    best = max((row for row in fitting if row.mix in ("Q4_K_M", "MXFP4")), key=lambda row: row.billions, default=None)
    return best.name if best else "none"


def print_table(head: list[str], lines: list[list[str]]) -> None:
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    print("".join(f"| {' | '.join(line)} |\n" for line in lines))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            measure(Path(folder), name, config, count, mix) for name, config, count, mixes in MODELS for mix in mixes
        ]
    machines = [[f"{ram} GB", *(largest(rows, ram, i) for i in range(len(GPUS)))] for ram in MACHINES]
    print_table(["RAM", *GPUS], machines)
    needs, reads = [], []
    for row in rows:
        cells = [f"{math.ceil(need.ram)}{'†' * need.split}" for need in row.needs]
        needs.append([row.name, row.mix, f"{row.size:.0f}", *cells])
        reads.append([row.name, row.mix, *(f"{need.read:.1f}" for need in row.needs)])
    print_table(["Model", "Mix", "File", *GPUS], needs)
    print_table(["Model", "Mix", *GPUS], reads)


if __name__ == "__main__":
    main()
