"""What only emulated GPUs can show: where kernels ran, how much memory they took, old GPUs, and failures."""

import json
import shutil

import pytest
from gpus import DEEP, PROGRAMS, device_rule, final_report, host_experts, placed, start_emulated
from harness import Refused, load_case, logits_error, run, wait_until
from model_shapes import write_model
from plans import make_plan
from stalls import BusyDisk

QUANTISED = ["deepseek-v3-q4_k_m", "qwen3-moe-q4_k_m"]


@pytest.fixture
def start(start_daemon, tmp_path):
    return lambda model, *flags, **settings: start_emulated(start_daemon, tmp_path, model, *flags, **settings)


def launches(gpu, kernel):
    return sum(count for name, count in gpu["launches"].items() if name.split("<")[0] == kernel)


def decode_matmuls(plan, device, config):
    """The matmuls that one decode step makes on a device."""
    attention = 2 + 2 * ("kv_lora_rank" in config) + bool(config.get("q_lora_rank"))
    count = plan["head"] == device
    for layer in plan["layers"]:
        has_network = not layer["experts"] or bool(config.get("n_shared_experts"))
        count += attention * (layer["attention"] == device) + 2 * (device in layer["experts"])
        count += (bool(layer["experts"]) + 2 * has_network) * (layer["feed_forward"] == device)
    return count


@pytest.mark.parametrize(("gpus", "share"), [(1, 1), (2, 1), (1, 0.4), (2, 0.4)])
@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-moe"])
def test_work_runs_on_the_gpus_that_the_plan_names(start, name, gpus, share):
    case, steps = load_case(name), 3
    flags = placed(case.model, gpus, share, "--chunk", 47)
    plan = make_plan(case.model, *flags)
    config = json.loads((case.model / "config.json").read_text())
    daemon = start(case.model, *flags)
    daemon.client.generate_ids(case.tokens[:1], steps)
    report = final_report(daemon)
    assert plan["head"] != "cpu"
    for device, gpu in zip(plan["devices"][1:], report, strict=False):
        here, layers = device["name"], plan["layers"]
        assert gpu["graph_launches"] == steps
        assert launches(gpu, "attend") == steps * sum(layer["attention"] == here for layer in layers)
        routers = sum(layer["feed_forward"] == here for layer in layers if layer["experts"])
        assert launches(gpu, "router_top_k") == steps * routers
        assert launches(gpu, "combine") == steps * sum(here in layer["experts"] for layer in layers)
        assert launches(gpu, "gemv") == steps * decode_matmuls(plan, here, config) > 0
        assert device["weights"] < gpu["peak_bytes"] <= device["total"] - device["overhead"]
    assert not any(gpu["launches"] or gpu["peak_bytes"] for gpu in report[gpus:])


@pytest.mark.parametrize("name", QUANTISED)
def test_kernels_that_start_early_change_no_bit(start, name):
    """They do from compute capability 9.0."""
    case = load_case(name)
    flags, fields = placed(case.model, 1, 1, "--chunk", 47), {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
    early, in_turn = (start(case.model, *flags, capability=capability).client for capability in ("9.0", "8.0"))
    fields["sampling"] = {"temperature": 0}
    assert early.generate(case.tokens[:61], **fields).tokens == in_turn.generate(case.tokens[:61], **fields).tokens


@pytest.mark.parametrize("capability", ["7.0", "7.5", "12.0,7.0"])
@pytest.mark.parametrize("name", QUANTISED)
def test_old_and_mixed_gpus_stream_a_prompt_and_decode(start, tmp_path, name, capability):
    case = load_case(name)
    gpus = len(capability.split(","))
    rules = host_experts(tmp_path, prefill_device=f"cuda:{gpus - 1}", layers=1)
    flags = (*placed(case.model, gpus, 0.4, "--chunk", 132), "--rules", rules)
    daemon = start(case.model, *flags, capability=capability)
    got = daemon.client.logits(case.tokens)
    assert logits_error(got, case.logits) <= case.tolerance
    plan = make_plan(case.model, *flags)
    streamed_to = {layer["streamed_to"] for layer in plan["layers"]} - {None}
    for device, gpu in zip(plan["devices"][1:], final_report(daemon), strict=False):
        assert launches(gpu, "gemm") and launches(gpu, "gemv")
        assert gpu["peak_bytes"] <= device["total"] - device["overhead"]
        if device["name"] in streamed_to:
            assert gpu["host_to_device_bytes"] > device["weights"] + device["staging"] / 4, "nothing was streamed"
    assert streamed_to


@pytest.mark.parametrize("seed", [1, 2])
def test_streaming_through_room_for_two_experts(start, tmp_path, seed):
    """Each half of the room is filled many times, so the copies and the kernels must both wait."""
    case = load_case("qwen3-moe-q4_k_m")
    flags = (*placed(case.model, 1, 0.2, "--chunk", 96), "--rules", host_experts(tmp_path, prefill_device="cuda"))
    gpu_plan = make_plan(case.model, *flags)["devices"][1]
    assert gpu_plan["staging"]
    daemon = start(case.model, *flags, seed=seed)
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    assert final_report(daemon)[0]["host_to_device_bytes"] > gpu_plan["weights"] + 1.5 * gpu_plan["staging"]


@pytest.mark.parametrize("turn", [1, 4])
def test_experts_stream_from_a_store_that_is_pinned_in_part_or_not_at_all(start, tmp_path, turn):
    case = load_case("qwen3-moe-q4_k_m")
    flags = (*placed(case.model, 1, 1, "--chunk", 96), "--rules", host_experts(tmp_path, prefill_device="cuda"))
    daemon = start(case.model, *flags, fail=f"cudaHostRegister:{turn}")
    wait_until(lambda: "cannot pin the weights" in daemon.log)
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    assert daemon.log.count("cannot pin the weights") == 1


def test_the_most_used_experts_are_on_the_gpu_after_a_restart(start, tmp_path):
    case = load_case("qwen3-moe")
    path = tmp_path / "counts.json"
    flags = (*placed(case.model, 1, 0.4, "--chunk", 47), "--hot-experts", "learn", "--expert-counts", path)
    daemon = start(case.model, *flags)
    daemon.client.logits(case.tokens)
    assert daemon.stop() == 0
    counts = json.loads(path.read_text())["counts"]
    for layer, row in zip(make_plan(case.model, *flags)["layers"], counts, strict=True):
        assert sum(row) and sum(row) % len(case.tokens) == 0
        assert min(row[e] for e in layer["experts"]["gpu0"]) >= max(row[e] for e in layer["experts"]["cpu"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"devices": 0}, "shows no GPU"),
        ({"driver": 0}, "no NVIDIA driver is installed"),
        ({"driver": 11.8}, "serves CUDA 11.8"),
        ({"devices": 1, "capability": 6.1}, "has compute capability 6.1, and kmoe needs 7.0"),
    ],
)
def test_without_a_usable_gpu_the_cpu_runs_unless_gpus_were_asked_for(start, settings, cause):
    case = load_case("llama")
    daemon = start(case.model, "--ctx", 192, **settings)
    assert daemon.log.count(cause) == 1 and daemon.client.status().kernels.gpus == 0
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    refused = start(case.model, "--gpus", 1, wait=False, **settings)
    assert refused.wait() == 1 and cause in refused.log


def test_kmoed_needs_no_cuda(start_daemon, tmp_path):
    (tmp_path / "bin").mkdir()
    shutil.copy(PROGRAMS / "kmoed", tmp_path / "bin")
    case = load_case("llama")
    assert len(start_daemon(case.model, bin_dir=tmp_path / "bin").client.generate_ids([1], 2)) == 2
    refused = run("kmoed", "--model", case.model, "--gpus", 1, bin_dir=tmp_path / "bin")
    assert refused.returncode == 1 and "kmoe-cuda.so" in refused.stderr


def test_memory_taken_by_another_program_is_explained(start):
    daemon = start(load_case("llama").model, "--gpus", 1, wait=False, fail="cudaMalloc")
    assert daemon.wait() == 1 and "lower --vram" in daemon.log


def assert_ends_with_the_fault(daemon):
    with pytest.raises(Refused, match="GPU [01] failed") as refused:
        daemon.client.generate_ids([1], 8)
    assert refused.value.fatal and daemon.wait() == 1 and "--gpus 0" in daemon.log


@pytest.mark.parametrize("graphs", [(), ("--no-graphs",)])
@pytest.mark.parametrize("kernel", [3, 14, 60])
def test_a_fault_on_a_gpu_ends_every_wait(start, kernel, graphs):
    case = load_case("qwen3-moe")
    daemon = start(case.model, *placed(case.model, 2, 0.4, "--chunk", 47), *graphs, fail=f"kernel:{kernel}")
    assert_ends_with_the_fault(daemon)


@pytest.mark.parametrize("graphs", [(), ("--no-graphs",)])
@pytest.mark.parametrize("kernel", [5, 15, 21, 39])
def test_a_fault_ends_the_wait_of_a_gpu_when_the_host_waits_for_none(start, tmp_path, kernel, graphs):
    """The first GPU has the layers, and the second their experts."""
    case, rules = load_case("qwen3-moe"), tmp_path / "rules.yaml"
    homes = {r"\.mlp\.experts$": "cuda:1", r"^model\.layers\.\d+$": "cuda:0"}
    rules.write_text(json.dumps([device_rule(name, generate_device=device) for name, device in homes.items()]))
    daemon = start(case.model, *placed(case.model, 2, 1), "--rules", rules, *graphs, fail=f"kernel:{kernel}")
    assert_ends_with_the_fault(daemon)


def test_a_fault_keeps_the_expert_counts_of_earlier_requests(start, tmp_path):
    case, path = load_case("qwen3-moe"), tmp_path / "counts.json"
    flags = (*placed(case.model, 1, 1), "--hot-experts", "learn", "--expert-counts", path)
    daemon = start(case.model, *flags, fail="kernel:100")
    daemon.client.logits([1])
    assert_ends_with_the_fault(daemon)
    assert all(sum(row) for row in json.loads(path.read_text())["counts"])


def test_a_fault_ends_the_daemon_though_the_disk_never_takes_the_counts(start, tmp_path):
    case, disk = load_case("qwen3-moe"), BusyDisk(tmp_path)
    flags = (*placed(case.model, 1, 1), "--hot-experts", "learn", *disk.flags)
    daemon = start(case.model, *flags, env=disk.env, fail="kernel:100")
    daemon.client.logits([1])
    assert_ends_with_the_fault(daemon)
    assert disk.files() and not disk.path.exists()


def test_a_fault_ends_a_pass_that_is_longer_than_a_gpus_queue(start, tmp_path):
    model = write_model(tmp_path / "model.gguf", DEEP, "Q8_0")
    assert_ends_with_the_fault(start(model, *placed(model, 2, 1), "--no-graphs", fail="kernel:3"))


def test_a_long_chunk_runs_its_experts_in_rounds(start, tmp_path):
    """Its pairs do not fit the scratch at once, as those of 1,024 tokens do."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_experts": 40, "num_experts_per_tok": 2}
    model, tokens = write_model(tmp_path / "model.gguf", DEEP | sizes, "Q8_0"), [n * n % 61 for n in range(1100)]
    logits = {}
    for chunk in 1100, 550:
        daemon = start(model, "--gpus", 1, "--threads", 1, "--ctx", 1152, "--chunk", chunk, unwritten=1)
        logits[chunk] = daemon.client.logits(tokens)
        gpu = final_report(daemon)[0]
        assert (launches(gpu, "assign_rounds"), launches(gpu, "combine")) == ((1, 3) if chunk == 1100 else (0, 2))
    assert logits_error(logits[1100], logits[550]) < 1e-5
