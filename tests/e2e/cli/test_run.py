"""kmoe run and kmoe stop, with real daemons."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import BIN, DEMO_MODEL, ONE_CORE, run
from hub import REPOSITORY, Hub, files_of
from model_files import read_gguf, write_gguf, write_split_gguf
from terminal import Terminal, plain

INSTRUCTED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def connect(private_home):
    """An endpoint that no daemon of the machine's own can have."""
    flags = "--connect", f"ipc://{private_home}/run.sock"
    yield flags
    run("kmoe", *flags, "stop", check=True)


def test_from_a_name_to_a_chat_and_back(connect, tmp_path):
    with Hub(files_of(DEMO_MODEL)) as hub:
        env = hub.environment(tmp_path)
        with Terminal(*connect, "run", REPOSITORY, "--max-tokens", 5, "--", *ONE_CORE, env=env) as terminal:
            assert "pulling org/model" in terminal.prompt()
            assert re.search(r"\w.*\n\[(cut at )?\d token", plain(terminal.ask("Who is Emma?")))
            assert terminal.leave() == 0 and b"stays loaded" in terminal.unread
    assert run("kmoe", *connect, "run", REPOSITORY, "Hello", "--max-tokens", 5, env=env, check=True).stdout.strip()
    assert "already serves" in run("kmoe", *connect, "run", DEMO_MODEL, "Hello").stderr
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
        ([DEMO_MODEL, "Hi", "--", "--ram", "1K"], "ended before it was ready"),
        ([DEMO_MODEL, "Hi", "--", "--no-such-flag"], "--no-such-flag"),
        ([DEMO_MODEL, "two", "words"], "put quotes around"),
        ([DEMO_MODEL, "Hi", "--", "-t", 1, "-m", "other.gguf"], "name only one"),
        ([DEMO_MODEL, "Hi", "--", "--model=other.gguf"], "name only one"),
    ],
)
def test_what_cannot_start_is_explained(connect, arguments, words):
    result = run("kmoe", *connect, "run", *arguments)
    assert result.returncode and words in result.stderr


@pytest.fixture
def ask(connect):
    """ask(model, *flags) runs kmoe run for one token."""
    return lambda model, *flags, env=None: run("kmoe", *connect, "run", model, "Hi", "--max-tokens", 1, *flags, env=env)


def answered(result):
    assert result.returncode == 0 or ("already serves" in result.stderr and not result.stdout), result.stderr
    return result.returncode == 0


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    run("kmoe-convert", "quantize", DEMO_MODEL, path, "--quant-method", "int8", "--threads", 1, check=True)
    return path


def rewrite(path):
    with path.open("r+b") as file:
        file.write(file.read(1))


def rewrite_keeping_times(path):
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_keeping_times(path):
    shutil.copy2(path, path.with_name("new")).rename(path)


CHANGES = {
    "weights rewritten": lambda folder: rewrite(folder / "model.safetensors"),
    "times put back": lambda folder: rewrite_keeping_times(folder / "model.safetensors"),
    "weights replaced": lambda folder: replace_keeping_times(folder / "model.safetensors"),
    "configuration": lambda folder: rewrite(folder / "config.json"),
    "tokenizer": lambda folder: rewrite(folder / "tokenizer.json"),
    "file removed": lambda folder: (folder / "generation_config.json").unlink(),
    "file moved in": lambda folder: (folder / "draft").rename(folder / "chat_template.jinja"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_folder_that_has_changed_is_not_the_served_model(ask, tmp_path, change):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model")
    (folder / "draft").write_text("{{ messages }}")
    assert answered(ask(os.path.relpath(folder), "--", *ONE_CORE))
    (folder / "notes.json").write_text("{}")
    assert answered(ask(folder))
    CHANGES[change](folder)
    assert not answered(result := ask(folder)) and "as it was before" in result.stderr


def test_a_file_is_known_by_any_name_until_it_changes(ask, tmp_path, gguf):
    path = Path(shutil.copy(gguf, tmp_path))
    assert answered(ask(path, "--", *ONE_CORE)) and answered(ask(tmp_path))
    path.chmod(0o600)
    (tmp_path / "mtp-link.gguf").hardlink_to(path)
    (tmp_path / "link").symlink_to(path.name)
    assert all(answered(ask(tmp_path / name)) for name in ("", path.name, "link", "mtp-link.gguf"))
    other = shutil.copy2(path, tmp_path / "other.gguf")
    assert not answered(ask(other)) and not answered(ask(tmp_path))
    rewrite(path)
    assert not answered(ask(path))


@pytest.mark.parametrize("padding", [0, 100 << 20], ids=["hashed whole", "sampled"])
def test_a_rewrite_with_the_times_put_back_is_noticed_on_the_first_run(start_daemon, tmp_path, gguf, padding):
    path = Path(shutil.copy(gguf, tmp_path))
    os.truncate(path, path.stat().st_size + padding)
    daemon = start_daemon(path, *ONE_CORE)
    command = "kmoe", "--connect", daemon.endpoint, "run", path, "Hi", "--max-tokens", 1
    rewrite_keeping_times(path)
    assert not answered(run(*command))
    rewrite_keeping_times(path)  # which restores the content
    assert answered(run(*command))


def test_another_revision_or_quantisation_is_not_the_served_model(ask, tmp_path, gguf):
    weights = gguf.read_bytes()
    with Hub({"m-UD-Q8_0.gguf": weights, "m-Q8_0.gguf": weights + b"1", "m-Q4_K_M.gguf": weights + b"2"}) as hub:
        env, first = hub.environment(tmp_path), hub.commit
        assert answered(ask("org/model:UD-Q8_0", "--", *ONE_CORE, env=env))
        assert answered(ask(f"org/model@{first}:UD-Q8_0", env=env))
        assert answered(ask("org/model:UD-Q8_0", env=hub.environment(tmp_path / "another user")))
        hub.starts.clear()
        assert not answered(ask("org/model:Q4_K_M", env=env))
        assert not answered(ask("org/model:UD-Q8_0", "--revision", "v2", env=env)) and not hub.starts
        assert not answered(ask("org/model:Q8_0", env=env))
        for name, same in ("README.md", True), ("m-UD-Q8_0.gguf", False):
            hub.files[name] = weights + b"3"
            run("kmoe", "pull", "org/model:UD-Q8_0", env=env, check=True)
            assert answered(ask("org/model:UD-Q8_0", env=env)) == same


def test_a_part_of_a_name_is_looked_up_on_the_hub_once(ask, tmp_path, gguf):
    with Hub({"m-UD-Q8_0.gguf": gguf.read_bytes()}) as hub:
        env = hub.environment(tmp_path)
        run("kmoe", "pull", "org/model:Q8_0", env=env, check=True)
        hub.requests.clear()
        assert answered(ask("org/model:Q8_0", "--", *ONE_CORE, env=env)) and not hub.requests


def test_each_part_of_a_split_model_counts(ask, tmp_path, gguf):
    write_split_gguf(tmp_path, *read_gguf(gguf), 3)
    first, second, third = sorted(tmp_path.iterdir())
    imatrix = write_gguf(tmp_path / "model-imatrix.gguf", {"general.type": "imatrix"}, {})
    assert answered(ask(tmp_path, "--", *ONE_CORE)) and not answered(ask(imatrix))
    rewrite(imatrix)
    assert answered(ask(second)) and answered(ask(tmp_path))
    rewrite(third)
    assert not answered(ask(first))


def test_a_daemon_that_starts_during_the_download_does_not_answer(ask, tmp_path, gguf):
    with Hub(files_of(DEMO_MODEL)) as hub:
        others = []
        hub.before_sending = lambda name, _: name == "config.json" and others.append(ask(gguf, "--", *ONE_CORE))
        assert not answered(ask(REPOSITORY, env=hub.environment(tmp_path)))
        assert answered(others[0])


def test_a_daemon_that_wins_the_race_to_the_socket_does_not_answer(connect, tmp_path, gguf):
    """The kmoed beside this kmoe lets another one start first."""
    shutil.copy(BIN / "kmoe", tmp_path)
    other = shlex.join(map(str, [BIN / "kmoe", *connect, "run", gguf, "Hi", "--max-tokens", 1, "--", *ONE_CORE]))
    (tmp_path / "kmoed").write_text(f'#!/bin/sh\n{other}\nexec {shlex.quote(str(BIN / "kmoed"))} "$@"\n')
    (tmp_path / "kmoed").chmod(0o755)
    assert not answered(run("kmoe", *connect, "run", DEMO_MODEL, "Hi", bin_dir=tmp_path))


def test_a_chat_keeps_to_the_model_that_was_named(ask, connect, gguf):
    with Terminal(*connect, "run", DEMO_MODEL, "--max-tokens", 1, "--", *ONE_CORE) as terminal:
        terminal.prompt()
        for model in gguf, DEMO_MODEL:
            run("kmoe", *connect, "stop", check=True)
            assert answered(ask(model, "--", *ONE_CORE))
            shown = terminal.ask("Hello")
            assert ("another daemon has started" in shown, "1 token" in shown) == (model == gguf, model == DEMO_MODEL)
        assert terminal.leave() == 0


def test_each_daemon_keeps_its_log(ask, private_home, tmp_path, gguf):
    env, second = {"XDG_STATE_HOME": str(tmp_path)}, ("--connect", f"ipc://{private_home}/second.sock")
    assert answered(ask(DEMO_MODEL, "--", *ONE_CORE, env=env))
    first = (tmp_path / "kmoe/kmoed.log").read_text()
    try:
        result = run("kmoe", *second, "run", gguf, "Hi", "--max-tokens", 1, "--", *ONE_CORE, env=env, check=True)
    finally:
        run("kmoe", *second, "stop", check=True)
    assert "second.sock" in Path(re.search(r"its log is (.*)", result.stderr)[1]).read_text()
    assert "run.sock" in first and (tmp_path / "kmoe/kmoed.log").read_text().startswith(first)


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
