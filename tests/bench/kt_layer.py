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

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from harness import run
from model_configs import QWEN3_30B
from model_shapes import write_model

EXPERTS, CHOSEN, HIDDEN, WIDTH = 64, 8, 7168, 2048
TOKENS, ROUNDS, THREADS = (1, 16, 512), 3, len(os.sched_getaffinity(0))
# kt-kernel's class, and the type that kmoed's --quant gives experts for the same name.
KINDS = {"INT4": ("AMXInt4_MOE", "Q4_K"), "INT8": ("AMXInt8_MOE", "Q8_0")}
CONFIG = QWEN3_30B | {
    "vocab_size": 4096, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS,
    "num_hidden_layers": 2, "num_attention_heads": 4,
}  # fmt: skip
RANDOM = np.random.default_rng(0)


def bfloats(count: int, spread: float) -> NDArray[np.uint16]:
    return (RANDOM.normal(0, spread, count).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


class Peer:
    def __init__(self, library: ModuleType, kind: str) -> None:
        workers = library.WorkerPoolConfig()
        workers.subpool_count, workers.subpool_numa_map, workers.subpool_thread_count = 1, [0], [THREADS]
        self.pool, self.on_gpu = library.CPUInfer(workers), np.zeros(EXPERTS, np.uint8)
        config = library.moe.MOEConfig(EXPERTS, CHOSEN, HIDDEN, WIDTH, self.on_gpu.ctypes.data)
        weights, order = np.tile(bfloats(HIDDEN * WIDTH, 0.01), EXPERTS), np.arange(EXPERTS)
        config.pool, config.max_len = self.pool.backend_, max(TOKENS)
        config.gate_proj = config.up_proj = config.down_proj = weights.ctypes.data
        self.layer = getattr(library.moe, kind)(config)
        self.pool.submit(self.layer.load_weights_task(order.ctypes.data))
        self.pool.sync()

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
        assert outputs.any()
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
    for name, (kind, mix) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            model, peer = write_model(Path(folder) / "model.gguf", CONFIG, mix), Peer(library, kind)
            rounds = []
            for _ in range(ROUNDS):
                theirs = {tokens: peer.milliseconds(tokens) for tokens in TOKENS}
                time.sleep(0.5)  # its workers spin for a while
                rounds.append((theirs, kmoe_milliseconds(model, 16, flags) | kmoe_milliseconds(model, 512, flags)))
            del peer
        for tokens in TOKENS:
            kt, kmoe = (statistics.median(each[side][tokens] for each in rounds) for side in (0, 1))
            print(
                f"{name}, {tokens:3} tokens: kt-kernel {kt:7.1f} ms, kmoe {kmoe:7.1f} ms, {kt / kmoe:.2f} times as fast"
            )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], ["--isa", *sys.argv[2:]] if sys.argv[2:] else [])
