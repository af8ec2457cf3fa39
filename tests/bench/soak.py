"""The daemon's memory, minute by minute, among 64 clients of which most misbehave. A wrong reply ends it.

Usage: soak.py [MINUTES]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from crowd import CONTEXT, Crowd
from harness import DEMO_MODEL, SAME_IN_ANY_BATCH, Daemon, wait_until


def soak(daemon: Daemon, minutes: int) -> None:
    daemon.wait_ready()
    crowd = Crowd(daemon)
    for minute in range(1, minutes + 1):
        done = crowd.run(64, 60)
        wait_until(lambda: not (queue := daemon.client.status().queue).running + queue.waiting)
        status = daemon.client.status()
        descriptors = len(list(Path(f"/proc/{status.pid}/fd").iterdir()))
        print(
            f"{minute}: {status.resident_bytes / 2**20:.1f} MiB, {descriptors} descriptors, "
            f"{status.cache.used_tokens} tokens held, {status.queue.preemptions} preemptions; {dict(done)}",
            flush=True,
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--gpus", 0, "--threads", 1, "--ctx", CONTEXT, "--cache-tokens", 2048)
        daemon = Daemon(Path(folder), DEMO_MODEL, *flags, *SAME_IN_ANY_BATCH)
        try:
            soak(daemon, int(sys.argv[1]) if sys.argv[1:] else 10)
        finally:
            if daemon.stop():
                sys.exit(daemon.log)


if __name__ == "__main__":
    main()
