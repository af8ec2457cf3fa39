"""Hosts as users have them: a GPU that is shared, an older driver, a GPU out of reach, and no display at boot."""

import json
import os
import shutil
import subprocess

import pytest
from gpus import PROGRAMS, final_report, host_experts, placed, start_emulated
from harness import ROOT, load_case, logits_error, wait_until
from model_configs import CONFIGS
from model_shapes import write_model
from plans import make_plan

MIB, GIB = 1 << 20, 1 << 30
CASE = load_case("qwen3-moe-q4_k_m")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("used", "watchdog", "flags", "supply"),
    [
        (100, 0, (), 8 * GIB - 100 * MIB),  # as much as a context takes
        (600, 0, (), 7 * GIB - 600 * MIB),
        (100, 1, (), 7 * GIB - 100 * MIB),
        (600, 1, ("--vram", "7G"), 7 * GIB),
    ],
)
def test_a_gibibyte_is_left_on_a_gpu_that_others_use(used, watchdog, flags, supply):
    env = {"KMOE_EMULATE_USED_MIB": f"{used},0", "KMOE_EMULATE_WATCHDOG": f"{watchdog},0"}
    devices = make_plan(CASE.model, *flags, env=env, bin_dir=PROGRAMS)["devices"]
    assert [gpu["supply"] for gpu in devices[1:]] == [supply, 7 * GIB if flags else 8 * GIB]


def test_a_driver_before_12_3_records_graphs_without_overlapping_launches(start_daemon, tmp_path):
    flags = placed(CASE.model, 1, 1)
    old, new = (start_emulated(start_daemon, tmp_path, CASE.model, *flags, driver=driver) for driver in (12.2, 12.3))
    assert old.client.generate_ids([1], 3) == new.client.generate_ids([1], 3)


@pytest.mark.parametrize("env", [{}, {"CUDA_MODULE_LOADING": "LAZY"}])
def test_kernels_are_loaded_before_the_plan_unless_the_user_says_otherwise(tmp_path, monkeypatch, env):
    monkeypatch.delenv("CUDA_MODULE_LOADING", raising=False)
    make_plan(CASE.model, env=env | {"KMOE_EMULATE_REPORT": str(tmp_path / "report")}, bin_dir=PROGRAMS)
    assert json.loads((tmp_path / "report").read_text())["lazy_loading"] == bool(env)


def test_the_daemon_pins_the_store_by_itself(start_daemon, tmp_path):
    flags = (*placed(CASE.model, 1, 1), "--rules", host_experts(tmp_path, prefill_device="cuda"))
    daemon = start_emulated(start_daemon, tmp_path, CASE.model, *flags)
    wait_until(lambda: "of weights for the GPUs" in daemon.log)
    with open(f"/proc/{daemon.process.pid}/maps") as maps:
        assert {line.split()[1] for line in maps if "kmoe-store" in line} == {"r--s"}


@pytest.mark.parametrize(("pinned_mib", "vram"), [(120, "108M"), (24, "28M")])
def test_a_kv_cache_that_cannot_be_pinned_is_planned_again(start_daemon, tmp_path, pinned_mib, vram):
    """With the lower limit, no page at all can stay in RAM."""
    flags = ("--gpus", 1, "--threads", 1, "--ctx", 192, "--chunk", 64, "--hot-experts", "off")
    token = make_plan(CASE.model, "--gpus", 0, "--ctx", 4096, "--cache-tokens", 4096)["devices"][0]["cache"] // 4096
    flags += ("--cache-tokens", (pinned_mib << 20) // token, "--vram", vram)
    assert make_plan(CASE.model, *flags)["devices"][0]["cache"] > (pinned_mib - 1) << 20
    daemon = start_emulated(start_daemon, tmp_path, CASE.model, *flags, pinned_mib=pinned_mib)
    assert "the driver will not pin" in daemon.log
    assert logits_error(daemon.client.logits(CASE.tokens[:20]), CASE.logits[:20]) <= CASE.tolerance
    assert final_report(daemon)[0]["launches"]["store_kv"]


def test_the_drivers_tables_count_in_host_memory(tmp_path):
    model = write_model(tmp_path / "model.gguf", CONFIGS["deepseek-v3"], seed=None)
    flags = ("--ram", "512G", "--vram", "24G", "--gpus", 1, "--ctx", 8192)
    pinned, unpinned = make_plan(model, *flags), make_plan(model, *flags, "--rules", host_experts(tmp_path, "cpu"))
    assert pinned["pinned_bytes"] == pinned["devices"][0]["weights"] and not unpinned["pinned_bytes"]
    tables = pinned["devices"][0]["overhead"] - unpinned["devices"][0]["overhead"]
    assert tables == pinned["pinned_bytes"] // 64


@pytest.mark.parametrize(("vendor", "visible", "warns"), [("0x10de", "0", 1), ("0x10de", "", 0), ("0x1002", "0", 0)])
def test_a_gpu_that_cannot_be_used_gets_a_warning_with_the_cure(start_daemon, tmp_path, vendor, visible, warns):
    write_files(tmp_path, {"pci/1/vendor": vendor, "pci/1/class": "0x030000"})
    script = 'mount --bind "$0" /sys/bus/pci/devices && mount -t tmpfs none /proc/driver && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", script, tmp_path / "pci"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace")
    env = {"KMOE_EMULATE_DRIVER": "0", "CUDA_VISIBLE_DEVICES": visible}
    log = start_daemon(CASE.model, "--ctx", 64, bin_dir=PROGRAMS, env=env, prefix=prefix).log
    [line] = (line for line in log.splitlines() if "the CPU runs the model" in line)
    assert ("warning" in line, "install nvidia-driver" in line) == (warns, warns)


@pytest.mark.parametrize(
    ("tools", "commands"),
    [
        ([], []),
        (["nvidia-modprobe"], [f"nvidia-modprobe {flags}" for flags in ("-c 255", "-u -c 0", "-c 1", "-c 0")]),
        (["nvidia-smi"], ["nvidia-smi -L", "modprobe nvidia-uvm", "mknod -m 666 {}/dev/nvidia-uvm c 511 0"]),
    ],
)
def test_the_units_make_every_device_file_first(tmp_path, tools, commands):
    files = {f"bin/{tool}": f'#!/bin/sh\necho {tool} "$@"\n' for tool in (*tools, "modprobe", "mknod")}
    for slot, minor in ("0000:01:00.0", 1), ("0000:41:00.0", 0):
        files[f"proc/driver/nvidia/gpus/{slot}/information"] = f"Model: \t\t RTX\nDevice Minor: \t {minor}\n"
    write_files(tmp_path, files | {"proc/devices": "195 nvidia\n511 nvidia-uvm\n"})
    for tool in (tmp_path / "bin").iterdir():
        tool.chmod(0o755)
    for tool in "sed", "xargs", "tr":
        os.symlink(shutil.which(tool), tmp_path / "bin" / tool)
    output = subprocess.check_output([ROOT / "systemd/nvidia-devices", tmp_path], env={"PATH": tmp_path / "bin"})
    assert output.decode().splitlines() == [command.format(tmp_path) for command in commands]
