"""Several GPUs work at once on a prompt: how layers are dealt, what they compute, and the modelled times."""

import functools

import pytest
from clocked import dry_run, write_shape
from gpus import host_experts, placed, start_emulated
from harness import DEMO_MODEL, load_family, logits_error
from mtp_files import draft_logits
from plans import make_plan
from rates import DESKTOP, SERVER, with_rates

pytestmark = pytest.mark.plain_only


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return functools.cache(lambda name, layers: write_shape(tmp_path_factory.mktemp("shape"), name, layers))


def owners(model, folder, links, vram="24G", host=DESKTOP, flags=("--ctx", 32768)):
    """Each layer's GPU as a digit, and the plan."""
    flags = ("--ram", "1T", "--gpus", len(links), "--vram", vram, *flags, *with_rates(folder, links, **host))
    plan = make_plan(model, *flags)
    return "".join(layer["attention"][-1] for layer in plan["layers"]), plan


@pytest.mark.parametrize("links", [(25e9, 25e9), (25e9, 23e9), (25e9,) * 4])
def test_equal_gpus_take_turns_at_layers_whose_experts_are_streamed(shape, tmp_path, links):
    dealt, plan = owners(shape("qwen3-235b", 94), tmp_path, links)
    assert all(len(set(dealt[first : first + len(links)])) == len(links) for first in range(95 - len(links)))
    assert all(layer["streamed_to"] == layer["attention"] for layer in plan["layers"])
    assert plan["head"] == plan["layers"][-1]["attention"]


@pytest.mark.parametrize("host", [DESKTOP, SERVER], ids=["desktop", "server"])
@pytest.mark.parametrize("slow", [0, 1])
def test_a_gpu_on_a_slow_link_has_fewer_layers_and_its_memory_is_still_used(shape, tmp_path, slow, host):
    dealt, plan = owners(shape("qwen3-235b", 94), tmp_path, (6e9, 25e9) if slow == 0 else (25e9, 6e9), host=host)
    assert 0 < dealt.count(str(slow)) < 40
    assert plan["head"] == f"gpu{1 - slow}" and plan["devices"][1 + slow]["weights"] > 16 << 30


def test_a_slow_link_with_few_layers_takes_them_in_one_turn(shape, tmp_path):
    """More turns would slow a prompt of one chunk, whose residual stream crosses that link twice for each."""
    dealt, _ = owners(shape("deepseek-v3", 61), tmp_path, (25e9, 6e9), host=SERVER)
    assert dealt.strip("0") == "111"


@pytest.mark.parametrize(("vram", "dealt"), [("24G,24G", "0" * 8 + "1" * 8), ("24G,9G", "0" * 12 + "1" * 4)])
def test_gpus_that_hold_every_expert_have_runs_as_equal_as_their_memory_allows(shape, tmp_path, vram, dealt):
    got, plan = owners(shape("qwen3-235b", 16), tmp_path, (25e9, 25e9), vram)
    assert got == dealt and plan["long_pass"] > plan["chunk"]
    assert all(list(layer["experts"]) == [layer["attention"]] for layer in plan["layers"])


def test_gpus_that_only_just_hold_every_expert_share_a_layer_only_where_their_runs_meet(shape, tmp_path):
    dealt, plan = owners(shape("flash-next", 48), tmp_path, (25e9, 25e9), "24G", flags=("--ctx", 40960))
    shared = [number for number, layer in enumerate(plan["layers"]) if len(layer["experts"]) > 1]
    assert not plan["devices"][0]["experts"] and shared in ([dealt.index("1") - 1], [dealt.index("1")])


@pytest.mark.parametrize("name", ["deepseek-v4.1", "glm-5", "qwen4-exp", "gemma4-moe"])
def test_a_pipeline_gives_the_logits_of_families_that_hand_on_more_than_one_stream(start_daemon, tmp_path, name):
    """Shared entries and a mixture for the head; a selection; states and n-gram rows; a window and a tied embedding."""
    case = load_family(name)
    flags = placed(case.model, 2, 1, "--chunk", 24)
    assert make_plan(case.model, *flags)["long_pass"] >= 70
    client = start_emulated(start_daemon, tmp_path, case.model, *flags, unwritten=1).client
    assert logits_error(client.logits(case.tokens[:70]), case.logits[:70]) <= case.tolerance


def test_the_mtp_layer_follows_each_chunk_of_a_pipeline(start_daemon, tmp_path):
    tokens = list(range(40))
    one, two = (
        draft_logits(start_emulated(start_daemon, tmp_path, DEMO_MODEL, *flags).client, tokens)
        for flags in (placed(DEMO_MODEL, gpus, 1, "--chunk", 20) for gpus in (1, 2))
    )
    assert (one == two).all()


def test_layers_with_and_without_a_window_are_dealt_in_pairs(shape, tmp_path):
    assert owners(shape("gpt-oss-120b", 36), tmp_path, (25e9, 25e9))[0] == "0011" * 9


def test_a_pair_of_layers_goes_through_the_chunks_together(start_daemon, tmp_path):
    case = load_family("gpt-oss")
    flags = (*placed(case.model, 1, 1, "--chunk", 32), "--rules", host_experts(tmp_path, "cuda"))
    assert [layer["streamed_to"] for layer in make_plan(case.model, *flags)["layers"]] == ["gpu0", "gpu0"]
    client = start_emulated(start_daemon, tmp_path, case.model, *flags, races=1).client
    assert logits_error(client.logits(case.tokens), case.logits) <= case.tolerance


# The host, the layers and each GPU's memory.
MACHINES = {
    "experts in RAM": ("qwen3-235b", "desktop", 40, "12G"),
    "all in VRAM": ("qwen3-235b", "desktop", 24, "48G"),
}


@pytest.fixture(scope="module")
def spans(shape):
    """Of a long prompt, and then of a turn."""

    @functools.cache
    def run(machine, *lanes):
        name, host, layers, memory = MACHINES[machine]
        return dry_run(shape(name, layers), "32000+1,2000+1", lanes=lanes, host=host, memory=memory)["spans"]

    return run


@pytest.mark.parametrize("machine", MACHINES)
def test_two_equal_gpus_prefill_1_7_times_as_fast_as_one_and_stream_each_expert_once(spans, machine):
    one, two = spans(machine, 16)[0], spans(machine, 16, 16)[0]
    assert one["seconds"] >= 1.7 * two["seconds"]
    assert two["most_copies_of_an_expert"] == (machine != "all in VRAM")


def test_a_gpu_on_x4_does_not_slow_one_on_x16(spans):
    for alone, beside in zip(spans("experts in RAM", 16), spans("experts in RAM", 16, 4), strict=True):
        assert beside["seconds"] <= alone["seconds"]
        assert beside["most_copies_of_an_expert"] == 1
