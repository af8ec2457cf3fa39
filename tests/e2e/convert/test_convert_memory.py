"""Large sources, as holes: memory does not follow their size, and a file may pass 4 GiB."""

import tempfile
from pathlib import Path

import pytest
from conversions import COMMANDS, SMALL, measure, read_torch, with_drafts
from model_files import Tensor, encode, write_folder
from packed import fp8_config

# A sanitizer has memory of its own, and would take minutes.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

WIDE = SMALL | fp8_config([128, 128]) | {
    "vocab_size": 32768, "hidden_size": 1024, "moe_intermediate_size": 256, "n_routed_experts": 16,
    "tie_word_embeddings": True, "num_nextn_predict_layers": 0,
}  # fmt: skip


@pytest.fixture
def sources():
    """In tmpfs, reading a hole fills no page cache."""
    with tempfile.TemporaryDirectory(prefix="kmoe-", dir="/dev/shm") as folder:
        yield Path(folder)


def holes_in_fp8(config):
    tensors = with_drafts(config, seed=None)
    for name, tensor in [item for item in tensors.items() if "_proj" in item[0]]:
        grid = tuple(-(-size // 128) for size in tensor.shape)
        tensors |= {name: Tensor(tensor.shape, "F8_E4M3"), f"{name}_scale_inv": Tensor(grid, "F32")}
    return tensors


@pytest.mark.parametrize("name", COMMANDS)
def test_twice_the_layers_take_the_same_memory(sources, tmp_path, name):
    """The embedding alone has 64 MiB, and the added layers 50."""
    peaks = []
    for layers in 4, 8:
        config = WIDE | {"num_hidden_layers": layers}
        source = write_folder(sources / f"source-{layers}", config, holes_in_fp8(config))
        command = ["quantize", "--quant-method", "int8"] if name == "quantize" else COMMANDS[name][:-1] or [name]
        peaks.append(measure(command, source, tmp_path / f"out-{layers}", "--threads", 2, fault="holes").peak)
    assert max(peaks) < 40 << 20
    assert abs(peaks[1] - peaks[0]) < 4 << 20


def test_a_rank_past_4_gib(sources, tmp_path):
    config = SMALL | {"vocab_size": (1 << 23) + 8, "num_hidden_layers": 1, "num_nextn_predict_layers": 0}
    norm = encode(range(256), "BF16")
    tensors = with_drafts(config, seed=None) | {"model.layers.0.input_layernorm.weight": norm}
    source = write_folder(sources / "m", config | {"tie_word_embeddings": True}, tensors)
    two_ranks = ["megatron", "--num-layers", 2, "--noop-layers", 1, "--target-pipeline-parallel-size", 2]
    measure(two_ranks, source, tmp_path / "out", fault="holes")
    rank = read_torch(tmp_path / "out/iter_0000001/mp_rank_00_000/model_optim_rng.pt")["model"]
    assert rank["embedding.word_embeddings.weight"].size > 1 << 32
    assert rank["decoder.layers.0.input_layernorm.weight"] == norm


def test_mtp_layers_that_are_only_announced_take_no_memory(tmp_path):
    config = SMALL | {"num_nextn_predict_layers": 0}
    announced = config | {"num_nextn_predict_layers": 1_000_000}
    source = write_folder(tmp_path / "source", announced, with_drafts(config, seed=None))
    command = ["quantize", "--quant-method", "int8"]
    assert measure(command, source, tmp_path / "out", "--threads", 2, fault="holes").peak < 40 << 20
