"""What batching, drafts and kept weights gain, each as a ratio taken in turns.

Usage: service.py batching|drafts|restart MODEL [KMOED'S FLAGS...]
"""

import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from fd_store import FdStore
from harness import ROOT, Daemon, ids_of

ROUNDS = 9
Start = Callable[..., Daemon]


def show_batching(start: Start, model: Path, _: Path) -> None:
    daemon, ratios = start(model, "--speculation", "off"), []
    for _round in range(3):
        lines = daemon.kmoe("bench", "--prompt", 16, "--clients", "1,8", "--json", check=True).stdout.splitlines()
        one, eight = (json.loads(line)["decode_rate"] for line in lines)
        ratios.append(eight / one)
        print(f"one client {one:.1f} tokens/s, eight {eight:.1f}", flush=True)
    print(f"eight over one: {statistics.median(ratios):.2f}")


def compare_drafts(name: str, plain: Daemon, drafting: Daemon, text: str, **sampling: float) -> None:
    prompt = json.loads(plain.kmoe("tokenize", input=text, check=True).stdout)
    ratios, rates, drafted, accepted = [], [], 0, 0
    for seed in range(ROUNDS):
        fields = {"max_tokens": 128, "ignore_eos": True, "sampling": sampling | {"seed": seed}}
        order = (plain, drafting) if seed % 2 else (drafting, plain)
        replies = {daemon: daemon.client.generate(prompt, **fields) for daemon in order}
        if ids_of(replies[plain]) != ids_of(replies[drafting]):
            sys.exit("the replies differ")
        before, after = replies[plain].usage, replies[drafting].usage
        ratios.append(before.decode_seconds / after.decode_seconds)
        rates.append(127 / before.decode_seconds)
        drafted, accepted = drafted + after.drafted_tokens, accepted + after.accepted_tokens
    print(
        f"{name}: {statistics.median(ratios):.3f} times {statistics.median(rates):.1f} tokens/s "
        f"({min(ratios):.2f} to {max(ratios):.2f}); {accepted} of {drafted} drafts accepted",
        flush=True,
    )


def show_drafts(start: Start, model: Path, _: Path) -> None:
    compare = functools.partial(compare_drafts, plain=start(model, "--speculation", "off"), drafting=start(model))
    passage = (ROOT / "LICENSE").read_text().split("Grant of Patent License.")[1].split("4. Redistribution")[0]
    passage = " ".join(passage.split())
    compare("repeating the prompt", text=f"Copy the text exactly.\n\nText: {passage}\n\nCopy: {passage[:30]}")
    compare("new text at temperature 1", text="It is a truth universally acknowledged, that", temperature=1)
    compare("noise at temperature 5", text=passage, temperature=5, top_k=40)


def show_restart(start: Start, model: Path, folder: Path) -> None:
    fd_store, answers = FdStore(folder / "notify", start), set()
    killed = time.monotonic()
    for _round in range(4):
        daemon = fd_store.start(model)
        ready = time.monotonic()
        daemon.client.generate_ids([1], 1)
        first = time.monotonic()
        answers.add(daemon.client.logits(list(range(100, 116))).tobytes())
        kind = "adopted" if daemon.client.status().load.adopted else "loaded"
        print(f"{kind}: ready after {ready - killed:.2f} s, a first token after {first - killed:.2f} s", flush=True)
        killed = time.monotonic()
        daemon.process.kill()
        daemon.process.wait()
    fd_store.close()
    print(f"different answers: {len(answers)}")


def main() -> None:
    shows = {"batching": show_batching, "drafts": show_drafts, "restart": show_restart}
    with tempfile.TemporaryDirectory() as top, contextlib.ExitStack() as stack:

        def start(model: Path, *flags: str, **keywords: object) -> Daemon:
            flags += ("--ctx", "1024", "--cache-tokens", "2048", "--hot-experts", "off", *sys.argv[3:])
            daemon = Daemon(Path(tempfile.mkdtemp(dir=top)), model, *flags, **keywords)
            stack.callback(daemon.stop)
            daemon.wait_ready()
            return daemon

        shows[sys.argv[1]](start, Path(sys.argv[2]), Path(top))


if __name__ == "__main__":
    main()
