"""kmoe run and kmoe stop, with real daemons."""

import os
import re
from pathlib import Path

import pytest
from harness import ONE_CORE, ROOT, run
from hub import REPOSITORY, Hub
from terminal import Terminal, plain

BUNDLED = ROOT / "docs/demo/tiny-austen"
INSTRUCTED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def connect(private_home):
    """An endpoint that no daemon of the machine's own can have."""
    flags = "--connect", f"ipc://{private_home}/run.sock"
    yield flags
    run("kmoe", *flags, "stop", check=True)


def test_from_a_name_to_a_chat_and_back(connect, tmp_path):
    with Hub({path.name: path.read_bytes() for path in BUNDLED.iterdir()}) as hub:
        env = hub.environment(tmp_path)
        with Terminal(*connect, "run", REPOSITORY, "--max-tokens", 5, "--", *ONE_CORE, env=env) as terminal:
            assert "pulling org/model" in terminal.prompt()
            assert re.search(r"\w.*\n\[(cut at )?\d token", plain(terminal.ask("Who is Emma?")))
            assert terminal.leave() == 0 and b"stays loaded" in terminal.unread
    assert run("kmoe", *connect, "run", REPOSITORY, "Hello", "--max-tokens", 5, env=env, check=True).stdout.strip()
    assert "already serves" in run("kmoe", *connect, "run", BUNDLED, "Hello").stderr
    assert "cannot take other options" in run("kmoe", *connect, "run", REPOSITORY, "--", "--ctx", 64, env=env).stderr

    stopped = re.search(r"pid (\d+)\) has stopped", run("kmoe", *connect, "stop", check=True).stderr)
    status = Path(f"/proc/{stopped[1]}/status")
    assert not status.exists() or "zombie" in status.read_text()
    assert "no daemon is running" in run("kmoe", *connect, "stop", check=True).stderr
    # The hub has gone, and the cache is enough.
    run("kmoe", *connect, "run", REPOSITORY, "Hello", "--max-tokens", 5, "--", *ONE_CORE, env=env, check=True)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["./absent.gguf"], "cannot open ./absent.gguf"),
        ([BUNDLED, "Hi", "--", "--ram", "1K"], "ended before it was ready"),
        ([BUNDLED, "Hi", "--", "--no-such-flag"], "--no-such-flag"),
        ([BUNDLED, "two", "words"], "put quotes around"),
    ],
)
def test_what_cannot_start_is_explained(connect, arguments, words):
    result = run("kmoe", *connect, "run", *arguments)
    assert result.returncode and words in result.stderr


def test_stop_spares_what_is_not_kmoed(scripted):
    result = scripted.kmoe("stop")
    assert result.returncode == 1 and "which is not kmoed" in result.stderr


@pytest.mark.skipif(bool(os.environ.get("SANITIZE")), reason="a real model takes minutes under a sanitizer")
def test_a_sensible_chat_with_a_real_model(connect):
    if (result := run("kmoe", "pull", INSTRUCTED, "--retries", 1)).returncode:
        pytest.skip(f"the hub did not give {INSTRUCTED}: {result.stderr}")
    with Terminal(*connect, "run", INSTRUCTED, "--temperature", 0, "--max-tokens", 24, "--", *ONE_CORE) as terminal:
        terminal.prompt()
        assert "Paris" in terminal.ask("What is the capital of France?")
        assert "Madrid" in terminal.ask("And what is the capital of Spain?")
        third = terminal.ask("And of Italy?")
        assert "Rome" in third and int(re.search(r"(\d+) cached", third)[1]) > 0
        assert terminal.leave() == 0
