"""Times whole models with all, some and none of their weights on a GPU, and the CPU with more and more threads.

The models have published shapes and random weights, and are cut to about 5 GB unless --only names a whole one.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SHAPES = Path(__file__).resolve().parents[1] / "e2e/support/model_shapes.py"
MODELS = {
    "qwen3-30b-12-layers": ["qwen3-30b", "--layers", "12"],
    "deepseek-v3-3-layers": ["deepseek-v3", "--layers", "3", "--dense-layers", "1", "--experts", "64"],
    "qwen3-30b": ["qwen3-30b"],
}
HOST_EXPERTS = "- match: {name: 'mlp\\.experts$'}\n  replace: {kwargs: {generate_device: cpu, prefill_device: %s}}\n"
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS, TRIES = 512, 4096, 128, 2


@dataclass
class Bench:
    programs: Path
    folder: Path
    model: Path

    def kmoe(self, *arguments: str) -> str:
        command = [str(self.programs / "kmoe"), "--connect", f"ipc://{self.folder}/socket", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    def rates(self, prompt: int, count: int) -> tuple[float, float]:
        """The best prefill and decode of a few tries, in tokens a second."""
        replies = []
        for _ in range(TRIES):
            tokens = ",".join(str(random.randrange(100_000)) for _ in range(prompt))
            flags = ["--max-tokens", str(count + 1), "--temperature", "1", "--top-k", "40", "--ignore-eos", "--json"]
            replies.append(json.loads(self.kmoe("generate", "--tokens", tokens, *flags)))
        return prompt / min(r["prefill_seconds"] for r in replies), count / min(r["decode_seconds"] for r in replies)

    def measure(self, name: str, *flags: str, long: bool = True) -> None:
        command = [str(self.programs / "kmoed"), "--model", str(self.model), "--listen", f"ipc://{self.folder}/socket"]
        command += ["--ctx", str(2 * LONG_PROMPT), "--hot-experts", "off", *flags]
        with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as daemon:
            try:
                self.kmoe("wait")
                figures = self.rates(SHORT_PROMPT, NEW_TOKENS) + (self.rates(LONG_PROMPT, NEW_TOKENS) if long else ())
            except subprocess.CalledProcessError:
                log.seek(0)
                sys.exit(f"{name} failed:\n{log.read()}")
            finally:
                daemon.terminate()
        print(f"{name:<38}" + "".join(f"{figure:>14.1f}" for figure in figures), flush=True)

    def host_experts(self, prefill_device: str) -> list[str]:
        rules = self.folder / "rules.yaml"
        rules.write_text(HOST_EXPERTS % prefill_device)
        return ["--gpus", "1", "--rules", str(rules)]

    def placements(self) -> None:
        self.measure("GPU, as much as fits", "--gpus", "1")
        self.measure("  without graphs", "--gpus", "1", "--no-graphs", long=False)
        self.measure("Experts in RAM", *self.host_experts("cuda"))
        self.measure("  without streaming", *self.host_experts("cpu"))
        self.measure("  with 3 deferred", *self.host_experts("cuda"), "--deferred-experts", "3", long=False)
        self.measure("CPU", "--gpus", "0", long=False)

    def threads(self) -> None:
        cores = len(os.sched_getaffinity(0))
        for count in sorted({max(1, cores >> shift) for shift in range(4)}):
            self.measure(f"CPU, {count} threads", "--gpus", "0", "--threads", str(count), long=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where kmoed and kmoe are")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where the models are kept")
    parser.add_argument("--only", choices=MODELS, help="time one model")
    parser.add_argument("--threads", action="store_true", help="time numbers of threads, not placements")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    for shape in [options.only] if options.only else [name for name in MODELS if name.endswith("-layers")]:
        model = options.models / f"{shape}.gguf"
        if not model.exists():
            partial = model.with_suffix(".partial")
            subprocess.run([sys.executable, "-B", str(SHAPES), *MODELS[shape], str(partial)], check=True)
            partial.rename(model)
        headings = [f"{phase} {prompt}" for prompt in (SHORT_PROMPT, LONG_PROMPT) for phase in ("prefill", "decode")]
        print(f"\n{shape + ', tokens a second':<38}" + "".join(f"{heading:>14}" for heading in headings))
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(options.bin, Path(folder), model)
            (bench.threads if options.threads else bench.placements)()


if __name__ == "__main__":
    main()
