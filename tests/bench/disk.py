"""The rates with parts of a model in RAM and the rest on disk, in turns. docs/performance.md has the figures.

Usage: disk.py MODEL [ROUNDS [KMOED'S FLAGS...]]
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Daemon
from plans import make_plan

PERCENTS, PROMPT, TOKENS = (100, 95, 90, 80, 60, 40, 20), 512, 48


def measure(model: str, flags: list[str]) -> tuple[float, ...]:
    """Prefill and decode; and for a decoded token the MB read, and the percentage of reads that were ahead."""
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), model, *flags)
        try:
            daemon.wait_ready()
            client, prompt = daemon.client, random.choices(range(1000, 30000), k=PROMPT)
            client.generate(prompt[::-1][:128], max_tokens=1)
            prefill = client.generate(prompt, max_tokens=1).usage.prefill_seconds
            before = client.status().disk
            reply = client.generate(prompt[:1], max_tokens=1 + TOKENS, ignore_eos=True, sampling={"temperature": 1})
            disk = client.status().disk
        finally:
            daemon.stop()
    read, ahead = disk.read_bytes - before.read_bytes, disk.good_guesses - before.good_guesses
    misses = max(disk.misses - before.misses, 1)
    return PROMPT / prefill, TOKENS / reply.usage.decode_seconds, read / (1 + TOKENS) / 1e6, 100 * ahead / misses


def main() -> None:
    model, rounds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3
    flags = ["--gpus", "0", "--ctx", "1024", "--speculation", "off", "--hot-experts", "off", *sys.argv[3:]]
    weights = make_plan(model, *flags)["devices"][0]["weights"]
    results: dict[int, list[tuple[float, ...]]] = {percent: [] for percent in PERCENTS}
    for _ in range(rounds):
        for percent, found in results.items():
            found.append(measure(model, [*flags, "--offload-disk", "--ram", str(weights * percent // 100)]))
    for percent, found in results.items():
        prefill, decode, read, ahead = map(statistics.median, zip(*found, strict=True))
        print(f"| {percent}% | {prefill:.0f} | {decode:.1f} | {read:.0f} | {ahead:.0f}% |")


if __name__ == "__main__":
    main()
