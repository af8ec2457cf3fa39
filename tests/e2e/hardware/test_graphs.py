"""A CUDA graph serves every mix of up to 32 rows with its numbers of tokens, sequences and outputs."""

import block_drafters
import numpy as np
import pytest
from gpus import DEEP
from harness import load_case, load_family, logits_error
from mixed_steps import Rows, eagle, mix_flags, run_mixes, small_model
from model_files import write_folder
from model_shapes import write_model
from mtp_files import deepseek, qwen

pytestmark = [pytest.mark.plain_only]

# The first sequence then crosses a page. Each later pass has the counts of the one before, or of the one after.
START = [Rows(58, outputs=0)]
FEW = [[Rows(1, wrong=3), 1, 2], [1, Rows(2, wrong=2), 2]]
MANY = [[1, Rows(9, wrong=2), 1, 3], [Rows(2, wrong=2), 4, Rows(1, wrong=5), 2]]
SOME_OUTPUTS = [[Rows(a, outputs=x), Rows(b, outputs=1 - x)] for a, b, x in ((2, 1, 1), (1, 2, 0), (1, 2, 1))]


def with_and_without_graphs(folder, model, prompt, passes, *flags, **keywords):
    graphs, plain = (
        run_mixes(folder, model, prompt, passes, *flags, *more, **keywords) for more in ((), ["--no-graphs"])
    )
    assert not np.isnan(graphs.logits).any() and np.array_equal(graphs.logits, plain.logits)
    assert plain.replays == 0
    return graphs


@pytest.mark.parametrize(
    ("name", "gpus", "share"),
    [("gpt-oss", 1, 0.4), ("deepseek-v2", 2, 0.4), ("qwen4-exp", 1, 0.4), ("deepseek-v4", 2, 1)],
)
def test_one_graph_serves_every_mix_of_its_size(tmp_path, name, gpus, share):
    case, passes = load_family(name), [START, *FEW, *MANY, *SOME_OUTPUTS]
    got = with_and_without_graphs(tmp_path, case.model, case.tokens, passes, *mix_flags(case.model, gpus, share))
    assert (got.captures, got.replays) == (3 * gpus, 6 * gpus)
    assert logits_error(*got.beside(case.logits)) <= case.tolerance


def test_32_rows_of_quantised_weights_under_a_watchdog(tmp_path):
    case, passes = load_case("qwen3-moe-q4_k_m"), [[29, 1, 1, 1], [8, 8, 8, 8], [33]]
    got = with_and_without_graphs(tmp_path, case.model, case.tokens, passes, *mix_flags(case.model, 1, 0.4), watchdog=1)
    assert (got.captures, got.replays) == (1, 2)
    assert logits_error(*got.beside(case.logits)) <= case.tolerance


@pytest.mark.parametrize(("make", "gpus", "share"), [(deepseek, 2, 0.4), (qwen, 1, 1)])
def test_draft_passes_are_graphs(tmp_path, make, gpus, share):
    """But for those at position 0, and the first with rows that are no outputs."""
    model = write_folder(tmp_path / "model", *make())
    wanted = [[Rows(3), Rows(1, draft_outputs=0)], [Rows(2, draft_outputs=0), Rows(2)]]
    passes = [[1, 1], [1, 1], [1, 1], *wanted, *wanted]
    got = with_and_without_graphs(tmp_path, model, range(32), passes, *mix_flags(model, gpus, share), drafter=True)
    assert (got.captures, got.replays) == (4 * gpus, (7 + 5) * gpus)


@pytest.mark.parametrize("make", [eagle, small_model])
def test_other_drafters_passes_are_graphs(tmp_path, make):
    (model, flags), passes = make(tmp_path), [[1, 3], [3, 1], [2, 2]]
    got = with_and_without_graphs(tmp_path, model, range(32), passes, *mix_flags(model, 1, 0.5, *flags), drafter=True)
    assert (got.captures, got.replays) == (2, 3 + 2)


@pytest.mark.parametrize("make", [block_drafters.dflash2, block_drafters.deepseek_v4])
def test_both_passes_of_a_block_drafter_are_graphs(tmp_path, make):
    """And one more graph serves its sequential head, for each of the 12 drafts."""
    model, flags = make().write(tmp_path, "folder")
    passes = [[Rows(a, draft_outputs=a), Rows(4 - a, draft_outputs=4 - a)] for a in (1, 3, 2)]
    got = with_and_without_graphs(tmp_path, model, range(32), passes, *mix_flags(model, 1, 1, *flags), drafter=True)
    assert (got.captures, got.replays) == (4, 3 + 2 + 2 + 12)


def test_the_graphs_are_bounded_and_follow_the_shapes_in_use(tmp_path):
    """So many layers leave room for four graphs. The fifth shape takes one's place once it has been used enough."""
    model = write_model(tmp_path / "model.gguf", DEEP | {"num_hidden_layers": 500}, "Q8_0")
    passes = [[1], [2], [3], [4], *[[1, 1]] * 8, [2]]
    got = run_mixes(tmp_path, model, range(64), passes, *mix_flags(model, 1, 1), list=tmp_path / "launches")
    assert (got.captures, got.drops, got.replays) == (5, 1, 4 + 2 + 1)
