"""What a drafter that is never right costs with a GPU, by the emulator's clock. The times are a model's.

Run `make build/emulated/tests/clocked` first. Each line has how much longer each turn takes than with no drafter,
or than with none on a GPU that lacks the VRAM of the drafter's weights."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))
from clocked import LAYERS, write_shape
from useless_drafters import KINDS, turn_seconds, write_useless_drafter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=["gpt-oss-120b", "qwen3-235b"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--layers", type=int, help="in place of the model's own")
    parser.add_argument("--memory", default="24G", help="the GPU's")
    parser.add_argument("--turns", default="8000+200,8000+200", help="as for clocked")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            model = write_shape(Path(folder), name, options.layers or LAYERS[name])
            plain = turn_seconds(model, options.turns, memory=options.memory)
            for kind in options.kinds:
                drafter = write_useless_drafter(Path(folder) / f"{name}-{kind}", model, kind)
                seconds = turn_seconds(model, options.turns, drafter, memory=options.memory)
                mib = sum(path.stat().st_size for path in drafter.iterdir()) >> 20
                crowded = turn_seconds(model, options.turns, memory=options.memory, used_mib=mib)
                for baseline, label in (plain, "no drafter"), (crowded, f"none, and {mib} MiB less"):
                    costs = "".join(f"{own / other - 1:+8.1%}" for own, other in zip(seconds, baseline, strict=True))
                    print(f"{name:14}{kind:8}{label:26}{costs}", flush=True)


if __name__ == "__main__":
    main()
