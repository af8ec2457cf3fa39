"""GLM-5.3-Flash: its MTP layer, the forms of its files and settings, its published sizes, and what kmoe refuses."""

import itertools
import json
import re

import numpy as np
import pytest
from conversions import convert
from gpus import PROGRAMS, device_rule, placed
from harness import ONE_CORE, load_family, logits_distance, logits_error
from model_files import Tensor, encode, read_folder, read_gguf, write_folder, write_gguf, write_split_gguf
from mtp_files import cut_gguf, draft_logits
from packed import as_fp8, fp8_config, pack_all
from plans import make_plan, run_plan, weights_held
from published_headers import HEADERS

CASE = load_family("glm5-next")
VARIANTS = {name: rows.astype("f4") for name, rows in np.load(CASE.model / "variants.npz").items()}
TOKENS = CASE.tokens[:40]
DRAFTED = CASE.tokens[: len(VARIANTS["draft"]) + 1]
# The prompt was chosen to have no ties in the main layers. The MTP layer is the last, so its own touch no other row.
CLEAR = VARIANTS["draft_margins"] > 0.06
# The matrices that the published checkpoint has in FP8.
FP8 = re.compile(r"layers\.\d+\.(mlp\..*_proj|self_attn\.(q_[ab]_proj|kv_a_proj))|layers\.[124]\.self_attn\.o_proj")
NO_TOP_K = {"num_experts_per_tok": 4, "index_topk": 256}


def changed(folder, change, **kda):
    """The fixture with other settings. Those in `kda` go in linear_attn_config."""
    config, tensors = read_folder(CASE.model)
    config["text_config"]["linear_attn_config"] |= kda
    config["text_config"] |= change
    return write_folder(folder, config, tensors)


def refusal(model, *flags):
    result = run_plan(model, *flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


def assert_drafts(client, tolerance):
    assert CLEAR.sum() > 40
    assert logits_error(draft_logits(client, DRAFTED)[CLEAR], VARIANTS["draft"][CLEAR]) <= tolerance


@pytest.mark.parametrize(("file", "chunk"), [(".", 1), (".", 31), ("converted.gguf", 1)])
def test_the_mtp_layer(start_daemon, file, chunk):
    client = start_daemon(CASE.model / file, *ONE_CORE, "--ctx", 128, "--chunk", chunk).client
    assert_drafts(client, CASE.decode_tolerance if chunk == 1 else CASE.tolerance)


@pytest.mark.parametrize("shared", [False, True])
def test_the_mtp_layer_in_a_file_of_its_own(start_daemon, tmp_path, shared):
    """Without that layer, the converter's lists have no item for it."""
    (keys, tensors), mtp = cut_gguf(*read_gguf(CASE.model / "converted.gguf"), shared)
    keys |= {key: keys[key][:4] for key in keys if "head_count_kv" in key or "swiglu_clamp" in key}
    model, draft = write_gguf(tmp_path / "m.gguf", keys, tensors), write_gguf(tmp_path / "d.gguf", *mtp)
    assert_drafts(start_daemon(model, *ONE_CORE, "--ctx", 128, "--draft-model", draft).client, CASE.tolerance)


def test_the_mtp_layer_on_gpus(start_daemon):
    flags = placed(CASE.model, 2, 0.5, "--chunk", 69)
    assert_drafts(start_daemon(CASE.model, *flags, bin_dir=PROGRAMS).client, CASE.tolerance)


def test_decays_without_a_lower_bound(cpu_logits, tmp_path):
    folder = changed(tmp_path / "m", NO_TOP_K, gate_lower_bound=None, safe_gate=False)
    converted = convert("quantize", folder, tmp_path / "m.gguf", "--quant-method", "bf16")
    assert "glm5-next.kda.gate_lower_bound" not in read_gguf(converted)[0]
    assert logits_error(cpu_logits(folder, TOKENS), VARIANTS["unbounded"]) <= CASE.tolerance
    assert logits_error(cpu_logits(converted, TOKENS, "--chunk", 1), VARIANTS["unbounded"]) <= CASE.decode_tolerance


def test_a_null_lower_bound_is_minus_five_while_the_gate_is_safe(cpu_logits, tmp_path):
    null, five = (cpu_logits(changed(tmp_path, NO_TOP_K, gate_lower_bound=bound), TOKENS) for bound in (None, -5))
    assert np.array_equal(null, five)
    assert logits_distance(null, VARIANTS["unbounded"]) > CASE.tolerance


def test_as_transformers_holds_it(cpu_logits, tmp_path):
    """Its settings for KDA are not nested, its modules have other names, and its three convolutions are one."""
    config, tensors = read_folder(CASE.model)
    text = config["text_config"]
    del text["linear_attn_config"], text["model_type"], text["first_k_dense_replace"]
    text |= {"linear_num_heads": 2, "linear_head_dim": 32, "linear_lower_bound": -4.0}
    text["layer_types"] = [kind.replace("deepseek_sparse", "indexed") for kind in text["layer_types"]]
    for name in [name for name in tensors if "q_conv1d" in name]:
        parts = [tensors.pop(name.replace("q_conv", f"{part}_conv")).values() for part in "qkv"]
        tensors[name.replace("q_conv", "conv")] = encode(np.concatenate(parts))
    for old, new in (r"\.(f_[ab]_proj|dt_bias|A_log)", r".forget_gate.\1"), (r"hc_(attn|ffn)_", r"\1_hc."):
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    folder = write_folder(tmp_path / "m", config, tensors)
    assert "warning" not in make_plan(folder)["log"]
    assert np.array_equal(cpu_logits(folder, TOKENS), cpu_logits(CASE.model, TOKENS))
    ours, published = (
        read_gguf(convert("quantize", source, tmp_path / f"{i}.gguf"))[1]
        for i, source in enumerate((folder, CASE.model))
    )
    assert ours == published


def test_fp8_as_published(cpu_logits, tmp_path):
    config, tensors = read_folder(changed(tmp_path / "source", NO_TOP_K))
    packed, plain = pack_all(tensors, as_fp8, FP8.search)
    folder = write_folder(tmp_path / "fp8", config | fp8_config([128, 128]), packed)
    expected = cpu_logits(write_folder(tmp_path / "plain", config, plain), TOKENS)
    for model in folder, convert("cast", folder, tmp_path / "cast"):
        assert logits_error(cpu_logits(model, TOKENS, "--chunk", 1), expected) <= CASE.tolerance


def test_the_first_gguf_files_and_a_fused_projection(cpu_logits, tmp_path):
    keys, tensors = read_gguf(CASE.model / "converted.gguf")
    keys = {key.replace("glm5-next", "glm5next"): value for key, value in keys.items() if "select_tail" not in key}
    keys |= {"general.architecture": "glm5next", "glm5next.attention.indexer.index_share_mtp": True}
    for name in [name for name in tensors if name.endswith("attn_v.weight")]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{part}")).values() for part in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = encode(np.vstack(parts), "BF16")
    model = write_gguf(tmp_path / "m.gguf", keys, tensors)
    assert "warning" not in make_plan(model)["log"]
    assert np.array_equal(cpu_logits(model, TOKENS), cpu_logits(CASE.model / "converted.gguf", TOKENS))


def test_kdas_small_matrices_stay_in_8_bits(tmp_path):
    tensors = read_gguf(convert("quantize", CASE.model, tmp_path / "m.gguf", "--quant-method", "q2_k"))[1]
    kinds = {
        name: tensors[f"blk.0.{name}.weight"].type for name in ("ssm_f_a", "ssm_f_b", "ssm_g_a", "ssm_g_b", "ssm_beta")
    }
    assert set(kinds.values()) == {"Q8_0"}, kinds
    assert tensors["blk.0.attn_q.weight"].type == "Q4_0"


def test_a_rule_finds_kda_by_its_name_in_the_checkpoint(tmp_path):
    (tmp_path / "rules.yaml").write_text(json.dumps([device_rule(r"\.3\.self_attn$", generate_device="cpu")]))
    plan = make_plan(CASE.model, "--gpus", 1, "--vram", "4G", "--ctx", 256, "--rules", tmp_path / "rules.yaml")
    assert [layer["attention"] for layer in plan["layers"]][:4] == ["gpu0", "gpu0", "gpu0", "cpu"]


def test_the_published_iq3_xxs_fits_128_gib_and_a_gpu_of_16(tmp_path):
    header = HEADERS["GLM-5.3-Flash in its first files"]
    tensors = header.tensors()
    size = sum(tensor.size for tensor in tensors.values())
    assert size == pytest.approx(120_358_051_192, rel=1e-4)
    first = write_split_gguf(tmp_path, header.metadata(), tensors, 4)[0]
    plan = make_plan(first, "--ram", "120G", "--gpus", 1, "--vram", "16G", "--ctx", 131072)
    assert {layer["attention"] for layer in plan["layers"]} == {"gpu0"}
    assert size < weights_held(plan) < 1.01 * size
    assert "warning" not in plan["log"]


def published_fp8_tensors():
    """The text model's, as holes, from the GGUF header's names and shapes."""
    names = {
        "attn_norm": "input_layernorm.weight", "ffn_norm": "post_attention_layernorm.weight",
        "ffn_gate_inp": "mlp.gate.weight", "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "nextn.shared_head_norm": "shared_head.norm.weight",
        "ssm_a": "self_attn.A_log", "ssm_dt.bias": "self_attn.dt_bias",
        "indexer.k_norm.bias": "self_attn.indexer.k_norm.bias",
    }  # fmt: skip
    patterns = {
        r"(hc_.*)": r"\1", r"nextn\.(.*)": r"\1.weight", r"ffn_(gate|up|down)": r"mlp.\1_proj.weight",
        r"ffn_(.*)_shexp": r"mlp.shared_experts.\1_proj.weight", r"ffn_(.*)_exps": r"mlp.experts.*.\1_proj.weight",
        r"(?:attn|ssm)_([qkv]|[qfg]_[ab])": r"self_attn.\1_proj.weight",
        r"attn_(.*)_norm": r"self_attn.\1_layernorm.weight",
        r"ssm_conv1d_(.)": r"self_attn.\1_conv1d.weight",
        r"indexer_compressor_(.*)": r"self_attn.indexer.index_kpool_compress_\1",
    }  # fmt: skip
    modules = {
        "attn_output": "o_proj", "attn_kv_a_mqa": "kv_a_proj_with_mqa", "attn_v_b": "kv_b_proj", "ssm_beta": "b_proj",
        "ssm_norm": "o_norm", "indexer.k_norm": "indexer.k_norm", "indexer.attn_k": "indexer.wk",
        "indexer.attn_q_b": "indexer.wq_b", "indexer.proj": "indexer.weights_proj",
    }  # fmt: skip
    names |= {gguf: f"self_attn.{module}.weight" for gguf, module in modules.items()}
    prefix, rows = "model.language_model.", Tensor((154880, 4096), "BF16")
    tensors = {
        "lm_head.weight": rows,
        f"{prefix}embed_tokens.weight": rows,
        f"{prefix}norm.weight": Tensor((4096,), "BF16"),
    }
    for layers, block in HEADERS["GLM-5.3-Flash"].blocks:
        for gguf, shape in block.items():
            if gguf == "attn_k_b":
                continue
            name = names.get(gguf) or next(
                found.expand(new) for old, new in patterns.items() if (found := re.fullmatch(old, gguf))
            )
            shape = (32768, 512) if gguf == "attn_v_b" else shape[1:] if "*" in name else shape
            fp8 = re.search(r"mlp\..*_proj|q_[ab]_proj|kv_a_proj", name) or shape == (4096, 16384)
            kind = "F8_E4M3" if fp8 else "F32" if re.search("A_log|_bias|_base|_scale", name) else "BF16"
            own = {name: Tensor(shape, kind)}
            if fp8:
                own[f"{name}_scale_inv"] = Tensor((shape[0] // 128, shape[1] // 128), "F32")
            for layer, expert in itertools.product(layers, range(288 if "*" in name else 1)):
                tensors |= {f"{prefix}layers.{layer}.{key.replace('*', str(expert))}": t for key, t in own.items()}
    return tensors


def test_the_published_fp8_checkpoint_stays_as_large_as_its_files(tmp_path):
    """Its index has 76,108 tensors and 328.33 GB, of which 347 and 1.13 GB are for images. Its settings are
    transformers' defaults, but for these."""
    tensors = published_fp8_tensors()
    size = sum(tensor.size for tensor in tensors.values())
    assert (len(tensors), size) == (76_108 - 347, pytest.approx(327.20e9, rel=1e-4))
    config = {"model_type": "glm5_next", "text_config": {"index_kpool": 4}} | fp8_config([128, 128])
    plan = make_plan(
        write_folder(tmp_path, config, tensors, 62), "--ram", "384G", "--gpus", 1, "--vram", "24G", "--ctx", 131072
    )
    assert size < weights_held(plan) < 1.01 * size
    assert plan["settings"]["mtp_layers"] == 1 and "warning" not in plan["log"]


def test_the_sizes_of_the_kv_cache_and_of_a_state(tmp_path):
    model = HEADERS["GLM-5.3-Flash"].write(tmp_path / "m.gguf")

    def cache(tokens, states):
        flags = (
            "--gpus",
            0,
            "--ram",
            "1T",
            "--ctx",
            4096,
            "--speculation",
            "off",
            "--sequences",
            1,
            "--cache-tokens",
            tokens,
            "--states",
            states,
        )
        return make_plan(model, *flags)["devices"][0]["cache"]

    least = cache(65536, 8)
    # Of 11 layers, in F16: a latent for each token, and an indexer's key for each 4.
    assert (cache(131072, 8) - least) / 65536 == 11 * 2 * (512 + 128 / 4)
    # The indexers add a little, for the block that is not yet full.
    assert 0 <= cache(65536, 9) - least - 34 * 64 * 4 * (128 * 128 + 3 * 3 * 128) < 64 << 10


@pytest.mark.parametrize(
    ("change", "kda", "words"),
    [
        ({"mhc": False}, {}, '"mhc" is false, but this family always has hyper-connections'),
        ({"mla_use_nope": False}, {}, '"mla_use_nope" is false'),
        ({"qk_rope_head_dim": 8}, {}, '"qk_rope_head_dim" is 8'),
        ({"layer_types": ["linear_attention"] * 3}, {}, "for each of the 4 layers"),
        ({"indexer_types": ["full", "shared", "shared", "full"]}, {}, "needs an indexer of its own"),
        ({"linear_attn_config": 4}, {}, '"linear_attn_config" is 4'),
        ({}, {"gate_lower_bound": 5}, '"gate_lower_bound" is 5, but it must be a number below 0'),
        ({}, {"short_conv_kernel_size": 65}, '"short_conv_kernel_size" is 65, but the limit is 64'),
        ({}, {"head_dim": 1 << 24}, "the limit is 4096"),
        ({}, {"num_heads": 4}, "q_proj.weight has the shape [64, 32], where the model's settings call for [128, 32]"),
    ],
)
def test_settings_that_kmoe_refuses(tmp_path, change, kda, words):
    assert words in refusal(changed(tmp_path, change, **kda))


def test_there_is_no_rope_to_scale():
    assert "has no RoPE; leave it out" in refusal(CASE.model, "--rope-scaling", "yarn", "--rope-scale", 4)


def test_a_missing_tensor_is_named_as_the_file_would_have_it(tmp_path):
    keys, tensors = read_gguf(CASE.model / "converted.gguf")
    missing = [f"blk.0.{name}.weight" for name in ("ssm_f_b", "ssm_g_b", "ssm_conv1d_k", "attn_output")]
    log = refusal(write_gguf(tmp_path / "m.gguf", keys, {n: t for n, t in tensors.items() if n not in missing}))
    assert [name for name in missing if name not in log] == []
