"""A tool round trip with the README's model and its real weights, through the openai and anthropic packages."""

import json
import os

import anthropic
import openai
import pytest
from gateway import Gateway
from harness import ONE_CORE, run

pytestmark = [
    pytest.mark.sdk,
    pytest.mark.skipif(bool(os.environ.get("SANITIZE")), reason="a real model takes minutes under a sanitizer"),
]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = '{"temperature_celsius": 17, "sky": "rain"}'
SETTINGS = {"model": "any", "max_tokens": 80, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def url(start_module_daemon):
    if (result := run("kmoe", "pull", MODEL, "--retries", 1, timeout=1200)).returncode:
        pytest.skip(f"the hub did not give {MODEL}: {result.stderr}")
    with Gateway(start_module_daemon(result.stdout.strip(), *ONE_CORE, "--ctx", 1024).endpoint) as gateway:
        yield gateway.url


def test_through_openai(url):
    request = {"tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}], **SETTINGS}
    with openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client:
        [first] = client.chat.completions.create(messages=[QUESTION], **request).choices
        assert first.finish_reason == "tool_calls", first
        [call] = first.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        [second] = client.chat.completions.create(messages=[QUESTION, first.message, result], **request).choices
    assert not second.message.tool_calls and "17" in second.message.content, second


def test_through_anthropic(url):
    request = {"tools": [TOOL | {"input_schema": SCHEMA}], **SETTINGS}
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        with client.messages.stream(messages=[QUESTION], **request) as stream:
            first = stream.get_final_message()
        assert first.stop_reason == "tool_use", first
        [call] = first.content
        assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
        messages = [QUESTION, {"role": "assistant", "content": first.content}, result]
        [answer] = client.messages.create(messages=messages, **request).content
    assert answer.type == "text" and "17" in answer.text, answer
