"""The GEMM, GEMV and attention kernels have no spills, and their intended occupancy, on the GPUs that most users have.

A kernel states its intent as __launch_bounds__(threads, blocks on a multiprocessor). Its registers and static shared
memory are ptxas's figures. Its dynamic shared memory is the most that its launcher asks for on the published shapes
of tests/bench/gpu_kernels.c.
"""

import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from harness import BIN, run

pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

# A multiprocessor of 8.6, 8.9 or 12.0, from the CUDA C++ Programming Guide and cuda_occupancy.h.
SCHEDULERS, REGISTERS, REGISTER_UNIT, MAX_WARPS, MAX_BLOCKS = 4, 65536, 256, 48, 16
SHARED_BYTES, SHARED_UNIT, RESERVED_SHARED_BYTES = 100 * 1024, 128, 1024
MUST_STATE_INTENT = {"attend", "expand_latents", "gated_delta_chunks", "gemm", "gemv"}


@dataclass
class Kernel:
    threads: int
    blocks: int  # intended; 0 where none is stated
    registers: int
    spilled_bytes: int
    shared_bytes: int


def round_up(count, unit):
    return -(-count // unit) * unit


def resident_blocks(kernel):
    warps = round_up(kernel.threads, 32) // 32
    warps_by_registers = REGISTERS // SCHEDULERS // round_up(32 * kernel.registers, REGISTER_UNIT) * SCHEDULERS
    by_shared = SHARED_BYTES // round_up(kernel.shared_bytes + RESERVED_SHARED_BYTES, SHARED_UNIT)
    return min(min(warps_by_registers, MAX_WARPS) // warps, by_shared, MAX_BLOCKS)


def demangled(symbols):
    """nvcc and GCC mangle anonymous namespaces differently."""
    return subprocess.run(["c++filt", *symbols], capture_output=True, text=True, check=True).stdout.splitlines()


def number(pattern, text):
    return sum(map(int, re.findall(pattern, text)))


def compiled_kernels(report):
    heads = dict(re.findall(r"\.entry (\w+)\(([^{]*)\{", report.with_suffix(".ptx").read_text()))
    figures = dict(re.findall(r"Compiling entry function '(\w+)'(.*?Used [^\n]*)", report.read_text(), re.DOTALL))
    assert heads and heads.keys() == figures.keys()
    assert all("spill stores" in text for text in figures.values())
    return {
        name: Kernel(
            threads=number(r"\.maxntid (\d+)", heads[symbol]),
            blocks=number(r"\.minnctapersm (\d+)", heads[symbol]),
            registers=number(r"Used (\d+) registers", figures[symbol]),
            spilled_bytes=number(r"(\d+) bytes spill", figures[symbol]),
            shared_bytes=number(r"(\d+) bytes smem", figures[symbol]),
        )
        for symbol, name in zip(heads, demangled(heads), strict=True)
    }


def launches(architecture, folder):
    """Each kernel's name, threads and dynamic shared memory."""
    env = {"KMOE_EMULATE_CAPABILITY": str(architecture / 10), "KMOE_EMULATE_LIST": str(folder / "launches")}
    result = run("gpu_kernels", "gemv", "gemm", "attention", "linear", bin_dir=BIN.parent / "emulated/bench", env=env)
    assert result.returncode == 0, result.stderr
    symbols, threads, shared_bytes = zip(*map(str.split, (folder / "launches").read_text().splitlines()), strict=True)
    return list(zip(demangled(symbols), map(int, threads), map(int, shared_bytes), strict=True))


@pytest.fixture(params=[86, 89, 120])
def architecture(request):
    return request.param


@pytest.fixture
def kernels(architecture):
    reports = [Path(path) for path in os.environ.get("KMOE_PTXAS_REPORTS", "").split()]
    reports = [path for path in reports if path.parent.name == str(architecture)]
    if not reports:
        pytest.skip("it needs an nvcc that knows this GPU")
    return {name: kernel for report in reports for name, kernel in compiled_kernels(report).items()}


def test_no_kernel_spills(kernels):
    assert not {name: kernel for name, kernel in kernels.items() if kernel.spilled_bytes}


def test_kernels_have_their_intended_occupancy(kernels, architecture, tmp_path):
    stating = {name: kernel for name, kernel in kernels.items() if kernel.blocks}
    launched = [launch for launch in launches(architecture, tmp_path) if launch[0] in stating]
    assert {re.search(r"\)::(\w+)", name)[1] for name, _, _ in launched} >= MUST_STATE_INTENT
    cases = [*stating.items()]
    for name, threads, dynamic_bytes in launched:
        kernel = stating[name]
        assert threads <= kernel.threads, name
        cases.append((name, replace(kernel, threads=threads, shared_bytes=kernel.shared_bytes + dynamic_bytes)))
    assert not [(name, kernel) for name, kernel in cases if resident_blocks(kernel) < kernel.blocks]


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks"),
    [(256, 128, 50176, 2), (256, 128, 50177, 1), (256, 129, 0, 1), (96, 168, 0, 4), (96, 169, 0, 2), (1024, 32, 0, 1)],
)
def test_each_resource_limits_the_blocks(threads, registers, shared_bytes, blocks):
    assert resident_blocks(Kernel(threads, 0, registers, 0, shared_bytes)) == blocks
