"""Times one layer of DeepSeek-V3's routed experts in kmoed and in kt-kernel, in turns: kt_layer.py LIBRARY [ISA]

LIBRARY is one of the _kt_kernel_ext_*.so in kt-kernel's wheel, which need no torch. ISA is for kmoed's --isa.
"""

import importlib.util
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import run
from model_configs import QWEN3_30B
from model_files import random_bytes
from model_shapes import write_model

EXPERTS, CHOSEN, HIDDEN, WIDTH = 64, 8, 7168, 2048
TOKENS, ROUNDS, THREADS = (1, 16, 512), 3, len(os.sched_getaffinity(0))
# kt-kernel's name for the weights, its class, and kmoe's type of as many bits. Its AVX2 build lacks the first two.
LAYERS = [("AMXINT4", "AMXInt4_MOE", "Q4_K"), ("AMXINT8", "AMXInt8_MOE", "Q8_0")]
AVX2_LAYERS = [("RAWINT4", "AVX2RawInt4_MOE", "Q4_K"), ("LLAMAFILE", "MOE", "Q4_K"), ("LLAMAFILE", "MOE", "Q8_0")]
PROJECTIONS = ("gate", "up", "down")
CONFIG = QWEN3_30B | {
    "vocab_size": 4096, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS,
    "num_hidden_layers": 2, "num_attention_heads": 4,
}  # fmt: skip
RANDOM = np.random.default_rng(0)


def bfloats(count: int, spread: float) -> NDArray[np.uint16]:
    return (RANDOM.normal(0, spread, count).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


class Peer:
    def __init__(self, library: ModuleType, method: str, kind: str, mix: str) -> None:
        workers = library.WorkerPoolConfig()
        workers.subpool_count, workers.subpool_numa_map, workers.subpool_thread_count = 1, [0], [THREADS]
        self.pool, self.on_gpu = library.CPUInfer(workers), np.zeros(EXPERTS, np.uint8)
        self.config = config = library.moe.MOEConfig(EXPERTS, CHOSEN, HIDDEN, WIDTH, self.on_gpu.ctypes.data)
        config.pool, config.max_len = self.pool.backend_, max(TOKENS)
        self.weights, order = self.give_weights(library, method, mix), np.arange(EXPERTS)
        self.layer = getattr(library.moe, kind)(config)
        self.pool.submit(self.layer.load_weights_task(order.ctypes.data))
        self.pool.sync()

    def give_weights(self, library: ModuleType, method: str, mix: str) -> list[NDArray[Any]]:
        """With the settings of kt-kernel's own Python wrappers. The caller keeps the arrays alive."""
        if method == "RAWINT4":
            return self.give_groups(32)
        if method != "LLAMAFILE":
            return self.give_stacks(bfloats(HIDDEN * WIDTH, 0.01))
        config, types = self.config, library.kvcache.ggml_type
        config.gate_type = config.up_type = config.down_type = getattr(types, mix)
        config.hidden_type, config.m_block, config.group_min_len, config.group_max_len = types.BF16, 32, 10, max(TOKENS)
        return self.give_stacks(np.frombuffer(random_bytes(RANDOM, (WIDTH, HIDDEN), mix, 0.01), np.uint8))

    def give_stacks(self, expert: NDArray[Any]) -> list[NDArray[Any]]:
        """Every expert has its own memory, so that no cache holds it."""
        stacks = [np.tile(expert, EXPERTS) for _ in PROJECTIONS]
        self.config.gate_proj, self.config.up_proj, self.config.down_proj = (stack.ctypes.data for stack in stacks)
        return stacks

    def give_groups(self, group: int) -> list[NDArray[Any]]:
        """Like give_stacks, for 4-bit levels with a scale for each group."""
        form, stacks = self.config.quant_config, []
        form.bits, form.group_size, form.zero_point = 4, group, False
        levels = RANDOM.integers(256, size=HIDDEN * WIDTH // 2, dtype=np.uint8)
        for projection in PROJECTIONS:
            for field, expert in ("projs", levels), ("scales", bfloats(HIDDEN * WIDTH // group, 0.002)):
                stacks.append(np.tile(expert, (EXPERTS, 1)))
                setattr(self.config, f"{projection}_{field}", [[row.ctypes.data for row in stacks[-1]]])
        return stacks

    def milliseconds(self, tokens: int) -> float:
        """The mean of several calls, after one that warms up."""
        inputs, outputs = bfloats(tokens * HIDDEN, 1), np.zeros(tokens * HIDDEN, np.uint16)
        count, mix, times = np.array([tokens], np.int32), np.full(tokens * CHOSEN, 1 / CHOSEN, np.float32), []
        for _ in range(33 if tokens == 1 else 3):
            chosen = np.array([RANDOM.choice(EXPERTS, CHOSEN, replace=False) for _ in range(tokens)])
            addresses = [array.ctypes.data for array in (chosen, mix, inputs, outputs)]
            start = time.perf_counter()
            self.pool.submit(self.layer.forward_task(count.ctypes.data, CHOSEN, *addresses, False))
            self.pool.sync()
            times.append(time.perf_counter() - start)
        assert outputs.any() and np.isfinite((outputs.astype(np.uint32) << 16).view(np.float32)).all()
        return statistics.mean(times[1:]) * 1e3


def kmoe_milliseconds(model: Path, tokens: int, flags: list[str]) -> dict[int, float]:
    """For these tokens, and for one. In a prefill, the second layer takes only the last token."""
    result = run("kmoed", "--model", model, "--gpus", 0, "--profile", "--profile-tokens", tokens, *flags, check=True)
    prefill, decode = map(float, re.findall(r"(?m)^  experts +([\d.]+)", result.stdout))
    return {tokens: prefill - decode / 2, 1: decode / 2}


def main(path: str, flags: list[str]) -> None:
    spec = importlib.util.spec_from_file_location("kt_kernel_ext", path)
    assert spec, f"{path} is not a module"
    library = importlib.util.module_from_spec(spec)
    for method, kind, mix in LAYERS if hasattr(library.moe, "AMXInt4_MOE") else AVX2_LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            model, peer = write_model(Path(folder) / "model.gguf", CONFIG, mix), Peer(library, method, kind, mix)
            rounds = []
            for _ in range(ROUNDS):
                theirs = {tokens: peer.milliseconds(tokens) for tokens in TOKENS}
                time.sleep(0.5)  # its workers spin for a while
                rounds.append((theirs, kmoe_milliseconds(model, 16, flags) | kmoe_milliseconds(model, 512, flags)))
            del peer
        for tokens in TOKENS:
            kt, kmoe = (statistics.median(each[side][tokens] for each in rounds) for side in (0, 1))
            print(f"{tokens:3} tokens: {method} {kt:7.1f} ms, kmoe's {mix} {kmoe:7.1f} ms, ratio {kt / kmoe:.2f}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], ["--isa", *sys.argv[2:]] if sys.argv[2:] else [])
