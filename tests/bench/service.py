"""What batching, drafts and kept weights gain, each as a ratio taken in turns.

`failing` is what useless drafts cost: those of n-grams, of a random EAGLE-3, DSpark and small model that it makes, or
of a --draft-model among the flags.

Usage: service.py batching|drafts|failing|restart MODEL [KMOED'S FLAGS...]
"""

import contextlib
import functools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from block_drafters import random_dspark
from drafters import Eagle
from fd_store import FdStore
from harness import ROOT, Daemon, ids_of
from model_files import write_folder, write_gguf
from model_shapes import write_model
from plans import make_plan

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


def useless_drafters(model: Path, vocabulary: int, folder: Path) -> dict[str, tuple[str, ...]]:
    """Their flags. DSpark is in BF16. The others are in Q8_0, with a quarter of the vocabulary or of the layers."""
    settings = make_plan(model)["settings"]
    hidden, layers, heads = settings["hidden"], settings["layers"], settings["hidden"] // 64
    target = {"hidden_size": hidden, "vocab_size": vocabulary}
    sizes = {"hidden": hidden, "heads": heads, "kv_heads": heads // 2, "head_dim": 64, "width": 3 * hidden}
    eagle = Eagle(SimpleNamespace(config=target), (2, layers // 2, layers - 3), head_rows=vocabulary // 4, **sizes)
    small = eagle.config() | {"hidden_size": hidden // 2, "num_hidden_layers": layers // 4, "tie_word_embeddings": True}
    return {
        "n-grams": (),
        "EAGLE-3": ("--draft-model", str(write_gguf(folder / "eagle.gguf", *eagle.gguf("Q8_0")))),
        "DSpark": ("--draft-model", str(write_folder(folder / "dspark", *random_dspark(hidden, vocabulary, layers)))),
        "a small model": ("--draft-model", str(write_model(folder / "small.gguf", small, "Q8_0"))),
    }


def show_failing(start: Start, model: Path, folder: Path) -> None:
    """All of the time counts, prefill and the drafter's first trial included. Prompts and replies are noise."""
    plain = start(model, "--speculation", "off")
    vocabulary = plain.client.status().model.vocabulary
    kinds = {"that drafter": ()} if "--draft-model" in sys.argv else useless_drafters(model, vocabulary, folder)
    daemons = {"off": plain} | {name: start(model, *flags) for name, flags in kinds.items()}
    for daemon in daemons.values():  # the first pass has page faults, with or without a drafter
        daemon.client.logits(list(range(48)), last_only=True)
    usages: dict[str, list[Any]] = {name: [] for name in daemons}
    for seed in range(3 * ROUNDS):
        rng, replies = random.Random(seed), set()
        prompt = rng.choices(range(vocabulary), k=16)
        for name in rng.sample(list(daemons), len(daemons)):
            sampling = {"temperature": 5, "seed": seed}
            reply = daemons[name].client.generate(prompt, max_tokens=32, ignore_eos=True, sampling=sampling)
            usages[name].append(reply.usage)
            replies.add(tuple(ids_of(reply)))
        if len(replies) > 1:
            sys.exit("the replies differ")
    seconds = {name: [u.prefill_seconds + u.decode_seconds for u in own] for name, own in usages.items()}
    usual = statistics.mean(seconds["off"])
    for name in kinds:
        costs = [100 * (own - off) / usual for own, off in zip(seconds[name], seconds["off"], strict=True)]
        error = statistics.stdev(costs) / len(costs) ** 0.5
        drafted, accepted = sum(u.drafted_tokens for u in usages[name]), sum(u.accepted_tokens for u in usages[name])
        print(
            f"{name}: {statistics.mean(costs):+.1f}%, with a standard error of {error:.1f}; "
            f"{accepted} of {drafted} drafts accepted"
        )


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
    shows = {"batching": show_batching, "drafts": show_drafts, "failing": show_failing, "restart": show_restart}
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
