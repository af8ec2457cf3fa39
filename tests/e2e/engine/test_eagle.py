"""EAGLE-3 drafters: each published form against a reference, on the CPU and on GPUs, and files that do not fit."""

import functools
import json
import os
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from drafters import (
    DRAFTING_FAMILIES,
    LIKELY,
    SAMPLING,
    TARGET,
    Eagle,
    Target,
    check_distribution,
    check_replies,
    clear_runs,
)
from fd_store import FdStore
from gpus import CONTEXT, PROGRAMS, device_rule, gpu_count, host_experts
from harness import ONE_CORE, load_family, logits_error
from model_files import Tensor, write_folder, write_gguf
from mtp_files import draft_logits
from plans import make_plan, refusal
from pytorch_files import write_pytorch

pytestmark = pytest.mark.sanitizer_every(2)

TOKENS = np.random.default_rng(0).integers(TARGET["vocab_size"], size=70).tolist()
SMALL = (*ONE_CORE, "--ctx", 128, "--cache-tokens", 1024, "--speculation", "mtp")
WIDE = {"hidden": 64, "own_embedding": True}
# The form, and how the drafter differs from the usual one.
DRAFTERS = {
    "original": ("original", {}),
    "specforge": ("specforge", {}),
    "specforge-3.1": ("specforge", {"tap_norm": "each", "norm_output": True}),
    "speculators": ("speculators", {"taps": (0, 3, 6, 8), "norm_before_residual": True, "window": 24, **WIDE}),
    "modelopt": ("modelopt", {"taps": (1, 5, 8), "tap_norm": "joint", "head_rows": 0, "layers": 2}),
    "mla": ("modelopt", {"latent": True, "head_rows": 96, "own_embedding": True}),
    "deepspec": ("deepspec", {"taps": (1, 2, 4, 6, 7), "head_norms": True, "head_rows": 96, "own_embedding": True}),
    "p-eagle": ("original", {"mask_token": 90, "layers": 2, "biases": True, "head_rows": 96, "own_embedding": True}),
    "p-eagle-3.1": ("speculators", {"mask_token": 90, "tap_norm": "each", "norm_before_residual": True}),
    "gguf": ("gguf", {"taps": (1, 4, 7), "tap_norm": "joint", "norm_before_residual": True, **WIDE, "hidden": 16}),
}


@pytest.fixture(scope="module")
def target():
    return Target()


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    return target.write(tmp_path_factory.mktemp("target") / "m.gguf")


@pytest.fixture(scope="module")
def drafter(target, tmp_path_factory):
    @functools.cache
    def make(name):
        form, settings = DRAFTERS[name]
        eagle = Eagle(target, **settings)
        return eagle, eagle.write(tmp_path_factory.mktemp(name), form)

    return make


def draft_error(client, eagle, tokens=TOKENS):
    got = draft_logits(client, tokens)
    assert np.isneginf(np.delete(got, eagle.ids, 1)).all()
    return logits_error(got[:, eagle.ids], eagle.logits(tokens)[:, eagle.ids])


@pytest.mark.parametrize("name", DRAFTERS)
def test_draft_logits_match_the_reference(start_daemon, model, drafter, name):
    eagle, path = drafter(name)
    daemon = start_daemon(model, *SMALL, "--chunk", 40, "--shards", 1 + (name == "specforge"), "--draft-model", path)
    assert draft_error(daemon.client, eagle) < 0.005
    assert "warning" not in daemon.log.replace("warning: --threads", "")
    assert daemon.client.status().kernels.speculation == "eagle3"


@pytest.mark.parametrize("name", ["specforge-3.1", "speculators", "p-eagle"])
def test_replies_take_the_references_drafts(start_daemon, target, model, drafter, name):
    """Which drafts are accepted depends on each earlier draft's features, and on the KV cache that rejected drafts
    and an earlier request have left."""
    eagle, path = drafter(name)
    client = start_daemon(model, *SMALL, "--draft-tokens", 3, "--draft-model", path).client
    check_replies(client, list(clear_runs(target, eagle, 68, 2)))
    check_distribution(client, TOKENS[:3], 8, LIKELY)


def layers_on(folder, *devices):
    """Rules that give the layers to those devices in turn."""
    rules = [device_rule(rf"^model\.layers\.{n}\.", generate_device=devices[n % len(devices)]) for n in range(8)]
    (folder / "rules.yaml").write_text(json.dumps(rules))
    return folder / "rules.yaml"


@pytest.mark.parametrize(
    "name, gpus, place",
    [
        ("speculators", 1, "resident"),
        ("gguf", 2, "resident"),
        ("modelopt", 2, "streamed"),
        ("specforge-3.1", 2, "mixed"),
        ("mla", 1, "streamed"),
        ("p-eagle-3.1", 1, "streamed"),
    ],
)
def test_on_gpus(start_daemon, target, model, drafter, tmp_path, name, gpus, place):
    """The prompt is a long pass where experts are streamed or two GPUs hold them, and replies run as graphs."""
    if gpus > gpu_count():
        pytest.skip(f"this machine has fewer than {gpus} GPUs")
    eagle, path = drafter(name)
    flags = ("--gpus", gpus, *CONTEXT, "--vram", "1G", "--chunk", 32, "--draft-model", path)
    if place != "resident":
        rules = (
            host_experts(tmp_path, "cuda") if place == "streamed" else layers_on(tmp_path, "cuda:1", "cpu", "cuda:0")
        )
        flags += ("--rules", rules)
    plan = make_plan(model, *flags)
    assert plan["layers"][-1]["attention"] == plan["head"] != "cpu"
    assert place == "mixed" or bool(plan["long_pass"]) == (gpus == 2 or place == "streamed")
    client = start_daemon(model, *flags, "--speculation", "mtp", "--draft-tokens", 2, bin_dir=PROGRAMS).client
    assert draft_error(client, eagle) < 0.02
    if name in ("gguf", "p-eagle-3.1"):
        check_replies(client, list(clear_runs(target, eagle, 66, 2, count=7, depth=2)))


@pytest.mark.parametrize("name", DRAFTING_FAMILIES)
def test_a_reply_of_any_family_is_unchanged(start_daemon, tmp_path, name):
    case = load_family(name)
    settings = make_plan(case.model)["settings"]
    sizes = SimpleNamespace(config={"hidden_size": settings["hidden"], "vocab_size": case.logits.shape[1]})
    path = Eagle(sizes, taps=(0, 1, settings["layers"]), own_embedding=True).write(tmp_path, "speculators")
    fields = {"max_tokens": 70, "ignore_eos": True, "logprobs": True, "sampling": SAMPLING}
    plain, drafted = (
        start_daemon(case.model, *SMALL, "--ctx", 256, "--chunk", 40, *flags).client.generate(TOKENS, **fields)
        for flags in (("--speculation", "off"), ("--draft-model", path, "--draft-tokens", 3))
    )
    assert plain.tokens == drafted.tokens and 0 < drafted.usage.accepted_tokens < drafted.usage.drafted_tokens


def test_a_quantised_file_and_a_restart(start_daemon, private_home, target, model, tmp_path):
    """Each tap takes its own columns of a quantised `fc`."""
    eagle = Eagle(target)
    path = write_gguf(tmp_path / "d.gguf", *eagle.gguf("Q8_0"))
    store = FdStore(private_home / "eagle_store", start_daemon)
    try:
        for adopted in False, True:
            daemon = store.start(model, *SMALL, "--draft-model", path)
            assert daemon.client.status().load.adopted == adopted and draft_error(daemon.client, eagle) < 0.1
            daemon.process.kill()
            daemon.wait()
    finally:
        store.close()


@pytest.mark.parametrize(
    "place, name, taken",
    [
        ("eagle3-m.gguf", "Fine Model Eagle3", True),
        ("eagle3/d.gguf", "Fine-Model-speculator.eagle3", True),
        ("eagle3-m.gguf", "Other Eagle3", False),
    ],
)
def test_one_beside_the_model_is_taken_only_if_it_is_shown_to_be_its_own(target, tmp_path, place, name, taken):
    model, (keys, tensors) = target.write(tmp_path / "m.gguf", {"general.name": "Fine Model"}), Eagle(target).gguf()
    (tmp_path / place).parent.mkdir(exist_ok=True)
    path = write_gguf(tmp_path / place, keys | {"general.name": name}, tensors)
    plan = make_plan(model)
    assert plan["draft_model"] == (str(path) if taken else None)
    assert (f"warning: {path} is not used" in plan["log"]) != taken
    write_gguf(path, keys | {"general.name": "Fine Model", "eagle3.target_hidden_size": 64}, tensors)
    plan = make_plan(model)
    assert plan["draft_model"] is None and "warning: the drafter is left out" in plan["log"]


def ids(*values):
    return Tensor((len(values),), "I64", np.array(values, "i8").tobytes())


# What the message says, and the settings and tensors that are changed. None takes a tensor away.
MISFITS = {
    "its vocabulary size is 32000": ({"vocab_size": 32000}, {}),
    "as the model has 8": ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, {}),
    "was trained for 36": ({"num_target_layers": 36}, {}),
    "hidden size is 32": ({"target_hidden_size": 4096}, {}),
    "takes 192 values": ({}, {"fc.weight": Tensor((32, 192), "F32")}),
    "not among the model's 96": ({}, {"d2t": ids(*[49] * 48)}),
    "a token that another row has": ({}, {"d2t": ids(1, *[0] * 47)}),
    "must be a list of I64": ({}, {"d2t": Tensor((48,), "F32")}),
    "has the shape [48, 32]": ({}, {"d2t": None}),
    "lacks the tensor midlayer.mlp.up_proj": ({}, {"midlayer.mlp.up_proj.weight": None}),
    "runs only EAGLE-3": ({"eagle_config": {"use_aux_hidden_state": False}}, {}),
    "ptd_token_id": ({}, {"mask_hidden": Tensor((1, 1, 96), "F32")}),
    '"mask_hidden" of 96 values': ({"ptd_token_id": 90}, {"mask_hidden": Tensor((1, 32), "F32")}),
}


@pytest.mark.parametrize("words", MISFITS)
def test_a_drafter_that_does_not_fit_is_refused(target, model, tmp_path, words):
    (config, tensors), (settings, changes) = Eagle(target).folder("specforge"), MISFITS[words]
    write_folder(tmp_path, config | settings, {name: tensor for name, tensor in (tensors | changes).items() if tensor})
    message = refusal(model, "--draft-model", tmp_path)
    assert words in message and str(tmp_path) in message


def test_a_drafter_is_no_model(drafter):
    for name in "specforge", "gguf":
        assert "this with --draft-model" in refusal(drafter(name)[1])


def test_a_pickle_is_read_in_any_protocol_and_never_run(start_daemon, target, model, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    eagle = Eagle(target)
    path, tensors = eagle.write(tmp_path, "original") / "pytorch_model.bin", eagle.folder("original")[1]
    with mock.patch("zipfile.ZIP64_LIMIT", 100):
        write_pytorch(path, tensors, protocol=5)
    assert draft_error(start_daemon(model, *SMALL, "--draft-model", tmp_path).client, eagle) < 0.005
    faults = {
        '"x": it is no contiguous tensor': {"more": {"x": Call()}},
        "no contiguous tensor": {"strides": (1, 32)},
        "ends after its storage": {"offset": 1},
        "no plain state dict": {"protocol": 4, "more": {"x": {1}}},
        "damaged or compressed": {"compression": zipfile.ZIP_DEFLATED},
    }
    for words, changes in faults.items():
        write_pytorch(path, tensors, **changes)
        assert words in refusal(model, "--draft-model", tmp_path)
    assert not (tmp_path / "made").exists()
    os.truncate(path, path.stat().st_size - 100)
    assert f"{path}: it is cut short" in refusal(model, "--draft-model", tmp_path)
