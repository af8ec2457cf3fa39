"""Writes the first inputs of each fuzz target, and a dictionary of the words that the readers know, into a folder."""

import io
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from harness import ROOT, pb
from model_files import Tensor, read_gguf
from nested_calls import minimax_calls
from pytorch_files import write_pytorch
from schemas import random_schema
from scripted import TEMPLATE
from seeded import unpacked
from templates import EXPRESSIONS, STATEMENTS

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
    folders = [*(path.parent for path in FAMILIES), *sorted(FIXTURES.glob("models/*"))]
    for path in (path for folder in folders for path in unpacked(folder).glob("*.gguf")):
        weights = sum(tensor.size for tensor in read_gguf(path)[1].values())
        yield b"\x18" + path.read_bytes()[:-weights]


def safetensors() -> Iterator[bytes]:
    for choice, name in enumerate(["deepseek-v3-fp8", "kimi-k2-int4", "gpt-oss-mxfp4", "gpt-oss"]):
        data = (FIXTURES / "families" / name / "model.safetensors").read_bytes()
        yield bytes([choice]) + data[8 : 8 + int.from_bytes(data[:8], "little")]


def pytorch() -> Iterator[bytes]:
    tensors = {"fc.weight": Tensor((2, 3), "BF16", bytes(12)), "d2t": Tensor((2,), "I64", bytes(16))}
    for protocol, zip64_limit in (2, 1 << 31), (4, 10):
        with mock.patch("zipfile.ZIP64_LIMIT", zip64_limit):
            yield write_pytorch(io.BytesIO(), tensors, protocol).getvalue()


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
        "guide": {"id": 1, "mask": b"\1" * 13, "drafts": [{"id": 8, "mask": b"\2" * 13}] * 2},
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
        *(
            f'<|{wrap}><|invoke name="f"><|parameter name="s" string="true">a</|parameter></|invoke></|{wrap}>'.replace(
                "|", "｜DSML｜" + gap
            )
            for wrap, gap in (("calls", " "), ("function_calls", ""), ("tool_calls", ""))
        ),
        block + "function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        block + "f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
        "</mm:think>" + minimax_calls(("f", {"s": "a", "r": {"n": 1, "l": [[]]}})),
        '<|channel>thought a<channel|><|tool_call>call:f{s:<|"|>a<|"|>,r:{n:[1,{}]}}<tool_call|>',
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
        yield bytes([dialect, 1]) + text.replace("{}", '{\'s\': "a "b"\n\\d", n: (1, True,), // c\n').encode()


def template() -> Iterator[bytes]:
    for source in TEMPLATE, *STATEMENTS, *(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS):
        yield source.encode()


def schema() -> Iterator[bytes]:
    for seed in range(40):
        yield json.dumps(random_schema(random.Random(seed)), ensure_ascii=False).encode()


def http() -> Iterator[bytes]:
    """The method, the path and the headers of struct head, one on a line, and then the body."""
    shape, hello = {"type": "object", "properties": {"a": {"type": "string"}}}, {"role": "user", "content": "a"}
    call, function = {"name": "f", "arguments": "{}"}, {"name": "f", "parameters": shape, "strict": True}
    chat = [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "<think>"},
    ]
    custom = {"type": "custom", "name": "g", "format": {"definition": "a"}}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [custom]}]},
        {"type": "custom_tool_call", "call_id": "d", "namespace": "n", "name": "g", "input": "a"},
        {"type": "shell_call", "call_id": "e", "action": {"commands": ["a"]}},
        {"type": "tool_search_output", "call_id": "e", "tools": [{"type": "shell"}]},
        {"type": "mcp_call", "id": "m", "name": "f", "output": "b"},
        {"type": "configuration_update", "tools": {"remove": [custom], "add": [{"reference": {"type": "shell"}}]}},
    ]
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
    found = [
        {"type": "tool_reference", "tool_name": "f"},
        {"type": "document", "title": "a", "source": {"type": "content", "content": [{"type": "image"}]}},
        {"type": "tool_addition", "tool": {"definition": {"type": "bash_1", "name": "b"}}},
        {"type": "compaction", "content": "a", "tool_changes": [{"type": "tool_removal", "tool": {"name": "b"}}]},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": found}]}
    form = {"type": "json_schema", "json_schema": {"schema": shape}}
    bodies: list[tuple[str, dict[str, object]]] = [
        ("chat/completions", {"messages": chat, "tools": [{"type": "function", "function": function}]}),
        ("chat/completions", {"messages": [hello], "response_format": form, "logit_bias": {"1": 2}, "stop": ["a"]}),
        ("completions", {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 2, "n": 2}),
        ("responses", {"input": items, "tools": [{"type": "function", **function}], "tool_choice": "required"}),
        ("messages", {"messages": [hello, {"role": "assistant", "content": blocks}, result], "max_tokens": 9}),
        (
            "messages/count_tokens",
            {"system": "a", "messages": [hello], "tools": [{"name": "f", "input_schema": shape}]},
        ),
    ]
    for path, body in bodies:
        text = json.dumps({"model": "m", "stream": True, "temperature": 1, **body})
        yield f"POST\n/v1/{path}\nlocalhost:80\n\nBearer key\n\n9\n\n\n{text}".encode()
    yield b"GET\n/app.js\n[::1]:80\nhttp://[::1]:80\n\nkey\n\nidentity\n2023-06-01\n"


def words() -> set[str]:
    sources = [*ROOT.glob("daemon/*.c"), *ROOT.glob("daemon/[cp]*/*.c"), *ROOT.glob("daemon/checkpoint/families/*.c")]
    sources += [*ROOT.glob("client/text/[cgj]*/*.c"), *ROOT.glob("client/gateway/*.c")]
    return {word for path in sources for word in re.findall(r'"[\w$.-]{3,60}"', path.read_text(), re.ASCII)}


if __name__ == "__main__":
    top = Path(sys.argv[1])
    for inputs in gguf, safetensors, pytorch, configuration, rules, tokenizer, request, reply, template, schema, http:
        (top / inputs.__name__).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs()):
            (top / inputs.__name__ / str(number)).write_bytes(data)
    (top / "words").write_text("".join(f"{word}\n" for word in sorted(words())))
