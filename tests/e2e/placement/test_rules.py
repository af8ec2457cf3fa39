"""--rules, with files in the form of KTransformers' optimize rules."""

import random
import re

import pytest
from harness import load_case, logits_error
from model_configs import CONFIGS
from model_shapes import write_model
from plans import make_plan, run_plan

pytestmark = pytest.mark.sanitizer_every(6)

HARDWARE = ("--vram", "24G", "--ram", "400G")
TINY = load_case("deepseek-v3").model  # a dense layer, and two with 16 experts
EXPERTS = r"\.mlp\.experts$"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return {v: write_model(folder / f"{v}.gguf", CONFIGS[f"deepseek-v{v}"], seed=None) for v in (2, 3)}


@pytest.fixture
def save(tmp_path):
    def write(text):
        (tmp_path / "rules.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "rules.yaml"

    return write


@pytest.fixture
def place(save):
    return lambda text, *flags, model=TINY: make_plan(model, *HARDWARE, "--rules", save(text), *flags)


def rule(name=None, generate=None, prefill=None, *, kind=None, by="default", recursive=None, **more):
    lines = ["- match:"]
    lines += ['    name: "' + name.replace("\\", "\\\\") + '"'] if name else []
    lines += [f"    class: {kind}"] if kind else []
    lines += ["  replace:", f"    class: {by}", "    kwargs:"]
    arguments = {"generate_device": generate, "prefill_device": prefill or generate, **more}
    lines += [f"      {key}: {value}" for key, value in arguments.items() if value is not None]
    lines += [f"  recursive: {recursive}"] if recursive is not None else []
    return "\n".join(lines) + "\n"


def column(plan, part):
    return [layer[part] for layer in plan["layers"]]


def homes(plan):
    return [sorted(layer["experts"]) for layer in plan["layers"]]


def warnings(plan):
    return re.findall(r"warning: \S+ (.*)", plan["log"])


def layers_by_gpu(version, firsts):
    ends = [*firsts[1:], CONFIGS[f"deepseek-v{version}"]["num_hidden_layers"]]
    return [range(first, end) for first, end in zip(firsts, ends, strict=True)]


def split_over_gpus(version, firsts):
    """Each GPU has a run of layers and the last has the head; the CPU has the embedding and the routed experts."""
    family, operator = f"ktransformers.models.modeling_deepseek.DeepseekV{version}", "ktransformers.operators.Fast"
    text = rule("^model.embed_tokens", "cpu")
    for gpu, layers in enumerate(layers_by_gpu(version, firsts)):
        own, cuda = r"^model\.layers\.(" + "|".join(map(str, layers)) + r")\.", f'"cuda:{gpu}"'
        text += f"\n# GPU {gpu}\n" + rule(own, cuda, kind=f"{family}YarnRotaryEmbedding", by=operator)
        text += rule(own + r"(?!self_attn\.kv_b_proj).*$", cuda, kind="torch.nn.Linear", generate_op="KLinearMarlin")
        text += rule(own + "mlp$", cuda, kind=f"{family}MoE", by=operator)
        text += rule(own + r"mlp\.gate$", cuda, kind="ktransformers.models.modeling_deepseek_v3.MoEGate")
        text += rule(own + r"mlp\.experts$", "cpu", cuda, recursive=False, prefill_op="KExpertsTorch", out_device=cuda)
        text += rule(own + "self_attn$", cuda, by=operator, absorb_for_prefill=False) + rule(own, cuda)
    transfers = "".join(f'\n        {first}: "cuda:{gpu}"' for gpu, first in enumerate(firsts) if gpu)
    text += rule("^model$", by=operator, per_layer_prefill_intput_threshold=0, transfer_map=transfers or None)
    return text + rule("^lm_head|model.norm", f"cuda:{len(firsts) - 1}")


@pytest.mark.parametrize(
    ("version", "firsts"),
    [(2, [0]), (2, [0, 30]), (2, [0, 15, 30, 45])]
    + [(3, [0]), (3, [0, 30]), (3, [0, 15, 30, 45]), (3, list(range(0, 61, 8)))],
)
def test_files_for_1_to_8_gpus_give_the_placement_that_they_describe(models, place, version, firsts):
    plan = place(split_over_gpus(version, firsts), model=models[version])
    gpus = [f"gpu{gpu}" for gpu, layers in enumerate(layers_by_gpu(version, firsts)) for _ in layers]
    dense = CONFIGS[f"deepseek-v{version}"]["first_k_dense_replace"]
    assert column(plan, "attention") == column(plan, "feed_forward") == gpus
    assert column(plan, "streamed_to")[dense:] == gpus[dense:]
    assert homes(plan)[dense:] == [["cpu"]] * (len(gpus) - dense)
    assert (plan["embedding"], plan["head"]) == ("cpu", gpus[-1])
    assert plan["log"].count("replace.class and the *_op keys choose nothing here") == 1
    assert warnings(plan) == []


def test_the_first_rule_wins_and_a_hidden_one_is_named(place):
    one, every = rule(r"\.2" + EXPERTS, "cuda:0", recursive=False), rule(EXPERTS, "cpu", "cuda", recursive=False)
    plan = place(one + every)
    assert homes(plan) == [[], ["cpu"], ["gpu0"]]
    assert column(plan, "streamed_to") == [None, "gpu0", None]
    assert "choose nothing" not in plan["log"]
    plan = place(every + one)
    assert homes(plan) == [[], ["cpu"], ["cpu"]]
    assert re.fullmatch("line 9: this rule has no effect, as the rule on line 1 comes first.*", *warnings(plan))


def test_name_and_class_must_both_hold(place):
    plan = place(rule(r"layers\.[01]\.mlp$", "cpu", kind="a.b.DeepseekV3MoE"))
    assert column(plan, "feed_forward") == ["gpu0", "cpu", "gpu0"]
    plan = place(rule(None, "cpu", kind="a.b.DeepseekV3Attention"))
    assert (column(plan, "attention"), column(plan, "feed_forward")) == (["cpu"] * 3, ["gpu0"] * 3)


def test_recursive_false_covers_the_children(place):
    linears = rule(None, "cuda", kind="torch.nn.Linear")
    assert homes(place(linears + rule(EXPERTS, "cpu", recursive=False)))[1:] == [["cpu"]] * 2
    assert homes(place(linears + rule(EXPERTS, "cpu")))[1:] == [["gpu0"]] * 2
    plan = place(linears + rule(r"layers\.1$", "cpu", recursive=False))
    assert column(plan, "attention") == column(plan, "feed_forward") == ["gpu0", "cpu", "gpu0"]
    assert homes(plan) == [[], ["cpu"], ["gpu0"]]


def test_what_no_rule_places_is_left_to_the_planner(models, place):
    plan = place(rule(r"self_attn$|mlp$", "cuda"), model=models[2])
    assert homes(plan)[1:] == [["cpu", "gpu0"]] * 59
    assert plan["head"] == "gpu0"


def test_a_rule_for_the_experts_that_names_no_device_means_the_cpu(place):
    assert homes(place(rule(EXPERTS, recursive=False)))[1:] == [["cpu"]] * 2


def test_prefill_device_chooses_where_host_experts_are_streamed(place):
    plan = place(rule(r"\.1" + EXPERTS, "cpu", "cuda:1") + rule(EXPERTS, "cpu", "cpu") + rule(r"layers\.\d$", "cuda"))
    assert column(plan, "streamed_to") == [None, "gpu1", None]


def test_transfer_map_alone_splits_the_layers(place):
    plan = place(rule("^model$", transfer_map='{2: cpu, 1: "cuda:1"}'))
    assert column(plan, "attention") == column(plan, "feed_forward") == ["gpu0", "gpu1", "cpu"]


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3-moe-q4_k_m", "granite-moe"])
def test_other_families_have_their_own_module_names(place, name):
    block = "block_sparse_moe" if "granite" in name else "mlp"
    text = rule(rf"\.0\.{block}\.experts\.[13]$", "cpu") + rule(r"\.0\.self_attn\.[qkvo]_proj$", "cpu")
    plan = place(text + rule("embed_tokens", "cpu") + rule("^lm_head$", "cuda"), model=load_case(name).model)
    assert plan["layers"][0]["experts"]["cpu"] == [1, 3]
    assert column(plan, "attention")[0] == "cpu"
    assert (plan["head"], warnings(plan)) == ("gpu0", [])


def test_names_are_searched_as_python_searches_them(models, place):
    pieces = [r"\d", r"\d{2}", r"\d{,1}", "[0-7]", "[^1]", "(?:1[0-3]|2)", "1?", r"(?P<n>\d)(?P=n)", r"(?!1)\w+"]
    pieces += [r"\d+?(?<!5)", r"(?=\d\d)..", r"(\d)\1?", r"\b[3-9]\b", "(?#why)1.", r"(?i:\D*1)"]
    rng, names = random.Random(1), {}
    for layer in range(1, 60):
        start = rng.choice([r"\.{}\.mlp", r"^model.*\.{}\..*", r"\Amodel\.\w+\.{}\.mlp", r"(?i)\.{}\.MLP"]).format(
            layer
        )
        number = rng.choice(["", *pieces[:7]]) + pieces[layer % len(pieces)]
        names[layer] = start + r"\.experts\." + number + rng.choice(["$", r"\Z"])
    text = "".join(rule(name, "cpu", kind="DeepseekV2MLP") for name in names.values())
    plan = place(text, "--vram", "400G", "--ctx", 64, model=models[2])
    for layer, name in names.items():
        expected = [e for e in range(160) if re.search(name, f"model.layers.{layer}.mlp.experts.{e}")]
        assert plan["layers"][layer]["experts"].get("cpu", []) == expected, name


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (rule("^model.blocks", "cpu"), "line 1: this rule matches nothing in this model"),
        (rule(None, "cpu", kind="a.VisionTower"), "line 1: this rule matches nothing, as no module is of its class"),
        (rule("lm_head", generate_devise="cpu"), 'line 6: "generate_devise" is not a key that kmoe knows'),
        (rule("self_attn", "cpu", "cuda"), "line 7: prefill_device moves only routed experts"),
        (rule("q_a_proj", "cpu") + rule("self_attn", "cuda"), "lines 13 and 6 divide one attention of layer 0"),
        (rule("^model$", transfer_map="{9: cuda}"), "line 6: this model has no layer 9"),
        (rule("lm_head", transfer_map="{1: cuda}"), 'line 1: transfer_map holds only in the rule for "^model$"'),
        (rule("^model$", transfer_map="{1: cpu}") + rule("attn", "cuda"), "on gpu0, and transfer_map on cpu"),
    ],
)
def test_what_cannot_be_honoured_gets_one_warning(place, text, warning):
    [given] = warnings(place(text))
    assert warning in given


CLEAN = rule(r"\.1" + EXPERTS, '"cpu"', '"cuda:1"', recursive=False) + rule(r"self_attn$", '"cuda:1"')
MERGED = r"""
- match: {name: '\.1\.mlp\.experts$'}
  replace: {kwargs: &streamed {generate_device: cpu, prefill_device: "cuda:1"}}
  recursive: no
- match: {name: self_attn$}
  replace:
    kwargs:
      <<: *streamed
      generate_device: cuda:1
"""


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), id="notepad"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace(" ", "\u00a0"), id="no-break spaces"),
        pytest.param("---\n# 专家\n" + CLEAN.replace("\n", "  # why\n\n") + "---\n", id="comments"),
        pytest.param(re.sub("(?m)^", "    ", CLEAN).rstrip(), id="indented"),
        pytest.param(CLEAN.replace("cuda", "CUDA").replace("False", "false"), id="case"),
        pytest.param(MERGED, id="anchors"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_plan(place, text):
    plan = place(text)
    assert (column(plan, "attention"), homes(plan)[1]) == (["gpu1"] * 3, ["cpu"])
    assert (column(plan, "streamed_to"), warnings(plan)) == ([None, "gpu1", None], [])


@pytest.mark.parametrize(
    ("before", "spaces"),
    [(rule("a", "cpu"), spaces) for spaces in (1, 2, 4, 6, 8)]
    + [(rule("a", '"cpu"'), 8), (rule("a", recursive=False), 4), (rule("a"), 4), (rule("a"), 6)],
)
def test_a_pasted_rule_that_is_indented_too_far_is_named_by_line(save, before, spaces):
    path = save(before + "\n" + re.sub("(?m)^(?=.)", " " * spaces, rule("b", "cpu")))
    result = run_plan(TINY, *HARDWARE, "--rules", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(rf"--rules {path}: line {before.count(chr(10)) + 2}: .*indent", result.stderr)


MISTAKES = {
    "line 2: .*not tabs": CLEAN.replace("    name", "\tname"),
    "line 1: .*remove the ```": f"```yaml\n{CLEAN}```\n",
    "line 2: .*each backslash twice": CLEAN.replace("\\\\", "\\"),
    "line 7: .*close the quotes": rule("a", "cpu", '"cpu'),
    'line 9: "match" is already on line 1': CLEAN.replace("\n- match", "\n  match"),
    'line 8: "recursive" does not belong in replace': CLEAN.replace("  recursive", "    recursive"),
    'line 8: "recursive" does not belong in kwargs': CLEAN.replace("  recursive", "      recursive"),
    'line 2: "nmae" does not belong in match': CLEAN.replace("name", "nmae"),
    'line 8: recursive is "Flase"': CLEAN.replace("False", "Flase"),
    'line 6: "npu:0" is not a device': rule("a", "npu:0"),
    'line 6: "cuda:8" is not a device': rule("a", "cuda:8"),
    "line 2: not a regular expression": rule("(a", "cpu"),
    "line 1: the regular expression takes too long": rule(r"^(.*|.*.)*\d(?<=x)", "cpu"),
    "line 1: this rule needs a match": rule(None, "cpu"),
    "line 1: this rule needs a replace": "- match: {name: a}",
    "line 1: expected a list of rules": "model: a.gguf",
    "line 17: a second document": CLEAN + "---\n" + CLEAN,
    "line 16: .*UTF-8": CLEAN.encode() + "# 专家".encode("gbk"),
    "line 1: it nests over 32 deep": "[" * 500000,
    "line 1: .*one into itself": "- &a {<<: *a}",
    "it has no rules": "# nothing\n",
    "it has 1001 rules": rule("a") * 1001,
    "it is over 1.0 MiB": "#" * 2**21,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(save, message):
    result = run_plan(TINY, *HARDWARE, "--rules", save(MISTAKES[message]))
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(rf"rules\.yaml: {message}", result.stderr), result.stderr


def test_rules_for_more_gpus_than_there_are_are_refused(save):
    result = run_plan(TINY, *HARDWARE, "--gpus", 1, "--rules", save(CLEAN))
    assert result.returncode == 1
    assert "line 7: cuda:1 needs 2 GPUs, and this plan has 1" in result.stderr


def test_rules_that_overfill_a_gpu_are_refused(models, save):
    result = run_plan(models[3], *HARDWARE, "--rules", save(rule(r"\.[3-9]" + EXPERTS, "cuda")))
    assert result.returncode == 1
    assert re.search(r"GPU 0 needs 4\d\.\d GiB for what the rules put there .* has 24\.0 GiB", result.stderr)


def test_with_no_gpu_the_cpu_runs_the_model(start_daemon, save):
    case = load_case("deepseek-v3")
    daemon = start_daemon(case.model, "--gpus", 0, "--rules", save(CLEAN))
    assert "rules.yaml is set aside, as no GPU is in use" in daemon.log
    assert logits_error(daemon.client.logits(case.tokens), case.logits) < case.tolerance
