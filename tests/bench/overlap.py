"""Prints what the emulator's clock says of prefill on published models' shapes. The figures are a model's.

Run "make build/emulated/tests/clocked" first. tests/emulator/README.md describes the clock.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))
from clocked import LAYERS, busy_shares, dry_run, write_shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to kmoed.")
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=["qwen3-235b", "gpt-oss-120b", "deepseek-v3"])
    parser.add_argument("--layers", type=int, help="so many of each model's (default: all)")
    parser.add_argument("--host", choices=["desktop", "server"], help="default: the server for deepseek-v3 alone")
    parser.add_argument("--lanes", nargs="+", default=["16", "16,16", "16,4"], help="each machine's links")
    parser.add_argument("--memory", default="24G", help="of each GPU")
    parser.add_argument("--context", type=int, default=40960)
    parser.add_argument("--turns", default="32000+1,100+1,1000+1,4000+1", help="as for tests/bench/clocked.c")
    parser.add_argument("--locality", type=float, default=0, help="LRU's hit rate with an eighth of the experts")
    parser.add_argument("--hot-experts", default="learn", help="as for kmoed")
    options, flags = parser.parse_known_args()
    settings = {"memory": options.memory, "context": options.context, "locality": options.locality}
    settings["hot_experts"] = options.hot_experts
    print("Modelled, not measured.")
    for name in options.models:
        host = options.host or ("server" if name == "deepseek-v3" else "desktop")
        layers = options.layers or LAYERS[name]
        for lanes in options.lanes:
            with tempfile.TemporaryDirectory() as folder:
                model = write_shape(Path(folder), name, layers)
                report = dry_run(model, options.turns, *flags, lanes=lanes.split(","), host=host, **settings)
            print(f"{name}, {layers} layers, {host}, {options.memory} GPUs on {lanes} lanes")
            for turn, span in zip(options.turns.split(","), report["spans"], strict=True):
                tokens = sum(map(int, turn.split("/")[0].split("+"))) - 1
                busy = "  ".join(f"{part} {share:4.0%}" for part, share in busy_shares(span).items())
                print(
                    f"{turn:>12} {span['seconds']:8.3f} s {tokens / span['seconds']:7.0f} tokens/s  {busy}  "
                    f"{span['experts_copied']} experts streamed, at most {span['most_copies_of_an_expert']} times; "
                    f"{span['cache_uploads']} cached",
                    flush=True,
                )
            if report["unpriced_kernels"]:
                print(f"    kernels with no price: {report['unpriced_kernels']}")


if __name__ == "__main__":
    main()
