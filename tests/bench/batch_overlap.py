"""What two groups gain in decode on published shapes, by the emulator's clock. The times are a model's.

Run `make build/emulated/tests/clocked` first. Each line has tokens a second with `--batch-overlap off`, and the
speedups of `auto` and `on`."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))
from clocked import LAYERS, branch_rates, write_shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--hosts", nargs="+", choices=["desktop", "server"], default=["desktop", "server"])
    parser.add_argument("--replies", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 16384, 65536])
    parser.add_argument("--layers", type=int, help="in place of the model's own")
    parser.add_argument("--memory", default="24G", help="the GPU's")
    parser.add_argument("--locality", default=0.67, help="as KMOE_EMULATE_LOCALITY")
    parser.add_argument("--hot-experts", default="learn")
    parser.add_argument("--cpu-share", default=1, help="as KMOE_EMULATE_CPU_SHARE")
    parser.add_argument("--steps", type=int, default=20, help="tokens in each reply")
    options = parser.parse_args()
    print(f"{'model':14}{'host':9}{'depth':>6}{'replies':>9}{'off':>9}{'auto':>7}{'on':>7}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            model = write_shape(Path(folder), name, options.layers or LAYERS[name])
            for host in options.hosts:
                names = ("memory", "locality", "hot_experts", "cpu_share", "steps")
                settings = {"host": host, "warm_up": 100} | {key: getattr(options, key) for key in names}
                off, auto, on = (
                    branch_rates(model, options.depths, options.replies, "--batch-overlap", choice, **settings)
                    for choice in ("off", "auto", "on")
                )
                for case, rate in off.items():
                    speedups = f"{auto[case] / rate:7.2f}{on[case] / rate:7.2f}"
                    print(f"{name:14}{host:9}{case[0]:6}{case[1]:9}{rate:9.1f}{speedups}", flush=True)


if __name__ == "__main__":
    main()
