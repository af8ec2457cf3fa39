"""The rate at which a daemon restores conversations from --cache-dir, in turns with plain reads of the same files.

Usage: cache_folder.py MODEL FOLDER [TOKENS [ROUNDS [KMOED'S FLAGS...]]]

FOLDER is on the disk to measure. Each round starts a daemon, and restores two conversations to a pool for one. Unless
the flags have --cache-ram 0, the second restore also moves the first conversation to the RAM tier.
"""

import mmap
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Client, Daemon

READ_BYTES, READERS = 4 << 20, (1, 2, 8)


def read_files(paths: list[Path]) -> int:
    total = 0
    with mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE) as buffer:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for path in paths:
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            while count := os.readv(file, [buffer]):
                total += count
            os.close(file)
    return total


def plain_rate(paths: list[Path], readers: int) -> float:
    """Bytes a second with O_DIRECT, and with no checksum or copy."""
    start = time.monotonic()
    with ThreadPoolExecutor(readers) as pool:
        total = sum(pool.map(read_files, [paths[first::readers] for first in range(readers)]))
    return total / (time.monotonic() - start)


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), model, *flags)
        try:
            daemon.wait_ready()
            yield daemon.client
        finally:
            daemon.stop()


def first_token_seconds(client: Client, prompt: list[int]) -> float:
    start = time.monotonic()
    client.generate(prompt, max_tokens=1)
    return time.monotonic() - start


def restore_rate(client: Client, prompt: list[int]) -> float:
    """Bytes a second, over the time that the first token takes more than from the KV pool."""
    client.generate(prompt[-1:], max_tokens=2)
    before = client.status().cache_folder.read_bytes
    restored, kept = first_token_seconds(client, prompt), first_token_seconds(client, prompt)
    return float(client.status().cache_folder.read_bytes - before) / (restored - kept)


def main() -> None:
    model, place = sys.argv[1:3]
    tokens, rounds = int(sys.argv[3]) if sys.argv[3:] else 8192, int(sys.argv[4]) if sys.argv[4:] else 5
    with tempfile.TemporaryDirectory(dir=place) as folder:
        flags = ["--ctx", str(tokens + 128), "--cache-tokens", str(tokens + 128)]
        flags += ["--speculation", "off", "--cache-dir", folder, *sys.argv[5:]]
        with serving(model, flags) as client:
            prompts = [random.choices(range(client.status().model.vocabulary), k=tokens + 1) for _ in range(2)]
            computed = min(first_token_seconds(client, prompt) for prompt in prompts)
        paths = sorted(Path(folder).glob("kv/*.kv"), key=lambda path: path.stat().st_ino)
        size = sum(path.stat().st_size for path in paths)
        print(f"{tokens} tokens take {computed:.1f} s to compute, and {size / 2e6:.0f} MB")
        print("GB/s: the best plain read; a restore into a new KV pool; one into a full pool")
        ratios = []
        for _ in range(rounds):
            plain = max(plain_rate(paths, readers) for readers in READERS)
            with serving(model, flags) as client:
                rates = [restore_rate(client, prompt) for prompt in prompts]
            ratios.append([rate / plain for rate in rates])
            print(*(f"{rate / 1e9:.2f}" for rate in (plain, *rates)))
        new, used = map(statistics.median, zip(*ratios, strict=True))
        print(f"restoring runs at {new:.0%} of the plain read into a new pool, and at {used:.0%} into a full one")


if __name__ == "__main__":
    main()
