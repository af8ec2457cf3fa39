"""Thousands of positions, across pages of the KV cache, with each kind of RoPE, against transformers."""

import json

import numpy as np
import pytest
from conversions import with_every_expert
from harness import MODELS, ONE_CORE, ROOT, load_case, logits_distance, logits_error
from model_files import encode, read_folder, write_folder, write_gguf
from model_shapes import convert_tensors, gguf_metadata
from plans import make_plan

# Prompts of 2,600 tokens take minutes under a sanitizer, and test_logits.py has some of 1,000.
pytestmark = [pytest.mark.slow, pytest.mark.plain_only]

RECORDS = ROOT / "tests/fixtures/rope"
ROPES = json.loads((RECORDS / "cases.json").read_text())
TOLERANCE = 0.002  # the weights are widened to F32, so that little is rounded


def model_of(name):
    config, tensors = read_folder(MODELS / ROPES[name]["model"])
    return config | ROPES[name]["config"], {key: encode(tensor.values()) for key, tensor in tensors.items()}


def check(cpu_logits, name, model, *flags):
    record = np.load(RECORDS / f"{name}.npz")
    got, expected = cpu_logits(model, record["tokens"].tolist(), *flags)[record["positions"]], record["logits"]
    assert logits_distance(got, expected.astype("f4")) <= TOLERANCE
    assert logits_error(got, expected.astype("f4")) <= 2 * TOLERANCE  # some CPUs attend in BF16


@pytest.mark.parametrize("name", ROPES)
def test_each_rope(cpu_logits, tmp_path, name):
    check(cpu_logits, name, write_folder(tmp_path, *model_of(name)))


@pytest.mark.parametrize(
    ("name", "chunk"),
    [("plain", 1), ("plain", 65), ("latent-yarn", 1), ("latent-yarn", 63), ("window-sinks", 1), ("window-mixtral", 65)],
)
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
    assert logits_distance(first, second) > 10 * TOLERANCE


YARN_JSON = json.dumps(ROPES["yarn"]["config"]["rope_scaling"])


@pytest.mark.parametrize(
    ("name", "gguf", "flags"),
    [
        ("yarn", False, [YARN_JSON]),
        ("yarn", True, ["yarn", "--rope-scale", 4, "--yarn-orig-ctx", 32768]),
        ("linear", True, ["linear", "--rope-scale", 4]),
    ],
)
def test_scaling_from_the_command_line(cpu_logits, tmp_path, name, gguf, flags):
    config, tensors = model_of(name)
    config |= {"rope_scaling": None, "max_position_embeddings": 2048}
    model = (
        write_gguf(tmp_path / "m.gguf", gguf_metadata(config), convert_tensors(config, tensors))
        if gguf
        else write_folder(tmp_path, config, tensors)
    )
    check(cpu_logits, name, model, "--rope-scaling", *flags)
    assert make_plan(model, "--gpus", 0)["context"] == 2048
    plan = make_plan(model, "--gpus", 0, "--rope-scaling", *flags)
    assert plan["context"] == (8192 if name == "linear" else 131072)


def test_scaling_turned_off(cpu_logits, tmp_path):
    check(cpu_logits, "plain", write_folder(tmp_path, *model_of("yarn")), "--rope-scaling", "none")


@pytest.mark.parametrize("name", ["deepseek-v3-q4_k_m", "../families/gpt-oss", "../families/deepseek-v3-fp8"])
def test_prompts_around_each_size_at_which_the_path_changes(start_daemon, tmp_path, name):
    """Tiles and batches of tokens, rows of logits, pages, spans and blocks of keys, slices and the chunk."""
    case = load_case(name)
    client = start_daemon(with_every_expert(case.model, tmp_path), *ONE_CORE, "--ctx", 1200, "--chunk", 1100).client
    tokens = (case.tokens * 16)[:1101]
    whole = client.logits(tokens)
    edges = 2, 4, 6, 8, 32, 64, 96, 128, 192, 240, 256, 512, 1024, 1100
    lengths = sorted({edge + step for edge in edges for step in (-1, 0, 1)})
    requests = [client.send(logits={"tokens": tokens[:length], "last_only": True}) for length in lengths]
    last = np.vstack([client.collect_logits(request) for request in requests])
    assert logits_error(last, whole[np.array(lengths) - 1]) <= case.tolerance
