"""kmoed --profile. Its times are not judged, only its counts and sums."""

import re

import pytest
from harness import load_case, load_family, run


def tables(model, *flags):
    result = run("kmoed", "--model", model, "--gpus", 0, "--threads", 1, "--profile", *flags, check=True)
    head, *phases = result.stdout.split("\n\n")
    assert re.search(r"Limits: [\d.]+ GB/s; \d+ GOP/s", head)
    row = r"(?m)^  (\S.*?) +([\d.]+) +([\d.]+)%"
    return phases, [{name: float(share) for name, _, share in re.findall(row, phase)} for phase in phases]


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        (load_case("deepseek-v3"), {"MLA's heads", "dense layers", "experts"}),
        (load_family("gpt-oss"), {"experts"}),
        (load_family("qwen3-next"), {"Gated DeltaNet"}),
        (load_family("deepseek-v4"), {"indexer", "residual mixing"}),
    ],
    ids=["latent", "window", "recurrent", "compressed"],
)
def test_the_shares_of_each_phase_add_up(case, parts):
    phases, (prefill, decode) = tables(case.model, "--profile-tokens", 100, "--ctx", 128, "--chunk", 64)
    assert "Prefill of 100 tokens" in phases[0] and "next 28" in phases[1]
    assert parts | {"attention", "router", "head", "sampler"} <= decode.keys()
    for shares in prefill, decode:
        assert shares.pop("all") == 100 and sum(shares.values()) == pytest.approx(100, abs=1)


def test_the_barriers_of_a_decode_step():
    """A layer has two projections, attention, the router, and two for its experts. The head has one."""
    case = load_case("qwen3-moe")
    layers = int(re.search(r'"num_hidden_layers": (\d+)', (case.model / "config.json").read_text())[1])
    phases, _ = tables(case.model, "--profile-tokens", 8, "--ctx", 64)
    assert f"{6 * layers + 1} barriers" in phases[1]
    alone = {name: int(us) for name, us in re.findall(r"(?m)^  (\S.*?) +[\d.]+ +[\d.]+% +(\d+)", phases[1])}
    in_layers = alone["all"] - alone["embedding"] - alone["head"] - alone["sampler"]
    of_each = float(re.search(r"([\d.]+) us of each layer", phases[1])[1])
    assert of_each * layers == pytest.approx(in_layers, abs=2 + layers / 20)


def test_a_prompt_past_the_context_is_refused():
    result = run("kmoed", "--model", load_case("llama").model, "--gpus", 0, "--profile", "--ctx", 64)
    assert result.returncode == 1 and "--profile-tokens is 512, and the context length is 64" in result.stderr
