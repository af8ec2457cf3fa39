"""kmoe pull, against a hub of the tests' own."""

import hashlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import run
from hub import REPOSITORY, Hub

NAME, WEIGHTS = "model-Q4_K_M.gguf", random.Random(1).randbytes(300_000)
QUANTS = [
    "README.md", "mmproj-F16.gguf", "m-Q2_K.gguf", "m-Q2_K_L.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "a b#é.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "m-Q5_0-00001-of-00002.gguf",
]  # fmt: skip


@pytest.fixture
def hub():
    with Hub({NAME: WEIGHTS}) as server:
        yield server


@pytest.fixture
def pull(hub, tmp_path):
    return lambda name=REPOSITORY, *flags, **env: run("kmoe", "pull", name, *flags, env=hub.environment(tmp_path) | env)


def pulled(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.rstrip("\n"))


def refusal(result):
    assert result.returncode and not result.stdout
    return result.stderr


def test_a_checkpoint_takes_the_caches_layout_and_only_what_kmoed_reads(hub, pull, tmp_path):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    needed = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors.index.json": index}
    needed |= {"chat_template.jinja": b"", "one.safetensors": WEIGHTS, "two.safetensors": b"2"}
    hub.files = needed | dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "original/config.json"], b"x")
    folder, top = pulled(pull()), tmp_path / "hub/models--org--model"
    assert folder == top / "snapshots" / hub.commit
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == needed
    assert (folder / "one.safetensors").readlink() == Path("../../blobs", hashlib.sha256(WEIGHTS).hexdigest())
    assert (top / "refs/main").read_text() == hub.commit

    hub.starts.clear()
    assert "up to date" in pull().stderr
    hub.files["config.json"] = b"{ }"
    assert pulled(pull()) == top / "snapshots" / hub.commit != folder
    assert list(hub.starts) == ["config.json"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_dropped_connection_is_resumed(hub, pull, ranges):
    hub.cuts, hub.ranges = [70_000, None, 100_000], ranges
    assert pulled(pull()).read_bytes() == WEIGHTS
    assert hub.starts[NAME] == ([0, 70_000, 70_000, 170_000] if ranges else [0] * 4)


@pytest.mark.parametrize("damaged", [False, True])
def test_the_next_run_goes_on_from_what_is_there(hub, pull, tmp_path, damaged):
    hub.cuts = [200_000, None]
    assert "status 503" in refusal(pull(REPOSITORY, "--retries", 0))
    [part] = tmp_path.glob("hub/*/blobs/*")
    assert part.suffix == ".incomplete" and not list(tmp_path.glob("hub/*/snapshots/*/*"))
    if damaged:
        part.write_bytes(bytes(200_000))
    hub.starts.clear()
    assert pulled(pull()).read_bytes() == WEIGHTS
    assert hub.starts[NAME] == [200_000, 0][: 1 + damaged]


@pytest.mark.parametrize(
    "name, sent, words",
    [
        (NAME, WEIGHTS[:-1] + b"?", "wrong checksum"),
        ("config.json", b"[]", "wrong checksum"),
        (NAME, WEIGHTS + b"?", "is longer than"),
    ],
    ids=["sha256", "git", "long"],
)
def test_wrong_bytes_never_get_a_final_name(hub, pull, tmp_path, name, sent, words):
    if name != NAME:
        hub.files = {"config.json": b"{}", "model.safetensors": b"1"}
    hub.spoiled[name] = sent
    message = refusal(pull())
    assert name in message and words in message
    assert not list(tmp_path.glob("hub/*/snapshots/*/*")) and not list(tmp_path.glob("hub/*/refs/*"))
    hub.spoiled.clear()
    assert (pulled(pull()).parent if name == NAME else pulled(pull())).joinpath(name).read_bytes() == hub.files[name]


def test_a_branch_that_moves_is_not_mixed_with_its_past(hub, pull):
    hub.uploads = {NAME: b"newer"}
    assert "changed while" in refusal(pull())
    assert pulled(pull()).read_bytes() == b"newer"


def test_pulls_at_once_download_once(hub, pull):
    with ThreadPoolExecutor() as threads:
        assert {pulled(result).read_bytes() for result in threads.map(pull, [REPOSITORY] * 3)} == {WEIGHTS}
    assert hub.starts[NAME] == [0]


@pytest.mark.parametrize(
    "name, files",
    [
        ("org/model", QUANTS[4:5]),
        (" org/model:q2_k\n", QUANTS[2:3]),
        ("hf.co/org/model:UD-Q4_K_XL", QUANTS[5:6]),
        ("org/model:Q8_0", QUANTS[7:9]),
        ("https://huggingface.co/org/model/blob/main/a%20b%23%C3%A9.gguf?download=true", QUANTS[6:7]),
    ],
)
def test_the_choice_among_quantisations(hub, pull, name, files):
    hub.files = {path: path.encode() for path in QUANTS}
    assert pulled(pull(name)).read_text() == files[0]
    assert sorted(hub.starts) == files


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["org/model:Q4_K"], "bytes  UD-Q4_K_XL"),
        (["org/model:Q5_0"], "m-Q5_0-00002-of-00002.gguf is missing"),
        (["org/other"], "has no model org/other"),
        (["org/model", "--revision", "v2"], 'no branch, tag or commit "v2"'),
        (["model"], "write ORG/NAME"),
        (["org/../model"], "write ORG/NAME"),
        (["org/model", "--revision", "../.."], "is not a branch"),
    ],
)
def test_a_wrong_name_is_explained(hub, pull, arguments, words):
    hub.files = {path: path.encode() for path in QUANTS}
    message = refusal(pull(*arguments))
    assert words in message and not hub.starts


def test_a_listed_path_cannot_leave_the_cache(hub, pull):
    hub.files = {"../../../Q4_K_M.gguf": b"x"}
    assert "not a safe path" in refusal(pull()) and not hub.starts


def test_the_token_goes_to_the_hub_alone(hub, pull, tmp_path):
    hub.token = "hf_secret"
    assert "set HF_TOKEN" in refusal(pull())
    message = refusal(pull(HF_TOKEN="hf_wrong"))
    assert "does not accept your token" in message and "hf_wrong" not in message
    hub.refusal = "GatedRepo"
    assert "accept its terms" in refusal(pull())
    with Hub(hub.files) as hub.storage:
        assert pulled(pull(HF_TOKEN="hf_secret")).read_bytes() == WEIGHTS
        assert [headers["Authorization"] for _, headers in hub.storage.requests] == [None]
    for saved in b"hf_secret", b"\xef\xbb\xbfhf_secret\r\n":
        (tmp_path / "token").write_bytes(saved)
        assert "up to date" in pull().stderr


def test_a_proxy(hub, pull):
    with Hub(hub.files) as proxy:
        assert pulled(pull(http_proxy=proxy.url, no_proxy="", NO_PROXY="")).read_bytes() == WEIGHTS
    assert not hub.requests and all(address.startswith(hub.url) for address, _ in proxy.requests)


def test_without_the_hub_the_cache_serves(hub, pull):
    assert "unset HF_HUB_OFFLINE" in refusal(pull(HF_HUB_OFFLINE="1")) and not hub.requests
    path = pulled(pull())
    assert pulled(pull(HF_HUB_OFFLINE="1")) == path
    hub.__exit__()
    assert pulled(pull()) == path
    assert "check the network" in refusal(pull("org/other"))
