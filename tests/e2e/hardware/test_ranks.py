"""Several hosts under mpirun, each in a network namespace of its own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from beside import beside_a_reply
from block_drafters import PAIRS, block_error
from gpus import PROGRAMS, placed
from harness import (
    BIN,
    DEMO_MODEL,
    ONE_CORE,
    PATIENCE,
    Refused,
    cpu_ticks,
    ids_of,
    load_case,
    load_family,
    logits_error,
    logprobs_error,
    run,
    wait_until,
)
from model_configs import CONFIGS
from model_files import encode, read_folder, write_folder
from model_shapes import write_model
from mtp_files import draft_logits, glm
from namespaces import Network, lacking
from quantised_folders import write_quantised

CASE = load_case("qwen3-moe")
SMALL = (*ONE_CORE, "--ctx", 512)
PLAN = ("--model", CASE.model, "--plan", "--json", "--gpus", "0")


@pytest.fixture(scope="module")
def hosts():
    if reason := lacking():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="kmoe-") as folder:
        network = Network(folder, 3)
        yield network
        network.close()


@pytest.fixture
def start(hosts, start_daemon):
    """start(ranks, model, *flags, own=()), where `own` has more flags for each rank. Each must end well."""
    started = []

    def start_ranks(ranks, model, *flags, own=(), options=(), **keywords):
        started.append(start_daemon(model, *flags, prefix=hosts.mpirun(ranks, *own, options=options), **keywords))
        return started[-1]

    yield start_ranks
    try:
        for daemon in started:
            if not daemon.ended:
                os.kill(hosts.daemon(0), signal.SIGTERM)
                assert daemon.wait() == 0 and "error" not in daemon.log, daemon.log
    finally:
        hosts.clear()


@pytest.fixture(autouse=True)
def open_mpi_keeps_memory(monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")


def endless(client):
    request = client.send(generate={"tokens": [1], "ignore_eos": True})
    client.receive(request)
    return request


@pytest.mark.parametrize(
    ("ranks", "case", "flags"),
    [
        (3, load_case("deepseek-v3-q4_k_m"), ("--shards", 2)),
        (2, CASE, ("--chunk", 1)),
        (3, load_family("gpt-oss-mxfp4"), ("--chunk", 7)),
        (2, load_family("deepseek-v4"), ()),
        (2, load_family("deepseek-v4.1"), ()),
        (2, load_family("gemma4-moe"), ("--chunk", 7)),
        (2, load_family("glm5-next"), ("--chunk", 7)),
        (2, load_family("qwen4-exp"), ("--chunk", 7)),
    ],
    ids=["deepseek-v3", "qwen3-moe", "gpt-oss", "deepseek-v4", "deepseek-v4.1", "gemma4", "glm5-next", "qwen4-exp"],
)
def test_logits_are_one_hosts(start, cpu_logits, ranks, case, flags):
    client = start(ranks, case.model, *SMALL, *flags).client
    got = client.logits(case.tokens)
    assert logits_error(got, case.logits) <= case.tolerance
    assert logits_error(got, cpu_logits(case.model, case.tokens, *flags)) < case.tolerance / 4
    assert np.array_equal(got, client.logits(case.tokens))
    assert [(host.rank, host.name) for host in client.status().hosts] == [(1, "beta"), (2, "gamma")][: ranks - 1]
    assert all(host.experts and host.exchanges for host in client.status().hosts)


@pytest.mark.parametrize("variant", ["modelopt", "gptq-act-order"])
def test_global_scales_and_act_order_on_another_host(start, cpu_logits, tmp_path, variant):
    model, tokens = write_quantised(tmp_path, variant), list(range(3, 43))
    client = start(2, model, *SMALL).client
    assert logits_error(client.logits(tokens), cpu_logits(model, tokens)) < 0.005
    assert all(host.experts and host.exchanges for host in client.status().hosts)


def test_each_rank_holds_its_share_and_no_more(start, hosts, tmp_path):
    config = CONFIGS["qwen3-30b"] | {"num_hidden_layers": 2, "vocab_size": 320, "num_experts": 32}
    model = write_model(tmp_path / "m.gguf", config)
    daemon = start(3, model, *SMALL, own=("--ram 84M", "--ram 60M", "--ram 120M"))
    daemon.client.generate(CASE.tokens, max_tokens=2)
    status = daemon.client.status()
    assert [status.devices[0].experts, *(host.experts for host in status.hosts)] == pytest.approx([16, 16, 32], abs=2)
    for rank, weights in enumerate([status.devices[0].weight_bytes, *(host.weight_bytes for host in status.hosts)]):
        lines = dict(line.split(":") for line in Path(f"/proc/{hosts.daemon(rank)}/status").read_text().splitlines())
        assert int(lines["RssShmem"].split()[0]) << 10 == pytest.approx(weights, abs=8 << 20)
        read = int(Path(f"/proc/{hosts.daemon(rank)}/io").read_text().split("read_bytes:")[1].split()[0])
        assert read < weights * 1.3 + (16 << 20)
    assert "host 2   gamma: " in daemon.kmoe("status").stdout and "host 1   beta: " in daemon.kmoe("top").stdout
    assert 'kmoe_host_exchanges_total{rank="2"} ' in daemon.kmoe("status", "--prometheus").stdout


def test_batches_prefixes_and_one_exchange_a_layer(start, start_daemon, without_ties):
    model = without_ties(CASE.model)
    client, alone = start(3, model, *SMALL, "--speculation", "off").client, start_daemon(model, *SMALL).client
    prompts = [CASE.tokens[first:96] for first in (0, 5, 50, 90)]
    fields = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}
    replies = [client.collect_generated(r) for r in [client.send(generate={"tokens": p, **fields}) for p in prompts]]
    status = client.status()
    assert status.rates.passes < 100
    assert all(0 < host.exchanges <= status.rates.passes * status.model.layers for host in status.hosts)
    prompts.append(prompts[0] + ids_of(replies[0]) + [7, 8])
    replies.append(client.generate(prompts[-1], **fields))
    assert replies[-1].usage.cached_tokens == 128
    for prompt, reply in zip(prompts, replies, strict=True):
        assert logprobs_error(alone, prompt, reply) < 0.01


def test_drafts_of_the_mtp_layer(start, start_daemon):
    model = DEMO_MODEL
    got, expected = (
        daemon.client.collect_logits(daemon.client.send(logits={"tokens": list(range(30)), "draft": True}))
        for daemon in (start(2, model, *SMALL), start_daemon(model, *SMALL))
    )
    assert logits_error(got, expected) < 0.01


def test_a_block_drafter_with_experts(start, tmp_path):
    pair = PAIRS["deepseek_v41"]()
    model, _ = pair.write(tmp_path, "folder")
    assert block_error(start(2, model, *SMALL).client, pair, list(range(30))) < 0.003


def test_each_rank_needs_the_mtp_file(start, start_daemon, tmp_path):
    config, tensors = glm()
    layer = {name: t for name, t in tensors.items() if f".layers.{config['num_hidden_layers']}." in name}
    model = write_folder(tmp_path / "model", config, {name: t for name, t in tensors.items() if name not in layer})
    flag = f"--draft-model {write_folder(tmp_path / 'draft', config, layer)}"
    daemon = start(2, model, *SMALL, own=(flag, ""), wait=False)
    assert daemon.wait() != 0 and "--draft-model" in daemon.log
    got, expected = (
        draft_logits(daemon.client, list(range(30)))
        for daemon in (start(2, model, *SMALL, *flag.split()), start_daemon(model, *SMALL, *flag.split()))
    )
    assert logits_error(got, expected) < 0.01


def test_with_a_gpu_and_a_disk_on_rank_0(start):
    case = load_case("deepseek-v3-q4_k_m")
    flags = (*placed(case.model, 1, 0.6), "--offload-disk")
    client = start(2, case.model, *flags, own=("--ram 1K", "--ram 150K"), bin_dir=PROGRAMS).client
    assert logits_error(client.logits(case.tokens), case.logits) <= case.tolerance
    assert len(client.generate_ids(case.tokens[:3], 4)) == 4
    status = client.status()
    assert status.devices[1].experts and status.disk.misses and status.hosts[0].exchanges


def threads_for_all_cores():
    """What one daemon would take, even where the tests themselves are kept to some of the cores."""
    command = ["taskset", "--cpu-list", f"0-{os.cpu_count() - 1}", BIN / "kmoed", *PLAN]
    return json.loads(subprocess.check_output(command, timeout=PATIENCE))["threads"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--map-by node", False),
        ("--bind-to core", True),
        ("--bind-to-core", True),
        ("--cpu-set 0", True),
        ("--cpu-list 0", True),
        ("--cpus-per-proc 1", True),
        ("--map-by node:pe=1", True),
        ("--rankfile ranks", True),
    ],
)
def test_a_binding_that_was_asked_for_is_kept(hosts, tmp_path, options, kept):
    (tmp_path / "ranks").write_text(f"rank 0={hosts.names[0]} slot=0\n")
    command = [*hosts.mpirun(1, options=options.split()), BIN / "kmoed", *PLAN]
    shown = json.loads(subprocess.check_output(list(map(str, command)), cwd=tmp_path, timeout=PATIENCE))
    assert shown["threads"] == (1 if kept else threads_for_all_cores())


def test_ranks_take_all_their_cores_and_none_when_idle(start, hosts):
    daemon = start(2, CASE.model, "--gpus", 0, "--ctx", 64)
    threads = threads_for_all_cores()
    assert daemon.client.status().kernels.threads == threads and f"with {threads} threads" in daemon.log
    daemon.client.generate_ids([1], 8)
    time.sleep(0.3)
    pids = [hosts.daemon(rank) for rank in (0, 1)]
    before = list(map(cpu_ticks, pids))
    time.sleep(1.5)
    assert all(cpu_ticks(pid) - earlier < 15 for pid, earlier in zip(pids, before, strict=True))


def test_a_plan_for_the_hosts(hosts):
    def plan(*own):
        command = [
            *hosts.mpirun(2, *own),
            BIN / "kmoed",
            "--model",
            load_case("deepseek-v3-q4_k_m").model,
            "--plan",
            "--json",
        ]
        return subprocess.run([*map(str, command), "--gpus", "0"], capture_output=True, text=True, timeout=PATIENCE)

    result = plan()
    assert result.returncode == 0, result.stderr
    shown = json.loads(result.stdout)
    assert [entry["name"] for entry in shown["elsewhere"]] == ["host1"] and set(shown["layers"][-1]["experts"]) == {
        "cpu",
        "host1",
    }


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (signal.SIGKILL, r"(rank 2 \(gamma\)|another rank) is gone"),
        (signal.SIGTERM, r"rank 2 \(gamma\) was told to stop"),
    ],
)
def test_a_killed_rank_ends_the_service(start, hosts, sent, words):
    daemon = start(3, CASE.model, *ONE_CORE, "--ctx", 100000)
    request = endless(daemon.client)
    os.kill(hosts.daemon(2), sent)
    with pytest.raises(Refused, match=words):
        daemon.client.collect(request)
    assert daemon.wait() != 0
    assert re.search(f"kmoed: error: {words}", daemon.log) and re.search("rank 2 .*gamma", daemon.log)
    wait_until(lambda: not any(map(hosts.daemon, range(3))))


@pytest.mark.parametrize("busy", [True, False])
def test_a_cut_link_ends_both_sides_and_has_systemd_restart(start, hosts, tmp_path, busy):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(PATIENCE)
        flags = (*ONE_CORE, "--ctx", 100000, "--link-timeout", 2)
        daemon = start(2, CASE.model, *flags, env={"NOTIFY_SOCKET": str(tmp_path / "notify")})
        while b"READY=1" not in manager.recv(8192):
            pass
        request = busy and endless(daemon.client)
        hosts.plug(1, False)
        words, cut = "rank 1 (beta) has not been heard from for 2 s", time.monotonic()
        assert manager.recv(8192).decode().startswith(f"WATCHDOG=trigger\nSTATUS={words}")
        assert 1 < time.monotonic() - cut < 12
        if busy:
            with pytest.raises(Refused, match=r"INTERNAL: rank 1 \(beta\) has not been heard from"):
                daemon.client.collect(request)
        wait_until(lambda: not hosts.daemon(0) and not hosts.daemon(1))
    wait_until(lambda: f"kmoed: error: {words}" in daemon.log)
    daemon.process.kill()
    daemon.wait()


def other_weights(folder):
    config, tensors = read_folder(CASE.model)
    changed = {name: encode(-tensor.values(), tensor.type) for name, tensor in tensors.items() if ".experts.2." in name}
    return write_folder(folder, config, tensors | changed)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        (other_weights, "differ in their weights"),
        (lambda _: load_case("deepseek-v3-q4_k_m").model, "differ in their shapes, types or settings"),
        (lambda folder: folder, "rank 1 (beta) has failed: "),
    ],
    ids=["weights", "shapes", "missing"],
)
def test_ranks_with_different_models_load_nothing(start, tmp_path, theirs, words):
    daemon = start(2, CASE.model, *SMALL, own=("", f"--model {theirs(tmp_path / 'm')}"), wait=False)
    assert daemon.wait() != 0
    assert words in daemon.log and "rank 1 (beta)" in daemon.log and "loaded" not in daemon.log


def test_ranks_of_different_versions(start, hosts, tmp_path):
    shutil.copytree(BIN.parent / "lib/kmoe", tmp_path / "lib/kmoe")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/kmoed").write_bytes((BIN / "kmoed").read_bytes().replace(b", protocol 1\0", b", protocol 9\0"))
    (tmp_path / "bin/kmoed").chmod(0o755)
    command = hosts.mpirun(2)
    command[-2] = f'[ $OMPI_COMM_WORLD_RANK = 0 ] && exec {BIN}/kmoed "$@"; exec {tmp_path}/bin/kmoed "$@"'
    command += ["--model", CASE.model, "--plan", "--gpus", 0]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE)
    assert (
        result.returncode and "protocol 9, and rank 0" in result.stderr and "install the same version" in result.stderr
    )


def test_a_build_without_the_module_says_so(tmp_path):
    (tmp_path / "bin").mkdir()
    shutil.copy(BIN / "kmoed", tmp_path / "bin")
    result = run("kmoed", "--model", CASE.model, bin_dir=tmp_path / "bin", env={"OMPI_COMM_WORLD_SIZE": "2"})
    assert result.returncode == 1 and "no MPI module" in result.stderr and "kmoe-mpi" in result.stderr


def test_a_reply_runs_between_the_layers_of_a_prompt(start):
    client = start(2, CASE.model, *SMALL, "--chunk", 36, "--no-prefix-cache", "--speculation", "off").client
    rows, _ = wait_until(lambda: beside_a_reply(client, tokens=CASE.tokens))
    assert logits_error(rows, CASE.logits) <= CASE.tolerance
