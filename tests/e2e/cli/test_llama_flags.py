"""llama.cpp's flags work, or get an error that names kmoe's."""

import re

import pytest
from harness import ROOT, load_case, run
from plans import make_plan

MODEL = load_case("qwen3-moe").model
SOURCE = (ROOT / "proto/support/llama_flags.c").read_text()


def test_flags_of_the_same_meaning_work():
    plan = make_plan(MODEL, "--ctx-size=640", "-ub", 96, "--gpus", 0)
    assert (plan["context"], plan["chunk"]) == (640, 96)


def test_a_sampling_flag_works_in_the_command_that_has_it(start_daemon):
    daemon = start_daemon(MODEL, "--gpus", 0, "-np", 2)
    ours = daemon.kmoe("generate", "Hi", "--ids", "--temperature", 2, "--seed", 7, "--max-tokens", 9, check=True)
    assert daemon.kmoe("generate", "Hi", "--ids", "--temp", 2, "-s", 7, "-n", 9, check=True).stdout == ours.stdout


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("kmoed -ngl 99", "--vram"),
        ("kmoed --n-cpu-moe=30", "--plan"),
        ("kmoed -hf org/name:Q4_K_M", "kmoe run ORG/NAME:QUANT"),
        ("kmoed --port 8080", "kmoe serve --port"),
        ("kmoed -ctk q8_0", "--cache-type"),
        ("kmoed -fa on", "leave it out"),
        ("kmoe serve --ctx-size 4096", "kmoed --ctx"),
        ("kmoe serve -m model.gguf", "kmoed --model"),
        ("kmoe serve -hf org/name", "kmoe run"),
        ("kmoe run model.gguf -ngl 99", "--vram"),
        ("kmoe serve --api-key=secret", "$KMOE_API_KEY"),
    ],
)
def test_the_others_are_told_what_to_write(command, advice):
    result = run(*command.split())
    assert result.returncode == 2
    assert "llama.cpp's" in result.stderr and advice in result.stderr and "secret" not in result.stderr


def test_every_flag_that_the_advice_names_exists():
    named = re.findall(r'SAME\("[^"]+", "([^"]+)", "([^"]+)"\)', SOURCE)
    named += re.findall(r'\\"(kmoed|kmoe \w+) --([a-z-]+)', SOURCE)
    assert len(named) > 30
    helps = {program: run(*program.split(), "--help").stdout for program, _ in named}
    assert [(program, flag) for program, flag in named if not re.search(rf"--{flag}\s", helps[program])] == []
