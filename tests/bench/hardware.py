"""Prints the tables of docs/hardware.md, from kmoed --plan on files with published models' headers and no weights."""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

import published_deepseek_v41
from flash_next import TABLE, flash_next
from model_files import TYPES, Tensor, write_folder, write_gguf
from plans import make_plan
from published_headers import HEADERS, Header

GIB = 1 << 30
CONTEXT = 131072
GPUS = {"No GPU": [], "12 GB": [12], "24 GB": [24], "2 × 24 GB": [24, 24], "96 GB": [96]}
MACHINES = [  # GiB of RAM, and GPUs
    (16, "12 GB"), (32, "No GPU"), (32, "24 GB"), (64, "No GPU"), (64, "12 GB"), (64, "24 GB"), (96, "No GPU"),
    (128, "24 GB"), (128, "2 × 24 GB"), (192, "No GPU"), (192, "2 × 24 GB"), (256, "No GPU"), (384, "No GPU"),
]  # fmt: skip
GPU_RESERVE, RAM_RESERVE, RAM_SHARE = 1, 2, 0.9  # GiB of each GPU and of RAM, for the system and a desktop
EXPERT_TYPES = ["IQ1_M", "IQ2_XXS", "Q2_0", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "Q5_1", "Q8_0"]  # by size


@dataclass
class Download:
    name: str  # as kmoe run takes it
    size: float  # GB, as published
    write: Callable[[Path], Path]  # into a folder
    advised: bool = True


def fit_experts(tensors: dict[str, Tensor], size: float) -> None:
    """Widens the routed experts' types, a tensor and a step at a time, until all tensors take `size` bytes."""
    experts = [tensor for name, tensor in tensors.items() if "_exps" in name]
    missing = size - sum(tensor.size for name, tensor in tensors.items() if "_exps" not in name)
    held = [0] * len(experts)
    for kind in EXPERT_TYPES:
        for i, tensor in enumerate(experts):
            if tensor.shape[-1] % TYPES[kind][1] == 0 and (not held[i] or sum(held) < missing):
                tensor.type = kind
                held[i] = tensor.size


def gguf(name: str, size: float, header: Header, *, known_mix: bool = False, advised: bool = True) -> Download:
    """Without a known mix, the experts get the types that give the published size."""

    def write(folder: Path) -> Path:
        tensors = header.tensors()
        if not known_mix:
            fit_experts(tensors, size * 1e9)
        written = sum(tensor.size for tensor in tensors.values()) / 1e9
        if abs(written / size - 1) > 0.01:
            raise ValueError(f"{name} has {written:.1f} GB here, not {size}; correct its header")
        return Path(write_gguf(folder / "model.gguf", header.metadata(), tensors))

    return Download(name, size, write, advised)


def retyped(header: Header, kind: str, table: str = "") -> Header:
    """With `kind` for the matrices that have the header's main type, and `table` for its n-gram table."""
    return replace(header, main_type=kind, types=header.types | ({"per_layer": table} if table else {}))


def write_deepseek_v41(folder: Path) -> Path:
    return Path(write_folder(folder, published_deepseek_v41.CONFIG, published_deepseek_v41.folder_tensors(), shards=48))


FLASH_NEXT, GLM, V41 = flash_next(), HEADERS["GLM-5.3-Flash"], HEADERS["DeepSeek-V4.1-Flash"]
FLASH_NEXT_Q8_0 = replace(FLASH_NEXT, main_type="Q8_0", types={TABLE.removesuffix(".weight"): {"IQ4_NL": 1}})
M3, M31 = (retyped(HEADERS[name], "Q8_0") for name in ("MiniMax-M3", "MiniMax-M3.1-Flash"))
known, unadvised = partial(gguf, known_mix=True), partial(gguf, advised=False)

# By the model's parameters, and then by size. A machine takes the last advised one that fits. An IQ2_XXS file is not
# advised, since a smaller model has a wider one of about that size.
DOWNLOADS = [
    known("ggml-org/gpt-oss-20b-GGUF", 12.1, HEADERS["gpt-oss-20b"]),
    gguf("unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M", 22.0, retyped(HEADERS["Qwen3.5-35B-A3B"], "Q8_0")),
    gguf("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:Q2_0", 66.4, FLASH_NEXT),
    known("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ3_XXS", 75.8, FLASH_NEXT),
    gguf("unsloth/Qwen3.8-Flash-Next-GGUF:UD-IQ4_XS", 93.7, FLASH_NEXT_Q8_0),
    gguf("unsloth/Qwen3.8-Flash-Next-GGUF:UD-Q4_K_XL", 111.3, FLASH_NEXT_Q8_0),
    unadvised("unsloth/GLM-5.3-Flash-GGUF:UD-IQ2_XXS", 101.8, GLM),
    known("unsloth/GLM-5.3-Flash-GGUF:UD-IQ3_XXS", 120.4, GLM),
    gguf("unsloth/GLM-5.3-Flash-GGUF:UD-Q3_K_XL", 147.5, retyped(GLM, "Q8_0")),
    gguf("unsloth/GLM-5.3-Flash-GGUF:UD-Q4_K_XL", 199.7, retyped(GLM, "Q8_0")),
    gguf("bartowski/MiniMax-M3-GGUF:Q4_K_M", 261.2, M3),
    gguf("unsloth/MiniMax-M3.1-Flash-GGUF:UD-IQ3_XXS", 160.1, M31),
    gguf("unsloth/MiniMax-M3.1-Flash-GGUF:UD-Q3_K_XL", 194.0, M31),
    gguf("unsloth/MiniMax-M3.1-Flash-GGUF:UD-Q4_K_XL", 249.4, M31),
    unadvised("unsloth/DeepSeek-V4.1-Flash-1017-GGUF:UD-IQ2_XXS", 300.5, retyped(V41, "Q8_0", "Q5_K")),
    gguf("unsloth/DeepSeek-V4.1-Flash-1017-GGUF:UD-IQ3_XXS", 394.7, retyped(V41, "Q8_0", "Q6_K")),
    Download("deepseek-ai/DeepSeek-V4.1-Flash-1017", 510.3, write_deepseek_v41),
]


@dataclass
class Need:
    ram: float  # GiB, without the copies of what the GPUs' pools hold, which a host that is short does without
    table: float  # GB of an n-gram table, which stays on disk
    read: float  # GB of the host's weights, for one token
    split: bool  # some attention found no room on the GPUs


def plan(model: Path, vram_sizes: list[int]) -> Need:
    gpus = ["--vram", ",".join(f"{size - GPU_RESERVE}G" for size in vram_sizes)] if vram_sizes else ["--gpus", "0"]
    lengths = ["--ctx", CONTEXT, "--cache-tokens", CONTEXT, "--states", 8]
    result = make_plan(model, "--ram", "2T", "--ngram-table", "disk", "--threads", 16, "--shards", 1, *lengths, *gpus)
    host, table = result["devices"][0], result.get("ngram_table") or {"bytes": 0}
    split = bool(vram_sizes) and any(layer["attention"] == "cpu" for layer in result["layers"])
    copies = sum(gpu["pool"]["bytes"] - gpu["staging"] for gpu in result["devices"][1:])
    return Need((host["total"] - copies) / GIB, table["bytes"] / 1e9, host["read_per_token"] / 1e9, split)


def measure(download: Download) -> dict[str, Need]:
    with tempfile.TemporaryDirectory() as folder:
        model = download.write(Path(folder))
        return {gpus: plan(model, sizes) for gpus, sizes in GPUS.items()}


def print_table(head: list[str], lines: list[list[str]]) -> None:
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    print("".join(f"| {' | '.join(line)} |\n" for line in lines))


def main() -> None:
    rows = [(download, measure(download)) for download in DOWNLOADS]
    machines, memory = [], []
    for ram, gpus in MACHINES:
        room = ram * RAM_SHARE - RAM_RESERVE
        best = [download for download, needs in rows if download.advised and needs[gpus].ram <= room][-1]
        machines.append([f"{ram} GB", gpus, f"`{best.name}`", f"{best.size:.0f} GB"])
    for download, needs in rows:
        table = needs["No GPU"].table
        cells = [f"{math.ceil(need.ram)}{'†' * need.split}" for need in needs.values()]
        disk = f"{download.size:.0f}" + (f" ({table:.0f})" if table else "")
        reads = f"{needs['No GPU'].read:.1f}; {needs['24 GB'].read:.1f}"
        memory.append([f"`{download.name}`", disk, *cells, reads])
    print_table(["RAM", "GPU", "`kmoe run`", "Disk"], machines)
    print_table(["`kmoe run`", "Disk, GB", *GPUS, "Read, GB"], memory)


if __name__ == "__main__":
    main()
