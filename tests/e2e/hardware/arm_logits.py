"""For tests/arm-check: the fixtures' logits from the kmoed in $KMOE_ARM_BIN, under qemu."""

import os
from pathlib import Path

import pytest
from harness import CASES, FAMILIES, ONE_CORE, load_case, logits_error

NAMES = [*CASES, *(f"../families/{name}" for name in FAMILIES)]
RUNS = [("max", "neon+dotprod+i8mm", name) for name in NAMES] + [
    ("neoverse-n1", "neon+dotprod", name) for name in CASES
]


@pytest.mark.parametrize(("cpu", "kernels", "name"), [*RUNS, ("cortex-a72", "scalar", "llama")])
def test_logits(start_daemon, cpu, kernels, name):
    """The last chunk is one token, which takes the kernels for decode."""
    case, where = (
        load_case(name),
        {"bin_dir": Path(os.environ["KMOE_ARM_BIN"]), "prefix": ["qemu-aarch64", "-cpu", cpu]},
    )
    daemon = start_daemon(case.model, *ONE_CORE, "--ctx", len(case.tokens), "--chunk", len(case.tokens) - 1, **where)
    assert f"CPU kernels: {kernels}\n" in daemon.log
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
