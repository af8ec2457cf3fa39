"""The man pages and completions, in the real man, bash, zsh and fish, against what the programs' --help lists."""

import contextlib
import importlib
import os
import pty
import re
import shutil
import subprocess

import pytest
from harness import BIN, PATIENCE, ROOT, run

pytestmark = pytest.mark.plain_only

SHARE = BIN.parent / "share"
PROGRAMS = ["kmoe", "kmoed", "kmoe-convert"]
# In a folder that holds model.gguf and models/.
CASES = {
    "kmoe gen": {"generate"},
    "kmoe --connect tcp://host:1 --deadline=3 stat": {"status"},
    "kmoe --salt status generate --top-": {"--top-k", "--top-p", "--top-logprobs"},
    "kmoe generate status --ignore": {"--ignore-eos"},
    "kmoe generate -f mod": {"model.gguf", "models"},
    "kmoe generate --max-tokens mod": set(),
    "kmoe --key model.": {"model.gguf"},
    "kmoe perplexity --json model.": {"model.gguf"},
    "kmoe status mod": set(),
    "kmoed --model model.": {"model.gguf"},
    "kmoed --model=model.": {"model.gguf"},
    "kmoed -v --speculation ": {"auto", "lookup", "mtp", "off"},
    "kmoed --cache-type=q": {"q8_0"},
    "kmoed --listen a --list": {"--listen"},
    "kmoe-convert quantize --input-path mod": {"models"},
    "kmoe-convert quantize --quant-method Q5": {"Q5_K_S", "Q5_K_M"},
    "kmoe-convert inspect model.": {"model.gguf"},
}


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def helps():
    """The help of each program and command, by the words that call it."""
    found = {program: run(program, "--help").stdout for program in PROGRAMS}
    for program in PROGRAMS:
        for command in re.findall(r"(?m)^  (\w\S*) ", found[program]):
            found[f"{program} {command}"] = run(program, command, "--help").stdout
    assert {"kmoe generate", "kmoe-convert verify"} < set(found)
    return found


def rows_of(text):
    """Each option's row, on one line, by its flag."""
    rows = re.findall(r"(?m)^  (?:-\w, |    )((--[\w-]+).*(?:\n {30}.*)*)", text)
    return {flag: " ".join(row.split()) for row, flag in rows}


def man(page):
    need("man")
    command = ["man", "--warnings=w", "--manpath", SHARE / "man", page]
    env = {"PATH": os.environ["PATH"], "MANWIDTH": "80", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_page_has_each_command_and_option_word_for_word(helps, program):
    page = man(program)
    shared = re.search(r"(?ms)^OPTIONS$(.*?)^\w", page)[1]
    for call, text in helps.items():
        name, _, command = call.partition(" ")
        if name == program:
            own = re.search(rf"(?ms)^   {command}$(.*?)^ {{0,3}}\w", page)[1] if command else page
            assert text.splitlines()[0].removeprefix("Usage: ") in words(own)
            for row in rows_of(text).values():
                assert row in words(own + shared), call


@pytest.mark.parametrize(
    ("page", "call", "flags_alone"),
    [
        ("kmoed.conf", "kmoed", {"plan", "json", "measure", "profile", "profile-tokens"}),
        ("kmoe-gateway.conf", "kmoe serve", set()),
    ],
)
def test_a_configurations_page_has_its_keys_and_no_others(helps, page, call, flags_alone):
    keys = re.findall(r"(?m)^ {7}([\w-]+) = ", re.search(r"(?ms)^KEYS$(.*?)^\w", man(page))[1])
    assert set(keys) == {flag[2:] for flag in rows_of(helps[call])} - {"config", "help", "version"} - flags_alone


def typed_into(command, setup, lines, folder):
    """Types each line and Alt-*, which inserts all completions, and then has the shell print the line's words."""
    (folder / ".typed").write_text("")
    script = f"{setup}\n" + "".join(f"{line}\x1b*\x01echo >>.typed \n" for line in lines) + "exit\n"
    terminal, inner = pty.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(folder), "HISTFILE": ""}
    keywords = {"stdin": inner, "stdout": inner, "stderr": inner, "start_new_session": True}
    command = ["timeout", "--foreground", "-sKILL", str(PATIENCE), *command]
    with subprocess.Popen(command, cwd=folder, env=env, **keywords):
        os.close(inner)
        assert len(script) < 4096, "a terminal keeps no more"
        os.write(terminal, script.encode())
        screen = b""
        with contextlib.suppress(OSError):  # EIO, once the shell has gone
            while data := os.read(terminal, 1 << 16):
                screen += data
    os.close(terminal)
    assert not re.search(rb"not found|invalid|error:|bad ", screen), screen.decode()
    for line, result in zip(lines, (folder / ".typed").read_text().splitlines(), strict=True):
        *before, last = line.split(" ")
        yield set(result.split()[len(before) :]) - {last}


def bash(lines, folder):
    setup = f"for each in '{SHARE}'/bash-completion/completions/*; do . \"$each\"; done"
    return typed_into(["bash", "--norc", "-i"], setup, lines, folder)


def zsh(lines, folder):
    setup = (
        f"fpath+=('{SHARE}/zsh/site-functions'); autoload compinit; compinit -uD; bindkey -e; "
        "all() { _main_complete; compstate[insert]=all }; zle -C all complete-word all; bindkey '\\e*' all"
    )
    return typed_into(["zsh", "-f", "-i"], setup, lines, folder)


def fish(lines, folder):
    script = f"set fish_complete_path '{SHARE}/fish/vendor_completions.d'\n"
    script += "".join(f"echo (complete -C '{line}' | string split -f1 \\t)\n" for line in lines)
    # It completes only programs that exist.
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(folder)}
    done = subprocess.run(["fish", "--no-config", "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return [set(line.split()) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("shell", [bash, zsh, fish])
def test_completions(helps, shell, tmp_path):
    need(shell.__name__)
    (tmp_path / "models").mkdir()
    (tmp_path / "model.gguf").touch()
    expected = {f"{call} --": set(rows_of(text)) for call, text in helps.items()}
    for program in "kmoe", "kmoe-convert":
        expected[f"{program} "] = {call.split()[1] for call in helps if call.startswith(f"{program} ")}
    expected |= CASES
    offers = shell(list(expected), tmp_path)
    got = [{word.rstrip("/=").rpartition("=")[2] for word in offer} for offer in offers]
    assert dict(zip(expected, got, strict=True)) == expected


def test_each_listed_choice_is_still_in_its_options_help(helps, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "systemd/packaging/man")
    rows = {flag: row for text in helps.values() for flag, row in rows_of(text).items()}
    for name, choices in importlib.import_module("programs").CHOICES.items():
        assert set(choices.split()) <= set(re.findall(r"\w+", rows[f"--{name}"])), name
