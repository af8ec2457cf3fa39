"""kmoe-convert's peak memory and speed, on an FP8 checkpoint of over 8 GB whose embedding has 2 GB.

Usage: convert.py FOLDER. It writes there, needs 50 GB, and removes its files again.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import BIN
from model_configs import DEEPSEEK_V3
from model_files import Tensor, encode, write_folder
from model_shapes import folder_tensors
from packed import fp8_config

PERIOD = 30_000_019  # values
CONFIG = DEEPSEEK_V3 | fp8_config([128, 128]) | {
    "vocab_size": 150_000, "first_k_dense_replace": 1, "n_routed_experts": 64, "tie_word_embeddings": True,
}  # fmt: skip
RUNS = {
    "quantize": ["quantize"],
    "quantize, 192 threads": ["quantize", "--threads", "192"],
    "cast": ["cast"],
    "megatron": ["megatron"],
    "megatron, grouped NF4, 192 threads": ["megatron", "--moe-grouped-gemm", "--qlora-nf4", "--threads", "192"],
}


def write_source(folder: Path, layers: int) -> Path:
    noise = np.random.default_rng(0).standard_normal(PERIOD, "f4")
    sizes = np.log2(np.maximum(abs(noise) * 64, 1 / 64)) * 8 + 56
    periods = {
        "BF16": encode(noise / 50, "BF16").data,
        "F8_E4M3": (sizes.astype("u1") | (noise < 0) * np.uint8(128)).tobytes(),
    }

    def repeating(shape: tuple[int, ...], kind: str) -> Tensor:
        size, period = Tensor(shape, kind).size, periods[kind]
        return Tensor(shape, kind, lambda: b"".join([period] * (size // len(period)) + [period[: size % len(period)]]))

    config, tensors = CONFIG | {"num_hidden_layers": layers}, {}
    for name, tensor in folder_tensors(config, seed=None).items():
        tensors[name] = repeating(tensor.shape, "F8_E4M3" if "_proj" in name else "BF16")
        if "_proj" in name:
            tensors[f"{name}_scale_inv"] = encode(np.full([-(-size // 128) for size in tensor.shape], 3e-4))
    return Path(write_folder(folder, config, tensors, shards=layers))


def measure(*command: str | Path) -> tuple[float, int]:
    """Seconds, and the peak of resident memory in MiB."""
    start = time.monotonic()
    log = subprocess.run(["time", "-f", "%M", *command], check=True, capture_output=True, text=True).stderr
    return time.monotonic() - start, int(log.split()[-1]) >> 10


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def show_memory(source: Path, output: Path) -> None:
    print(f"{size_of(source) / 1e9:.1f} GB; inspect: {measure(BIN / 'kmoe-convert', 'inspect', source)[1]} MiB")
    for name, (command, *flags) in RUNS.items():
        seconds, peak = measure(BIN / "kmoe-convert", command, source, output, *flags)
        print(f"  {name}: {peak} MiB, {seconds:.1f} s", flush=True)
        if not flags:
            seconds, peak = measure(BIN / "kmoe-convert", "verify", source, output)
            print(f"    verify: {peak} MiB, {seconds:.1f} s", flush=True)
        shutil.rmtree(output)


def show_cast(source: Path, output: Path, copy: Path) -> None:
    """The copy is of cast's output. Each starts with its input in no cache, and ends with its output on the disk."""
    ratios = []
    for _ in range(3):
        for path in source.iterdir():
            measure("dd", f"if={path}", "iflag=nocache", "count=0")
        cast = measure(BIN / "kmoe-convert", "cast", source, output)[0]
        copied = measure("cp", "-r", "--reflink=never", output, copy)[0]
        synced = copied + measure("sync", *copy.iterdir())[0]
        print(
            f"{size_of(output) / 1e9:.1f} GB: cast {cast:.1f} s; cp {copied:.1f} s, with sync {synced:.1f} s",
            flush=True,
        )
        ratios.append(synced / cast)
        shutil.rmtree(output)
        shutil.rmtree(copy)
    print(f"cast has {statistics.median(ratios):.2f} times the speed of a copy")


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        folder = Path(name)
        for layers in 3, 6:
            source = write_source(folder / "source", layers)
            show_memory(source, folder / "output")
            if layers == 3:
                show_cast(source, folder / "output", folder / "copy")
            shutil.rmtree(source)


if __name__ == "__main__":
    main()
