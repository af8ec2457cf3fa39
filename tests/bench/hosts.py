"""What crosses between hosts for a token, in network namespaces; and a model of many hosts, which measures nothing.

Usage: hosts.py measure MODEL, as root; or hosts.py model. Each prints a table.
"""

import os
import random
import signal
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import ONE_CORE, Daemon
from namespaces import Network

PROMPT, TOKENS = 256, 64


def counters(daemon: Daemon, network: Network) -> list[float]:
    hosts = daemon.client.status().hosts
    names = "exchanges", "sent_bytes", "received_bytes"
    wire = sum(network.wire_bytes(host.rank) for host in hosts)
    return [*(sum(getattr(host, name) for host in hosts) for name in names), wire]


def measure(model: str, network: Network, ranks: int, folder: Path) -> None:
    flags = (*ONE_CORE, "--ctx", 512, "--speculation", "off", "--hot-experts", "off")
    daemon = Daemon(folder, model, *flags, prefix=network.mpirun(ranks))
    daemon.wait_ready()
    prompt, marks = random.Random(0).choices(range(1000), k=PROMPT), [counters(daemon, network)]
    daemon.client.generate(prompt[:1], max_tokens=TOKENS, ignore_eos=True, sampling={"temperature": 1, "seed": 1})
    marks.append(counters(daemon, network))
    daemon.client.call(score={"tokens": [*prompt, 1], "first": 1})
    marks.append(counters(daemon, network))
    layers = daemon.client.status().model.layers
    for phase, tokens, before, after in zip(("Decode", "Prefill"), (TOKENS, PROMPT), marks, marks[1:], strict=False):
        exchanges, *sizes = ((b - a) / tokens / layers for a, b in zip(before, after, strict=True))
        print(f"| {ranks} | {phase} | {exchanges:.3g} |", " | ".join(f"{size:,.0f}" for size in sizes), "|")
    os.kill(network.daemon(0), signal.SIGTERM)
    daemon.wait()


@dataclass
class Shape:
    name: str
    layers: int  # with experts
    experts: int
    dense_bytes: float  # that a token reads on the GPU


SHAPES = Shape("DeepSeek-V3", 58, 256, 10.3e9), Shape("Kimi K2", 60, 384, 7.3e9)
TOP_K, EXPERT_WEIGHTS, BYTES_A_WEIGHT, CHUNK = 8, 3 * 7168 * 2048, 0.6, 2048
WIRE_BYTES = 28_736 * 1.06  # a row either way, in frames of 1,500 bytes
MEMORY_RATE, OPERATIONS, GPU_RATE, GPU_PREFILL_RATE, LATENCY = 200e9, 8e12, 700e9, 2000, 30e-6
HOSTS, LINKS, MIN_GAIN = (1, 2, 3, 4, 6, 8, 12, 16), (10, 25, 100), 1.03


def layer_seconds(own: float, shares: list[tuple[float, float]], rate: float) -> float:
    """Each share is its rows and its seconds. Rank 0's link takes the requests in turn, and likewise the answers."""
    sent, answers = 0.0, []
    for rows, seconds in shares:
        sent += (wire := rows * WIRE_BYTES / rate)
        answers.append((sent + seconds + 2 * LATENCY, wire))
    done = 0.0
    for ready, wire in sorted(answers):
        done = max(done, ready) + wire
    return max(own, done)


def rates(shape: Shape, hosts: int, gigabits: int) -> tuple[float, float]:
    """Decode and prefill. Experts are chosen at random, and held in equal shares."""
    chance, rate = random.Random(0), gigabits * 1e9 / 8
    reading, matmul = EXPERT_WEIGHTS * BYTES_A_WEIGHT / MEMORY_RATE, 2 * EXPERT_WEIGHTS / OPERATIONS
    layers, reached = [], []
    for _ in range(4000):
        holders = [expert % hosts for expert in chance.sample(range(shape.experts), TOP_K)]
        shares = [(1.0, holders.count(rank) * reading) for rank in sorted(set(holders) - {0})]
        layers.append(layer_seconds(holders.count(0) * reading, shares, rate))
        reached.append(len(set(holders)) / hosts)
    work = max(CHUNK * TOP_K * matmul, shape.experts * reading) / hosts
    chunk = shape.layers * layer_seconds(work, [(CHUNK * statistics.mean(reached), work)] * (hosts - 1), rate)
    return 1 / (shape.dense_bytes / GPU_RATE + shape.layers * statistics.mean(layers)), 1 / (
        1 / GPU_PREFILL_RATE + chunk / CHUNK
    )


def print_model() -> None:
    for phase, name in enumerate(("Decode", "Prefill")):
        print(f"\n| {name} | Gbit/s |", " | ".join(map(str, HOSTS)), "| Last host that pays |")
        print("|---" * (len(HOSTS) + 3) + "|")
        for shape in SHAPES:
            for gigabits in LINKS:
                found = {hosts: rates(shape, hosts, gigabits)[phase] for hosts in range(1, 18)}
                last = next((n for n in range(1, 17) if found[n + 1] < found[n] * MIN_GAIN), 16)
                cells = " | ".join(f"{found[hosts]:.{1 - phase}f}" for hosts in HOSTS)
                print(f"| {shape.name} | {gigabits} | {cells} | {last} |")


def main() -> None:
    if sys.argv[1] == "model":
        print_model()
        return
    with tempfile.TemporaryDirectory() as folder:
        network = Network(folder, 4)
        try:
            for ranks in 2, 3, 4:
                measure(sys.argv[2], network, ranks, Path(tempfile.mkdtemp(dir=folder)))
        finally:
            network.close()


if __name__ == "__main__":
    main()
