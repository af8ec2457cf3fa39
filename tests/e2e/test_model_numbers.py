"""Models of awkward sizes, types and values give the right logits."""

import itertools
import zlib

import numpy as np
import pytest
from harness import load_case, logits_error
from model_files import Tensor, encode, random_bytes, read_folder, write_folder, write_gguf
from model_shapes import QWEN3_30B, convert_tensors, gguf_metadata, listing, mixed_type
from reference import Reference, decode
from test_logits import runnable

KINDS = ["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
TOLERANCE = 0.03
TOKENS = list(range(3, 43))
SMALL = QWEN3_30B | {
    "vocab_size": 99, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 64, "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip


def noise(name, shape, kind, spread):
    return Tensor(shape, kind, random_bytes(np.random.default_rng(zlib.crc32(name.encode())), shape, kind, spread))


def made_up(config, kinds):
    """Matrices take the types in turn. The feed-forward networks outweigh the rest, so a fault in them shows."""
    tensors, kinds = {}, itertools.cycle(kinds)
    for _, name, shape in listing(config):
        if len(shape) == 1:
            tensors[name] = encode(1 + noise(name, shape, "F32", 0.1).values())
        else:
            spread = 1 if "embd" in name else shape[-1] ** -0.5 * (4 if "down" in name else 1)
            tensors[name] = noise(name, shape, mixed_type(next(kinds), name, shape, 0), spread)
    return tensors


@pytest.fixture
def check(cpu_logits, tmp_path):
    """check(config, tensors, *runs) compares the logits under each list of flags with the reference's."""

    def compare(config, tensors, *runs):
        model, reference = write_gguf(tmp_path / "m.gguf", gguf_metadata(config), tensors), Reference(config, tensors)
        expected = reference.logits(TOKENS)
        for flags in runs:
            assert logits_error(cpu_logits(model, TOKENS, *flags), expected) <= TOLERANCE, flags
        return reference

    return compare


def test_the_reference_agrees_with_transformers():
    case = load_case("qwen3-moe")
    config, tensors = read_folder(case.model)
    assert logits_error(Reference(config, convert_tensors(config, tensors)).logits(case.tokens), case.logits) < 0.001


@pytest.mark.parametrize("first", [0, 3, 6])
def test_a_different_type_for_each_tensor(check, first):
    config = SMALL | {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    check(config, made_up(config, KINDS[first:] + KINDS[:first]), [], ["--chunk", 1, "--shards", 2])


def test_dense_qwen3_with_a_tied_head(check):
    config = SMALL | {"model_type": "qwen3", "num_experts": 0, "tie_word_embeddings": True}
    check(config, made_up(config, ["Q6_K", "BF16"]), ["--shards", 3])


SHARDS = [["--shards", shards, "--chunk", 37] for shards in (1, 2, 3, 8)]


@pytest.mark.parametrize("experts", [384, 896])
def test_many_experts(check, experts):
    config = SMALL | {"hidden_size": 32, "moe_intermediate_size": 64, "num_experts": experts, "num_experts_per_tok": 16}
    check(config, made_up(config, ["BF16"]), *SHARDS)


@pytest.mark.parametrize(("width", "kind"), [(768, "Q4_K"), (1408, "Q4_K"), (2880, "Q6_K"), (77, "BF16")])
def test_widths_that_shards_do_not_divide(check, width, kind):
    config = SMALL | {"moe_intermediate_size": width}
    check(config, made_up(config, [kind]), *SHARDS)


@pytest.mark.parametrize("isa", ["scalar", "avx2", "avx512"])
@pytest.mark.parametrize("kind", KINDS)
def test_values_past_the_range_of_16_bits(check, kind, isa):
    """A block of 32 activations of 3000 sums to more than a half holds, and the intermediates are larger still."""
    if not runnable(isa):
        pytest.skip(f"this CPU lacks {isa}")
    tensors = made_up(SMALL, [kind])
    embedding = decode(tensors["token_embd.weight"])
    embedding[:, :32] = 3
    tensors["token_embd.weight"] = encode(embedding * 1000)
    tensors["blk.0.ffn_norm.weight"] = encode(np.full(256, 1500))
    tensors["blk.0.ffn_gate_inp.weight"] = encode(tensors["blk.0.ffn_gate_inp.weight"].values() / 1500)
    largest_input, largest_intermediate = check(
        SMALL, tensors, ["--isa", isa, "--chunk", 25], ["--isa", isa, "--chunk", 1]
    ).peaks
    assert largest_input > 3000
    assert largest_intermediate > 65504


@pytest.fixture
def routed(cpu_logits, tmp_path):
    """routed(form, biases, change) gives DeepSeek-V3's logits with other router biases, and other tensors."""
    case = load_case("deepseek-v3")
    config, original = read_folder(case.model)

    def compute(form, biases, change=lambda name, tensor: tensor):
        tensors = {
            name: encode(biases) if "correction_bias" in name else change(name, t) for name, t in original.items()
        }
        if form == "folder":
            return cpu_logits(write_folder(tmp_path / "folder", config, tensors), case.tokens)
        model = write_gguf(tmp_path / "m.gguf", gguf_metadata(config), convert_tensors(config, tensors, "BF16"))
        return cpu_logits(model, case.tokens)

    return compute


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_bias_that_all_experts_share_changes_nothing(routed, form):
    """At -2 every biased score is negative: a losing group masked with zeros would win, and biased weights be wrong."""
    assert logits_error(routed(form, np.full(16, -2)), routed(form, np.zeros(16))) < 1e-4


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_biases_a_thousandth_apart_choose_the_highest(routed, form):
    def level(name, tensor):
        return encode(np.zeros(tensor.shape), "BF16") if name.endswith("mlp.gate.weight") else tensor

    def last_four_alone(name, tensor):
        loser = ".experts." in name and int(name.split(".")[5]) < 12
        return encode(np.zeros(tensor.shape), "BF16") if loser else level(name, tensor)

    expected = routed(form, np.arange(16), last_four_alone)
    assert np.array_equal(routed(form, 7 + np.arange(16) / 1000, level), expected)
    assert logits_error(routed(form, np.full(16, 7), level), expected) > TOLERANCE
