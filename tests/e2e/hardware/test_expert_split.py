"""How a prompt's experts are split between the CPU and a link, by the emulator's clock. The times are a model's."""

import functools

import pytest
from clocked import busy_shares, dry_run, write_shape
from gpus import host_experts

pytestmark = [pytest.mark.plain_only]

TURNS = (100, 400, 1000, 4000, 9000)


@pytest.fixture(scope="module")
def spans(tmp_path_factory):
    """spans(host, lanes, streams) has a span for each of the turns, with all routed experts in RAM."""
    folder = tmp_path_factory.mktemp("split")
    model, turns = write_shape(folder, "gpt-oss-120b", 6), ",".join(f"{tokens}+1" for tokens in TURNS)

    @functools.cache
    def run(host, lanes, streams):
        rules = host_experts(folder, "cuda" if streams else "cpu")
        report = dry_run(model, turns, "--rules", rules, "--chunk", 4096, host=host, lanes=[lanes], context=16384)
        return dict(zip(TURNS, report["spans"], strict=True))

    return run


@pytest.mark.parametrize("lanes", [16, 4])
@pytest.mark.parametrize("host", ["desktop", "server"])
def test_streaming_is_never_slower_than_none(spans, host, lanes):
    streamed, plain = spans(host, lanes, True), spans(host, lanes, False)
    assert not any(span["experts_copied"] for span in plain.values())
    for tokens in TURNS:
        assert streamed[tokens]["seconds"] <= plain[tokens]["seconds"] * (1.005 if tokens < 4000 else 0.95), tokens


@pytest.mark.parametrize("tokens", [1000, 4000])
@pytest.mark.parametrize(("host", "lanes"), [("desktop", 16), ("desktop", 4), ("server", 16)])
def test_in_a_turn_the_cpu_and_the_link_work_for_the_same_time(spans, host, lanes, tokens):
    busy = busy_shares(spans(host, lanes, True)[tokens])
    assert busy["cpu"] == pytest.approx(busy["link0"], abs=0.15)
    assert min(busy["cpu"], busy["link0"]) > 0.7


def test_a_reply_waits_for_about_one_layer_of_a_long_prompt(tmp_path):
    model = write_shape(tmp_path, "gpt-oss-120b", 12)
    [span] = dry_run(model, "16000+1/8+14", "--rules", host_experts(tmp_path, "cuda"))["spans"]
    assert span["most_copies_of_an_expert"] == 1
    assert 0 < span["longest_gap"] < 2.5 * span["seconds"] / 12  # the first layer also waits for its experts
