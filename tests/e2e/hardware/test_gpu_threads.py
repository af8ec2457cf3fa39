"""The GPUs' threads and messages, on emulated GPUs: where the threads run, who waits, and what crosses the bus."""

import os
from pathlib import Path

import pytest
from gpus import final_report, host_experts, placed, start_emulated
from harness import Refused, load_case, logits_error, wait_until
from rates import with_rates

pytestmark = pytest.mark.threads


@pytest.fixture
def start(start_daemon, tmp_path):
    return lambda model, *flags, **settings: start_emulated(start_daemon, tmp_path, model, *flags, **settings)


def reply(daemon, tokens, count):
    return daemon.client.generate(tokens, max_tokens=count, ignore_eos=True, logprobs=True, sampling={"temperature": 0})


def tasks(daemon, name):
    return [
        task
        for task in Path(f"/proc/{daemon.process.pid}/task").iterdir()
        if (task / "comm").read_text().strip() == name
    ]


@pytest.mark.parametrize("gpus", [1, 2])
def test_no_kernel_waits_on_a_gpu_with_a_watchdog(start, gpus):
    case, steps, replies = load_case("qwen3-moe"), 4, []
    for watchdog in 0, 1:
        daemon = start(case.model, *placed(case.model, gpus, 0.4, "--chunk", 47), watchdog=watchdog)
        replies.append(reply(daemon, case.tokens[:1], steps).tokens)
        for gpu in final_report(daemon)[:gpus]:
            assert ("receive" in gpu["launches"]) != watchdog
            assert gpu["graph_launches"] > steps if watchdog else gpu["graph_launches"] == steps
    assert replies[0] == replies[1]


@pytest.mark.parametrize("fail", ["kernel:3", "kernel:40", "cudaStreamBeginCapture:3", "cudaGraphLaunch:4"])
def test_a_failure_between_the_parts_of_a_graph_ends_every_wait(start, fail):
    case = load_case("qwen3-moe")
    daemon = start(case.model, *placed(case.model, 2, 0.4, "--chunk", 47), watchdog=1, fail=fail)
    with pytest.raises(Refused, match="GPU [01] failed"):
        daemon.client.generate_ids([1], 8)
    assert daemon.wait() == 1


@pytest.mark.parametrize(("watchdog", "fail"), [(0, "cudaGraphInstantiate:1"), (1, "cudaGraphInstantiate:3")])
def test_a_gpu_with_no_memory_for_its_graph_launches_the_kernels_itself(start, watchdog, fail):
    """The other GPU keeps its graph."""
    case = load_case("qwen3-moe")
    flags = placed(case.model, 2, 0.4, "--chunk", 47)
    expected, daemon = reply(start(case.model, *flags), [1], 3), start(case.model, *flags, watchdog=watchdog, fail=fail)
    got = reply(daemon, [1], 3)
    assert got.tokens == expected.tokens
    assert daemon.log.count("no memory left for a CUDA graph") == 1
    assert sorted(gpu["graph_launches"] > 0 for gpu in final_report(daemon)) == [False, True]


@pytest.mark.parametrize(("rows", "halves"), [(32, False), (33, True), (70, True)])
def test_routed_rows_and_their_results_cross_in_16_bits_in_prefill(start, tmp_path, rows, halves):
    case = load_case("qwen3-moe")
    daemon = start(case.model, *placed(case.model, 1, 1, "--chunk", 70), "--rules", host_experts(tmp_path, "cuda"))
    assert logits_error(daemon.client.logits(case.tokens[:rows]), case.logits[:rows]) <= case.tolerance
    launches = final_report(daemon)[0]["launches"]
    assert ("export_half_rows" in launches) == ("import_half_rows" in launches) == halves


@pytest.mark.parametrize("spare", [False, True])
def test_a_gpus_thread_keeps_off_the_workers_processors_and_sleeps_when_idle(start, spare):
    """Without a spare processor it shares one, the engine's."""
    case, processors = load_case("qwen3-moe"), os.sched_getaffinity(0)
    threads = len(processors) - spare
    daemon = start(case.model, *placed(case.model, 1, 0.4, "--chunk", 47), "--threads", max(threads, 1))
    reply(daemon, case.tokens[:1], 2)
    [thread] = tasks(daemon, "kmoe-gpu")
    allowed = os.sched_getaffinity(int(thread.name))
    pinned = [
        own for task in tasks(daemon, "kmoe-worker") if (own := os.sched_getaffinity(int(task.name))) != processors
    ]
    assert len(allowed) == 1 if pinned else allowed == processors
    assert not (spare and allowed in pinned)
    wait_until(lambda: (thread / "stat").read_text().split()[2] == "S")


@pytest.mark.parametrize("share", [1, 0.2])
def test_a_prompt_of_several_chunks_on_two_gpus_beside_a_reply(start, share):
    """As a pipeline, and layer by layer. The reply's turns stop and restart the threads."""
    case = load_case("qwen3-moe")
    daemon = start(case.model, *placed(case.model, 2, share, "--chunk", 24), races=1)
    alone = [token.id for token in reply(daemon, case.tokens[:1], 6).tokens]
    beside = daemon.client.send(
        generate={"tokens": case.tokens[:1], "max_tokens": 6, "ignore_eos": True, "sampling": {"temperature": 0}}
    )
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    assert [token.id for token in daemon.client.collect_generated(beside).tokens] == alone


def test_experts_move_on_two_gpus_beside_a_prompt_and_a_reply(start, tmp_path):
    """The GPUs' threads rank and keep the streamed experts, and queue the uploads that the engine's has chosen."""
    case = load_case("qwen3-moe")
    rates = with_rates(tmp_path, links=(25e9, 25e9), operations=1e9)
    daemon = start(case.model, *placed(case.model, 2, 0.7, "--chunk", 24), *rates, "--hot-experts", "learn", races=1)
    beside = daemon.client.send(generate={"tokens": case.tokens[:1], "max_tokens": 6, "ignore_eos": True})
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    daemon.client.collect_generated(beside)
    assert logits_error(daemon.client.logits(case.tokens[:5]), case.logits[:5]) <= case.tolerance
    cache = daemon.client.status().expert_cache
    assert cache.uploads > cache.slots


@pytest.mark.parametrize(("share", "kernel"), [(1, 30), (1, 150), (0.2, 40), (0.2, 200)])
def test_a_fault_in_a_prompt_of_several_chunks_ends_every_wait(start, share, kernel):
    case = load_case("qwen3-moe")
    daemon = start(case.model, *placed(case.model, 2, share, "--chunk", 24), fail=f"kernel:{kernel}")
    with pytest.raises(Refused, match="GPU [01] failed"):
        daemon.client.generate_ids(case.tokens, 1)
    assert daemon.wait() == 1
