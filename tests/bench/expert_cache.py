"""Prints what the emulator's clock says of decode with the expert cache, and with frozen experts. The figures are a
model's, on made-up routing. Run "make build/emulated/tests/clocked" first."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))
from clocked import LAYERS, dry_run, write_shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to kmoed.")
    parser.add_argument("--model", choices=LAYERS, default="flash-next")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--vram", default="4250M", help="the default caches nearly an eighth of the experts")
    parser.add_argument("--host", choices=["desktop", "server"], default="desktop")
    parser.add_argument("--turns", default="1+100,1+400", help="as for tests/bench/clocked.c")
    parser.add_argument("--locality", type=float, default=0.67, help="LRU's hit rate with an eighth of the experts")
    parser.add_argument("--cpu-share", type=float, default=1, help="of RAM's bandwidth, that the CPU reads alone")
    options, flags = parser.parse_known_args()
    flags = ["--vram", options.vram, "--chunk", "1024", *flags]
    settings = {"context": 8192, "host": options.host, "locality": options.locality, "cpu_share": options.cpu_share}
    print("Modelled, not measured.")
    with tempfile.TemporaryDirectory() as folder:
        model = write_shape(Path(folder), options.model, options.layers)
        for mode in ("frozen", "learn"):
            report = dry_run(model, options.turns, *flags, hot_experts=mode, **settings)
            for turn, span in zip(options.turns.split(","), report["spans"], strict=True):
                uses, tokens = max(span["hits"] + span["misses"], 1), int(turn.split("/")[0].split("+")[1])
                print(
                    f"{mode:6} {turn:>9}: first token {span['first_token']:.3f} s, "
                    f"then {(tokens - 1) / max(span['seconds'] - span['first_token'], 1e-9):4.0f} tokens/s; "
                    f"{span['cached']} cached, {span['kept']} from the prompt; "
                    f"of the uses, {span['hits'] / uses:.1%} hit, {span['fetched'] / uses:.1%} crossed the link, "
                    f"and uploads are {span['cache_uploads'] / uses:.1%}",
                    flush=True,
                )
    print(f"LRU with an eighth of the experts hits {report['lru_hits']:.1%} of this routing.")


if __name__ == "__main__":
    main()
