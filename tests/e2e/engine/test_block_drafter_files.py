"""Which DFlash and DSpark drafters kmoed and kmoe pull take and refuse, and plans for the published ones."""

import numpy as np
import pytest
from block_drafters import (
    GROUPED_NAMES,
    LAYERS,
    PAIRS,
    QWEN,
    deepseek_name,
    deepseek_shapes,
    grouped_shapes,
    minimax_config,
    minimax_name,
    renamed,
    shared_shapes,
)
from drafters import Eagle, Target
from harness import run
from hub import REPOSITORY, Hub, pulled
from model_files import Tensor, encode, write_folder, write_gguf
from model_shapes import gguf_metadata, gguf_tensors, write_model
from plans import make_plan, run_plan
from published_deepseek_v41 import CONFIG, TEXT, folder_tensors, scaled
from published_headers import HEADERS
from pytorch_files import write_pytorch

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def write_pair(top, kind, change=(), more_tensors=(), inside=False):
    pair = PAIRS[kind]()
    model = write_folder(top / "m", *pair.target_folder)
    config, tensors = pair.folder
    tensors = {name: tensor for name, tensor in (tensors | dict(more_tensors)).items() if tensor}
    return model, write_folder(model / "dspark" if inside else top / "d", config | dict(change), tensors)


def nested(kind, **change):
    return {"dflash_config": PAIRS[kind]().folder[0]["dflash_config"] | change}


@pytest.mark.parametrize(
    ("kind", "change", "tensors", "words"),
    [
        ("dspark", {"target_layer_ids": [0, 2, 4]}, {}, "different layers from 0 to 3"),
        ("dspark", {"target_layer_ids": [0, 2]}, {}, "2 tapped layers of this model"),
        ("dspark", {"target_layer_ids": None}, {}, "must list the model's layers"),
        ("dspark", {"num_target_layers": 36}, {}, "this model has 4"),
        ("dspark", {"vocab_size": 151936}, {}, "its vocabulary size is 151936"),
        ("dspark", {"hidden_size": 128}, {}, "hidden size of 128 is not the model's 64"),
        ("dspark", {"mask_token_id": 96}, {}, "there are only 96 tokens"),
        ("dspark", {"mask_token_id": None}, {}, "mask_token_id"),
        ("dspark", {"block_size": 1}, {}, "block_size"),
        ("dspark", {"markov_head_type": "rnn"}, {}, "vanilla"),
        ("dspark", {}, {"markov_head.markov_w2.weight": None}, "lacks the tensor markov_head.markov_w2.weight"),
        ("dspark", {}, {"markov_head.markov_w1.weight": Tensor((96, 128), "F32")}, "a head of rank 128"),
        ("dflash", {}, {"scorer.weight": Tensor((4, 64), "F32")}, "scorer.weight has no place"),
        ("dflash", nested("dflash", attention_mode="mla"), {}, "attention_mode"),
        ("dflash", nested("dflash", attention_value_scale=0.7), {}, "does not run that variant"),
        ("dflash", nested("dflash", projector_type="domino"), {}, "projector_type"),
        ("dflash", {"kv_lora_rank": 32}, {}, "no block drafter with MLA"),
        ("dflash2", nested("dflash2", conv_group_size=2), {}, "at least twice the kernel's size"),
        ("dflash2", nested("dflash2", selector_top_k=1000), {}, "the limit is"),
    ],
)
def test_a_drafter_that_does_not_suit_is_refused(tmp_path, kind, change, tensors, words):
    model, drafter = write_pair(tmp_path, kind, change, tensors)
    result = run_plan(model, "--draft-model", drafter)
    assert result.returncode == 1
    assert words in result.stderr and "--draft-model" in result.stderr and str(drafter) in result.stderr


def test_a_drafter_is_no_model(tmp_path):
    for drafter in write_pair(tmp_path, "dspark")[1], write_gguf(tmp_path / "d.gguf", *PAIRS["deepseek_v41"]().gguf):
        assert "give the model with --model, and this with --draft-model" in run_plan(drafter).stderr


def test_a_faulty_mask_embedding_file_is_refused(tmp_path):
    model, drafter = write_pair(tmp_path, "dflash")
    path = write_pytorch(drafter / "mask_embedding.pt", {"embedding": encode(np.ones(32))})
    assert f'{path} must have a tensor "embedding" of 64' in run_plan(model, "--draft-model", drafter).stderr
    path.write_bytes(b"PK")
    assert f"cannot read {path}" in run_plan(model, "--draft-model", drafter).stderr


def test_a_drafter_in_the_models_folder_needs_evidence(tmp_path):
    model, drafter = write_pair(tmp_path, "dspark", inside=True)
    plan = make_plan(model)
    assert not plan["draft_model"] and f"warning: {drafter} is not used" in plan["log"]
    notes = model / ".cache/huggingface/download"
    (notes / "dspark").mkdir(parents=True)
    (notes / "config.json.metadata").write_text("a" * 40)
    for commit, taken in ("b", None), ("a", str(drafter)):
        (notes / "dspark/config.json.metadata").write_text(commit * 40)
        assert make_plan(model)["draft_model"] == taken


def test_a_drafter_beside_a_gguf_model_needs_its_name(tmp_path):
    keys, tensors = PAIRS["dflash"]().gguf
    model = write_gguf(tmp_path / "m.gguf", gguf_metadata(QWEN) | {"general.name": "Heron"}, gguf_tensors(QWEN, "F32"))
    drafter = write_gguf(tmp_path / "dflash-m.gguf", keys | {"general.name": "Egret DFlash"}, tensors)
    plan = make_plan(model)
    assert not plan["draft_model"] and f"warning: {drafter} is not used" in plan["log"]
    write_gguf(drafter, keys | {"general.name": "Heron DFlash"}, tensors)
    assert make_plan(model)["draft_model"] == str(drafter)


def test_a_faulty_drafter_in_the_models_folder_is_left_out(tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots"
    snapshot.mkdir(parents=True)
    model, _ = write_pair(snapshot, "dspark", {"target_layer_ids": [0, 2]}, inside=True)
    plan = make_plan(model)
    assert not plan.get("draft_model") and "warning: the drafter is left out" in plan["log"]


def test_pull_brings_the_drafter_in_the_models_folder(tmp_path):
    model, _ = write_pair(tmp_path, "minimax", inside=True)
    files = {str(path.relative_to(model)): path.read_bytes() for path in model.rglob("*.*")}
    with Hub(files | {"other/model.safetensors": b"x"}) as hub:
        folder = pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path)))
        assert set(hub.starts) == set(files)
    assert make_plan(folder)["draft_model"].endswith("/dspark")


def test_pull_brings_a_drafters_own_repository(tmp_path):
    model, drafter = write_pair(tmp_path, "dflash")
    with Hub({path.name: path.read_bytes() for path in drafter.iterdir()}) as hub:
        folder = pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path)))
        assert pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path) | OFFLINE)) == folder
    assert make_plan(model, "--draft-model", folder)["draft_model"] == str(folder)


def test_pull_brings_a_pickle_only_if_it_is_a_drafter(tmp_path):
    target = Target()
    model, drafter = target.write(tmp_path / "m"), Eagle(target).write(tmp_path, "original")
    files = {name: (drafter / name).read_bytes() for name in ("config.json", "pytorch_model.bin")}
    with Hub(files | {"training_args.bin": b"x"}) as hub:
        folder = pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path / "a")))
        assert pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path / "a") | OFFLINE)) == folder
        assert set(hub.starts) == set(files)
    assert make_plan(model, "--draft-model", folder)["draft_model"] == str(folder)
    with Hub(files | {"config.json": b'{"architectures": ["LlamaForCausalLM"]}'}) as hub:
        assert "only a drafter may be" in run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path / "b")).stderr
        assert set(hub.starts) == {"config.json"}


@pytest.mark.parametrize("kind", ["dspark", "speculators", "gemma4"])
def test_pull_brings_the_drafter_beside_a_gguf_model(tmp_path, kind):
    """The last two have tables among their tensors, which the check before the download makes up."""
    drafter = write_gguf(tmp_path / "d", *PAIRS[kind]().gguf).read_bytes()
    files = {"m-Q4_K_M.gguf": write_model(tmp_path / "m", QWEN, "F32").read_bytes()}
    with Hub(files | {"dspark/dspark-m-Q8_0.gguf": drafter, "dspark/dspark-m-BF16.gguf": drafter}) as hub:
        model = pulled(run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path)))
        assert set(hub.starts) == {*files, "dspark/dspark-m-Q8_0.gguf"}
    assert make_plan(model)["draft_model"].endswith("dspark-m-Q8_0.gguf")


def test_pull_judges_a_model_whose_rope_frequencies_are_a_tensor(tmp_path):
    tensors = gguf_tensors(QWEN, "F32") | {"rope_freqs.weight": encode(np.full(16, 2))}
    with Hub({"m-F32.gguf": write_gguf(tmp_path / "m", gguf_metadata(QWEN), tensors).read_bytes()}) as hub:
        result = run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path / "b"))
        assert "cannot tell" not in result.stderr and make_plan(pulled(result))["layers"]
    del tensors["blk.1.attn_q.weight"]
    with Hub({"m-F32.gguf": write_gguf(tmp_path / "m", gguf_metadata(QWEN), tensors).read_bytes()}) as hub:
        assert "cannot run here" in run("kmoe", "pull", REPOSITORY, env=hub.environment(tmp_path / "a")).stderr


def added_weights(model, *flags):
    """The plan with a drafter, and the bytes that it adds on each device."""
    flags = ("--ram", "2T", "--ctx", 32768, *flags)
    without = make_plan(model, *(flag for flag in flags if not str(flag).startswith("--draft")), "--speculation", "off")
    plan = make_plan(model, *flags)
    assert "warning" not in plan["log"]
    return plan, sum(d["weights"] for d in plan["devices"]) - sum(d["weights"] for d in without["devices"])


def size_of(tensors):
    return sum(tensor.size for tensor in tensors.values())


def test_deepseek_v41_drafts_with_its_own_stages_and_keeps_their_experts_in_ram(tmp_path):
    stages = {}
    for name, shape in (deepseek_shapes(TEXT, 3, 128) | shared_shapes(5120, 129280, 3, 256)).items():
        own = deepseek_name(name, TEXT, 3)
        if "#" in own:
            for expert in range(128):
                stages |= scaled(own.replace("#", str(expert)).removesuffix(".weight"), shape[1:], "FP4", 1)
        elif any(part in own for part in (".attn.w", "shared_experts", "main_proj")):
            stages |= scaled(own.removesuffix(".weight"), shape, "FP8", 32)
        else:
            stages[own] = Tensor(shape, "F32" if "hc_" in own else "BF16")
    stages |= {f"mtp.{stage}.ffn.gate.bias_vl": Tensor((128,), "F32") for stage in range(3)}
    model = write_folder(tmp_path, CONFIG, folder_tensors() | stages, shards=48)
    plan, added = added_weights(model, "--gpus", 0)
    assert plan["draft_model"] == str(model) and "multi-token" not in plan["log"]
    assert 0.99 < added / size_of(stages) < 1.02
    layers = make_plan(model, "--ram", "2T", "--ctx", 32768, "--gpus", 1, "--vram", "24G")["layers"]
    assert [(layer["attention"], layer["feed_forward"]) for layer in layers[40:]] == [("gpu0", "cpu")] * 3


QWEN35 = LAYERS | {
    "vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 6, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 262144, "max_window_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"], "sliding_window": 4096, "use_sliding_window": True,
    "architectures": ["DFlashDraftModel"], "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "num_target_layers": 40,
    "dflash_config": {"block_size": 16, "mask_token_id": 248077, "target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37]},
    "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 248044, "dtype": "bfloat16",
}  # fmt: skip


def test_a_drafters_window_layers_keep_only_their_windows(tmp_path):
    """Five of its six layers have one. A layer takes 4 KiB a token."""
    tensors = {renamed(own, GROUPED_NAMES): Tensor(shape, "BF16") for own, shape in grouped_shapes(QWEN35, 8).items()}
    model, flags = HEADERS["Qwen3.5-35B-A3B"].write(tmp_path / "m.gguf"), ("--gpus", 0, "--ram", "2T", "--ctx", 262144)
    flags += ("--cache-tokens", 262144, "--states", 128)
    plain, drafted = (
        make_plan(model, *flags, *more)["devices"][0]["cache"]
        for more in (("--speculation", "off"), ("--draft-model", write_folder(tmp_path / "d", QWEN35, tensors)))
    )
    assert (drafted - plain) / 4096 == pytest.approx(262144 + 5 * 32768, rel=0.05)


GLM53 = QWEN35 | {
    "architectures": ["DFlash2DraftModel"], "vocab_size": 154880, "hidden_size": 4096, "intermediate_size": 12288,
    "num_hidden_layers": 5, "layer_types": ["sliding_attention"] * 5, "is_causal": False, "num_target_layers": 45,
    "dflash_config": {
        "block_size": 8, "conv_group_size": 16, "conv_kernel_size": 2, "mask_token_id": 154856, "selector_rank": 256,
        "selector_top_k": 16, "target_layer_ids": [5, 14, 24, 33, 42],
    },
}  # fmt: skip
MINIMAX = {
    "num_hidden_layers": 5, "hidden_size": 6144, "vocab_size": 200064, "num_attention_heads": 64, "head_dim": 128,
    "num_key_value_heads": 4, "intermediate_size": 3072, "dense_intermediate_size": 12288, "rotary_dim": 64,
    "partial_rotary_factor": 0.5, "rope_theta": 1e7, "max_position_embeddings": 1048576, "sliding_window": 4096,
    "dspark_ffn_hidden_size": 12288, "dspark_markov_rank": 256, "dspark_noise_token_id": 200058,
    "dspark_target_layer_ids": [3, 17, 31, 45, 59], "moe_layer_freq": [0] * 5, "sparse_attention_config": None,
    "dspark_config": {"hybrid_context_fusion": False}, "enable_confidence_head": True, "scoring_func": "sigmoid",
}  # fmt: skip
SPECFORGE_GLM52 = LAYERS | {
    "architectures": ["DSparkDraftModel"], "block_size": 7, "vocab_size": 154880, "hidden_size": 6144, "head_dim": 64,
    "intermediate_size": 12288, "num_hidden_layers": 5, "layer_types": ["full_attention"] * 5, "max_window_layers": 5,
    "num_attention_heads": 64, "num_key_value_heads": 16, "num_target_layers": 78, "max_position_embeddings": 1048576,
    "dflash_config": {
        "attention_mode": "gqa", "confidence_head_alpha": 1.0, "confidence_head_with_markov": True, "markov_rank": 256,
        "enable_confidence_head": True, "markov_head_type": "vanilla", "mask_token_id": 154856,
        "projector_type": "dspark", "target_layer_ids": [1, 19, 38, 57, 76],
    },
}  # fmt: skip
PUBLISHED = {
    "GLM-5.2 with an indexer copied to every layer": (SPECFORGE_GLM52, grouped_shapes(SPECFORGE_GLM52, 5, 256), str),
    "Qwen3.5-35B-A3B": (QWEN35, grouped_shapes(QWEN35, 8), str),
    "GLM-5.3-Flash": (GLM53, grouped_shapes(GLM53, 5, selector=GLM53["dflash_config"]), str),
    "MiniMax-M3.1-Flash": (
        minimax_config(MINIMAX),
        grouped_shapes(MINIMAX | {"intermediate_size": 12288}, 5, 256),
        minimax_name,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_folder_drafts_for_a_gguf_model_at_its_own_size(tmp_path, name):
    config, shapes, prefixed = PUBLISHED[name]
    tensors = {prefixed(renamed(own, GROUPED_NAMES)): Tensor(shape, "BF16") for own, shape in shapes.items()}
    model, flag = (
        HEADERS[name].write(tmp_path / "m.gguf"),
        f"--draft-model={write_folder(tmp_path / 'd', config, tensors)}",
    )
    assert 0.99 < added_weights(model, flag, "--gpus", 0)[1] / size_of(tensors) < 1.02
    plan = make_plan(model, flag, "--ram", "2T", "--ctx", 32768, "--gpus", 1, "--vram", "32G")
    assert plan["layers"][-1]["attention"] == plan["head"] == "gpu0"
