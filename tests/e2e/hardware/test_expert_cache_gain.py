"""What the expert cache gains on the desktop, by the emulator's clock. The times are a model's, on made-up routing."""

import functools

import pytest
from clocked import dry_run, write_shape
from plans import make_plan, run_plan
from rates import with_rates

pytestmark = pytest.mark.plain_only

LAYERS, EXPERTS = 12, 512
# The cache then has nearly an eighth of the experts.
FLAGS = ("--vram", "4250M", "--chunk", 1024)


@pytest.fixture(scope="module")
def spans(tmp_path_factory):
    @functools.cache
    def run(turns, hot_experts, locality=0.67, shards=1, **settings):
        model = write_shape(tmp_path_factory.mktemp("shapes"), "flash-next", LAYERS)
        flags = (*FLAGS, "--shards", shards)
        report = dry_run(model, turns, *flags, context=8192, hot_experts=hot_experts, locality=locality, **settings)
        assert report["unpriced_kernels"] == ""
        assert not locality or report["lru_hits"] == pytest.approx(locality, abs=0.03)
        return report["spans"]

    return run


def rate(span, tokens):
    return (tokens - 1) / (span["seconds"] - span["first_token"])


def hit_rate(span):
    return span["hits"] / (span["hits"] + span["misses"])


def test_routing_with_locality_decodes_faster_than_with_frozen_experts(spans):
    moving, frozen = spans("1+40,1+60", "learn")[1], spans("1+40,1+60", "frozen")[1]
    assert frozen["cached"] <= LAYERS * EXPERTS / 8
    assert hit_rate(moving) >= 0.6 and not moving["fetched"]
    assert frozen["seconds"] >= 1.6 * moving["seconds"]


def test_even_routing_costs_next_to_nothing(spans):
    """So the plan's estimate, which is for fixed experts, is not too high."""
    assert spans("1+30", "learn", 0)[0]["seconds"] <= 1.02 * spans("1+30", "frozen", 0)[0]["seconds"]


def test_uploads_are_chosen_while_the_gpu_runs_the_head(spans):
    """The clock charges 11 microseconds for ranking these experts."""
    moving, frozen = (spans("1+30", mode, 0)[0] for mode in ("learn", "frozen"))
    assert 1 / rate(moving, 30) - 1 / rate(frozen, 30) < 4e-6


def test_a_slow_cpu_gains_from_the_link(spans):
    shared, alone = (spans("1+10", mode, 0, cpu_share=0.25)[0] for mode in ("learn", "frozen"))
    assert alone["seconds"] >= 1.8 * shared["seconds"]


def test_so_does_a_slow_server_with_several_shards_and_a_fast_one_is_left_alone(spans):
    server = {"host": "server", "shards": 4}
    shared, alone = (spans("1+10", mode, 0, cpu_share=0.03, **server)[0] for mode in ("learn", "frozen"))
    assert alone["seconds"] >= 1.7 * shared["seconds"]
    assert not spans("1+10", "learn", 0, **server)[0]["fetched"]


def test_the_first_token_does_not_wait_for_the_slots_that_its_prompt_borrowed(spans):
    moving, frozen = (spans("6000+30,1+1", mode) for mode in ("learn", "frozen"))
    assert moving[0]["first_token"] < 0.98 * frozen[0]["first_token"]
    assert moving[1]["cached"] >= 0.8 * frozen[1]["cached"]
    assert hit_rate(moving[0]) > 2 * hit_rate(frozen[0]), "the prompt has shown which experts are wanted"


def test_a_short_prompt_leaves_its_streamed_experts_behind(spans):
    moving, frozen = (spans("300+2", mode)[0] for mode in ("learn", "frozen"))
    assert moving["kept"] > frozen["cached"] / 4 > moving["cache_uploads"] and not frozen["kept"]
    assert hit_rate(moving) > 3 * hit_rate(frozen)


def test_the_plans_estimates_agree_with_the_clock(spans, tmp_path):
    model = write_shape(tmp_path, "flash-next", LAYERS)

    def flags(mode, **rates):
        host = ("--gpus", 1, "--ram", "1T", "--ctx", 8192, "--ngram-table", "disk")
        return (model, *FLAGS, *host, *with_rates(tmp_path, **rates), "--hot-experts", mode)

    moving, frozen = (spans("1+40,1+60", mode)[1] for mode in ("learn", "frozen"))
    fixed, learnt = (make_plan(*flags(mode))["estimates"][0] for mode in ("frozen", "learn"))
    assert fixed["hit_rate"] == pytest.approx(hit_rate(frozen), abs=0.02) and not fixed["decode_at"]
    assert learnt["decode"] == fixed["decode"] == pytest.approx(rate(frozen, 60), rel=0.15)
    point = min(learnt["decode_at"], key=lambda point: abs(point["hit_rate"] - hit_rate(moving)))
    assert point["decode"] == pytest.approx(rate(moving, 60), rel=0.15)
    assert f"{point['decode']:.1f} at {point['hit_rate']:.0%}" in run_plan(*flags("learn")).stdout
    for mode in ("learn", "frozen"):
        slow = make_plan(*flags(mode, cpu_bytes=65e9 / 4))["estimates"][0]
        assert slow["decode"] == pytest.approx(rate(spans("1+10", mode, 0, cpu_share=0.25)[0], 10), rel=0.15)
