"""What the expert cache gains on the desktop, by the emulator's clock. The times are a model's, on made-up routing."""

import functools

import pytest
from clocked import dry_run, write_shape

pytestmark = pytest.mark.plain_only

LAYERS, EXPERTS = 12, 512
# The cache then has nearly an eighth of the experts.
FLAGS = ("--vram", "4250M", "--chunk", 1024)


@pytest.fixture(scope="module")
def spans(tmp_path_factory):
    @functools.cache
    def run(turns, hot_experts, locality=0.67, **settings):
        model = write_shape(tmp_path_factory.mktemp("shapes"), "flash-next", LAYERS)
        report = dry_run(model, turns, *FLAGS, context=8192, hot_experts=hot_experts, locality=locality, **settings)
        assert report["unpriced_kernels"] == ""
        return report["spans"]

    return run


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


def test_a_slow_cpu_gains_from_the_link(spans):
    shared, alone = (spans("1+10", mode, 0, cpu_share=0.25)[0] for mode in ("learn", "frozen"))
    assert alone["seconds"] >= 1.8 * shared["seconds"]


def test_the_first_token_does_not_wait_for_the_slots_that_its_prompt_borrowed(spans):
    moving, frozen = (spans("6000+30,1+1", mode) for mode in ("learn", "frozen"))
    assert moving[0]["first_token"] < 0.98 * frozen[0]["first_token"]
    assert moving[1]["cached"] >= 0.8 * frozen[1]["cached"]
    assert hit_rate(moving[0]) > 2 * hit_rate(frozen[0]), "the prompt has shown which experts are wanted"
