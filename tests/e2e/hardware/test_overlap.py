"""A long prompt on one GPU beside RAM, on published shapes and by the emulator's clock. The times are a model's."""

import functools

import pytest
from clocked import busy_shares, dry_run, write_shape
from model_configs import CONFIGS
from model_shapes import write_model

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


@pytest.mark.parametrize(("gpus", "tokens", "min_kept", "max_waste"), [(0, 1500, 0.4, 0.1), (1, 150, 0.32, 0.13)])
def test_a_reply_goes_on_beside_a_long_prompt(tmp_path, gpus, tokens, min_kept, max_waste):
    """It has half of the time, but with a GPU it is slower while the prompt has borrowed from the expert cache."""
    model = write_model(tmp_path / "model.gguf", CONFIGS["qwen3-30b"] | {"max_position_embeddings": 40960}, seed=None)
    reply, prompt = dry_run(model, "8+11,16384+1", "--gpus", gpus, memory="12G")["spans"]
    [both] = dry_run(model, f"16384+1/8+{tokens}", "--gpus", gpus, memory="12G")["spans"]
    replying = both["tokens_beside"] * (reply["seconds"] - reply["first_token"]) / 10
    kept, waste = replying / both["first_token"], 1 - (prompt["seconds"] + replying) / both["first_token"]
    print(f"modelled: it keeps {kept:.0%}, and pauses for {both['longest_gap']:.2f} s; the waste is {waste:.1%}")
    assert kept > min_kept and waste < max_waste and both["longest_gap"] < 0.5
