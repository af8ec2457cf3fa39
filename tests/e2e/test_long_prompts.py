"""Thousands of positions, across pages of the cache, with each kind of rope, against what transformers computes."""

import json

import numpy as np
import pytest
from harness import MODELS, ROOT, logits_error
from model_files import encode, read_folder, write_folder, write_gguf
from model_shapes import convert_tensors, gguf_metadata

RECORDS = ROOT / "tests/fixtures/rope"
ROPES = json.loads((RECORDS / "cases.json").read_text())
TOLERANCE = 0.002  # the weights are widened to F32, so that little is rounded


def model_of(name):
    config, tensors = read_folder(MODELS / ROPES[name]["model"])
    return config | ROPES[name]["config"], {key: encode(tensor.values()) for key, tensor in tensors.items()}


def check(cpu_logits, name, model, *flags):
    record = np.load(RECORDS / f"{name}.npz")
    got, expected = cpu_logits(model, record["tokens"].tolist(), *flags)[record["positions"]], record["logits"]
    assert logits_error(got, expected.astype("f4")) <= TOLERANCE


@pytest.mark.parametrize("name", ROPES)
def test_each_rope(cpu_logits, tmp_path, name):
    check(cpu_logits, name, write_folder(tmp_path, *model_of(name)))


@pytest.mark.parametrize(("name", "chunk"), [("plain", 1), ("plain", 65), ("latent-yarn", 1), ("latent-yarn", 63)])
def test_chunks_that_straddle_pages(cpu_logits, tmp_path, name, chunk):
    check(cpu_logits, name, write_folder(tmp_path, *model_of(name)), "--chunk", chunk)


@pytest.mark.parametrize("name", ["linear", "yarn", "yarn-own-ramp", "latent-yarn"])
def test_scaling_in_gguf_keys(cpu_logits, tmp_path, name):
    config, tensors = model_of(name)
    check(cpu_logits, name, write_gguf(tmp_path / "m.gguf", gguf_metadata(config), convert_tensors(config, tensors)))


def test_llama3_scaling_as_a_gguf_tensor(cpu_logits, tmp_path):
    config, tensors = model_of("llama3")
    scaled = np.load(RECORDS / "llama3.npz")["frequencies"]
    divisors = encode(config["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled)) / scaled)
    converted = convert_tensors(config, tensors) | {"rope_freqs.weight": divisors}
    check(
        cpu_logits, "llama3", write_gguf(tmp_path / "m.gguf", gguf_metadata(config | {"rope_scaling": None}), converted)
    )


@pytest.mark.parametrize(("a", "b"), [("yarn", "yarn-untruncated"), ("plain", "yarn"), ("linear", "llama3")])
def test_the_records_tell_the_ropes_apart(a, b):
    first, second = (np.load(RECORDS / f"{name}.npz")["logits"].astype("f4") for name in (a, b))
    assert logits_error(first, second) > 10 * TOLERANCE
