"""Times whole models: with all, some and none of their weights on a GPU, at several depths, or on more threads.

The models have published shapes and random weights, and are cut to about 5 GB unless --only names a whole one.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
SHAPES = TESTS / "e2e/support/model_shapes.py"
MODELS = {
    "qwen3-30b-12-layers": ["qwen3-30b", "--layers", "12"],
    "deepseek-v3-3-layers": ["deepseek-v3", "--layers", "3", "--dense-layers", "1", "--experts", "64"],
    "qwen3.5-35b-8-layers": ["qwen3.5-35b", "--layers", "8"],
    "qwen3-30b": ["qwen3-30b"],
}
HOST_EXPERTS = "- match: {name: 'mlp\\.experts$'}\n  replace: {kwargs: {generate_device: cpu, prefill_device: %s}}\n"


@dataclass
class Sizes:
    short_prompt: int = 512
    long_prompt: int = 4096
    new_tokens: int = 128
    depths: tuple[int, ...] = (0, 16384, 65536)
    tries: int = 2
    vocabulary: int = 100_000


SMALL = Sizes(short_prompt=4, long_prompt=10, new_tokens=1, depths=(0, 64), tries=1, vocabulary=60)
SMALL_MODELS = [TESTS / "fixtures/models/qwen3-moe", TESTS / "fixtures/families/qwen3.5-moe"]


def print_row(name: str, cells: Sequence[str | float]) -> None:
    texts = [cell if isinstance(cell, str) else f"{cell:.1f}" for cell in cells]
    print(f"{name:<42}" + "".join(f"{text:>15}" for text in texts), flush=True)


@dataclass
class Bench:
    programs: Path
    folder: Path
    model: Path
    sizes: Sizes

    def kmoe(self, *arguments: str) -> str:
        command = [str(self.programs / "kmoe"), "--connect", f"ipc://{self.folder}/socket", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    @contextmanager
    def daemon(self, name: str, context: int, *flags: str) -> Iterator[None]:
        """The host's rates are measured at the first start, and kept beside the counts."""
        command = [str(self.programs / "kmoed"), "--model", str(self.model), "--listen", f"ipc://{self.folder}/socket"]
        command += ["--ctx", str(context), "--hot-experts", "frozen", "--expert-counts", f"{self.folder}/counts"]
        with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*command, *flags], stderr=log) as daemon:
            try:
                self.kmoe("wait")
                yield
            except subprocess.CalledProcessError:
                log.seek(0)
                sys.exit(f"{name} failed:\n{log.read()}")
            finally:
                daemon.terminate()

    def noise(self, count: int) -> list[int]:
        return [random.randrange(self.sizes.vocabulary) for _ in range(count)]

    def generate(self, prompt: list[int], count: int) -> dict[str, float]:
        """`count` tokens are decoded, after the one that the prompt gives."""
        tokens = self.folder / "tokens"
        tokens.write_text(",".join(map(str, prompt)))
        flags = ["--max-tokens", str(count + 1), "--temperature", "1", "--top-k", "40", "--ignore-eos", "--json"]
        reply: dict[str, float] = json.loads(self.kmoe("generate", "--tokens", f"@{tokens}", *flags))
        return reply

    def prefill_rate(self, prompt: list[int], cached: int = 0) -> float:
        reply = self.generate(prompt, 0)
        if reply["cached_tokens"] < cached:
            sys.exit(f"the prefix cache held {reply['cached_tokens']} tokens of a depth of {cached}")
        return (len(prompt) - reply["cached_tokens"]) / reply["prefill_seconds"]

    def rates(self, prompt: int) -> list[float]:
        """The best prefill and decode of a few tries, in tokens a second."""
        count = self.sizes.new_tokens
        replies = [self.generate(self.noise(prompt), count) for _ in range(self.sizes.tries)]
        return [prompt / min(r["prefill_seconds"] for r in replies), count / min(r["decode_seconds"] for r in replies)]

    def measure(self, name: str, *flags: str, long: bool = True) -> None:
        with self.daemon(name, 2 * self.sizes.long_prompt, *flags):
            print_row(name, self.rates(self.sizes.short_prompt) + (self.rates(self.sizes.long_prompt) if long else []))

    def measure_depths(self, name: str, *flags: str) -> None:
        """For each depth: a cold prompt of that length, and then a short and a long turn at that depth."""
        sizes = self.sizes
        with self.daemon(name, sizes.depths[-1] + 2 * sizes.long_prompt, *flags):
            self.generate(self.noise(sizes.short_prompt), 0)
            for depth in sizes.depths:
                past = self.noise(depth)
                cold = self.prefill_rate(past + self.noise(1)) if depth else "-"
                turns = [
                    max(self.prefill_rate(past + self.noise(new), depth) for _ in range(sizes.tries))
                    for new in (sizes.short_prompt, sizes.long_prompt)
                ]
                print_row(f"{name}, depth {depth}", [cold, *turns])

    def host_experts(self, prefill_device: str) -> list[str]:
        rules = self.folder / "rules.yaml"
        rules.write_text(HOST_EXPERTS % prefill_device)
        return ["--gpus", "1", "--rules", str(rules)]

    def print_headings(self) -> None:
        prompts = self.sizes.short_prompt, self.sizes.long_prompt
        print_row("", [f"{phase} {prompt}" for prompt in prompts for phase in ("prefill", "decode")])

    def prompts(self) -> None:
        print_row("", ["cold prompt", f"turn of {self.sizes.short_prompt}", f"turn of {self.sizes.long_prompt}"])
        self.measure_depths("GPU, as much as fits", "--gpus", "1")
        self.measure_depths("Experts in RAM", *self.host_experts("cuda"))

    def placements(self) -> None:
        self.print_headings()
        self.measure("GPU, as much as fits", "--gpus", "1")
        self.measure("  without graphs", "--gpus", "1", "--no-graphs", long=False)
        self.measure("Experts in RAM", *self.host_experts("cuda"))
        self.measure("  without streaming", *self.host_experts("cpu"))
        self.measure("  with 3 deferred", *self.host_experts("cuda"), "--deferred-experts", "3", long=False)
        self.measure("CPU", "--gpus", "0", long=False)

    def threads(self) -> None:
        self.print_headings()
        cores = len(os.sched_getaffinity(0))
        for count in sorted({max(1, cores >> shift) for shift in range(4)}):
            self.measure(f"CPU, {count} threads", "--gpus", "0", "--threads", str(count), long=False)


def written_model(folder: Path, shape: str) -> Path:
    model = folder / f"{shape}.gguf"
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = model.with_suffix(".partial")
        subprocess.run([sys.executable, "-B", str(SHAPES), *MODELS[shape], str(partial)], check=True)
        partial.rename(model)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where kmoed and kmoe are")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where the models are kept")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--only", choices=MODELS, help="time one model")
    model.add_argument("--small", action="store_true", help="take fixtures and a few tokens, for the emulator")
    table = parser.add_mutually_exclusive_group()
    table.add_argument("--threads", action="store_true", help="time numbers of threads, not placements")
    table.add_argument("--prompts", action="store_true", help="time prompts at depths of 0, 16K and 64K tokens")
    options = parser.parse_args()
    shapes = [options.only] if options.only else [name for name in MODELS if name.endswith("-layers")]
    for path in SMALL_MODELS if options.small else (written_model(options.models, shape) for shape in shapes):
        print(f"\n{path.name.removesuffix('.gguf')}, tokens a second")
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(options.bin, Path(folder), path, SMALL if options.small else Sizes())
            (bench.threads if options.threads else bench.prompts if options.prompts else bench.placements)()


if __name__ == "__main__":
    main()
