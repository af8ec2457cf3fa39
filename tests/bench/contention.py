"""Decode beside busy programs on the same cores, in turns with decode on an idle machine.

Each busy program is a loop, as a compiler is to the kernel's scheduler. The cores that they took are measured, and the
aim is that decode keeps as large a share of its rate as is left of the cores.

Usage: contention.py MODEL [KMOED'S FLAGS...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Daemon

TOKENS, ROUNDS = 100, 5


def cpu_seconds(programs: list[subprocess.Popen[bytes]]) -> float:
    return sum(int(Path(f"/proc/{program.pid}/schedstat").read_text().split()[0]) for program in programs) / 1e9


def decode(daemon: Daemon, busy: int) -> tuple[float, float]:
    """Tokens a second, and the cores that the busy programs had meanwhile. Each has a session of its own."""
    programs = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(busy)]
    try:
        time.sleep(0.1)
        before, start = cpu_seconds(programs), time.monotonic()
        reply = daemon.client.generate([1], max_tokens=1 + TOKENS, ignore_eos=True, sampling={"temperature": 1})
        return TOKENS / reply.usage.decode_seconds, (cpu_seconds(programs) - before) / (time.monotonic() - start)
    finally:
        for program in programs:
            program.kill()
            program.wait()


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    rounds: dict[int, list[tuple[float, float]]] = {busy: [] for busy in sorted({1, cores // 2 or 1, cores, 2 * cores})}
    idle = []
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), sys.argv[1], "--speculation", "off", "--hot-experts", "off", *sys.argv[2:])
        try:
            daemon.wait_ready()
            for _ in range(ROUNDS):
                idle.append(decode(daemon, 0)[0])
                for busy, found in rounds.items():
                    rate, taken = decode(daemon, busy)
                    found.append((rate / idle[-1], 1 - taken / cores))
        finally:
            daemon.stop()
    print(f"idle, on {cores} cores: {statistics.median(idle):.1f} tokens a second")
    for busy, found in rounds.items():
        kept, left = (statistics.median(column) for column in zip(*found, strict=True))
        print(f"beside {busy} busy: {kept:.0%} of that rate, with {left:.0%} of the cores left")


if __name__ == "__main__":
    main()
