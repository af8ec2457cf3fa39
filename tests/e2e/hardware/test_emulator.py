"""The emulator passes right CUDA programs, and catches each kind of mistake (tests/emulator/selftest)."""

import json

import pytest
from harness import BIN, run

# No sanitizer sees into emulated kernels.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

PROGRAMS = BIN.parent / "emulated/tests"
WRONG = "wrong result"
MISTAKES = {
    "barrier_before_reading": WRONG,
    "barrier_before_writing_again": WRONG,
    "barrier_before_flag": WRONG,
    "warp_barrier": WRONG,
    "divergent_barrier": "different __syncthreads",
    "divergent_shuffle": "deadlock",
    "unset_shared": WRONG,
    "global_bounds": "write_global on GPU 0, block (0, 0, 0), thread (127, 0, 0): writes 4 bytes",
    "static_bounds": "array index out of bounds",
    "vector_alignment": "misaligned address",
    "dynamic_bounds": "shared memory out of bounds",
    "shared_opt_in": "its limit on GPU 0 is 49152",
    "shared_sum": "1024 bytes of static shared memory, and its dynamic memory leaves 1023",
    "dependent_launch": WRONG,
    "asynchronous_copy": WRONG,
    "ldmatrix_alignment": "not a multiple of 16",
    "ldmatrix_bounds": "outside shared memory",
    "ldmatrix_whole_warp": "needs all 32 lanes",
    "stream_wait": WRONG,
    "host_wait": WRONG,
    "between_gpus": "memory of GPU 0",
    "current_gpu": "stream of GPU 0 while GPU 1 is current",
    "pageable_in_kernel": "pageable host memory",
    "device_on_host": "host code touched device memory",
    "copy_direction": "the destination should be on the host",
    "freed_memory": "freed",
    "unset_memory": WRONG,
    "capture_allocation": "cudaMalloc during capture",
    "capture_synchronization": "cudaStreamSynchronize on a stream during capture",
    "capture_pageable": "pageable host memory during capture",
    "capture_join": "not joined",
}
SEEDS = (1, 2, 3)


def selftest(*arguments, **settings):
    env = {f"KMOE_EMULATE_{name.upper()}": str(value) for name, value in settings.items()}
    # The scenarios release nothing, and ThreadSanitizer would wait a second for the emulator's thread at each exit.
    env |= {"LSAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "atexit_sleep_ms=0"}
    return run("selftest", *arguments, bin_dir=PROGRAMS, env=env)


def test_right_programs_pass():
    scenarios = selftest().stdout.split()
    assert set(scenarios) == {*MISTAKES, "intrinsics", "hand_over", "allocate"}
    for scenario in scenarios:
        for seed in SEEDS:
            result = selftest(scenario, seed=seed)
            assert (result.returncode, result.stderr) == (0, ""), (scenario, seed)


@pytest.mark.parametrize("scenario", MISTAKES)
def test_mistake_is_caught(scenario):
    for seed in SEEDS:
        result = selftest(scenario, "mistaken", seed=seed)
        assert result.returncode != 0
        assert MISTAKES[scenario] in result.stderr


@pytest.mark.parametrize(
    ("scenario", "settings", "complaint"),
    [
        ("intrinsics", {"capability": 7.0}, None),
        ("intrinsics", {"capability": 7.5}, None),
        ("shared_opt_in", {"capability": 7.0}, None),
        ("shared_opt_in", {"capability": 7.5}, "cudaErrorInvalidValue"),
        ("dependent_launch", {"capability": 8.9}, "needs compute capability 9.0"),
        ("between_gpus", {"capability": "8.6,7.0"}, None),
        ("between_gpus", {"capability": "8.6,6.1"}, "cudaErrorNoKernelImageForDevice"),
        ("allocate", {"memory": "3M,1M"}, None),
        ("allocate", {"memory": "2M"}, "cudaErrorMemoryAllocation"),
        ("allocate", {"memory": "3M,512K"}, "cudaErrorMemoryAllocation"),
        ("allocate", {"devices": 1}, "cudaErrorInvalidDevice"),
        ("allocate", {"devices": 0}, "cudaErrorNoDevice"),
        ("allocate", {"devices": "two"}, 'KMOE_EMULATE_DEVICES holds "two"'),
        ("allocate", {"driver": 11.8}, "cudaErrorInsufficientDriver"),
        ("allocate", {"fail": "cudaMalloc:5"}, "cudaErrorMemoryAllocation"),
        ("allocate", {"fail": "cudaMalloc:6"}, None),
        ("capture_join", {"fail": "kernel:6"}, "cudaErrorLaunchFailure"),
    ],
)
def test_posed_machine(scenario, settings, complaint):
    result = selftest(scenario, **settings)
    assert (result.returncode == 0) == (complaint is None), result.stderr
    assert (complaint or "") in result.stderr


def test_a_read_of_unwritten_memory_can_be_made_to_abort():
    assert selftest("unset_memory", unwritten=1).returncode == 0
    assert "never written" in selftest("unset_memory", "mistaken", unwritten=1).stderr


def test_a_missing_wait_can_be_made_to_abort():
    for scenario in ("stream_wait", "barrier_before_flag", "between_gpus", "capture_join", "hand_over"):
        assert selftest(scenario, races=1).returncode == 0, scenario
    assert "no wait orders the two" in selftest("stream_wait", "mistaken", races=1).stderr


def report_of(scenario, folder):
    assert selftest(scenario, report=folder / "report.json").returncode == 0
    return json.loads((folder / "report.json").read_text())["devices"]


def test_report_gives_peak_memory_by_gpu(tmp_path):
    gpus = report_of("allocate", tmp_path)
    assert [gpu["peak_bytes"] for gpu in gpus] == [3 << 20, 1 << 20]
    assert [gpu["host_to_device_bytes"] for gpu in gpus] == [5 << 20, 1 << 20]


def test_report_counts_launches_by_gpu_and_in_graphs(tmp_path):
    assert [gpu["launches"] for gpu in report_of("between_gpus", tmp_path)] == [{"increment": 1}] * 2
    gpus = report_of("capture_join", tmp_path)
    assert [(gpu["graph_launches"], gpu["launches"]) for gpu in gpus] == [(3, {"increment": 6}), (0, {})]
