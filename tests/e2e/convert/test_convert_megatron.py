"""kmoe-convert megatron, against the same layout made with numpy."""

import itertools
import json

import numpy as np
import pytest
from conversions import SMALL, convert, read_torch, refusal, small_model, try_convert, with_drafts, write_small
from harness import load_family
from model_files import encode, write_folder

pytestmark = pytest.mark.sanitizer_every(6)

FLAGS = {
    "T": "target-tensor-parallel-size", "P": "target-pipeline-parallel-size", "E": "target-expert-parallel-size",
    "L": "num-layers", "list": "num-layer-list", "noop": "noop-layers", "K": "first-k-dense-replace",
    "n": "num-layers-per-virtual-pipeline-stage", "V": "schedules-method", "M": "mtp-num-layers",
    "grouped": "moe-grouped-gemm", "extend": "moe-tp-extend-ep", "split": "mla-mm-split", "nf4": "qlora-nf4",
}  # fmt: skip


def flags_of(options):
    return [f"--{FLAGS[key]}={value}" for key, value in options.items()]


class Rank:
    """The tensors of tensor rank `t` and expert rank `e`."""

    def __init__(self, config, values, options, t, e):
        self.config, self.values, self.options, self.t, self.e = config, values, options, t, e
        self.parts = options.get("T", 1)

    def weight(self, name):
        return self.values[f"{name}.weight"]

    def cut(self, values, axis=0):
        return np.split(values, self.parts, axis)[self.t]

    def network(self, module, whole=False):
        gate, up, down = (self.weight(f"{module}.{name}_proj") for name in ("gate", "up", "down"))
        return (np.r_[gate, up], down) if whole else (np.r_[self.cut(gate), self.cut(up)], self.cut(down, 1))

    def attention(self, module):
        def part(name):
            return self.weight(f"{module}.{name}")

        yield "linear_qkv", np.r_[part("q_a_proj"), part("kv_a_proj_with_mqa")]
        yield "q_layernorm", part("q_a_layernorm")
        yield "kv_layernorm", part("kv_a_layernorm")
        yield "linear_proj", self.cut(part("o_proj"), 1)
        for source, whole, halves in ("q_b", "q_up", ("qk_nope", "qk_rope")), ("kv_b", "kv_up", ("kv_nope", "v")):
            matrix = part(f"{source}_proj")
            heads = matrix.reshape(self.config["num_attention_heads"], -1, matrix.shape[1])
            if "split" not in self.options:
                yield f"linear_{whole}_proj", self.cut(matrix)
                continue
            for name, rows in zip(halves, np.split(heads, [self.config["qk_nope_head_dim"]], 1), strict=True):
                yield f"linear_{name}", self.cut(np.concatenate(rows))

    def layer(self, prefix, number):
        module = f"model.layers.{number}"
        found = {f"self_attention.{name}.weight": each for name, each in self.attention(f"{module}.self_attn")}
        found["input_layernorm.weight"] = self.weight(f"{module}.input_layernorm")
        found["pre_mlp_layernorm.weight"] = self.weight(f"{module}.post_attention_layernorm")
        if number < self.config["first_k_dense_replace"]:
            networks = {"mlp": self.network(f"{module}.mlp")}
        else:
            found["mlp.router.weight"] = self.weight(f"{module}.mlp.gate")
            found["mlp.router.expert_bias"] = self.values[f"{module}.mlp.gate.e_score_correction_bias"]
            networks = {"mlp.shared_experts": self.network(f"{module}.mlp.shared_experts")}
            own = np.split(np.arange(self.config["n_routed_experts"]), self.options.get("E", 1))[self.e]
            whole = "extend" in self.options
            experts = [self.network(f"{module}.mlp.experts.{x}", whole) for x in (self.cut(own) if whole else own)]
            if "grouped" in self.options:
                first, second = (np.concatenate([pair[i].T for pair in experts]) for i in (0, 1))
                found |= {"mlp.experts.weight1": first.reshape(second.shape[1], -1), "mlp.experts.weight2": second}
            else:
                networks |= {f"mlp.experts.local_experts.{i}": pair for i, pair in enumerate(experts)}
        found |= {f"{name}.linear_fc{i + 1}.weight": pair[i] for name, pair in networks.items() for i in (0, 1)}
        return {prefix + name: each for name, each in found.items()}

    def end(self):
        drafts = self.options.get("M", 0)
        found = {"output_layer.weight": self.cut(self.weight("lm_head"))}
        found[("" if drafts else "decoder.") + "final_layernorm.weight"] = self.weight("model.norm")
        for m in range(drafts):
            number = self.config["num_hidden_layers"] + m
            module = f"model.layers.{number}"
            found |= self.layer(f"mtp.layers.{m}.transformer_layer.", number)
            found |= {f"mtp.layers.{m}.{name}.weight": self.weight(f"{module}.{name}") for name in ("enorm", "hnorm")}
            found[f"mtp.layers.{m}.eh_proj.weight"] = self.cut(self.weight(f"{module}.eh_proj"))
            found[f"mtp.final_layernorms.{m}.weight"] = self.weight(f"{module}.shared_head.norm")
            if self.options.get("P", 1) > 1:
                found["embedding.word_embeddings.weight"] = self.cut(self.weight(f"{module}.embed_tokens"))
        return found

    def chunk(self, slots):
        """`slots` has a source layer or "-" for each slot, with "<" before the first and ">" after the last."""
        found = self.end() if ">" in slots else {}
        if "<" in slots:
            found["embedding.word_embeddings.weight"] = self.cut(self.weight("model.embed_tokens"))
        for index, layer in enumerate(slots.strip("<>")):
            found |= {} if layer == "-" else self.layer(f"decoder.layers.{index}.", int(layer))
        return {name: encode(each, "F32" if name.endswith("bias") else "BF16") for name, each in found.items()}


def check_layout(output, config, values, options, ranks):
    paths = [output / "latest_checkpointed_iteration.txt"]
    assert paths[0].read_text() == "1"
    counts = [options.get(key, 1) for key in "TPE"]
    for t, p, e in itertools.product(*map(range, counts)):
        name = f"mp_rank_{t:02}" + f"_{p:03}" * (counts[1] > 1) + f"_{e:03}" * (counts[2] > 1)
        paths.append(output / "iter_0000001" / name / "model_optim_rng.pt")
        chunks = [Rank(config, values, options, t, e).chunk(slots) for slots in ranks[p].split()]
        expected = {f"model{i if len(chunks) > 1 else ''}": chunk for i, chunk in enumerate(chunks)}
        same = read_torch(paths[-1]) == {"checkpoint_version": 3.0, "iteration": 1} | expected
        assert same, name
    assert {path for path in output.rglob("*") if path.is_file()} == set(paths)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, ["<0123>"]),
        ({"T": 2, "E": 2, "M": 1}, ["<0123>"]),
        ({"T": 4, "P": 2, "list": "1, 3", "grouped": 1, "split": 1, "M": 1}, ["<0", "123>"]),
        ({"T": 2, "E": 2, "extend": 1, "L": 3, "K": 0}, ["<123>"]),
        ({"P": 2, "n": 2, "L": 8, "noop": "7,0,6,3"}, ["<-0 23", "1- -->"]),
        ({"T": 2, "P": 2, "V": "dualpipev", "extend": 1, "grouped": 1, "M": 1}, ["<0 3>", "1 2"]),
    ],
    ids=["plain", "tensor and expert", "list", "whole experts", "virtual stages", "dualpipev"],
)
@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "bf16"])
def test_each_layout(tmp_path, fp8, options, ranks):
    output = convert("megatron", write_small(tmp_path / "m", fp8), tmp_path / "out", *flags_of(options))
    check_layout(output, SMALL, small_model(fp8)[2], options, ranks)


def test_wide_experts_and_two_draft_layers(tmp_path):
    """Each transposed expert takes several jobs, which read a slice of each of its rows."""
    config = SMALL | {"hidden_size": 1600, "moe_intermediate_size": 290, "n_routed_experts": 2, "vocab_size": 8}
    config |= {"num_hidden_layers": 1, "intermediate_size": 8, "n_shared_experts": 1, "num_nextn_predict_layers": 2}
    tensors, options = with_drafts(config), {"grouped": 1, "M": 2}
    output = convert("megatron", write_folder(tmp_path / "m", config, tensors), tmp_path / "out", *flags_of(options))
    check_layout(output, config, {name: tensor.values() for name, tensor in tensors.items()}, options, ["<0>"])


def nearest(values, table):
    return abs(values[..., None] - table).argmin(-1).astype("u1")


def in_blocks(values, size):
    blocks = np.pad(values, (0, -len(values) % size)).reshape(-1, size)
    return blocks, abs(blocks).max(1)


def test_nf4_is_the_nearest_code_of_each_value_and_scale(tmp_path):
    """Some matrices end within a block, and some within a byte."""
    config = SMALL | {"hidden_size": 251, "num_hidden_layers": 2, "q_lora_rank": 97, "num_nextn_predict_layers": 0}
    source = write_folder(tmp_path / "m", config, with_drafts(config))
    plain, packed = (
        read_torch(next(convert("megatron", source, tmp_path / str(i), "--moe-grouped-gemm", *more).rglob("*.pt")))
        for i, more in enumerate([[], ["--qlora-nf4"]])
    )
    packed = packed["model"]
    for key, tensor in plain["model"].items():
        if len(tensor.shape) == 1 or "embedding" in key or "router" in key:
            assert packed.pop(key) == tensor
            continue
        levels, scale_levels = (packed.pop(f"{key}.{name}").values() for name in ("quant_map", "nested_quant_map"))
        assert list(levels[[0, 7, 15]]) == list(scale_levels[[0, 127, 255]]) == [-1, 0, 1]
        assert (np.diff(levels) > 0).all() and (np.diff(scale_levels) > 0).all()
        blocks, scales = in_blocks(tensor.values().ravel(), 64)
        codes = nearest(blocks * (1 / scales)[:, None], levels).ravel()
        assert packed.pop(key).data == (codes[::2] << 4 | codes[1::2])[: (tensor.size + 2) // 4].tobytes()
        mean = np.float32(scales.sum(dtype="f8")) / np.float32(len(scales))
        groups, group_scales = in_blocks(scales - mean, 256)
        assert packed.pop(f"{key}.nested_absmax") == encode(group_scales)
        scale_codes = nearest(groups / group_scales[:, None], scale_levels).ravel()[: len(scales)]
        assert packed.pop(f"{key}.absmax").data == scale_codes.tobytes()
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": tensor.shape}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": float(mean)}
        assert packed.pop(f"{key}.quant_state.bitsandbytes__nf4").data.decode() == json.dumps(state)
    assert not packed


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"K": 2}, 1, "only 1 dense layers"),
        ({"K": -1}, 2, "the least is 0"),
        ({"K": 0}, 1, "the source has 3"),
        ({"L": 5}, 1, "5 layers are to be filled"),
        ({"P": 3}, 1, "no multiple of 3"),
        ({"P": 2, "list": "4"}, 1, "has 1 entries"),
        ({"P": 2, "list": "2,3"}, 1, "adds up to 5"),
        ({"P": 2, "list": "0,4"}, 1, "no layer"),
        ({"P": 2, "list": "2;2"}, 2, "with commas"),
        ({"P": 2, "list": "2,2", "noop": 1}, 2, "cannot go with --noop-layers"),
        ({"P": 2, "list": "2,2", "n": 1}, 2, "cannot go with --num-layers-per"),
        ({"P": 2, "list": "2,2", "V": "dualpipev"}, 2, "cannot go with dualpipev"),
        ({"V": "dualpipev", "n": 1}, 2, "chunks of its own"),
        ({"V": "dualpipev", "T": 2}, 2, "needs --moe-tp-extend-ep"),
        ({"V": "dualpipe"}, 2, "write dualpipev"),
        ({"V": "dualpipev", "P": 4}, 1, "no multiple of 8"),
        ({"n": 3}, 1, "no multiple of 3"),
        ({"P": 2, "n": 2}, 1, "only one stage"),
        ({"noop": "1,1"}, 1, "has 1 twice"),
        ({"noop": 4}, 1, "the layers are 0 to 3"),
        ({"noop": -1}, 2, "none below 0"),
        ({"M": 2}, 1, "have 1 such layers"),
        ({"T": 8}, 1, "the 4 heads"),
        ({"E": 3}, 1, "the 4 experts"),
        ({"T": 2, "E": 4, "extend": 1}, 1, "is 8, which does not divide the 4 experts"),
        ({"T": 1000, "E": 1000}, 2, "the limit of"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(source, tmp_path, options, status, words):
    assert words in refusal("megatron", source, tmp_path / "out", *flags_of(options), status=status)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["vocab_size", "intermediate_size", "moe_intermediate_size"])
def test_unequal_shards_are_refused(tmp_path, key):
    source = write_folder(tmp_path / "m", SMALL | {key: 33}, with_drafts(SMALL | {key: 33}, seed=None))
    assert "does not divide the 33" in refusal("megatron", source, tmp_path / "out", *flags_of({"T": 2}))


def test_layers_that_are_left_out_are_counted(source, tmp_path):
    assert (
        "2 of the source's 4 layers are left out" in try_convert("megatron", source, tmp_path, "--num-layers", 2).stderr
    )


@pytest.mark.parametrize("name", ["mixtral", "moonlight", "deepseek-v2"])
def test_other_kinds_of_model_are_refused(tmp_path, name):
    assert "only models of DeepSeek-V3's kind" in refusal("megatron", load_family(name).model, tmp_path)
