"""5,000 HTTP clients, most of which misbehave, against programs that have 1,024 descriptors each.

It runs twice: with 1 GiB of address space for the gateway, and with no such limit but a check that its peak of resident
memory stays under 1 GiB. A client that gets neither an answer nor a clear refusal ends it, as does a crash.

Usage: gateway_soak.py [CLIENTS]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from gateway import Gateway
from harness import DEMO_MODEL, ONE_CORE, Daemon, wait_until
from http_crowd import CONTEXT, DESCRIPTORS, KEYS, HttpCrowd

CAP_MIB, IDLE_MIB = 1024, 64


def soak(daemon: Daemon, clients: int, *limits: str) -> None:
    keys = daemon.folder / "keys"
    keys.write_text("\n".join(KEYS))
    with Gateway(daemon.endpoint, "--api-key-file", keys, prefix=(*DESCRIPTORS, *limits)) as gateway:
        outcomes = HttpCrowd(gateway, 4 << 20).run(clients, 5)
        for (act, status), count in sorted(outcomes.items(), key=str):
            print(f"  {act}: {count} x {status}")
        wait_until(lambda: gateway.mib("VmRSS") < IDLE_MIB)
        print(
            f"{' '.join(limits) or 'no limit on address space'}: at most {gateway.mib('VmHWM')} MiB resident and "
            f"{gateway.mib('VmPeak')} MiB mapped; {gateway.mib('VmRSS')} MiB resident at the end",
            flush=True,
        )
        assert gateway.ask("/health").status == 200
        assert gateway.mib("VmHWM") < CAP_MIB


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), DEMO_MODEL, *ONE_CORE, "--ctx", CONTEXT, prefix=DESCRIPTORS)
        try:
            daemon.wait_ready()
            for limits in (f"--as={CAP_MIB << 20}",), ():
                soak(daemon, int(sys.argv[1]) if sys.argv[1:] else 5000, *limits)
        finally:
            if daemon.stop():
                sys.exit(daemon.log)


if __name__ == "__main__":
    main()
