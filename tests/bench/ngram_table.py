"""The rates with an n-gram table on a cold disk and in RAM, in turns.

Usage: ngram_table.py FOLDER [ROUNDS [KMOED'S FLAGS...]]

It writes four of Qwen3.8-Flash-Next's layers to FOLDER, unless they are there, with random weights and a table of 4 GB.
The model has twelve times the layers for each row that it reads, so it loses less.
"""

import os
import random
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

import numpy as np
from flash_next import TABLE, flash_next, head_sizes
from harness import Daemon
from model_files import Tensor, random_bytes, write_gguf
from model_shapes import mixed_type, random_tensor

LAYERS, HEAD_ROWS, PIECE_ROWS = 4, 2_800_000, 40_000
PROMPTS, TOKENS = (512, 4096), 128


def write_model(path: Path) -> Path:
    """In Q4_K_M. The table comes last, in Q4_0, whose rows are as long as the published IQ4_NL's."""
    header, rows, rng = (
        replace(flash_next(LAYERS), table_base=HEAD_ROWS),
        sum(head_sizes(HEAD_ROWS)),
        np.random.default_rng(0),
    )
    metadata = {key: value for key, value in header.metadata().items() if not key.startswith("tokenizer.")}
    tensors = {
        name: random_tensor(
            name, t.shape, t.type if t.type == "F32" else mixed_type("Q4_K_M", name, t.shape, LAYERS), 0
        )
        for name, t in header.tensors().items()
        if name != TABLE
    }
    table = Tensor((rows, 160), "Q4_0")
    write_gguf(path, metadata | {"tokenizer.ggml.model": "no_vocab"}, tensors | {TABLE: table})
    with open(path, "r+b") as file:
        file.seek(-table.size, os.SEEK_END)
        for first in range(0, rows, PIECE_ROWS):
            file.write(random_bytes(rng, (min(PIECE_ROWS, rows - first), 160), "Q4_0", 1))
    return path


def measure(model: Path, flags: list[str], seed: int) -> list[float]:
    """The rates for each prompt and for decode, each with the percentage of its time that went on waiting for rows.

    No n-gram comes twice, so the cache of rows does not help. Rows are read past the page cache.
    """
    with open(model, "rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rng, found = random.Random(seed), []
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), model, *flags)
        try:
            daemon.wait_ready()
            for length, count in (64, 8), *((length, 0) for length in PROMPTS), (1, TOKENS):
                before = daemon.client.status().ngram_table.wait_seconds
                prompt, sampling = rng.choices(range(1000, 200000), k=length), {"temperature": 100, "seed": seed}
                usage = daemon.client.generate(prompt, max_tokens=1 + count, ignore_eos=True, sampling=sampling).usage
                seconds = usage.decode_seconds if count else usage.prefill_seconds
                waited = daemon.client.status().ngram_table.wait_seconds - before
                found += [(count or length) / seconds, 100 * waited / seconds]
        finally:
            daemon.stop()
    return found[2:]


def main() -> None:
    model, rounds = Path(sys.argv[1]) / "flash-next-table.gguf", int(sys.argv[2]) if sys.argv[2:] else 5
    if not model.exists():
        write_model(model.with_suffix(".part")).rename(model)
    flags = ["--gpus", "0", "--ctx", "8192", "--speculation", "off", "--hot-experts", "off", *sys.argv[3:]]
    results: dict[str, list[list[float]]] = {"ram": [], "disk": []}
    for seed in range(rounds):
        for place in sorted(results, reverse=seed % 2 == 0):
            results[place].append(measure(model, [*flags, "--ngram-table", place], seed))
    ram, disk = ([*map(statistics.median, zip(*found, strict=True))] for found in results.values())
    for i, name in enumerate([*(f"Prefill, {length:,} tokens" for length in PROMPTS), "Decode"]):
        loss = 100 * (1 - disk[2 * i] / ram[2 * i])
        print(f"| {name} | {ram[2 * i]:.1f} | {disk[2 * i]:.1f} | {loss:.1f}% | {disk[2 * i + 1]:.1f}% |")


if __name__ == "__main__":
    main()
