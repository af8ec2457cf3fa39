"""A reply beside another request's long prompt: the part of its rate that it keeps, its longest pause, and the waste.

Each round reads a new prompt alone and another beside a reply, which is also timed alone, just before and after.
The waste is the part of their time together that the two would not have needed one after the other.

Usage: time_share.py MODEL [--prompt 16384] [--rounds 3] [KMOED'S FLAGS...]
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Client, Daemon, pb

TALK = {"tokens": list(range(1, 17)), "ignore_eos": True, "sampling": {"temperature": 1}}
ALONE_TOKENS = 64


def send_prompt(client: Client, tokens: int, seed: int) -> int:
    prompt = random.Random(seed).choices(range(256), k=tokens)
    return int(client.send(generate={"tokens": prompt, "max_tokens": 1, "sampling": {"temperature": 1}}))


def prompt_seconds(client: Client, tokens: int, seed: int) -> float:
    began, request = time.monotonic(), send_prompt(client, tokens, seed)
    while not (reply := client.receive(request)).last:
        continue
    if reply.HasField("error"):
        sys.exit(reply.error.message)
    return time.monotonic() - began


class Talker:
    """A reply without an end."""

    def __init__(self, client: Client) -> None:
        self.client, self.request = client, client.send(generate=TALK)

    def times(self, count: int | None = None, until_end_of: int | None = None) -> list[float]:
        """When each of its next tokens came."""
        times: list[float] = []
        while count is None or len(times) < count:
            reply = pb.Reply.FromString(self.client.socket.recv())
            if reply.HasField("error") or (reply.last and reply.id == self.request):
                sys.exit(reply.error.message or "the reply has filled its context; raise --ctx")
            if reply.last and reply.id == until_end_of:
                break
            times += [time.monotonic()] * len(reply.generated.tokens)
        return times

    def token_seconds(self) -> float:
        times = self.times(1 + ALONE_TOKENS)
        return (times[-1] - times[0]) / (len(times) - 1)

    def stop(self) -> None:
        self.client.call(cancel={"id": self.request})
        while not self.client.receive(self.request).last:
            continue


def run_round(client: Client, tokens: int, seed: int) -> tuple[float, float, float]:
    alone = prompt_seconds(client, tokens, 2 * seed)
    talker = Talker(client)
    before, began = talker.token_seconds(), time.monotonic()
    times = talker.times(until_end_of=send_prompt(client, tokens, 2 * seed + 1))
    ended = time.monotonic()
    token = (before + talker.token_seconds()) / 2  # it grows in proportion to the reply's depth
    talker.stop()
    together, replying = ended - began, len(times) * token
    pauses = [(later, later - earlier) for earlier, later in itertools.pairwise([began, *times, ended])]
    pause = max(seconds for _, seconds in pauses)
    late_pause = max(seconds for when, seconds in pauses if when > ended - together / 10)
    print(
        f"alone: the prompt {alone:.1f} s, the reply {1 / token:.1f} tokens/s; "
        f"together: {together:.1f} s, {len(times) / together:.1f} tokens/s; "
        f"the longest pause {pause:.2f} s, and {late_pause:.2f} s in the last tenth",
        flush=True,
    )
    return replying / together, pause, 1 - (alone + replying) / together


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), options.model, "--speculation", "off", "--no-prefix-cache", *flags)
        try:
            daemon.wait_ready()
            rounds = [run_round(daemon.client, options.prompt, seed) for seed in range(options.rounds)]
        finally:
            daemon.stop()
    kept, pauses, waste = zip(*rounds, strict=True)
    print(
        f"the reply keeps {statistics.median(kept):.0%} of its rate, and pauses for at most {max(pauses):.2f} s; "
        f"the waste is {statistics.median(waste):.1%}"
    )


if __name__ == "__main__":
    main()
