"""Speculative decoding with MTP and n-gram drafts: the drafts' logits, and that they change no reply."""

import functools
import json

import numpy as np
import pytest
from conversions import convert, with_every_expert
from drafters import check_distribution
from gpus import PROGRAMS, placed
from harness import DEMO_MODEL, ONE_CORE, Refused, ids_of, load_case, load_family, logits_error, run
from model_files import encode, read_folder, write_folder
from mtp_files import deepseek, draft_logits, glm

pytestmark = pytest.mark.sanitizer_every(6)

OPENINGS = ["It is a truth", "Mr. Darcy", "She could not", "The next morning"]
TOKENS = np.random.default_rng(0).integers(60, size=100).tolist()


def as_a_model_of_its_own(folder, config, tensors, main_logits):
    """The MTP layer alone, with its input at each position for that token's embedding. It follows vLLM: eh_proj takes
    the next token's normed embedding, zero at position 0, and then the normed final state."""
    prefix = f"model.layers.{config['num_hidden_layers']}."

    def values(name):
        return tensors[f"{name}.weight"].values().astype("f8")

    def norm(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + config["rms_norm_eps"]) * values(prefix + name)

    final = np.linalg.lstsq(values("lm_head"), main_logits[:-1].T, rcond=None)[0].T
    embedded = values("model.embed_tokens")[TOKENS[1:]] * (np.arange(len(final)) > 0)[:, None]
    table = np.zeros_like(values("lm_head"))
    table[: len(final)] = np.hstack([norm(embedded, "enorm"), norm(final, "hnorm")]) @ values(prefix + "eh_proj").T
    layer = {
        name.replace(prefix, "model.layers.0."): tensor
        for name, tensor in tensors.items()
        if name.startswith(tuple(prefix + part for part in ("self_attn", "mlp", "input", "post")))
    }
    layer |= {"model.embed_tokens.weight": encode(table), "lm_head.weight": tensors["lm_head.weight"]}
    layer["model.norm.weight"] = tensors[prefix + "shared_head.norm.weight"]
    alone = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
    return write_folder(folder, config | alone, layer)


@pytest.mark.parametrize("make", [deepseek, glm])
def test_draft_logits_are_those_of_the_layer_on_its_published_input(start_daemon, cpu_logits, tmp_path, make):
    config, tensors = make()
    tensors = {name: encode(tensor.values()) for name, tensor in tensors.items()}
    model = write_folder(tmp_path / "model", config, tensors)
    client = start_daemon(model, *ONE_CORE, "--ctx", 128, "--chunk", 40).client
    main = client.logits(TOKENS)
    assert logits_error(main, cpu_logits(model, TOKENS, "--speculation", "off")) < 0.005
    expected = cpu_logits(as_a_model_of_its_own(tmp_path / "layer", config, tensors, main), list(range(99)))
    got = draft_logits(client, TOKENS)
    assert logits_error(got, expected) < 0.005
    assert logits_error(got[:1], expected[:1]) < 0.005


def test_qwens_mtp_layer(start_daemon, cpu_logits, tmp_path):
    """It has names of its own, and its norms multiply by one more than their weights."""
    config, tensors = read_folder(load_family("qwen3.5-moe").model)
    tensors = {name.replace(".language_model", ""): encode(tensor.values()) for name, tensor in tensors.items()}
    width, rng = config["hidden_size"], np.random.default_rng(0)
    layer = {name.removeprefix("model.layers.2."): t for name, t in tensors.items() if ".layers.2." in name}
    embedding, hidden, last = rng.normal(0, 0.2, (3, width))
    joining = encode(rng.normal(0, width**-0.5, (width, 2 * width)))
    own = {"pre_fc_norm_embedding": encode(embedding), "pre_fc_norm_hidden": encode(hidden), "norm": encode(last)}
    published = {f"mtp.{name}.weight": tensor for name, tensor in (own | {"fc": joining}).items()}
    published |= {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
    model = write_folder(tmp_path / "model", config | {"mtp_num_hidden_layers": 1}, tensors | published)
    own = {"enorm": encode(embedding + 1), "hnorm": encode(hidden + 1), "shared_head.norm": encode(last)}
    layer |= {f"{name}.weight": tensor for name, tensor in (own | {"eh_proj": joining}).items()}
    tensors |= {f"model.layers.3.{name}": tensor for name, tensor in layer.items()}
    client = start_daemon(model, *ONE_CORE, "--ctx", 128, "--chunk", 40).client
    alone = as_a_model_of_its_own(
        tmp_path / "layer", config | {"layer_types": ["full_attention"]}, tensors, client.logits(TOKENS)
    )
    assert logits_error(draft_logits(client, TOKENS), cpu_logits(alone, list(range(99)))) < 0.005


def test_draft_logits_match_torch(start_daemon):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config, tensors = read_folder(DEMO_MODEL)
    layers = config["num_hidden_layers"]
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE)
    tokens = [0, *json.loads(daemon.kmoe("tokenize", input=" and ".join(OPENINGS * 5)).stdout)]

    def load(**changes):
        return transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32, **changes)

    def weight(name):
        return torch.tensor(tensors[f"model.layers.{layers}.{name}.weight"].values())

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight(name), config["rms_norm_eps"])

    main, drafter = load(), load(num_hidden_layers=layers + 1)
    drafter.model.layers = drafter.model.layers[layers:]
    drafter.model.norm.weight.data = weight("shared_head.norm")
    with torch.no_grad():
        ids = torch.tensor([tokens])
        embedded, final = main.model.embed_tokens(ids[:, 1:]), main.model(ids[:, :-1]).last_hidden_state
        embedded[:, 0] = 0
        joined = torch.cat([norm(embedded, "enorm"), norm(final, "hnorm")], -1) @ weight("eh_proj").T
        expected = drafter(inputs_embeds=joined, use_cache=False).logits[0].numpy()
    error = logits_error(draft_logits(daemon.client, tokens), expected)
    print(f"relative error {error:.5f}")
    assert error < 0.01


def test_a_converted_file_has_the_same_drafts(start_daemon, tmp_path):
    folder = with_every_expert(DEMO_MODEL, tmp_path)
    converted = convert("quantize", folder, tmp_path / "m.gguf", "--quant-method", "int8")
    ours, theirs = (draft_logits(start_daemon(model, *ONE_CORE).client, TOKENS[:20]) for model in (converted, folder))
    assert logits_error(ours, theirs) < 0.05


@pytest.fixture(scope="module")
def demo(start_module_daemon):
    return functools.cache(lambda *flags: start_module_daemon(DEMO_MODEL, *ONE_CORE, "--no-prefix-cache", *flags))


def continue_openings(daemon, openings=OPENINGS, **sampling):
    prompts = [[0, *json.loads(daemon.kmoe("tokenize", input=text).stdout)] for text in openings]
    fields = {"max_tokens": 70, "ignore_eos": True, "logprobs": True, "sampling": sampling}
    return [daemon.client.generate(prompt, **fields) for prompt in prompts]


@pytest.mark.parametrize(
    "flags", [("mtp", "--draft-tokens", 3), ("auto",), ("lookup", "--draft-tokens", 6)], ids=["mtp", "auto", "lookup"]
)
def test_drafts_change_no_token_and_no_probability(demo, flags):
    accepted = 0
    for sampling in {}, {"temperature": 0.8, "seed": 1, "top_p": 0.9, "presence_penalty": 0.1}:
        plain = continue_openings(demo("--speculation", "off"), OPENINGS[:2], **sampling)
        drafted = continue_openings(demo("--speculation", *flags), OPENINGS[:2], **sampling)
        assert [list(reply.tokens) for reply in drafted] == [list(reply.tokens) for reply in plain]
        assert not any(reply.usage.drafted_tokens for reply in plain)
        accepted += sum(reply.usage.accepted_tokens for reply in drafted)
    assert accepted or flags == ("auto",)


def test_the_bundled_models_drafts_are_often_right(demo):
    usages = [reply.usage for reply in continue_openings(demo("--speculation", "mtp", "--draft-tokens", 1))]
    share = sum(usage.accepted_tokens for usage in usages) / sum(usage.drafted_tokens for usage in usages)
    print(f"accepted: {share:.3f}")
    assert share >= 0.3


def test_sampling_with_drafts_follows_the_models_distribution(demo):
    check_distribution(demo("--speculation", "mtp", "--draft-tokens", 3).client, [0, 300])


@pytest.mark.parametrize(("gpus", "share"), [(1, 0.5), (2, 0.5), (1, 1)])
def test_drafts_on_gpus(start_daemon, tmp_path, gpus, share):
    model = write_folder(tmp_path, *glm())
    cpu = start_daemon(model, *ONE_CORE).client
    flags = placed(model, gpus, share)
    on_gpus = start_daemon(model, *flags, "--draft-tokens", 2, bin_dir=PROGRAMS).client
    assert logits_error(draft_logits(on_gpus, TOKENS[:12]), draft_logits(cpu, TOKENS[:12])) < 0.03
    reply = on_gpus.generate(TOKENS[:4], max_tokens=6, ignore_eos=True, logprobs=True)
    assert reply.usage.drafted_tokens
    [scores] = cpu.call(score={"tokens": TOKENS[:4] + ids_of(reply), "first": 4})
    assert np.allclose([t.logprob for t in reply.tokens], [t.logprob for t in scores.tokens], atol=0.1)


def test_a_model_without_the_layer(start_daemon):
    model = load_case("qwen3-moe").model
    assert "needs a multi-token prediction" in run("kmoed", "--model", model, "--speculation", "mtp").stderr
    assert "write auto, lookup" in run("kmoed", "--model", model, "--speculation", "eagle").stderr
    client = start_daemon(model, *ONE_CORE).client
    assert client.status().kernels.speculation == "lookup"
    with pytest.raises(Refused, match="UNSUPPORTED.*no MTP layer"):
        draft_logits(client, [1, 2])
