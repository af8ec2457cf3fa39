"""Counts the machine instructions in the CUDA GEMV's inner loop for each weight type. It times nothing.

It needs nvcc, cuobjdump and nvdisasm, and no GPU. For one token and for four, it prints the instructions for each
weight, and how busy the busiest unit of a GPU would be at full bandwidth. Over 100%, the loop is bound by instructions.
The units are the schedulers, integer logic, integer products with dp4a, and shared memory."""

import argparse
import collections
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TYPES = [
    "Q4_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q2_K", "Q3_K", "Q2_0", "TQ1_0",
    "TQ2_0", "IQ4_NL", "MXFP4", "FP8",
]  # fmt: skip
TOKENS = (1, 4)
# Multiprocessors times boost clock, and bytes a second. All are given the same machine code.
GPUS = {"4090": (128 * 2.52e9, 900e9), "3090": (82 * 1.695e9, 900e9), "H100": (132 * 1.98e9, 3350e9)}
# The threads that a multiprocessor takes through an instruction in a cycle.
SLOTS, HALF_RATE = 128, 64
LOGIC = {"LOP3", "SHF", "PRMT", "IADD3", "SEL", "ISETP", "LEA", "MOV", "I2FP"}
PRODUCTS = {"IMAD", "IDP"}
# With the bank conflicts of random indices.
LOOK_UP_CYCLES = {"LDS": 3.5 / 32, "LDS.64": 6.2 / 32}

# A kernel's name carries its row of the table, its tokens, its loop's weights, and the bytes of 256 weights.
PROBE = """
#include "kernels/cuda/panel_sums.cuh"

template <int ROW, weight_type TYPE, int TOKENS, int WEIGHTS, int BYTES>
__global__ void __launch_bounds__(256, TOKENS == 1 ? 2 : 1) probe(const __grid_constant__ gpu_matmul m, int stride) {
    alignas(16) __shared__ uint32_t codebook[MAX_CODEBOOK_WORDS];
    PanelSums<TOKENS> work = {m, layout_is_fp8(TYPE) ? m.target[0].type : TYPE,
                              static_cast<const uint8_t *>(m.target[0].panels) + blockIdx.x * m.head_bytes,
                              thread_index() / LINE_LANES, stride, 0, m.tokens, m.heads, {}, true};
    if constexpr (has_own_unit(TYPE)) with_own_unit<GEMV_ROWS>(TYPE, work);
    else if constexpr (layout_is_fp8(TYPE)) work.template run<Fp8Unit<GEMV_ROWS, 2>>();
    else work.template run_groups<TYPE>(codebook);
    for (int i = 0; i < TOKENS * GEMV_ROWS; i++)
        m.target[0].out[i * 256 + thread_index()] = work.sums[i / GEMV_ROWS][i % GEMV_ROWS];
}

#define PROBE(row, type, tokens) void *probe_##row##_##tokens = \\
    (void *)probe<row, type, tokens, GEMV_ROWS * unit_values(type), layout_panel_bytes(type, 256) / PANEL_HEIGHT>;
"""


def longest_loop(listing: str) -> list[str]:
    """Its opcodes."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", listing)]
    jumps = [(int(text.split()[-1], 16), at) for at, text in code if text.startswith("BRA")]
    first, last = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [text.split()[0] for at, text in code if first <= at <= last]


def cycles(opcodes: list[str]) -> float:
    """Of a multiprocessor, for one thread, in the busiest of its units."""
    kinds = collections.Counter(opcode.split(".")[0] for opcode in opcodes)
    halves = (sum(kinds[kind] for kind in unit) / HALF_RATE for unit in (LOGIC, PRODUCTS))
    return max(len(opcodes) / SLOTS, *halves, sum(LOOK_UP_CYCLES.get(opcode, 0) for opcode in opcodes))


def compile_probes(types: list[str], architecture: str) -> list[str]:
    """Each kernel's listing."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "probe.cu"), Path(folder, "probe.cubin")
        probes = (f"PROBE({row}, TYPE_{name}, {tokens})\n" for row, name in enumerate(types) for tokens in TOKENS)
        source.write_text(PROBE + "".join(probes))
        flags = ("-std=c++17", "-O2", f"-I{ROOT}", f"-arch={architecture}", "-cubin")
        subprocess.run(["nvcc", *flags, source, "-o", binary], check=True)
        return subprocess.check_output(["cuobjdump", "-sass", binary], text=True).split("Function : ")[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--architecture", default="sm_89")
    options = parser.parse_args()
    print(f"{'':8}" + "".join(f"{f'{tokens} at once':>14}" + "".join(f"{gpu:>6}" for gpu in GPUS) for tokens in TOKENS))
    cells = {}
    for listing in compile_probes(options.types, options.architecture):
        row, tokens, weights, block_bytes = map(int, re.findall(r"Li(\d+)E", listing.split()[0]))
        loop = longest_loop(listing)
        cycles_a_byte = cycles(loop) / (weights * block_bytes / 256)
        shares = "".join(f"{cycles_a_byte * bandwidth / rate:6.0%}" for rate, bandwidth in GPUS.values())
        cells[row, tokens] = f"{len(loop) / weights:14.2f}{shares}"
    for row, name in enumerate(options.types):
        print(f"{name:8}" + "".join(cells[row, tokens] for tokens in TOKENS))


if __name__ == "__main__":
    main()
