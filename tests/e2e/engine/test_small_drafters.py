"""Small models as drafters: of any family, with the model's vocabulary."""

import re

import numpy as np
import pytest
from conversions import convert
from drafters import DRAFTING_FAMILIES, LIKELY, TARGET, Target, check_distribution, check_replies, clear_runs
from gpus import PROGRAMS, placed
from harness import BIN, CHUNK, DEMO_MODEL, ONE_CORE, load_case, load_family, logits_error, logprobs_error
from model_files import read_folder, write_folder
from mtp_files import draft_logits
from plans import refusal

pytestmark = pytest.mark.sanitizer_every(4)

TOKENS = np.random.default_rng(0).integers(TARGET["vocab_size"], size=70).tolist()
SHALLOW = TARGET | {"num_hidden_layers": 2}
NARROW = SHALLOW | {"hidden_size": 16, "num_attention_heads": 1, "rope_theta": 500.0}
FIXED = ("--speculation", "mtp", "--draft-tokens", 3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The two references, and the model's file and flags."""
    folder, target, small = tmp_path_factory.mktemp("pair"), Target(SHALLOW), Target(NARROW, seed=1)
    return target, small, target.write(folder / "m.gguf"), ("--draft-model", small.write(folder / "small.gguf"))


def test_replies_take_the_references_drafts(start_daemon, pair):
    target, small, model, flags = pair
    client = start_daemon(model, *flags, *FIXED, *ONE_CORE, "--ctx", 128, "--cache-tokens", 1024, "--chunk", 40).client
    assert client.status().kernels.speculation == "model"
    assert logits_error(draft_logits(client, TOKENS), small.logits(TOKENS[:-1])) < 0.005
    check_replies(client, list(clear_runs(target, small, 68, 3)))
    check_distribution(client, TOKENS[:3], 8, LIKELY)


@pytest.mark.parametrize("gpus, share", [(1, 1), (1, 0.5), (2, 1)])
def test_on_gpus(start_daemon, pair, gpus, share):
    target, small, model, flags = pair
    client = start_daemon(model, *placed(model, gpus, share, *flags, "--chunk", 32), *FIXED, bin_dir=PROGRAMS).client
    assert logits_error(draft_logits(client, TOKENS), small.logits(TOKENS[:-1])) < 0.02
    check_replies(client, list(clear_runs(target, small, 66, 2, count=8)))


@pytest.mark.parametrize("name", DRAFTING_FAMILIES)
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_model_of_any_family_drafts_as_transformers_computes(start_daemon, name, gpus):
    case, model = load_family(name), load_case("llama").model
    flags = *(placed(model, 1, 1) if gpus else ONE_CORE), "--chunk", CHUNK, "--draft-model", case.model
    client = start_daemon(model, *flags, bin_dir=PROGRAMS if gpus else BIN).client
    assert logits_error(draft_logits(client, case.tokens), case.logits[:-1]) < case.tolerance


@pytest.mark.parametrize("padding", [-8, 8])
def test_the_vocabularies_may_differ_in_their_padding(start_daemon, pair, tmp_path, padding):
    target, _, model, _ = pair
    size, prompt = TARGET["vocab_size"], [1, 95, 3]
    small = Target(NARROW | {"vocab_size": size + padding}, seed=1)
    client = start_daemon(model, "--draft-model", small.write(tmp_path / "d.gguf"), *FIXED, *ONE_CORE).client
    got, shared = draft_logits(client, [1, 2, 3]), min(size, size + padding)
    assert (
        logits_error(got[:, :shared], small.logits([1, 2])[:, :shared]) < 0.005 and np.isneginf(got[:, shared:]).all()
    )
    reply = client.generate(prompt, max_tokens=8, ignore_eos=True, logprobs=True)
    assert reply.usage.drafted_tokens and logprobs_error(client, prompt, reply) < 0.05


def test_dense_qwen2_is_qwen2_moe_without_experts(start_daemon, cpu_logits, tmp_path):
    case = load_family("qwen2-moe")
    config, tensors = read_folder(case.model)
    dense = {
        name.replace("shared_expert.", ""): t for name, t in tensors.items() if not re.search(r"experts|gate\.w", name)
    }
    config |= {"intermediate_size": config["shared_expert_intermediate_size"]}
    layers = {"mlp_only_layers": list(range(config["num_hidden_layers"]))}
    expected = cpu_logits(write_folder(tmp_path / "moe", config | layers, dense), case.tokens)[:-1]
    own = {key: value for key, value in config.items() if not re.search("expert|moe|topk", key)} | {
        "model_type": "qwen2"
    }
    folder = write_folder(tmp_path / "dense", own, dense)
    for path in folder, convert("quantize", folder, tmp_path / "d.gguf", "--quant-method", "BF16"):
        daemon = start_daemon(case.model, "--draft-model", path, *ONE_CORE, "--ctx", 256)
        assert logits_error(draft_logits(daemon.client, case.tokens), expected) < 0.01 and "warning" not in daemon.log


def test_one_that_does_not_fit_is_refused(pair, tmp_path):
    llama = load_case("llama").model
    assert "its vocabulary size is 320, and this model's is 96" in refusal(
        pair[2], "--draft-model", load_family("mixtral").model
    )
    assert "it has other tokens" in refusal(DEMO_MODEL, "--draft-model", llama)
    assert "has n-gram tables" in refusal(llama, "--draft-model", load_family("qwen4-exp").model)
    assert "has compressed attention" in refusal(llama, "--draft-model", load_family("deepseek-v4").model)
    config, tensors = read_folder(llama)
    write_folder(tmp_path, config | {"model_type": "phi3"}, tensors)
    assert '"phi3"; it runs' in refusal(llama, "--draft-model", tmp_path)
    assert "needs its folder" in refusal(llama, "--draft-model", tmp_path / "model.safetensors")
