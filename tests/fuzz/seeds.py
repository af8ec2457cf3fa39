"""Writes the first inputs of each fuzz target, and a dictionary of the words that the readers know, into a folder."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import ROOT, pb
from model_files import read_gguf

FIXTURES = ROOT / "tests/fixtures"
FAMILIES = sorted(FIXTURES.glob("families/[a-z]*/config.json"), key=str)
RULES = r"""
- match: {name: "^model$"}
  replace: {class: default, kwargs: {transfer_map: {1: "cuda:1"}}}
- match:
    name: "^model\\.layers\\.(0|[1-9])\\.mlp\\.experts$"
    class: torch.nn.ModuleList
  replace:
    kwargs: &devices {generate_device: cpu, prefill_device: "cuda:0", generate_op: KExpertsCPU}
  recursive: False
- match: {name: "(?!.*self_attn).*", class: torch.nn.Linear}
  replace: {kwargs: {<<: *devices, generate_device: cuda}}
"""
SETTINGS = """model = /m  # a comment
vram = 24G, 8 GiB
ram = "1.5T"
no-graphs = yes
cache-type = q8_0
rope-scale = 4
rope-scaling = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
"""
SPLIT = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+(?!\S)"}, "behavior": "Isolated", "invert": False}
SENTENCEPIECE = {
    "added_tokens": [{"id": 0, "content": "<s>", "special": True, "lstrip": True}],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"}]},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPLIT, {"type": "Metaspace", "replacement": "▁"}]},
    "model": {"vocab": {"<s>": 0, "a": 1, "aa": 2, "<0x20>": 3}, "merges": ["a a"], "byte_fallback": True},
}


def gguf() -> Iterator[bytes]:
    for path in [*FIXTURES.glob("families/*/converted.gguf"), *FIXTURES.glob("models/*/model.gguf")]:
        weights = sum(tensor.size for tensor in read_gguf(path)[1].values())
        yield b"\x18" + path.read_bytes()[:-weights]


def safetensors() -> Iterator[bytes]:
    for choice, name in enumerate(["deepseek-v3-fp8", "kimi-k2-int4", "gpt-oss-mxfp4", "gpt-oss"]):
        data = (FIXTURES / "families" / name / "model.safetensors").read_bytes()
        yield bytes([choice]) + data[8 : 8 + int.from_bytes(data[:8], "little")]


def configuration() -> Iterator[bytes]:
    yield b"\0" + SETTINGS.encode()
    yield b"\1" + json.dumps({"weight_map": {"lm_head.weight": "a.safetensors", "mtp.0": "b.safetensors"}}).encode()
    for choice, path in enumerate(FAMILIES, 2):
        yield bytes([choice]) + json.dumps(json.loads(path.read_text())).encode()


def rules() -> Iterator[bytes]:
    yield RULES.encode()


def tokenizer() -> Iterator[bytes]:
    names = "models/llama/tokenizer.json", "models/llama/tokenizer_config.json", "tiktoken/tiktoken.model"
    for choice, name in enumerate([*names, "tiktoken/tokenizer_config.json"]):
        yield bytes([choice]) + (FIXTURES / name).read_bytes()
    yield b"\0" + json.dumps(SENTENCEPIECE).encode()
    pieces: dict[str, object] = {"pieces": b"aaa<s>", "piece_lengths": [1, 2, 3], "kinds": b"\0\0\1", "prefix_ids": [2]}
    pieces |= {"added_tokens": [{"id": 2, "content": b"<s>"}], "pre_tokenizers": [{"kind": 9, "pattern": r"\s+"}]}
    yield b"\4" + pb.Tokenizer(**pieces, merges=[0, 0, 1]).SerializeToString()
    yield b"\4" + pb.Tokenizer(**pieces, scores=[0, 1, 2], byte_level=True).SerializeToString()


def request() -> Iterator[bytes]:
    sampling = {"temperature": 1, "top_k": 5, "top_p": 0.9, "seed": 1, "logit_bias": [{"id": 3, "bias": -1}]}
    bodies = {
        "generate": {"tokens": [1, 2], "max_tokens": 5, "sampling": sampling, "stop_ids": [7], "top_logprobs": 2},
        "logits": {"tokens": [1, 2, 3], "last_only": True},
        "score": {"tokens": [1, 2, 3], "first": 2},
        "status": {},
        "guide": {"id": 1, "mask": b"\1" * 13},
    }
    yield pb.Request(version=pb.VERSION_CURRENT, generate={"tokens": [1], "mask": b"\1" * 13}).SerializeToString()
    for name, body in bodies.items():
        yield pb.Request(version=pb.VERSION_CURRENT, id=1, **{name: body}).SerializeToString()


def reply() -> Iterator[bytes]:
    """A reply for each dialect, in the order of their table."""
    call, block = '{"name": "f", "arguments": {"s": "a\\"", "n": [1]}}', "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
    texts = [
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|channel|>commentary<|message|>{}",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>",
        block + "function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        block + "f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
        '<minimax:tool_call><invoke name="f"><parameter name="s">a</parameter></invoke></minimax:tool_call>',
        "<tool_call><function=f><parameter=r>\nTrue\n</parameter></function></tool_call>",
        f"<response>a</response><|tool_call|>[{call}, {call}]",
        "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}",
        f"[TOOL_CALLS][{call}]",
        f"<|python_tag|>{call}",
        f"<tool_call>{call}</tool_call>",
    ]
    for dialect, text in enumerate(texts):
        yield bytes([dialect, 0]) + f"<think>a</think> b {text} c".encode()
        yield bytes([dialect, 16]) + text.encode()


def words() -> set[str]:
    sources = [*ROOT.glob("daemon/*.c"), *ROOT.glob("daemon/[cp]*/*.c"), *ROOT.glob("daemon/model/families/*.c")]
    return {word for path in sources for word in re.findall(r'"[\w.-]{3,60}"', path.read_text(), re.ASCII)}


if __name__ == "__main__":
    top = Path(sys.argv[1])
    for inputs in gguf, safetensors, configuration, rules, tokenizer, request, reply:
        (top / inputs.__name__).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs()):
            (top / inputs.__name__ / str(number)).write_bytes(data)
    (top / "words").write_text("".join(f"{word}\n" for word in sorted(words())))
