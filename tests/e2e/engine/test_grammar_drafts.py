"""Structured output takes drafts of what its grammar forces: in fewer passes, and with the same reply."""

import contextlib
import json
import os
import random
import shutil

import pytest
from chats import HELLO, whole
from gateway import CHAT, Gateway
from harness import DEMO_MODEL, ONE_CORE
from schemas import random_schema
from scripted import TEMPLATE

ROUNDS = int(os.environ.get("KMOE_ROUNDS", "8"))


def record(required=True, **members):
    listed = list(members) if required else []
    return {"type": "object", "properties": members, "required": listed, "additionalProperties": False}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


DOCUMENT = {
    "first name": "Al",
    "is_employed": True,
    "home_address": {"street_number": 7, "rooms": [1, 2]},
    "motto": "x",
}
STYLES = {
    "compact": {"separators": (",", ":")},
    "one line": {},
    "two blanks": {"indent": 2},
    "four blanks": {"indent": 4},
    "tabs": {"indent": "\t"},
}


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_keys_and_white_space_take_no_pass_of_their_own(scripted, gateway, style, required):
    """Each of 99 to 184 bytes is a token. Values take 12 passes; the rest learn a habit, or end a run of 16 drafts."""
    address = record(required, street_number={"type": "integer"}, rooms={"type": "array", "items": {"type": "integer"}})
    members = {"first name": {"type": "string"}, "is_employed": {"type": "boolean"}, "home_address": address}
    text = json.dumps(DOCUMENT, **STYLES[style])
    scripted.guided_drafts = 16
    scripted.say(text)
    assert whole(gateway, response_format=json_format(record(required, **members, motto={"type": "string"})))[1] == text
    assert 12 <= scripted.passes <= 22


@pytest.fixture(scope="module")
def sides(start_module_daemon, tmp_path_factory):
    """The bundled model with a template for tools, without drafts and with them: (daemon, gateway) for each."""
    model = shutil.copytree(DEMO_MODEL, tmp_path_factory.mktemp("bundled") / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("{{ tools | tojson }}", "").replace("think>", ""))
    with contextlib.ExitStack() as stack:
        daemons = [
            start_module_daemon(model, *ONE_CORE, "--no-prefix-cache", *flags)
            for flags in (("--speculation", "off"), ("--draft-tokens", 6))
        ]
        yield [(daemon, stack.enter_context(Gateway(daemon.endpoint))) for daemon in daemons]


def on_both(sides, ask):
    """What ask(daemon, gateway) gives, which must be the same on both, and the ratio of their passes."""
    results, passes = [], []
    for daemon, gateway in sides:
        before = daemon.client.status().rates.passes
        results.append(ask(daemon, gateway))
        passes.append(daemon.client.status().rates.passes - before)
    assert results[0] == results[1]
    return results[0], passes[1] / passes[0]


# Its keys are long, since this model spells what it has never seen in tokens of its own choice.
FORM = record(
    **{
        "It is a truth universally acknowledged": {"type": "boolean"},
        "that she could not have been more surprised": {"enum": [1, 2]},
    }
)
FUNCTION = {"name": "answer", "parameters": FORM, "strict": True}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
MESSAGES = {"messages": HELLO, "max_tokens": 200}
REQUESTS = {
    "chat format": (CHAT, {"messages": HELLO, "response_format": json_format(FORM)}),
    "chat call": (CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}], **ONE_CALL}),
    "responses format": (
        "/v1/responses",
        {"input": "Hello", "text": {"format": {"type": "json_schema", "name": "x", "schema": FORM}}},
    ),
    "responses call": ("/v1/responses", {"input": "Hello", "tools": [{"type": "function", **FUNCTION}], **ONE_CALL}),
    "messages format": (
        "/v1/messages",
        MESSAGES | {"output_config": {"format": {"type": "json_schema", "schema": FORM}}},
    ),
    "messages call": (
        "/v1/messages",
        MESSAGES
        | {
            "tools": [{"name": "answer", "input_schema": FORM}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        },
    ),
}


def filled_form(body):
    if "choices" in body:
        message = body["choices"][0]["message"]
        return json.loads(message["content"] or message["tool_calls"][0]["function"]["arguments"])
    if "output" in body:
        return json.loads(body["output"][-1].get("arguments") or body["output"][-1]["content"][0]["text"])
    return body["content"][-1].get("input") or json.loads(body["content"][-1]["text"])


@pytest.mark.parametrize("name", REQUESTS)
def test_each_api_takes_drafts(sides, name):
    path, body = REQUESTS[name]
    form, passes = on_both(sides, lambda _, gateway: filled_form(gateway.ask(path, body | {"temperature": 0}).json))
    assert form.keys() == FORM["properties"].keys() and passes < 0.8


def test_kmoe_chat_takes_a_schema_and_drafts(sides):
    command = "chat", "Hello", "--temperature", 0, "--json-schema"
    text, passes = on_both(sides, lambda daemon, _: daemon.kmoe(*command, json.dumps(FORM)).stdout)
    assert json.loads(text).keys() == FORM["properties"].keys() and passes < 0.8
    assert "--json-schema: give a JSON Schema" in sides[0][0].kmoe(*command, "[]").stderr


def test_a_seed_gives_the_same_reply_under_any_schema(sides):
    def ask(_, gateway):
        request = {"max_tokens": 40, "logprobs": True, "messages": HELLO}
        answers = [
            gateway.ask(CHAT, request | {"response_format": json_format(schema), "seed": seed, "temperature": seed % 3})
            for seed in range(ROUNDS)
            for schema in [random_schema(random.Random(seed))]
        ]
        return [answer.json.get("choices") for answer in answers]

    replies, passes = on_both(sides, ask)
    assert any(replies) and passes < 1
