"""For tests/service/guest: the openai and anthropic packages keep their replies while systemd replaces the daemon."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import anthropic
import openai

URL = "http://127.0.0.1:8080"
LENGTH, HELD_AT, FIRST_PIECES = 120, 70, 10
COMMANDS = (
    "systemctl restart kmoed",
    "systemctl kill --signal KILL kmoed",
    "systemctl try-restart kmoed && systemctl try-reload-or-restart kmoe-gateway",  # as the package's upgrade does
)
Messages = list[dict[str, str]]
Reply = tuple[str, int, int, int]  # its text and tokens, and its prompt's tokens and cached ones


def members(salt: str) -> dict[str, object]:
    """The model's EOS is banned, so that the text has every token."""
    return {"temperature": 1, "seed": 1, "presence_penalty": 0.5, "logit_bias": {"1": -100}, "cache_salt": salt}


def ask_openai(messages: Messages, length: int, salt: str, on_piece: Callable[[int], None]) -> Reply:
    client = openai.OpenAI(base_url=URL + "/v1", api_key="none", max_retries=0)
    pieces: list[str] = []
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": members(salt)}
    for chunk in client.chat.completions.create(model="any", messages=messages, max_tokens=length, **options):
        pieces += [choice.delta.content or "" for choice in chunk.choices]
        on_piece(len(pieces))
    usage = chunk.usage
    return "".join(pieces), usage.completion_tokens, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def ask_anthropic(messages: Messages, length: int, salt: str, on_piece: Callable[[int], None]) -> Reply:
    client = anthropic.Anthropic(base_url=URL, api_key="none", max_retries=0)
    with client.messages.stream(model="any", messages=messages, max_tokens=length, extra_body=members(salt)) as stream:
        for count, _ in enumerate(stream.text_stream, 1):
            on_piece(count)
        usage = stream.get_final_message().usage
        cached = usage.cache_read_input_tokens
        return stream.get_final_text(), usage.output_tokens, usage.input_tokens + cached, cached


def outages() -> int:
    subprocess.run(["journalctl", "--sync"], check=True)
    return subprocess.check_output(["journalctl", "--unit", "kmoe-gateway"], text=True).count("the daemon has gone")


def gateway_pid() -> int:
    """0 unless it serves."""
    lines = subprocess.check_output(["systemctl", "show", "--property=MainPID,SubState", "kmoe-gateway"], text=True)
    properties = dict(line.split("=") for line in lines.split())
    return int(properties["MainPID"]) if properties["SubState"] == "running" else 0


def converse(ask: Callable[..., Reply], command: str) -> tuple[Reply, Reply]:
    """Two turns. The command runs in the middle of the first."""
    started: list[subprocess.Popen[bytes]] = []

    def interrupt(pieces: int) -> None:
        if command and pieces >= FIRST_PIECES and not started:
            started.append(subprocess.Popen(command, shell=True))

    salt, before, gateway = ask.__name__ + command, outages(), gateway_pid()
    messages = [{"role": "user", "content": "It was a fine day, and Emma walked to the village. " * 5}]
    if command:
        Path("/run/kmoe/fate").write_text(f"{HELD_AT} 0")
    first = ask(messages, LENGTH, salt, interrupt)
    assert [process.wait() for process in started] == [0] * bool(command)
    assert outages() == before + bool(command), "the reply did not outlast the daemon"
    while "reload" in command and gateway_pid() in (0, gateway):
        time.sleep(0.2)
    messages += [{"role": "assistant", "content": first[0]}, {"role": "user", "content": "And then?"}]
    return first, ask(messages, 4, salt, lambda _: None)


def main() -> None:
    for ask in ask_openai, ask_anthropic:
        expected, expected_next = converse(ask, "")
        assert expected[1] == LENGTH and expected_next[3] == (expected[2] + LENGTH) // 64 * 64, (
            expected,
            expected_next,
        )
        for command in COMMANDS:
            got, got_next = converse(ask, command)
            print(f"{ask.__name__}, {command}: {got[1]} tokens; then {got_next[3]} of {got_next[2]} cached", flush=True)
            assert (got, got_next) == (expected, expected_next), (got, got_next, expected, expected_next)


if __name__ == "__main__":
    main()
