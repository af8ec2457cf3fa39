"""No result depends on which device is ahead, and each wait of a GPU or a pass's thread is needed for that.

Runs are under the emulator's clock, so a lag of the kernels or of the copies is the same every time, and a missing wait
always shows: as a race, a fault or other log-probabilities."""

import functools
import json
import re
import subprocess
from dataclasses import dataclass, field

import pytest
from clocked import PROGRAMS, try_clocked
from gpus import DEEP, device_rule, placed
from harness import ROOT
from model_shapes import write_model

pytestmark = [pytest.mark.plain_only]

TINY = DEEP | {"num_hidden_layers": 4, "num_experts": 8}
CUDA_WAIT = r"\bcuda(StreamWaitEvent|StreamSynchronize|StreamQuery|EventSynchronize|EventQuery)\("


def lines_with(pattern, folder):
    return [
        f"{path.relative_to(ROOT)}:{number}"
        for path in sorted((ROOT / folder).glob("*.c"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(pattern, line)
    ]


SITES = [
    *lines_with(CUDA_WAIT, "daemon/backend/cuda"),
    *(site for site in lines_with(r"\btransfer_await\(", "daemon/model") if "/transfer.c:" not in site),
    "transfer_receive:0",
    "gpu_threads_busy:0",
]
KERNELS_LAG, COPIES_LAG, DOWNLOADS_LAG = {"kernel_lag": 0.001}, {"copy_lag": 0.01}, {"download_lag": 0.01}


@dataclass
class Scenario:
    turns: str  # see tests/bench/clocked.c
    gpus: int = 1
    share: float = 0  # of the experts, on GPUs
    shape: dict = field(default_factory=dict)
    flags: tuple = ()
    settings: dict = field(default_factory=dict)
    lags: tuple = (KERNELS_LAG, COPIES_LAG)
    repeats: bool = True  # not if experts move by the routing, since CPU and GPU round differently


SCENARIOS = {
    "one chunk": Scenario("66+1", shape={"num_hidden_layers": 2}, flags=("--chunk", 72)),
    "two GPUs": Scenario("66+2", 2),
    "two GPUs with every expert": Scenario("120+1@0.00001,50+1", 2, share=1, shape={"num_hidden_layers": 2}),
    "cancelled on one GPU": Scenario("66+1@0,80+1", settings={"cpu_lag": 0.1}),
    "cached experts make way": Scenario(
        "66+1@0.00001/1+7", 2, share=0.7, shape={"num_hidden_layers": 6}, lags=(DOWNLOADS_LAG, COPIES_LAG)
    ),
    "the expert cache refills": Scenario(
        "66+4", share=0.7, shape={"num_hidden_layers": 6}, flags=("--hot-experts", "learn"), repeats=False
    ),
    "a reply under a watchdog": Scenario("1+3", settings={"watchdog": 1, "cpu_lag": 0.1}),
    "more experts than the ring holds": Scenario(
        "66+1", shape={"num_hidden_layers": 3, "num_experts": 32}, settings={"fail": "cudaHostRegister"}
    ),
    "measured rates": Scenario("1+1", flags=("--measure",), settings={"dry": 1, "races": 0}),
}
RUNS = [(name, lag) for name, scenario in SCENARIOS.items() for lag in scenario.lags]


@functools.cache
def site_of(wait):
    """The emulator knows a thread's wait only by its address."""
    if not wait.startswith("address:"):
        return wait
    command = ["addr2line", "-e", PROGRAMS / "clocked", hex(int(wait.split(":")[1]))]
    return re.search(r"daemon/model/\S+:\d+", subprocess.check_output(command, text=True))[0]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """outcome(name, **settings) gives the results, or None after a failure; the log; and the waits that were met."""
    folder = tmp_path_factory.mktemp("waits")
    report, rules = folder / "report.json", folder / "rules.yaml"
    rules.write_text(json.dumps([device_rule(r"\.experts$", generate_device="cpu")]))

    @functools.cache
    def run(name, **settings):
        scenario = SCENARIOS[name]
        model = write_model(folder / f"{name}.gguf", TINY | scenario.shape, "F32")
        flags = placed(model, scenario.gpus, scenario.share or 1, "--chunk", 24, *scenario.flags)
        flags += () if scenario.share else ("--rules", rules)
        result = try_clocked(
            model, scenario.turns, *flags, **({"races": 1, "report": report} | scenario.settings | settings)
        )
        if result.returncode:
            return None, result.stderr, []
        spans = json.loads(result.stdout)["spans"]
        results = [(span["digest"], span["counts"]) for span in spans], "cannot measure" in result.stderr
        return results, result.stderr, json.loads(report.read_text())["waits"]

    return run


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_results_are_the_same_whatever_lags(outcome, scenario):
    (first, first_log, _), (second, second_log, _) = (outcome(scenario, **lag) for lag in SCENARIOS[scenario].lags)
    assert first, first_log
    assert second == first if SCENARIOS[scenario].repeats else second, second_log


@pytest.mark.parametrize("site", SITES)
def test_taking_out_a_wait_is_noticed(outcome, site):
    met = False
    for scenario, lag in RUNS:
        results, _, waits = outcome(scenario, **lag)
        if drop := ",".join(wait for wait in waits if site_of(wait) == site):
            met = True
            if outcome(scenario, drop=drop, **lag)[0] != results:
                return
    pytest.fail("every scenario does without this wait" if met else "no scenario comes to this wait")
