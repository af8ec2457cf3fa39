"""The MTP layer in a file of its own: named by --draft-model, found beside the model, and brought by kmoe pull."""

import functools
import os

import numpy as np
import pytest
from conversions import convert
from fd_store import FdStore
from gpus import PROGRAMS, placed
from harness import BIN, ONE_CORE, load_case, logits_error, logprobs_error, run
from hub import REPOSITORY, Hub, pulled
from model_files import Tensor, encode, read_gguf, write_folder, write_gguf, write_safetensors, write_split_gguf
from mtp_files import cut_gguf, deepseek, draft_logits, glm, qwen
from plans import make_plan, refusal, run_plan

pytestmark = pytest.mark.sanitizer_every(2)

TOKENS = np.random.default_rng(0).integers(60, size=70).tolist()
SMALL = (*ONE_CORE, "--ctx", 128)
SNAPSHOT = "models--org--m/snapshots/"
NAME = {"general.name": "Fine Model"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    @functools.cache
    def make_gguf(make):
        folder = tmp_path_factory.mktemp(make.__name__)
        source = write_folder(folder / "source", *make())
        return convert("quantize", source, folder / "whole.gguf", "--quant-method", "BF16")

    return make_gguf


@pytest.fixture
def write(whole, tmp_path):
    """write(path, keys) writes GLM without its MTP layer, or with "mtp" in the path, that layer."""
    keys, tensors = read_gguf(whole(glm))
    main, mtp = cut_gguf(keys | NAME, tensors)

    def write_part(path, changes=None, tensors=None):
        own_keys, own_tensors = mtp if "mtp" in path.lower() else main
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(tmp_path / path, own_keys | (changes or {}), own_tensors if tensors is None else tensors)

    write_part.mtp = mtp
    return write_part


@pytest.fixture
def drafts_of(start_daemon):
    return lambda model, *flags: draft_logits(start_daemon(model, *SMALL, *flags).client, TOKENS)


@pytest.mark.parametrize("make", [deepseek, glm, qwen])
def test_a_gguf_file_drafts_as_the_layer_does_in_the_model(whole, drafts_of, tmp_path, make):
    expected = drafts_of(whole(make))
    for shared in False, True:
        main, mtp = cut_gguf(*read_gguf(whole(make)), shared)
        model, draft = write_gguf(tmp_path / "m.gguf", *main), write_gguf(tmp_path / "other.gguf", *mtp)
        assert np.array_equal(drafts_of(model, "--draft-model", draft), expected)


@pytest.mark.parametrize("make, form", [(deepseek, "nextn"), (glm, "file"), (qwen, "file"), (qwen, "folder")])
def test_safetensors_draft_as_the_layer_does_in_the_model(drafts_of, tmp_path, make, form):
    """SGLang's NextN folders give the layer the number 0."""
    config, tensors = make()
    prefix = f"model.layers.{config['num_hidden_layers']}."
    layer = {name: tensor for name, tensor in tensors.items() if name.startswith((prefix, "mtp."))}
    main = {name: tensor for name, tensor in tensors.items() if name not in layer}
    model = write_folder(tmp_path / "model", config | {"num_nextn_predict_layers": 0}, main)
    if form == "nextn":
        layer = {name.replace(prefix, "model.layers.0."): tensor for name, tensor in layer.items()}
    draft = write_folder(tmp_path / "draft", config | {"num_hidden_layers": 1}, layer, shards=1 + (form == "folder"))
    draft = draft / "model.safetensors" if form == "file" else draft
    expected = drafts_of(write_folder(tmp_path / "whole", config, tensors))
    assert np.array_equal(drafts_of(model, "--draft-model", draft), expected)


def with_short_head(keys, tensors, ids, name="output.weight"):
    """An MTP file whose head has only those tokens' rows, as FastMTP's have."""
    head = encode(tensors["output.weight"].values()[ids], "BF16")
    return keys, tensors | {name: head, "d2t": Tensor(ids.shape, "I64", ids.tobytes())}


@pytest.mark.parametrize("name, gpus", [("output.weight", 0), ("blk.1.nextn.shared_head_head.weight", 1)])
def test_its_head_may_cover_only_the_common_tokens(write, drafts_of, start_daemon, name, gpus):
    ids, model = np.random.default_rng(0).permutation(320)[:40], write("m.gguf")
    draft = write_gguf(model.with_name("m-FastMTP-32K.gguf"), *with_short_head(*write.mtp, ids, name))
    flags = ("--draft-model", draft, "--draft-tokens", 3, *(placed(model, gpus, 1) if gpus else SMALL))
    client = start_daemon(model, *flags, bin_dir=PROGRAMS if gpus else BIN).client
    got, expected = draft_logits(client, TOKENS), drafts_of(model, "--draft-model", write("heads/mtp-m.gguf"))
    assert np.isneginf(np.delete(got, ids, 1)).all() and logits_error(got[:, ids], expected[:, ids]) < 0.03
    bias = {"logit_bias": [{"id": token, "bias": 100} for token in ids[:2]]}
    reply = client.generate(TOKENS[:9], max_tokens=12, ignore_eos=True, logprobs=True, sampling=bias)
    assert reply.usage.accepted_tokens and logprobs_error(client, TOKENS[:9], reply) < 0.1
    write_gguf(draft, *with_short_head(*write.mtp, ids // 2, name))
    assert "a token that another row has" in refusal(model, "--draft-model", draft)


def test_the_named_layer_replaces_the_models_own(whole, write, drafts_of):
    tensors = {
        name: Tensor(t.shape, t.type, bytes(t.size)) if "enorm" in name else t for name, t in write.mtp[1].items()
    }
    model, draft = write("m.gguf"), write("elsewhere/mtp/x.gguf", tensors=tensors)
    replaced = drafts_of(whole(glm), "--draft-model", draft)
    assert np.array_equal(replaced, drafts_of(model, "--draft-model", draft.parents[1]))
    assert not np.array_equal(replaced, drafts_of(model, "--draft-model", whole(glm)))


@pytest.mark.parametrize(
    "model, draft, name",
    [
        ("m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf", "Fine Model"),
        ("m-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "Fine-Model MTP"),
        ("m-Q4_K_M.gguf", "MTP/head.gguf", "fine_model"),
        ("UD-IQ3_XXS/m-UD-IQ3_XXS.gguf", "MTP/mtp-m-shared-Q8_0.gguf", "Fine Model"),
        (SNAPSHOT + "a/Q8_0/m-Q8_0.gguf", SNAPSHOT + "a/MTP/mtp-m-Q8_0.gguf", "Checkpoint"),
        (SNAPSHOT + "a/Q8_0/m-Q8_0.gguf", SNAPSHOT + "b/MTP/mtp-m-Q8_0.gguf", "Checkpoint"),
    ],
)
def test_it_is_found_beside_the_model(write, model, draft, name):
    model, draft = write(model), write(draft, {"general.name": name})
    for path in model, model.parent:
        plan = make_plan(path)
        assert (plan["draft_model"], plan["settings"]["mtp_layers"]) == (str(draft), 1)
        assert "warning" not in plan["log"]
    assert str(draft) in run_plan(model).stdout
    assert make_plan(model, "--speculation", "lookup")["draft_model"] is None


@pytest.mark.parametrize("commit, taken", [("a" * 40, True), ("b" * 40, False)])
def test_a_local_dir_of_the_hub_shows_the_repository(write, tmp_path, commit, taken):
    model, _ = write("Q8_0/m.gguf"), write("MTP/mtp-m.gguf", {"general.name": "Checkpoint"})
    for name, own in ("Q8_0/m.gguf", "a" * 40), ("MTP/mtp-m.gguf", commit):
        note = tmp_path / f".cache/huggingface/download/{name}.metadata"
        note.parent.mkdir(parents=True)
        note.write_text(f"{own}\netag\n1.0\n")
    assert make_plan(model)["settings"]["mtp_layers"] == taken


def test_a_file_that_is_not_shown_to_be_the_models_needs_the_flag(write):
    base = {"general.base_model.0.repo_url": "https://example.com/base"}
    model, draft = write("m.gguf", base), write("mtp-m.gguf", base | {"general.name": "Fine Model Uncensored"})
    plan = make_plan(model)
    assert not plan["settings"]["mtp_layers"] and f"warning: {draft} is not used" in plan["log"]
    assert make_plan(model, "--draft-model", draft)["settings"]["mtp_layers"] == 1


def without(tensors, word):
    return {name: tensor for name, tensor in tensors.items() if word not in name}


def one_layer_later(tensors):
    return {f"blk.9.{name.split('.', 2)[2]}": tensor for name, tensor in tensors.items() if name.startswith("blk.")}


WRONG = {
    'architecture is "qwen35moe"': lambda keys, tensors: ({"general.architecture": "qwen35moe"}, tensors),
    "hidden size is 4096": lambda keys, tensors: ({"glm4moe.embedding_length": np.uint32(4096)}, tensors),
    "number of layers is 9": lambda keys, tensors: ({}, one_layer_later(tensors)),
    "lacks the tensor blk.1.ffn_gate_inp": lambda keys, tensors: ({}, without(tensors, "ffn_gate_inp")),
    "dflash.block_count": lambda keys, tensors: ({"general.architecture": "dflash"}, without(tensors, "nextn")),
    "a drafter for EAGLE-1": lambda keys, tensors: ({"general.architecture": "eagle"}, without(tensors, "nextn")),
    "an unknown form of DSpark": lambda keys, tensors: (
        {"general.architecture": "markov"},
        {"markov_w1.weight": Tensor((4, 32), "F32")},
    ),
}


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_file_is_an_error_if_named_and_otherwise_a_warning(write, words):
    model, draft = write("m.gguf"), write("mtp-m.gguf", *WRONG[words](*write.mtp))
    message = refusal(model, "--draft-model", draft)
    assert words in message and "--draft-model" in message and str(draft) in message
    plan = make_plan(model)
    assert not plan["settings"]["mtp_layers"] and "warning" in plan["log"] and words in plan["log"]


def test_a_whole_model_beside_it_drafts_only_if_it_is_named(write):
    model = write("m.gguf")
    draft = write_gguf(model.with_name("mtp-m.gguf"), *read_gguf(model))
    plan = make_plan(model)
    assert plan["draft_model"] is None and f"{draft} is a model of its own" in plan["log"]
    assert make_plan(model, "--draft-model", draft)["settings"]["drafter"]["family"] == "glm4_moe"


def tokens_of(letter):
    return {
        "tokenizer.ggml.tokens": [letter + c for c in "abcdef"] + [letter, *"abcdef"],
        "tokenizer.ggml.merges": [f"{letter} a"],
        "tokenizer.ggml.pre": "qwen2",
    }


def test_other_refusals(write, tmp_path):
    model, draft = write("m.gguf"), write("mtp-m.gguf")
    keys, tensors = read_gguf(model)
    spelled = write_gguf(tmp_path / "t.gguf", keys | {"tokenizer.ggml.model": "gpt2"} | tokens_of("t"), tensors)
    assert "other tokens" in refusal(spelled, "--draft-model", write("other/mtp-m.gguf", tokens_of("u")))
    assert "only a model's MTP layer" in refusal(draft)
    assert "is missing" in refusal(model, "--draft-model", tmp_path / "absent.gguf")
    (tmp_path / "empty").mkdir()
    assert "holds no drafter" in refusal(model, "--draft-model", tmp_path / "empty")
    write_safetensors(tmp_path / "empty/mtp.safetensors", {"mtp.fc.weight": Tensor((4, 8), "F32")})
    assert "in safetensors and the model in GGUF" in refusal(model, "--draft-model", tmp_path / "empty")
    assert "in GGUF and the model in safetensors" in refusal(load_case("deepseek-v3").model, "--draft-model", draft)
    os.truncate(draft, draft.stat().st_size - 100)
    assert "cut short" in refusal(model, "--draft-model", draft)
    assert "cut short" in make_plan(model)["log"]
    assert "--draft-model is not used" in make_plan(model, "--draft-model", draft, "--speculation", "off")["log"]
    assert "cut short" in refusal(model, "-md", draft)


def test_status_the_configuration_file_and_restarts(write, private_home, start_daemon, tmp_path):
    model, draft = write("m.gguf"), write("heads/mtp-m.gguf")
    (tmp_path / "kmoed.conf").write_text(f"draft-model = {draft}\n")
    store, flags = FdStore(private_home / "fd_store", start_daemon), (*SMALL, "--config", tmp_path / "kmoed.conf")

    def restart():
        daemon = store.start(model, *flags)
        status, logits = daemon.client.status(), draft_logits(daemon.client, TOKENS)
        assert status.kernels.draft_model == str(draft) and str(draft) in daemon.kmoe("status").stdout
        assert [file.path for file in status.model.files] == [str(model)]
        daemon.process.kill()
        daemon.wait()
        return status.load.adopted, logits.tobytes()

    try:
        first = restart()
        assert restart() == (True, first[1])
        zeroed = {n: Tensor(t.shape, t.type, bytes(t.size)) if "enorm" in n else t for n, t in write.mtp[1].items()}
        write("heads/mtp-m.gguf", tensors=zeroed)
        adopted, logits = restart()
        assert not adopted and logits != first[1]
    finally:
        store.close()


PUBLISHED = [f"MTP/mtp-m-{kind}{quant}.gguf" for kind in ("", "shared-") for quant in ("BF16", "Q8_0", "Q4_K_M")]


@pytest.mark.parametrize(
    "quant, taken", [("UD-IQ3_XXS", "shared-Q4_K_M"), ("UD-Q6_K_XL", "shared-Q8_0"), ("BF16", "shared-Q8_0")]
)
def test_pull_brings_every_shard_and_the_mtp_file_that_suits(whole, write, tmp_path, quant, taken):
    """As Qwen3.8-Flash-Next is published: a folder for each quantisation, whose first shard has no tensor."""
    (keys, tensors), _ = cut_gguf(*read_gguf(whole(glm)))
    parts = write_split_gguf(tmp_path, keys, tensors, 2)
    split = [read_gguf(part) for part in parts]
    shards = [split[0][0], {}], [{"split.no": np.uint16(1)}, split[0][1]], [{"split.no": np.uint16(2)}, split[1][1]]
    files = {
        f"{quant}/m-{quant}-{i + 1:05}-of-00003.gguf": write_gguf(
            tmp_path / "shard", own | {"split.count": np.uint16(3)}, part
        ).read_bytes()
        for i, (own, part) in enumerate(shards)
    }
    drafts = {name: write(name, {"general.name": name}).read_bytes() for name in [*PUBLISHED, "MTP/mtp-n-Q4_K_M.gguf"]}
    with Hub(files | drafts | {"mmproj-F16.gguf": b"x"}) as hub:
        result = run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path))
        assert set(hub.starts) == {*files, f"MTP/mtp-m-{taken}.gguf"} and "warning" not in result.stderr
    assert make_plan(pulled(result))["draft_model"].endswith(f"{hub.commit}/MTP/mtp-m-{taken}.gguf")
    assert make_plan(pulled(result), "--draft-model", tmp_path / "MTP")["draft_model"].endswith(f"m-{taken}.gguf")


@pytest.mark.parametrize("reason", ["has its own", "is an assistant"])
def test_pull_leaves_an_mtp_file_that_would_not_be_used(whole, write, tmp_path, reason):
    model = whole(glm) if reason == "has its own" else write("m.gguf")
    draft = write("mtp-m.gguf", {} if reason == "has its own" else {"general.architecture": "gemma4-assistant"})
    with Hub({path.name: path.read_bytes() for path in (model, draft)}) as hub:
        result = run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path))
    assert os.listdir(pulled(result).parent) == [model.name] and "mtp-m.gguf is left out" in result.stderr


def test_pull_adds_the_mtp_file_to_a_model_that_was_forced_and_run_takes_llamas_flag(write, tmp_path):
    model, draft = write("m.gguf", {"glm4moe.attention.causal": False}), write("mtp-m.gguf")
    with Hub({model.name: model.read_bytes()}) as hub:
        pulled(run("kmoe", "pull", REPOSITORY, "--force", env=hub.environment(tmp_path)))
        hub.files[draft.name] = draft.read_bytes()
        assert pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path))).with_name(draft.name).exists()
    result = run("kmoe", "run", write("m.gguf"), "Hi", "--", "-md", tmp_path / "absent.gguf")
    assert result.returncode == 1 and "cannot use --draft-model" in result.stderr
