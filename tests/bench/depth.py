"""What decode costs deep in a context, with sparse attention: at two depths, in turns, beside the indexer's scan.

Usage: depth.py MODEL [KMOED'S FLAGS...]
"""

import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Daemon, run

# The memory's rate drifts by more than the scan takes, so turns are short and many.
DEPTHS, TOKENS, ROUNDS = (2048, 16384), 3, 201


def scan_seconds(model: str, flags: list[str]) -> float:
    """Of one token at the greater depth."""
    report = run(
        "kmoed", "--model", model, *flags, "--profile", "--profile-tokens", DEPTHS[1], timeout=None, check=True
    )
    print(report.stdout)
    return float(re.findall(r"index's scan +([\d.]+)", report.stdout)[-1]) / 1e3


def main() -> None:
    model, flags = sys.argv[1], ["--ctx", str(DEPTHS[1] + 128), "--speculation", "off", *sys.argv[2:]]
    prompt = random.Random(0).choices(range(1000), k=DEPTHS[1] + 1)
    times: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), model, *flags, "--hot-experts", "off")
        try:
            daemon.wait_ready()
            for seed in range(ROUNDS):
                for depth, found in times.items():
                    sampling = {"temperature": 1, "seed": seed}
                    reply = daemon.client.generate(
                        prompt[: depth + 1], max_tokens=1 + TOKENS, ignore_eos=True, sampling=sampling
                    )
                    found.append(reply.usage.decode_seconds / TOKENS)
        finally:
            daemon.stop()
    shallow, deep = times.values()
    more = [b - a for a, b in zip(shallow, deep, strict=True)]
    error = statistics.stdev(statistics.median(random.Random(seed).choices(more, k=ROUNDS)) for seed in range(1000))
    scan = scan_seconds(model, flags)
    for depth, found in times.items():
        print(f"a token at {depth}: {statistics.median(found) * 1e3:.2f} ms")
    print(f"the difference within a round: {statistics.median(more) * 1e3:.2f} ± {error * 1e3:.2f} ms")
    print(f"the scan at {DEPTHS[1]}: {scan * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
