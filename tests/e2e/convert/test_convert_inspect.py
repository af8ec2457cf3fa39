"""kmoe-convert inspect and verify."""

import json
import re

import pytest
from conversions import COMMANDS, convert, small_model, write_small
from harness import FAMILIES, load_case, load_family, run
from model_configs import DEEPSEEK_V2_LITE
from model_files import encode, read_gguf, write_folder, write_gguf
from model_shapes import folder_tensors
from plans import make_plan

pytestmark = pytest.mark.sanitizer_every(6)

EXPERT = "model.layers.2.mlp.experts.1.up_proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("source"))


def inspect(model):
    return json.loads(run("kmoe-convert", "inspect", model, "--json", check=True).stdout)


def verify(source, output, *flags):
    return run("kmoe-convert", "verify", "--input-path", source, "--output", output, *flags)


def test_a_published_shape_has_its_published_size_and_the_memory_of_its_plan(tmp_path):
    model = write_folder(tmp_path, DEEPSEEK_V2_LITE, folder_tensors(DEEPSEEK_V2_LITE, seed=None), shards=4)
    found = inspect(model)
    assert (found["family"], found["files"], found["parameters"]) == ("deepseek_v2", 4, 15_706_484_224)
    assert found["kinds"]["routed experts"]["bytes"] == 26 * 64 * 3 * 1408 * 2048 * 2
    for quant, need in found["memory"].items():
        flags = "--gpus", 0, "--ram", "1T", "--cache-tokens", 32768, "--quant", quant
        host = make_plan(model, *flags)["devices"][0]
        assert all(need[key] == host[key] for key in ("weights", "cache", "total"))
    text = run("kmoe-convert", "inspect", model, check=True).stdout
    assert re.search(r"\nall +15\.7B +29\.3 GiB +BF16\n", text)
    assert "--quant int4" in text


def test_every_byte_has_one_kind(source):
    kinds, tensors = inspect(source)["kinds"], small_model()[1]
    drafts = sum(tensor.size for name, tensor in tensors.items() if ".layers.4." in name)
    assert kinds["not loaded"]["bytes"] == drafts
    assert kinds["shared experts"]["types"] == "F8_E4M3, F32"
    assert sum(kind["bytes"] for kind in kinds.values()) == sum(tensor.size for tensor in tensors.values())
    gguf = inspect(load_case("deepseek-v3-q4_k_m").model)
    assert gguf["format"] == "gguf"
    assert "not loaded" not in gguf["kinds"]


@pytest.mark.parametrize("name", COMMANDS)
def test_verify_finds_a_few_damaged_bytes(source, tmp_path, name):
    flags = COMMANDS[name][1:] if name == "megatron" else []
    output = convert(COMMANDS[name], source, tmp_path)
    sound = verify(source, output, *flags, "--worst", 5)
    errors = [float(line.split("%")[0]) for line in sound.stdout.splitlines()[2:]]
    assert sound.returncode == 0, sound.stderr
    assert len(errors) == 5 and errors == sorted(errors, reverse=True) and errors[0] < 9

    path = min(path for path in output.rglob("*") if path.suffix in (".gguf", ".safetensors", ".pt"))
    with open(path, "r+b") as file:
        file.seek(100_000)
        file.write(b"\x11" * 48)
    damaged = verify(source, output, *flags)
    assert damaged.returncode == 1
    assert "emb" in damaged.stdout.splitlines()[2]
    assert re.search(
        r"emb.*weight differs from the source by more than rounding explains, and is among 1 ", damaged.stderr
    )
    assert verify(source, output, *flags, "--dry-run").returncode == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_verify_names_the_tensor_in_which_two_sources_differ(source, tmp_path, name):
    scales = encode(small_model()[1][f"{EXPERT}_scale_inv"].values() * 1.5)
    other = write_small(tmp_path / "m", changes={f"{EXPERT}_scale_inv": scales})
    result = verify(source, convert(name, other, tmp_path / "out"))
    expected = {
        "quantize": "blk.2.ffn_up_exps",
        "cast": EXPERT,
        "megatron": "layers.2.mlp.experts.local_experts.1.linear_fc1",
    }
    assert result.returncode == 1
    assert expected[name] in result.stderr


@pytest.mark.parametrize("mix", ["q2_k", "q3_k_m", "q5_k_m", "q6_k", "int8"])
def test_rounding_is_not_damage(source, tmp_path, mix):
    assert verify(source, convert("quantize", source, tmp_path, "--quant-method", mix, "--no-mtp")).returncode == 0


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gemma4-moe"])  # see test_gemma4.py
def test_the_files_of_llama_cpp_verify_too(name):
    result = verify(load_family(name).model, load_family(name).model / "converted.gguf")
    assert result.returncode == 0, result.stderr


def test_other_settings_or_options_are_named(source, tmp_path):
    keys, tensors = read_gguf(convert("quantize", source, tmp_path / "m.gguf"))
    other = write_gguf(tmp_path / "other.gguf", keys | {"deepseek2.expert_weights_scale": 1.0}, tensors)
    assert "differs from the source in its routing" in verify(source, other).stderr
    ranks = convert(COMMANDS["megatron"], source, tmp_path / "ranks")
    assert "the options that megatron had" in verify(source, ranks).stderr
    assert "lacks the tensor" in verify(source, load_family("moonlight").model).stderr
