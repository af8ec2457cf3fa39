"""How far quantised forms of a model stray from it.

Usage: divergence.py MODEL TEXT [OTHER...]. MODEL is in floats. It is run as it is, then with each --quant. Each
OTHER is the same model as something else has quantised it.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Daemon
from plans import make_plan

WINDOW, WINDOWS = 512, 4


def measure(model: Path, flags: list[str], text: str) -> tuple[NDArray[np.float32], int, float]:
    """The log-probabilities after each token, the bytes of the weights, and the seconds that the load took."""
    flags = ["--gpus", "0", "--ctx", str(WINDOW), "--hot-experts", "off", *flags]
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        daemon = Daemon(Path(folder), model, *flags)
        try:
            daemon.wait_ready()
            seconds = time.monotonic() - start
            ids = json.loads(daemon.kmoe("tokenize", input=text, check=True).stdout)[: WINDOW * WINDOWS]
            rows = np.concatenate([daemon.client.logits(ids[at : at + WINDOW]) for at in range(0, len(ids), WINDOW)])
        finally:
            daemon.stop()
    rows -= rows.max(axis=1, keepdims=True)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return rows, make_plan(model, *flags)["devices"][0]["weights"], seconds


def main() -> None:
    model, text = Path(sys.argv[1]), Path(sys.argv[2]).read_text()
    forms = [(model, []), (model, ["--quant", "int8"]), (model, ["--quant", "int4"])]
    exact = None
    for path, flags in forms + [(Path(other), []) for other in sys.argv[3:]]:
        rows, size, seconds = measure(path, flags, text)
        exact = rows if exact is None else exact
        divergence = (np.exp(exact) * (exact - rows)).sum(axis=1).mean()
        name = " ".join(flags) or path.name
        print(f"{name}: KL {divergence:.4f} over {len(rows)} tokens, {size >> 20} MiB, loaded in {seconds:.1f} s")


if __name__ == "__main__":
    main()
