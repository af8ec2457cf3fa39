"""How far quantisation and expert deferral take a model from itself, as a KL divergence for each token.

Usage: divergence.py MODEL TEXT [OTHER...]. MODEL is in floats. It is run as it is, then with each --quant. Each
OTHER is the same model as something else has quantised it. Last comes --deferred-experts, which changes only generated
tokens, so its divergence is estimated from sampled continuations of the text.
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import Daemon, ids_of

WINDOW, WINDOWS = 512, 4
PROMPT, REPLY = 64, 128


@contextlib.contextmanager
def running(model: Path, *flags: str) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), model, "--gpus", "0", "--ctx", str(WINDOW), "--hot-experts", "off", *flags)
        try:
            daemon.wait_ready()
            yield daemon
        finally:
            daemon.stop()


def logprobs(daemon: Daemon, ids: list[int]) -> NDArray[np.float32]:
    rows: NDArray[np.float32] = daemon.client.logits(ids)
    rows -= rows.max(axis=1, keepdims=True)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return rows


def log_ratios(exact: Daemon, other: Daemon, prompt: list[int], seed: int) -> NDArray[np.float64]:
    """Of each token that `other` samples. Their expectation is its divergence from `exact`."""
    sampling = {"temperature": 1, "seed": seed}
    reply = other.client.generate(prompt, max_tokens=REPLY, ignore_eos=True, logprobs=True, sampling=sampling)
    rows = logprobs(exact, prompt + ids_of(reply))[len(prompt) - 1 : -1]
    return np.array([token.logprob - row[token.id] for token, row in zip(reply.tokens, rows, strict=True)])


def main() -> None:
    model, text = Path(sys.argv[1]), Path(sys.argv[2]).read_text()
    forms = [(model, ["--quant", "int8"]), (model, ["--quant", "int4"])] + [(Path(other), []) for other in sys.argv[3:]]
    with running(model) as exact:
        ids = json.loads(exact.kmoe("tokenize", input=text, check=True).stdout)[: WINDOW * WINDOWS]
        windows = [ids[at : at + WINDOW] for at in range(0, len(ids), WINDOW)]
        expected = np.concatenate([logprobs(exact, window) for window in windows])
        for path, flags in forms:
            with running(path, *flags) as other:
                rows = np.concatenate([logprobs(other, window) for window in windows])
            divergence = (np.exp(expected) * (expected - rows)).sum(axis=1).mean()
            print(f"{' '.join(flags) or path.name}: {divergence:.4f} over {len(rows)} tokens", flush=True)
        for deferred in ("0", "1", "2", "4"):
            with running(model, "--deferred-experts", deferred) as other:
                starts = range(0, len(ids), REPLY)
                ratios = np.concatenate([log_ratios(exact, other, ids[at : at + PROMPT], at) for at in starts])
            error = ratios.std() / len(ratios) ** 0.5
            print(
                f"--deferred-experts {deferred}: {ratios.mean():.3f}, with a standard error of {error:.3f}", flush=True
            )


if __name__ == "__main__":
    main()
