"""The timings of tests/gpu-check run to their end in the emulator, on small shapes, and give every figure."""

import re

import pytest
from harness import BIN, ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

FIGURE = r" +\d+(\.\d+)?%?"
ROWS = {
    "bandwidth": [(r"a decode step's matmuls", 3), (r" *IQ1_S .* x +\d+", 4)],
    "prefill": [
        (r"output .* x +\d+", 3),
        (r"experts' down .* x +\d+", 6),
        *((f"{kind}, [\\w.-]+", 6) for kind in ("GQA", r"window of \d+", "MLA absorbed", "MLA expanded", "sparse MLA")),
        (r"Gated DeltaNet, 32 heads", 3),
        (r"KDA, 64 heads", 3),
    ],
    "placements": [("Experts in RAM", 4), ("CPU", 2)],
    "prompts": [("Experts in RAM, depth 0 +-", 2), ("Experts in RAM, depth 64", 3)],
}


@pytest.mark.parametrize("stage", ROWS)
def test_stage(stage):
    result = run("gpu-check", "--emulated", "--built", BIN.parent, stage, bin_dir=ROOT / "tests")
    assert result.returncode == 0, result.stdout + result.stderr
    for name, figures in ROWS[stage]:
        assert re.search(f"^{name}({FIGURE}){{{figures}}}$", result.stdout, re.MULTILINE), (name, result.stdout)
    assert not re.search(r"\b(nan|inf)\b", result.stdout)
