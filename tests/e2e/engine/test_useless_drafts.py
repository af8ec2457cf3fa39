"""A suspended drafter takes none of a GPU's time. The times are those of the emulator's clock, which is a model."""

import pytest
from clocked import write_shape
from useless_drafters import turn_seconds, write_useless_drafter

pytestmark = [pytest.mark.plain_only]


def test_a_turn_after_the_trial_costs_under_three_percent(tmp_path):
    """All experts fit beside the drafter. Its taps and its rows in the last layer would add a tenth to the prompt."""
    model, turns = write_shape(tmp_path, "gpt-oss-120b", 8), "20+80,1500+10"
    plain = turn_seconds(model, turns)
    drafted = turn_seconds(model, turns, write_useless_drafter(tmp_path / "d", model, "eagle3"))
    assert drafted[0] > 1.03 * plain[0] and drafted[1] < 1.03 * plain[1]
