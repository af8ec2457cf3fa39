"""kmoe pull and large models: bounded ranges, and what is said before the download."""

import json
import random
import shutil
import threading

import pytest
from harness import BIN, CASES, DEMO_MODEL, FAMILIES, PATIENCE, load_case, load_family, run
from hub import MIB, REPOSITORY, Hub, Sparse, files_of, pulled, refusal
from model_configs import CONFIGS
from model_files import read_gguf, write_folder, write_gguf, write_split_gguf
from model_shapes import folder_tensors, gguf_metadata, gguf_tensors

pytestmark = pytest.mark.threads


NAME, RANGE = "m-Q4_K_M.gguf", 32 * MIB


@pytest.fixture(scope="module")
def weights():
    """Three ranges, no two of them alike."""
    return random.Random(1).randbytes(MIB + 7) * 65


@pytest.fixture
def hub():
    with Hub({}) as server:
        yield server


@pytest.fixture
def pull(hub, tmp_path):
    (tmp_path / "tmp").mkdir()
    env = hub.environment(tmp_path) | {"TMPDIR": str(tmp_path / "tmp")}
    yield lambda *flags, command="pull", **more: run("kmoe", command, REPOSITORY, *flags, env=env | more)
    assert not list((tmp_path / "tmp").iterdir())


def test_bounded_ranges_come_several_at_a_time(hub, pull, weights):
    hub.files, hub.max_range = {NAME: weights}, RANGE
    together = threading.Barrier(2, timeout=PATIENCE)
    hub.before_sending = lambda name, start: start and together.wait()
    assert pulled(pull("--force", "--retries", 0)).read_bytes() == weights
    assert sorted(hub.starts[NAME]) == [0, RANGE, 2 * RANGE]


@pytest.mark.parametrize("seed", range(3))
def test_ranges_that_break_off_leave_a_true_start_to_resume_from(hub, pull, tmp_path, weights, seed):
    rng = random.Random(seed)
    hub.files, hub.max_range, hub.max_reply = {NAME: weights}, RANGE, rng.randrange(9 * MIB, RANGE)
    hub.cuts = [rng.randrange(1, 9 * MIB) for _ in range(4)] + [None] * 9
    assert "status 503" in refusal(pull("--force", "--retries", 0))
    [part] = tmp_path.glob("hub/*/blobs/*.incomplete")
    kept = part.read_bytes()
    assert kept and weights.startswith(kept)
    hub.cuts = [rng.randrange(1, 9 * MIB) for _ in range(4)]
    hub.starts.clear()
    assert pulled(pull("--force")).read_bytes() == weights
    assert min(hub.starts[NAME]) == len(kept)


def test_a_server_that_ignores_ranges_is_asked_once(hub, pull, weights):
    hub.files, hub.ranges = {NAME: weights}, False
    assert pulled(pull("--force")).read_bytes() == weights and hub.starts[NAME] == [0]


@pytest.mark.parametrize("signs_ranges", [False, True])
def test_later_ranges_go_straight_to_the_storage_without_the_token(hub, pull, weights, signs_ranges):
    hub.files, hub.token = {NAME: weights}, "hf_secret"
    with Hub(hub.files) as hub.storage:
        hub.storage.signs_ranges = signs_ranges
        result = pull("--force", "--jobs", 1, "--retries", 0, HF_TOKEN="hf_secret")
    assert pulled(result).read_bytes() == weights and "warning" not in result.stderr
    assert {headers["Authorization"] for _, headers in hub.storage.requests} == {None}
    assert sum("/resolve/" in address for address, _ in hub.requests) == (3 if signs_ranges else 1)


@pytest.mark.parametrize("status", [401, 403])
def test_storage_that_refuses_is_asked_once_more_and_then_named(hub, pull, status):
    hub.files = {NAME: b"weights"}
    with Hub(hub.files) as hub.storage:
        hub.storage.outages = [(status, {})] * 3
        message = refusal(pull("--force"))
        assert f"storage at 127.0.0.1:{hub.storage.server_port} answered with status {status}" in message
        assert pulled(pull("--force")).read_bytes() == b"weights" and len(hub.storage.requests) == 4


def sparse_files(folder):
    return {path.name: path.read_bytes() if path.suffix == ".json" else Sparse(path) for path in folder.iterdir()}


def downloaded(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.glob("hub/*/blobs/*"))


@pytest.mark.parametrize("form", ["gguf", "split", "folder"])
def test_a_model_that_cannot_fit_is_refused_from_its_headers(hub, pull, tmp_path, form):
    config = CONFIGS["deepseek-v3"] | {"num_hidden_layers": 16, "moe_intermediate_size": 2**17}  # over 5 TB
    (folder := tmp_path / "model").mkdir()
    metadata = gguf_metadata(config) | {"general.description": "x" * (3 * MIB)}
    if form == "folder":
        write_folder(folder, config, folder_tensors(config, seed=None), shards=3)
    elif form == "split":
        write_split_gguf(folder, metadata, gguf_tensors(config, seed=None), 3)
    else:
        write_gguf(folder / NAME, metadata, gguf_tensors(config, seed=None))
    hub.files, hub.max_range = sparse_files(folder), RANGE
    message = refusal(pull())
    assert "does not fit this machine" in message and "--force" in message and downloaded(tmp_path) < 16 * MIB
    assert "more on the disk" in refusal(pull("--force"))


def test_memory_that_is_only_in_use_does_not_stop_a_pull(hub, tmp_path):
    """The kmoed beside this kmoe finds 1 MiB free."""
    shutil.copy(BIN / "kmoe", tmp_path)
    (tmp_path / "kmoed").write_text(f'#!/bin/sh\nexec "{BIN}/kmoed" --gpus 0 --ram 1M "$@"\n')
    (tmp_path / "kmoed").chmod(0o755)
    hub.files = files_of(DEMO_MODEL)
    result = run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path), bin_dir=tmp_path)
    assert pulled(result).exists() and "more memory than is free now" in result.stderr


def test_run_checks_with_the_daemons_options(hub, pull, tmp_path):
    hub.files = files_of(DEMO_MODEL)
    message = refusal(pull("Hi", "--connect", f"ipc://{tmp_path}/s", "--", "--gpus", 0, "--ram", "1M", command="run"))
    assert "does not fit this machine" in message and downloaded(tmp_path) < MIB


@pytest.mark.parametrize("fault", ["architecture", "tensor", "configuration", "configuration alone"])
def test_a_model_that_cannot_run_is_refused_unless_it_is_forced(hub, pull, tmp_path, fault):
    keys, tensors = read_gguf(load_case("qwen3-moe-q4_k_m").model)
    if fault == "architecture":
        keys["general.architecture"] = word = "mamba"
    elif fault == "tensor":
        del tensors[word := "output_norm.weight"]
    hub.files = {NAME: write_gguf(tmp_path / NAME, keys, tensors).read_bytes()}
    if fault.startswith("configuration"):
        hub.files = files_of(DEMO_MODEL) | {"config.json": json.dumps({"model_type": (word := "mamba")}).encode()}
    if fault.endswith("alone"):
        hub.files["model.safetensors"] = bytes(2 * MIB)
    message = refusal(pull())
    assert "cannot run here" in message and word in message and str(tmp_path) not in message
    assert downloaded(tmp_path) < MIB and not list(tmp_path.glob("hub/*/snapshots/*/*"))
    assert pulled(pull("--force")).exists()


@pytest.mark.parametrize("fault", ["garbage", "cut", "outage", "no room"])
def test_what_cannot_be_checked_is_only_warned_of(hub, pull, tmp_path, fault):
    whole = load_case("qwen3-moe-q4_k_m").model.read_bytes()
    hub.files = {NAME: {"garbage": b"GGUF" + b"\xff" * MIB, "cut": whole[:300]}.get(fault, whole)}
    hub.cuts = [None] * (fault == "outage")
    result = pull("--retries", 0, **({"TMPDIR": str(tmp_path / "absent")} if fault == "no room" else {}))
    assert pulled(result).read_bytes() == hub.files[NAME] and "cannot tell before the download" in result.stderr


def test_a_damaged_header_is_never_a_crash(hub, pull):
    rng, whole = random.Random(1), load_case("qwen3-moe-q4_k_m").model.read_bytes()[:20_000]
    for _ in range(10):
        at = rng.randrange(2000)
        hub.files = {NAME: whole[:at] + rng.choice([b"\xff" * 8, bytes(8), rng.randbytes(8)]) + whole[at + 8 :]}
        result = pull()
        assert "cannot run here" in result.stderr or pulled(result).read_bytes() == hub.files[NAME]


@pytest.mark.parametrize("name", CASES + FAMILIES)
def test_what_runs_passes_the_check(hub, pull, name):
    model = (load_case if name in CASES else load_family)(name).model
    hub.files = {
        path.name: path.read_bytes() for path in (model.iterdir() if model.is_dir() else [model]) if path.is_file()
    }
    result = pull()
    assert pulled(result).exists() and "warning" not in result.stderr


@pytest.mark.parametrize(
    "other, kind, is_model",
    [
        *((name, "model", False) for name in ["mtp-m.gguf", "dspark-m.gguf", "dflash-m.gguf", "Eagle3-m.gguf"]),
        ("m-Q8_0.imatrix.gguf", "imatrix", False),
        ("m-Q8_0-imatrix.gguf", "model", True),
    ],
)
def test_a_folder_has_the_hubs_rule_for_sidecars(tmp_path, other, kind, is_model):
    keys, tensors = read_gguf(load_case("qwen3-moe-q4_k_m").model)
    write_gguf(tmp_path / NAME, keys, tensors)
    write_gguf(tmp_path / other, keys | {"general.type": kind}, tensors)
    result = run("kmoed", "--model", tmp_path, "--plan", "--gpus", 0)
    assert "more than one GGUF model" in result.stderr if is_model else result.returncode == 0, result.stderr
    assert run("kmoed", "--model", tmp_path / other, "--plan", "--gpus", 0).returncode == 0
