"""A long prompt on one GPU beside RAM, on published shapes and by the emulator's clock. The times are a model's."""

import functools

import pytest
from clocked import busy_shares, dry_run, write_shape

pytestmark = [pytest.mark.plain_only]

# The host, and layers and a GPU's memory such that most experts stay in RAM.
MACHINES = {
    "qwen3-235b": ("desktop", 20, "8G"),
    "gpt-oss-120b": ("desktop", 36, "24G"),
    "deepseek-v3": ("server", 20, "16G"),
}
TURNS = (32000, 1000)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    @functools.cache
    def run(name):
        host, layers, memory = MACHINES[name]
        model = write_shape(tmp_path_factory.mktemp("shapes"), name, layers)
        return dry_run(model, ",".join(f"{tokens}+1" for tokens in TURNS), host=host, memory=memory)

    return run


@pytest.mark.parametrize("name", MACHINES)
def test_each_expert_is_streamed_at_most_once(report, name):
    """Afterwards, those that made way for the staging memory return to the expert cache."""
    assert report(name)["unpriced_kernels"] == ""
    assert [span["most_copies_of_an_expert"] for span in report(name)["spans"]] == [1] * len(TURNS)
    assert all(span["cache_uploads"] < span["experts_copied"] / 4 for span in report(name)["spans"])


@pytest.mark.parametrize("name", MACHINES)
def test_the_busiest_part_works_for_most_of_a_long_prefill(report, name):
    assert max(busy_shares(report(name)["spans"][0]).values()) >= 0.85
