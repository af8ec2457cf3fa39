"""Kimi's and Moonlight's tiktoken.model."""

import json
import shutil

import pytest
from harness import ROOT, load_family
from vocabularies import detokenize, tokenize

SOURCE = ROOT / "tests/fixtures/tiktoken"
EXPECTED = json.loads((SOURCE / "expected.json").read_text())
LINES = (SOURCE / "tiktoken.model").read_bytes()


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(load_family("kimi-k2-int4").model, tmp_path, dirs_exist_ok=True)
    return shutil.copytree(SOURCE, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "saved",
    [LINES, b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n") + b"\r\n", LINES.replace(b" ", b" \t").rstrip()],
    ids=["as published", "on Windows", "other spacing"],
)
def test_ids_are_those_of_transformers(start_daemon, folder, saved):
    (folder / "tiktoken.model").write_bytes(saved)
    daemon = start_daemon(folder, "--gpus", 0, "--ctx", 64)
    for text, ids in EXPECTED.items():
        assert tokenize(daemon, text) == ids
        if "<|" not in text:
            assert detokenize(daemon, ids) == text


def test_markers_stay_out_of_text_and_thinking_stays_in(start_daemon, folder):
    daemon = start_daemon(folder, "--vocab-only")
    text, ids = list(EXPECTED.items())[-1]
    assert detokenize(daemon, ids, "--no-special") == "userthe model<think>the weights</think>"
    assert detokenize(daemon, tokenize(daemon, text, "--literal")) == text


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("tiktoken.model", LINES + b"not base64! 420\n", "line 421 is not a token in base64"),
        ("tiktoken.model", LINES + b"YWJj\n", "line 421 is not a token in base64"),
        ("tiktoken.model", LINES + b"YWJj 7\n", "line 421 has the rank 7"),
        ("tiktoken.model", b"", "tiktoken.model: it is not a list of tokens"),
        ("tiktoken.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer_config.json", None, "no tokenizer_config.json"),
    ],
    ids=["not base64", "no rank", "rank twice", "empty", "pointer", "no names"],
)
def test_a_faulty_file_is_named(start_daemon, folder, name, contents, words):
    (folder / name).unlink()
    if contents is not None:
        (folder / name).write_bytes(contents)
    daemon = start_daemon(folder, "--gpus", 0, wait=False)
    assert daemon.wait() == 1
    assert words in daemon.log
