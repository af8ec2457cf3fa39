"""DFlash, DFlash2 and DSpark drafters: their logits against a reference, and that they change no reply."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from block_drafters import MASK, PAIRS, QWEN, block_error
from drafters import check_distribution
from gpus import PROGRAMS, placed
from harness import ONE_CORE, ids_of, logits_error
from model_files import encode, write_folder, write_gguf
from model_shapes import write_model
from mtp_files import draft_logits
from packed import as_fp8, fp8_config, pack_all
from pytorch_files import write_pytorch
from quantised_folders import as_mxfp8

TOKENS = np.random.default_rng(0).integers(MASK, size=600).tolist()
DRAFTS = 4
# Between these three, which random weights would hardly agree on otherwise, many drafts are right and many wrong.
FAVOURED = [3, 30, 60]
SAMPLING = {"logit_bias": [{"id": token, "bias": 100} for token in FAVOURED]}
ALMOST_GREEDY = SAMPLING | {"temperature": 1e-4}  # on GPUs, a greedy reply may take no drafts
SMALL = ("--ctx", 192, "--chunk", 40)
FIXED = ("--speculation", "mtp", "--draft-tokens", DRAFTS)


def generate(client, prompt, count):
    return client.generate(prompt, max_tokens=count, ignore_eos=True, sampling=SAMPLING)


def expected_acceptance(pair, prompt, reply):
    """The drafts that the reference gets accepted on the way to this reply."""
    tokens, count, accepted = prompt + reply, len(prompt) + 1, 0
    while count < len(tokens):
        for row in pair.rows(tokens[:count])[: min(DRAFTS, len(tokens) - count - 1)]:
            logits = pair.drafter.logits(row, tokens[count - 1], pair.target.weights)
            logits[FAVOURED] += 100
            assert min(*np.diff(np.sort(logits)[-2:]), *pair.drafter.margins[FAVOURED]) > 0.002, "too near a tie"
            if logits.argmax() != tokens[count]:
                break
            count, accepted = count + 1, accepted + 1
        count += 1
    return accepted


def check_drafting_together(client, pair, lengths):
    prompts = [TOKENS[20 * i : 20 * i + length] for i, length in enumerate(lengths)]
    sent = [
        client.send(generate={"tokens": prompt, "max_tokens": 14, "ignore_eos": True, "sampling": ALMOST_GREEDY})
        for prompt in prompts
    ]
    for prompt, request in zip(prompts, sent, strict=True):
        reply = client.collect_generated(request)
        assert reply.usage.accepted_tokens == expected_acceptance(pair, prompt, ids_of(reply))


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("kind", PAIRS)
def test_a_block_has_the_logits_of_the_reference(start_daemon, tmp_path, kind, form):
    """The blocks lie before the first window's end, across a page boundary, and in a third page."""
    pair = PAIRS[kind]()
    model, flags = pair.write(tmp_path, form)
    daemon = start_daemon(model, *flags, *ONE_CORE, *SMALL)
    assert "warning" not in daemon.log
    assert logits_error(daemon.client.logits(TOKENS[:30]), pair.target.logits(TOKENS[:30])) < 0.002
    for length in 2, 62, 150:
        assert block_error(daemon.client, pair, TOKENS[:length]) < 0.003


@pytest.mark.parametrize("kind", PAIRS)
def test_a_greedy_reply_is_unchanged_and_accepts_what_the_reference_drafts(start_daemon, tmp_path, kind):
    """The second reply resumes from pages in which rejected drafts and earlier blocks have been."""
    pair = PAIRS[kind]()
    model, flags = pair.write(tmp_path, "folder")
    plain = start_daemon(model, *ONE_CORE, *SMALL, "--speculation", "off").client
    client = start_daemon(model, *flags, *ONE_CORE, *SMALL, *FIXED).client
    prompt = TOKENS[:45]
    for cached in 0, 64:
        reply = generate(client, prompt, 30)
        assert ids_of(reply) == ids_of(generate(plain, prompt, 30))
        assert reply.usage.cached_tokens >= cached
        assert 0 < reply.usage.accepted_tokens < reply.usage.drafted_tokens
        assert reply.usage.accepted_tokens == expected_acceptance(pair, prompt, ids_of(reply))
        prompt = prompt + ids_of(reply) + TOKENS[:3]


@pytest.mark.parametrize("kind", PAIRS)
def test_sampling_with_drafts_follows_the_models_distribution(start_daemon, tmp_path, kind):
    """The speculators' head lacks the second of the two tokens."""
    model, flags = PAIRS[kind]().write(tmp_path, "folder")
    client = start_daemon(model, *flags, *ONE_CORE, "--ctx", 1024, *FIXED).client
    check_distribution(client, TOKENS[:4], temperature=2, favoured=[3, 32])


@pytest.mark.parametrize(("kind", "gpus"), [("dspark", 0), ("gemma4", 0), ("deepseek_v4", 0), ("deepseek_v41", 1)])
def test_the_confidence_head(tmp_path, kind, gpus):
    pair, tokens = PAIRS[kind](), TOKENS[:20]
    model, flags = pair.write(tmp_path, "gguf")
    np.array(tokens, "i4").tofile(tmp_path / "tokens")
    command = [
        PROGRAMS.parent / "tests/block_confidence",
        tmp_path / "tokens",
        "--model",
        model,
        *flags,
        "--threads",
        1,
    ]
    command += ["--gpus", gpus, "--speculation", "mtp", *SMALL, *["--vram", "1G"] * gpus]
    got = [float(line) for line in subprocess.check_output(map(str, command), timeout=120).split()]
    assert got == pytest.approx(list(map(pair.drafter.confidence, pair.rows(tokens), tokens)), abs=0.002)


@pytest.mark.parametrize("isa", [(), ("--isa", "scalar")])
def test_a_long_prompt(start_daemon, tmp_path, isa):
    """It comes in many chunks, and attention cuts its keys into spans."""
    pair = PAIRS["dflash2"]()
    model, flags = pair.write(tmp_path, "gguf")
    client = start_daemon(model, *flags, *ONE_CORE, "--ctx", 640, "--chunk", 64, *isa).client
    assert block_error(client, pair, TOKENS) < 0.003


def test_window_pages_serve_again_once_the_window_has_left_them(start_daemon, tmp_path):
    """The drafter's pool has 8 pages, and the prompt takes 10."""
    pair = PAIRS["dflash"]()
    model, flags = pair.write(tmp_path, "folder")
    client = start_daemon(model, *flags, *ONE_CORE, "--ctx", 1024, "--chunk", 40, "--sequences", 1, *FIXED).client
    assert block_error(client, pair, TOKENS) < 0.003


def test_more_replies_than_the_drafter_has_window_pages_for(start_daemon, tmp_path):
    model, flags = PAIRS["dflash"]().write(tmp_path, "folder")
    many = ("--ctx", 128, "--cache-tokens", 65536, "--sequences", 250, "--chunk", 1024)
    client = start_daemon(model, *flags, *ONE_CORE, *many, "--speculation", "mtp", "--draft-tokens", 1).client
    request = {"tokens": TOKENS[:66], "max_tokens": 16, "ignore_eos": True, "sampling": SAMPLING}
    replies = [client.collect_generated(sent) for sent in [client.send(generate=request) for _ in range(250)]]
    assert all(ids_of(reply) == ids_of(replies[0]) for reply in replies) and replies[0].usage.drafted_tokens


@pytest.mark.parametrize(("kind", "gpus"), [("dflash2", 0), ("deepseek_v41", 0), ("dspark", 0), ("dspark", 1)])
def test_replies_that_draft_together_each_get_their_own_blocks(start_daemon, tmp_path, kind, gpus):
    pair = PAIRS[kind]()
    model, flags = pair.write(tmp_path, "gguf")
    flags += ("--gpus", gpus, "--ctx", 1024, *(("--vram", "1G") if gpus else ("--threads", 2, "--shards", 2)))
    client = start_daemon(model, *flags, *FIXED, bin_dir=PROGRAMS).client
    check_drafting_together(client, pair, [5, 57, 31, 12, 9])


@pytest.mark.parametrize(
    ("kind", "gpus", "share", "more"),
    [
        ("dspark", 1, 1, ()),
        ("deepseek_v41", 1, 0.5, ()),
        ("dflash2", 2, 1, ()),
        ("minimax", 2, 0.5, ("--cache-type", "q8_0")),
        ("speculators", 1, 0.5, ()),
        ("deepseek_v4", 2, 1, ()),
    ],
)
def test_on_gpus(start_daemon, tmp_path, kind, gpus, share, more):
    pair = PAIRS[kind]()
    model, flags = pair.write(tmp_path, "folder")
    client = start_daemon(model, *placed(model, gpus, share, *flags, *more), *FIXED, bin_dir=PROGRAMS).client
    assert block_error(client, pair, TOKENS[:62]) < (0.03 if more else 0.005)
    reply = client.generate(TOKENS[:10], max_tokens=10, ignore_eos=True, sampling=ALMOST_GREEDY)
    assert 0 < reply.usage.accepted_tokens == expected_acceptance(pair, TOKENS[:10], ids_of(reply))


@pytest.mark.parametrize(("kind", "gpus"), [("dflash", 0), ("dflash2", 1)])
def test_a_mask_embedding_in_a_file_of_its_own(start_daemon, tmp_path, kind, gpus):
    pair, row = PAIRS[kind](), encode(np.random.default_rng(1).normal(size=64), "BF16")
    model, flags = pair.write(tmp_path, "folder")
    write_pytorch(flags[1] / "mask_embedding.pt", {"embedding": row}, more={"mask_token_id": MASK})
    pair = replace(pair, drafter=replace(pair.drafter, weights=pair.drafter.weights | {"mask_embedding": row.values()}))
    flags += ("--gpus", gpus, "--ctx", 256, *["--vram", "1G"] * gpus)
    client = start_daemon(model, *flags, *FIXED, bin_dir=PROGRAMS).client
    assert block_error(client, pair, TOKENS[:20]) < 0.005
    check_drafting_together(client, pair, [5, 12])


@pytest.mark.parametrize("kind", ["deepseek_v41", "minimax"])
def test_the_publishers_8_bit_floats(start_daemon, tmp_path, kind):
    """DeepSeek's `fc` is among them, and each tap takes its own columns of that."""
    pair = PAIRS[kind]()
    config, tensors = pair.folder or pair.target_folder
    if pair.folder:
        packed, plain = pack_all(tensors, as_mxfp8, lambda name: "_proj" in name)
        settings = {"quantization_config": {"quant_method": "mxfp8", "weight_block_size": [1, 32]}}
    else:
        packed, plain = pack_all(
            tensors, as_fp8, lambda name: name.startswith("mtp.") and (".attn.w" in name or "main_proj" in name),
            block=(32, 32), kind="F8_E8M0", ending="_scale_inv",
        )  # fmt: skip
        packed = {name.replace("weight_scale_inv", "scale"): tensor for name, tensor in packed.items()}
        settings = fp8_config([32, 32])
    model = write_folder(tmp_path / "model", *pair.target_folder)
    first_rows = [
        draft_logits(start_daemon(model, "--draft-model", folder, *ONE_CORE, *SMALL).client, TOKENS[:30])[:1]
        for folder in (
            write_folder(tmp_path / "a", config | settings, packed),
            write_folder(tmp_path / "b", config, plain),
        )
    ]
    assert logits_error(*first_rows) < 0.02


@pytest.mark.parametrize("kind", ["dflash2", "speculators", "deepseek_v41"])
def test_a_quantised_gguf_file(start_daemon, tmp_path, kind):
    """llama-quantize takes every matrix, the sequential heads' too."""
    pair = PAIRS[kind]()
    model, flags = pair.write(tmp_path, "gguf")
    keys, tensors = pair.gguf
    matrices = [name for name, tensor in tensors.items() if name.endswith("weight") and len(tensor.shape) > 1]
    packed = {name: encode(tensors[name].values(), "Q8_0") for name in matrices if "gate_inp" not in name}
    first_rows = []
    for own in packed, {}:
        write_gguf(flags[1], keys, tensors | own)
        daemon = start_daemon(model, *flags, *ONE_CORE, *SMALL)
        first_rows.append(draft_logits(daemon.client, TOKENS[:30])[:1])
        daemon.stop()
    both = np.isfinite(first_rows).all(0)
    assert both.sum() > 40 and 0 < logits_error(*np.where(both, first_rows, 0)) < 0.05


def test_a_drafter_that_lists_no_layers_reads_those_that_z_labs_code_assumes(start_daemon, tmp_path):
    config, tensors = PAIRS["dflash"]().folder
    model = write_model(tmp_path / "m.gguf", QWEN | {"num_hidden_layers": 9}, "F32")
    tensors = tensors | {"fc.weight": encode(tensors["fc.weight"].values()[:, :128])}
    logits = []
    for layers in None, [1, 6], [1, 7]:
        own = {"num_target_layers": 9, "dflash_config": {"mask_token_id": MASK, "target_layer_ids": layers}}
        drafter = write_folder(tmp_path / f"d{len(logits)}", config | own, tensors)
        logits.append(draft_logits(start_daemon(model, "--draft-model", drafter, *ONE_CORE, *SMALL).client, TOKENS[:9]))
    assert np.array_equal(logits[0], logits[1]) and not np.array_equal(logits[0], logits[2])


def test_quantising_while_loading(start_daemon, tmp_path):
    pair = PAIRS["dspark"]()
    model, flags = pair.write(tmp_path, "folder")
    client = start_daemon(model, *flags, *ONE_CORE, *SMALL, "--quant", "int8").client
    assert 0.003 < block_error(client, pair, TOKENS[:30]) < 0.05


@pytest.mark.parametrize(("kind", "chunk"), [("dspark", 1), ("dflash2", 2), ("dflash", 5), ("deepseek_v4", 3)])
def test_a_chunk_shorter_than_the_block_and_a_reply_that_fills_the_context(start_daemon, tmp_path, kind, chunk):
    model, flags = PAIRS[kind]().write(tmp_path, "folder")
    small = (*ONE_CORE, "--ctx", 64, "--cache-tokens", 64, "--chunk", chunk)
    got, expected = (
        generate(start_daemon(model, *small, *more).client, TOKENS[:30], 34)
        for more in ((*flags, *FIXED), ("--speculation", "off"))
    )
    assert ids_of(got) == ids_of(expected) and (got.usage.drafted_tokens > 0) == (chunk > 1)
