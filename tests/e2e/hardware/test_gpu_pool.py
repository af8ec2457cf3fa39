"""KV pages, staging and cached experts share a GPU's memory, and KV pages move to RAM and back."""

import numpy as np
import pytest
from clocked import dry_run, write_shape
from gpus import PROGRAMS, REAL, experts_in_ram, final_report, gpu_count, least_vram, pools, start_emulated
from harness import load_case, load_family, logits_error
from model_configs import CONFIGS
from model_shapes import write_model
from plans import make_plan

pytestmark = pytest.mark.sanitizer_every(4)

PAGE = 64
FLAGS = ("--ctx", 256, "--cache-tokens", 256, "--chunk", 72, "--threads", 1, "--hot-experts", "frozen")
GREEDY = {"ignore_eos": True, "top_logprobs": 3, "sampling": {"temperature": 0}}
# The host then has no memory to spare, so it has slots for only a part of the KV cache.
SHORT_OF_RAM = ("--ram", "64M")


@pytest.fixture
def start(start_daemon, tmp_path):
    def start_one(model, *flags, **settings):
        if REAL:
            return start_daemon(model, *flags, bin_dir=PROGRAMS)
        return start_emulated(start_daemon, tmp_path, model, *flags, unwritten=1, **settings)

    return start_one


def converse(client, tokens):
    """A prompt of three pages, whose reply enters a fourth; another, which takes its frames; the first again, from
    the prefix cache and a copy of its last page; and a turn more, which has the size of a graph."""
    first, second = (tokens * 2)[:190], tokens[:-21:-1]
    replies = [client.generate(prompt, max_tokens=4, **GREEDY) for prompt in (first, second, first)]
    assert replies[2].usage.cached_tokens == 189 and replies[2].tokens == replies[0].tokens
    replies.append(client.generate(first + tokens[:12], max_tokens=1, **GREEDY))
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("glm4-moe", ()),
        ("deepseek-v3.2", ("--cache-type", "q8_0")),
        ("minimax-m3", ()),
        ("glm-5", SHORT_OF_RAM),
        ("deepseek-v4.1", ()),
        ("glm5-next", ("--speculation", "mtp")),
    ],
)
def test_kv_pages_in_ram_change_no_bit(start, tmp_path, name, flags):
    case = load_family(name)
    flags = (*FLAGS, "--gpus", 1, "--rules", experts_in_ram(tmp_path), *flags)
    frames = 3 if "--ram" in flags else 2  # two of three are then fixed, and swap their pages with RAM's
    vram = least_vram(case.model, flags, lambda plan: pools(plan)[0]["kv_tokens"] >= frames * PAGE)
    assert pools(make_plan(case.model, *flags, "--vram", vram))[0]["kv_in_ram"]
    tight, roomy = (start(case.model, *flags, "--vram", size) for size in (vram, "1G"))
    assert converse(tight.client, case.tokens) == converse(roomy.client, case.tokens)
    assert REAL or ("stage_selected" in final_report(tight)[0]["host_reads"]) == (name != "glm4-moe")


@pytest.mark.parametrize(("gpus", "flags"), [(1, ()), (2, ("--shards", 2))])
def test_experts_make_way_for_kv_pages_and_come_back(start, gpus, flags):
    """CPU and GPU round differently, so equal replies show that the same experts were on the GPU."""
    if gpus > gpu_count():
        pytest.skip(f"this machine has fewer than {gpus} GPUs")
    case = load_case("qwen3-moe-q4_k_m")
    flags = (*FLAGS, "--gpus", gpus, *flags)
    vram = least_vram(case.model, flags, lambda plan: all(gpu["experts"] >= 3 for gpu in plan["devices"][1:]))
    assert all(pool["displaced_experts"] for pool in pools(make_plan(case.model, *flags, "--vram", vram)))
    daemon = start(case.model, *flags, "--vram", vram)
    client = daemon.client
    before = client.generate(case.tokens[:1], max_tokens=4, **GREEDY).tokens
    assert logits_error(client.logits(case.tokens), case.logits) <= case.tolerance
    assert client.generate(case.tokens[:1], max_tokens=4, **GREEDY).tokens == before
    assert REAL or final_report(daemon)[0]["graph_launches"] >= 8


def test_a_repeatable_prompt_does_not_depend_on_the_request_before_it(start):
    """Its loan, and so which experts it streams, follows from the experts that are cached."""
    case = load_case("qwen3-moe")
    flags = (*FLAGS, "--gpus", 1, "--no-prefix-cache")
    vram = least_vram(case.model, flags, lambda plan: plan["devices"][1]["experts"] >= 28)
    client = start(case.model, *flags, "--vram", vram).client
    first = client.logits(case.tokens[:66])
    client.logits((case.tokens * 2)[:250], last_only=True)
    assert np.array_equal(client.logits(case.tokens[:66]), first)


def test_a_long_pass_copies_the_kv_pages_in_ram_once(tmp_path):
    """Each turn is one pass of four chunks, whose last layer only stores its keys, and then a pass of one token. The
    last two turns differ only in the pages of one turn, which are all in RAM."""
    layers, turn = 12, 16000
    model = write_shape(tmp_path, "qwen3-235b", layers)
    spans = dry_run(model, ",".join([f"{turn}+1"] * 7), memory="4G", context=131072)["spans"]
    more = spans[-1]["gpus"][0]["to_gpu_bytes"] - spans[-2]["gpus"][0]["to_gpu_bytes"]
    assert more == pytest.approx(turn * (layers - 1 + layers) * 2048, rel=0.05)


def test_sparse_attention_fetches_what_a_pass_selects_once(tmp_path):
    """DeepSeek-V3.2's attention, half of the KV cache in RAM, and tokens that all select the same rows. A turn has a
    pass for its last token, and one for the others. The first is as short as a reply's drafts."""
    layers, context, top_k = 8, 8192, 256
    shape = {"num_hidden_layers": layers, "first_k_dense_replace": layers, "index_topk": top_k}
    shape |= {"intermediate_size": 256, "vocab_size": 256}
    model = write_model(tmp_path / "model.gguf", CONFIGS["deepseek-v3.2"] | shape, seed=None)
    flags = ("--ctx", context, "--cache-tokens", context, "--chunk", 512, "--gpus", 1)
    flags += ("--vram", least_vram(model, flags, lambda plan: pools(plan)[0]["kv_tokens"] >= context / 2, 1 << 16))
    spans = dry_run(model, "8000+1,7+1,20+1,100+1", *flags, context=context, selection_kept=1)["spans"]
    selected = (256 + 1152 * top_k / context) / (256 + 1152)  # of a page: the indexer's keys, and some latents
    in_ram = 1 / 2 + 1 / layers  # beside the staging
    shares = [span["gpus"][0]["to_gpu_bytes"] / (layers * context * (256 + 1152)) for span in spans[1:]]
    # After a prefill, pages take the staging's room again.
    assert all(in_ram * selected < share < 2 * in_ram * selected + 1 / layers for share in shares), shares
