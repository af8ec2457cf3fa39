"""What decode and prefill cost deep in a context, with sparse attention: at some depths, beside the indexer's scan.

Usage: depth.py MODEL [--depths 2048,16384] [--rounds N] [KMOED'S FLAGS...]
"""

import argparse
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Daemon, run

# The memory's rate drifts by more than the scan takes, so turns are short and many.
TOKENS, ROUNDS = 3, 201
PREFILL_TOKENS, PREFILL_ROUNDS, PAGE = 512, 5, 64


def scan_seconds(model: str, flags: list[str], depth: int) -> float:
    """Of one decoded token."""
    report = run("kmoed", "--model", model, *flags, "--profile", "--profile-tokens", depth, timeout=None, check=True)
    print(report.stdout)
    return float(re.findall(r"indexer +([\d.]+)", report.stdout)[-1]) / 1e3


def decode_seconds(daemon: Daemon, prompt: list[int], seed: int) -> float:
    """For each token."""
    sampling = {"temperature": 1, "seed": seed}
    reply = daemon.client.generate(prompt, max_tokens=1 + TOKENS, ignore_eos=True, sampling=sampling)
    return float(reply.usage.decode_seconds / TOKENS)


def prefill_seconds(daemon: Daemon, prefix: list[int]) -> float:
    """For each new token after a cached prefix. The first turn ends there, for a recurrent model's checkpoint."""
    times = []
    daemon.client.generate(prefix + [0] * (PAGE // 2), max_tokens=1)
    for seed in range(PREFILL_ROUNDS):
        prompt = prefix + random.Random(1 + seed).choices(range(256), k=PREFILL_TOKENS)
        usage = daemon.client.generate(prompt, max_tokens=1).usage
        if usage.cached_tokens < len(prefix) - PAGE:
            sys.exit(f"only {usage.cached_tokens} of {len(prefix)} tokens stayed cached; raise --states")
        times.append(usage.prefill_seconds / (len(prompt) - usage.cached_tokens))
    return float(statistics.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--depths", default="2048,16384", type=lambda text: sorted(map(int, text.split(","))))
    parser.add_argument("--rounds", default=ROUNDS, type=int)
    options, given = parser.parse_known_args()
    depths = options.depths
    flags = ["--ctx", str(depths[-1] + PREFILL_TOKENS + 2 * PAGE), "--speculation", "off", *given]
    prompt = random.Random(0).choices(range(256), k=depths[-1] + 1)
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), options.model, "--states", 8 + 4 * len(depths), *flags, "--hot-experts", "off")
        try:
            daemon.wait_ready()
            prefill = [prefill_seconds(daemon, prompt[:depth]) for depth in depths]
            rounds = [
                [decode_seconds(daemon, prompt[: depth + 1], seed) for depth in depths]
                for seed in range(options.rounds)
            ]
        finally:
            daemon.stop()
    more = [times[-1] - times[0] for times in rounds]
    error = statistics.stdev(statistics.median(random.Random(seed).choices(more, k=len(more))) for seed in range(1000))
    scan = scan_seconds(options.model, flags, depths[-1])
    for depth, seconds, times in zip(depths, prefill, zip(*rounds, strict=True), strict=True):
        print(
            f"a token at {depth}: {statistics.median(times) * 1e3:.2f} ms in decode, {seconds * 1e3:.3f} ms in prefill"
        )
    print(f"decode's difference within a round: {statistics.median(more) * 1e3:.2f} ± {error * 1e3:.2f} ms")
    print(f"the scan at {depths[-1]}: {scan * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
