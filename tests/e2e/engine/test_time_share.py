"""On the CPU alone, a prompt beside a reply goes layer by layer, and the reply's passes run between those."""

import pytest
from beside import beside_a_reply
from block_drafters import PAIRS, block_error
from harness import ONE_CORE, ids_of, load_family, logits_error, wait_until
from mtp_files import draft_logits

CHUNK, CONTEXT = 36, 512
FLAGS = (*ONE_CORE, "--chunk", CHUNK, "--ctx", CONTEXT, "--cache-tokens", 1024, "--no-prefix-cache")


@pytest.mark.parametrize("name", ["qwen4-exp", "glm-5", "deepseek-v4.1", "gemma4-moe"])
def test_what_a_chunk_keeps_between_layers(start_daemon, name):
    """Windows, states, n-gram rows, gated streams, selections, shared entries, hyper-connections and post-norms."""
    case = load_family(name)
    client = start_daemon(case.model, *FLAGS, "--speculation", "off").client
    rows, reply = wait_until(lambda: beside_a_reply(client, tokens=case.tokens))
    assert logits_error(rows, case.logits) <= case.tolerance
    assert len(ids_of(reply)) >= CONTEXT - 3


def test_a_drafter_gets_the_features_of_each_chunk(start_daemon, tmp_path):
    pair, tokens = PAIRS["dflash"](), [n * n % 61 for n in range(105)]
    model, flags = pair.write(tmp_path, "folder")
    client = start_daemon(model, *FLAGS, *flags).client
    assert block_error(client, pair, tokens) < 0.01
    rows, _ = wait_until(lambda: beside_a_reply(client, silent_chunks=3, tokens=tokens, draft=True))
    assert logits_error(rows[:1], draft_logits(client, tokens)[:1]) < 0.01
