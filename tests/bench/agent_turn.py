"""What the gateway adds before the first token of an agent's turn, when a history of 100,000 tokens is all cached.

The tokenizer is a real model's, and a stand-in daemon answers at once. For each template and API it prints the median
time from the request's first byte to the reply's first event, which includes the stand-in's own, and the gateway's CPU
time. Each turn adds a call and its result.

Usage: agent_turn.py MODEL TEMPLATE...    MODEL may hold a vocabulary alone, as llama.cpp's models/ggml-vocab-*.gguf do
"""

import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

import zmq
from gateway import Gateway
from harness import ROOT, Daemon, pb
from scripted import ScriptedDaemon

ROUNDS, TURNS, TOOLS, TOKENS = 200, 20, 20, 100_000
SCHEMA = {"type": "object", "properties": {key: {"type": "string", "description": f"The {key}."} for key in "abcdef"}}
Json = dict[str, Any]


class StandIn(ScriptedDaemon):  # type: ignore[misc]
    """Has a real tokenizer, to which the template's marks are added if it lacks them, and does not decode prompts."""

    def __init__(self, tokenizer: pb.Tokenizer, template: str) -> None:
        super().__init__(template, context=1 << 20)
        self.tokenizer.CopyFrom(tokenizer)
        del self.tokenizer.chat_templates[:]
        self.tokenizer.chat_templates.add(name="default", source=template)
        known = {token.content for token in tokenizer.added_tokens}
        for mark in sorted(set(re.findall(rb"<\|\w+\|>|<\xef\xbd\x9c[^ <>]+>|\]~b\]", template.encode())) - known):
            self.tokenizer.added_tokens.add(id=len(self.tokenizer.piece_lengths), content=mark)
            self.tokenizer.pieces += mark
            self.tokenizer.piece_lengths.append(len(mark))
            self.tokenizer.kinds += bytes([pb.TOKEN_KIND_CONTROL])
        self.model.vocabulary, self.tokens = len(self.tokenizer.piece_lengths), 0

    def begin(self, key: tuple[bytes, int], request: pb.GenerateRequest) -> None:
        self.tokens = len(request.tokens)
        usage = {"prompt_tokens": self.tokens, "generated_tokens": 1}
        self.reply(key, True, generated={"tokens": [{"id": 65}], "finish_reason": "LENGTH", "usage": usage})


def read_tokenizer(model: str) -> pb.Tokenizer:
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        daemon = Daemon(Path(folder), model, "--vocab-only")
        try:
            daemon.wait_ready()
            socket.connect(daemon.endpoint)
            socket.send(pb.Request(version=pb.VERSION_CURRENT, id=1, describe={}).SerializeToString())
            return pb.Reply.FromString(socket.recv()).description.tokenizer
        finally:
            daemon.stop()


def bodies(text: str, rounds: int) -> dict[str, Json]:
    """One history in each API. Its results are this project's source."""
    task, thought, about = "Fix the build.", "The next file may show why it fails, so I read it.", text[:600]
    chat: list[Json] = [{"role": "user", "content": task}]
    blocks, items = chat.copy(), chat.copy()
    for i in range(rounds):
        key, output, given = f"call_{i}", text[i * 1750 : (i + 1) * 1750], {"a": f"src/file{i}.c"}
        function = {"name": "tool0", "arguments": json.dumps(given)}
        call = {"id": key, "type": "function", "function": function}
        chat += [
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": key, "content": output},
        ]
        use = {"type": "tool_use", "id": key, "name": "tool0", "input": given}
        blocks += [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": thought, "signature": ""}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": key, "content": output}]},
        ]
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]},
            {"type": "function_call", "call_id": key, **function},
            {"type": "function_call_output", "call_id": key, "output": output},
        ]
    tools = [{"name": f"tool{i}", "description": about} for i in range(TOOLS)]
    functions = [tool | {"parameters": SCHEMA} for tool in tools]
    return {
        "/v1/chat/completions": {"messages": chat, "tools": [{"type": "function", "function": f} for f in functions]},
        "/v1/messages": {"messages": blocks, "max_tokens": 9, "tools": [t | {"input_schema": SCHEMA} for t in tools]},
        "/v1/responses": {"input": items, "tools": [f | {"type": "function"} for f in functions]},
    }


def cpu_ms(gateway: Gateway) -> float:
    fields = Path(f"/proc/{gateway.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


def time_turn(gateway: Gateway, path: str, body: bytes) -> float:
    start = time.perf_counter()
    connection = gateway.send(path, body)
    response = connection.getresponse()
    first = response.readline()
    elapsed = time.perf_counter() - start
    rest = response.read()
    connection.close()
    assert response.status == 200, first + rest
    return elapsed * 1000


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    tokenizer = read_tokenizer(sys.argv[1])
    text = "".join(path.read_text() for path in sorted((ROOT / "client").rglob("*.c")))
    turns = [bodies(text, ROUNDS + turn) for turn in range(TURNS + 1)]
    for template in map(Path, sys.argv[2:]):
        with StandIn(tokenizer, template.read_text()) as daemon, Gateway(daemon.endpoint) as gateway:
            for path in turns[0]:
                first, *later = (json.dumps({"model": "any", "stream": True, **t[path]}).encode() for t in turns)
                cold = time_turn(gateway, path, first)
                assert daemon.tokens >= TOKENS, daemon.tokens
                before = cpu_ms(gateway)
                wall = statistics.median(time_turn(gateway, path, body) for body in later)
                cpu = (cpu_ms(gateway) - before) / TURNS
                print(
                    f"{template.stem:38} {path:21} {daemon.tokens} tokens {wall:6.1f} ms, {cpu:6.1f} ms of CPU; "
                    f"the first turn {cold:.0f} ms"
                )


if __name__ == "__main__":
    main()
