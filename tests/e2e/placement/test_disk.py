"""--offload-disk: experts that stay in the model's files."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from gpus import DEEP, PROGRAMS, device_rule, final_report, has_experts, placed, start_emulated
from harness import CASES, FAMILIES, FORBID, ONE_CORE, Refused, load_case, load_family, logits_error, preloading
from model_configs import CONFIGS
from model_files import encode, write_gguf
from model_shapes import gguf_metadata, gguf_tensors, write_model
from plans import make_plan, run_plan
from rates import with_rates

pytestmark = pytest.mark.sanitizer_every(6)

QUANTISED = load_case("deepseek-v3-q4_k_m")
NO_ROOM = ("--offload-disk", "--ram", "1K")
MIB = 1 << 20


def with_part_in_ram(model, part, *flags):
    """Flags for the other weights and that part of the routed experts."""
    least = json.loads(run_plan(model, "--json", "--gpus", 0, *NO_ROOM, *flags).stdout)
    [disk] = least["elsewhere"]
    return "--offload-disk", "--ram", int(least["store_bytes"] + part * disk["weights"]), *flags


@pytest.mark.parametrize("case", [*map(load_case, CASES), *map(load_family, FAMILIES)], ids=[*CASES, *FAMILIES])
def test_half_the_experts_on_disk_change_no_bit(start_daemon, cpu_logits, case):
    if not has_experts(case.model):
        assert not start_daemon(case.model, *ONE_CORE, "--offload-disk").client.status().HasField("disk")
        return
    flags = ("--chunk", 37, "--shards", 1 + len(case.model.name) % 3, "--speculation", "off")
    client = start_daemon(
        case.model, "--gpus", 0, "--ctx", 192, "--threads", 2, *with_part_in_ram(case.model, 0.5, *flags)
    ).client
    expected = cpu_logits(case.model, case.tokens, *flags)
    for _ in range(2):
        assert np.array_equal(client.logits(case.tokens), expected)
    assert client.status().disk.misses


@pytest.mark.parametrize("flags", [("--ram", "2M"), ("--ram", "1K", "--chunk", 1)])
def test_with_next_to_no_memory(start_daemon, flags):
    client = start_daemon(QUANTISED.model, *ONE_CORE, "--offload-disk", *flags).client
    assert logits_error(client.logits(QUANTISED.tokens), QUANTISED.logits) <= QUANTISED.tolerance


@pytest.mark.parametrize("forbidden", ["io_uring_setup", "O_DIRECT"])
def test_without_io_uring_or_direct_reads(start_daemon, cpu_logits, forbidden):
    prefix = [sys.executable, FORBID, forbidden]
    client = start_daemon(QUANTISED.model, *ONE_CORE, *NO_ROOM, prefix=prefix).client
    assert np.array_equal(client.logits(QUANTISED.tokens), cpu_logits(QUANTISED.model, QUANTISED.tokens))


def test_quantised_as_they_are_read(start_daemon, cpu_logits):
    case, flags = load_case("qwen3-moe"), ("--quant", "int8")
    assert np.array_equal(*(cpu_logits(case.model, case.tokens, *flags, *more) for more in (NO_ROOM, ())))


def test_beside_a_gpu(start_daemon):
    client = start_daemon(QUANTISED.model, *placed(QUANTISED.model, 1, 0.6), *NO_ROOM, bin_dir=PROGRAMS).client
    assert logits_error(client.logits(QUANTISED.tokens), QUANTISED.logits) <= QUANTISED.tolerance
    assert len(client.generate_ids(QUANTISED.tokens[:3], 4)) == 4
    assert client.status().devices[1].experts and client.status().disk.misses


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    """Enough for the expert cache to prefetch."""
    sizes = {"num_hidden_layers": 6, "vocab_size": 320, "hidden_size": 256, "moe_intermediate_size": 256}
    config = CONFIGS["qwen3-30b"] | sizes | {"num_attention_heads": 4, "num_experts": 96, "num_experts_per_tok": 4}
    return write_model(tmp_path_factory.mktemp("many") / "m.gguf", config, "Q4_K")


@pytest.mark.parametrize(("gpus", "hot_experts"), [(1, "frozen"), (2, "learn")])
def test_a_long_pass_takes_experts_from_vram_ram_and_disk(start_daemon, tmp_path, gpus, hot_experts):
    """The second prompt finds the caches as the first has left them."""
    model = write_model(tmp_path / "m.gguf", DEEP | {"num_hidden_layers": 3, "num_experts": 128}, "F32")
    flags = (*placed(model, gpus, 0.3, "--chunk", 36), *with_rates(tmp_path, (25e9,) * gpus, operations=5e10))
    flags += ("--hot-experts", hot_experts, "--no-prefix-cache")
    flags += ("--offload-disk", "--ram", make_plan(model, *flags)["store_bytes"] * 3 // 5)
    plan, tokens = make_plan(model, *flags), [n * n % 61 for n in range(100)]
    assert plan["long_pass"] >= len(tokens) and all(place["experts"] for place in plan["devices"] + plan["elsewhere"])
    daemon = start_emulated(start_daemon, tmp_path, model, *flags, races=1)
    expected = start_daemon(model, "--gpus", 0, "--threads", 1, "--ctx", 128).client.logits(tokens)
    for _ in range(2):
        assert logits_error(daemon.client.logits(tokens), expected) < 0.005
    assert daemon.client.status().disk.misses
    assert all(gpu["launches"]["list_experts"] for gpu in final_report(daemon)[:gpus])


@pytest.mark.parametrize("part", [0.02, 0.5, 0.9])
def test_replies_do_not_depend_on_what_the_expert_cache_holds(start_daemon, many_experts, part):
    flags, rng = ("--gpus", 0, "--ctx", 512, "--chunk", 200, "--speculation", "off"), np.random.default_rng(1)
    plain, spilt = (
        start_daemon(many_experts, *flags, *more).client for more in ((), with_part_in_ram(many_experts, part))
    )
    for length in 3, 300, 17, 120:
        prompt = rng.integers(320, size=length).tolist()
        fields = {"max_tokens": 20, "ignore_eos": True, "logprobs": True, "sampling": {"temperature": 3, "seed": 1}}
        assert spilt.generate(prompt, **fields).tokens == plain.generate(prompt, **fields).tokens
    disk = spilt.status().disk
    assert disk.misses and (
        disk.hits > disk.misses / 3 and disk.good_guesses > disk.guesses / 2 if part > 0.1 else not disk.guesses
    )


@pytest.mark.parametrize("routers", [["cuda:0"], ["cuda:0", "cuda:1", "cpu"]], ids=["one GPU", "in turns"])
def test_experts_are_read_ahead_when_a_gpu_routes(start_daemon, tmp_path, routers):
    """As in a trained model, a layer changes the residual stream little, so the next one's routing can be told."""
    sizes = {"num_hidden_layers": 6, "num_experts": 96, "num_experts_per_tok": 4}
    config = DEEP | sizes | {"moe_intermediate_size": 64}
    embedding = {"token_embd.weight": encode(np.random.default_rng(0).normal(0, 30, (64, 32)))}
    model = write_gguf(tmp_path / "m.gguf", gguf_metadata(config), gguf_tensors(config, "Q8_0", 0) | embedding)
    rules = [device_rule(r"\.experts$", generate_device="cpu", prefill_device="cpu")]
    rules += [
        device_rule(rf"\.{layer}\.(self_attn|mlp\.gate)$", generate_device=routers[layer % len(routers)])
        for layer in range(6)
    ]
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    flags = (*placed(model, min(len(routers), 2), 1), "--rules", tmp_path / "rules.yaml", "--speculation", "off")
    layers = make_plan(model, *flags)["layers"]
    assert len({layer["feed_forward"] for layer in layers}) == len(routers) and layers[0]["feed_forward"] != "cpu"
    plain, spilt = (
        start_daemon(model, *flags, *more, bin_dir=PROGRAMS).client for more in ((), with_part_in_ram(model, 0.5))
    )
    fields = {"max_tokens": 6, "ignore_eos": True, "top_logprobs": 3, "sampling": {"temperature": 3, "seed": 1}}
    assert spilt.generate([5, 6], **fields).tokens == plain.generate([5, 6], **fields).tokens
    disk = spilt.status().disk
    assert disk.good_guesses > 0.9 * disk.guesses and disk.good_guesses > 0.7 * disk.misses


def test_a_long_prompt_reads_an_expert_once_a_chunk_and_leaves_the_expert_cache_useful(start_daemon, many_experts):
    flags = ("--ctx", 1024, "--chunk", 256, "--no-prefix-cache", *with_part_in_ram(many_experts, 0.5))
    daemon, prompt = (
        start_daemon(many_experts, *ONE_CORE, *flags),
        np.random.default_rng(0).integers(320, size=1024).tolist(),
    )
    daemon.client.logits(prompt[:256])
    first = daemon.client.status().disk
    assert first.hits == 0 and first.misses <= first.experts and first.read_bytes <= first.weight_bytes
    daemon.client.logits(prompt)
    disk = daemon.client.status().disk
    assert disk.read_bytes - first.read_bytes < 4 * 0.6 * disk.weight_bytes
    line = f"{disk.hits} hits ({disk.hits / (disk.hits + disk.misses):.0%}), {disk.misses} reads"
    assert line in daemon.kmoe("status").stdout and line in daemon.kmoe("top").stdout
    assert f"kmoe_disk_hits_total {disk.hits}\n" in daemon.kmoe("status", "--prometheus").stdout


@pytest.mark.skipif(bool(os.environ.get("SANITIZE")), reason="a sanitizer takes memory of its own")
def test_memory_stays_within_the_budget(start_daemon, tmp_path):
    config = CONFIGS["qwen3-30b"] | {"num_hidden_layers": 3, "vocab_size": 320}
    model = write_model(tmp_path / "m.gguf", config)
    flags = with_part_in_ram(model, 0.5)
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 512, *flags)
    daemon.client.logits(list(range(320)))
    status = daemon.client.status()
    peak = int(Path(f"/proc/{status.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    assert status.disk.read_bytes > flags[2]
    assert peak <= flags[2] + status.devices[0].cache_bytes + 300 * MIB < model.stat().st_size


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite_keeping_its_time(path):
    status = path.stat()
    with open(path, "r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(4096))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [cut_short, overwrite_keeping_its_time])
def test_a_file_that_changes_fails_the_requests_by_name(start_daemon, tmp_path, damage):
    path = Path(shutil.copy(QUANTISED.model, tmp_path / "m.gguf"))
    daemon = start_daemon(path, *ONE_CORE, *NO_ROOM)
    daemon.client.logits(QUANTISED.tokens)
    damage(path)
    for request in [daemon.client.send(generate={"tokens": QUANTISED.tokens[n:]}) for n in range(3)]:
        with pytest.raises(
            Refused, match=rf"INTERNAL: expert \d+ of layer \d+ could not be read: {path} (has changed|became shorter)"
        ):
            daemon.client.collect(request)
    status = daemon.client.status()
    assert status.disk.failures and not status.cache.used_tokens and "could not be read" in daemon.log


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "qwen3.5-moe"])
def test_after_a_failed_read_nothing_wrong_is_kept(start_daemon, tmp_path, name):
    case, switch = load_family(name), tmp_path / "failing"
    prefix = [sys.executable, FORBID, "io_uring_setup"]
    env = preloading("failing_reads") | {"FAIL_READS_IF": str(switch)}
    flags, prompt = (*ONE_CORE, "--chunk", 72, "--speculation", "off"), case.tokens * 3
    client = start_daemon(case.model, *flags, *NO_ROOM, prefix=prefix, env=env).client
    client.generate(prompt[:72], max_tokens=1)
    switch.touch()
    with pytest.raises(Refused, match=r"could not be read: cannot read \S+model.safetensors: Input/output error"):
        client.generate(prompt)
    switch.unlink()
    fields = {"max_tokens": 10, "ignore_eos": True, "logprobs": True}
    got, plain = client.generate(prompt, **fields), start_daemon(case.model, *flags).client
    plain.generate(prompt[:72], max_tokens=1)
    expected = plain.generate(prompt, **fields)
    assert got.usage.cached_tokens == 64 and got.tokens == expected.tokens


def test_the_planner_adds_vram_ram_and_disk(tmp_path):
    model = write_model(tmp_path / "m.gguf", CONFIGS["deepseek-v3"], seed=None)
    machine = ("--ram", "320G", "--gpus", 1, "--vram", "24G")
    refusal = run_plan(model, *machine)
    assert refusal.returncode == 1 and "With --offload-disk it runs" in refusal.stderr
    plan = make_plan(model, *machine, "--offload-disk")
    host, gpu, disk = *plan["devices"], *plan["elsewhere"]
    assert host["experts"] + gpu["experts"] + disk["experts"] == 58 * 256
    assert 319 << 30 < host["weights"] + host["staging"] <= (320 << 30) + 2 * MIB
    assert all(layer["attention"] == "gpu0" for layer in plan["layers"]) and plan["context"] == 32768
    missing = disk["weights"] - host["staging"]
    assert host["weights"] + host["staging"] + gpu["weights"] + missing == pytest.approx(model.stat().st_size, rel=0.03)
    assert disk["read_per_token"] == pytest.approx(missing * 8 / 256, rel=0.03)
    assert " on disk" in run_plan(model, *machine, "--offload-disk").stdout
    assert not make_plan(model, "--ram", "1T", "--gpus", 0, "--offload-disk")["elsewhere"]
    hopeless = run_plan(model, "--ram", "4G", "--gpus", 0, "--offload-disk")
    assert hopeless.returncode == 1 and "even with its experts on disk" in hopeless.stderr
    assert "--offload-disk" not in run_plan(model, "--ram", "4G", "--gpus", 0).stderr
