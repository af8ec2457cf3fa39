"""The gateway, through the real anthropic package."""

import anthropic
import pydantic
import pytest
from anthropic_client import REQUEST, TOOLS, connect
from chats import HELLO, WEATHER_CALL
from gateway import Gateway
from harness import DEMO_MODEL, ONE_CORE

pytestmark = pytest.mark.sdk


def test_thinking_and_text(scripted, client, create):
    scripted.say("<think>Hm.</think>Hello, wörld 🙂")
    members = {"system": "Be brief.", "thinking": {"type": "enabled", "budget_tokens": 100}}
    message = create(**members)
    thinking, text = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "Hello, wörld 🙂", "end_turn")
    assert scripted.prompts[-1].startswith("<|im_start|>system\nBe brief.")
    counted = client.messages.count_tokens(model="any", messages=HELLO, **members)
    assert message.usage.input_tokens == counted.input_tokens == len(scripted.requests[-1].tokens)


def test_the_ways_to_stop_and_a_reply_that_is_begun(scripted, create):
    message = create(stop_sequences=["K"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("O", "stop_sequence", "K")
    assert create(max_tokens=1).stop_reason == "max_tokens"
    assert create(messages=[*HELLO, {"role": "assistant", "content": "It is"}]).content[0].text == "OK"
    assert scripted.prompts[-1].endswith("assistant\nIt is")


def test_a_tool_round_trip(scripted, create):
    scripted.say(WEATHER_CALL)
    message = create(tools=TOOLS, tool_choice={"type": "any"})
    [call] = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Zürich"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "12 °C"}]}
    messages = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert create(tools=TOOLS, messages=messages).content[0].text == "OK"
    assert f"{WEATHER_CALL}<|im_end|>\n<|im_start|>tool\n12 °C<|im_end|>" in scripted.prompts[-1]


def test_a_schema(scripted, client):
    class City(pydantic.BaseModel):
        name: str
        sights: list[str]

    scripted.say('{"name": "Bern", "sights": ["bears"]}')
    assert client.messages.parse(**REQUEST, output_format=City).parsed_output == City(name="Bern", sights=["bears"])
    scripted.say('{"name": "Bern"}')
    with pytest.raises(anthropic.InternalServerError, match="the mask forbids"):
        client.messages.parse(**REQUEST, output_format=City)


def test_errors(create):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content, cause in ("a" * 40000, "prompt is too long"), ([picture], "messages[0].content[0]"):
        with pytest.raises(anthropic.BadRequestError) as caught:
            create(messages=[{"role": "user", "content": content}])
        body = caught.value.body
        assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
        assert cause in body["error"]["message"]


def test_a_key_and_the_models(scripted):
    with Gateway(scripted.endpoint, env={"KMOE_API_KEY": "key"}) as locked, connect(locked) as stranger:
        with pytest.raises(anthropic.AuthenticationError):
            stranger.messages.create(**REQUEST)
        assert [model.id for model in stranger.with_options(api_key="key").models.list()] == ["scripted"]


def test_the_daemon_restarts_underneath(scripted, start_daemon):
    with Gateway(scripted.endpoint, "--restart-wait", 0) as gateway, connect(gateway) as client:
        scripted.say("Hi", hold=True)
        with pytest.raises(anthropic.APIStatusError, match="daemon"), client.messages.stream(**REQUEST) as stream:
            for _ in stream.text_stream:
                scripted.stop()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            client.messages.create(**REQUEST)

        # It comes back with another model, whose tokenizer and template the gateway must now use.
        daemon = start_daemon(DEMO_MODEL, *ONE_CORE, listen=scripted.endpoint)
        request = {**REQUEST, "max_tokens": 8, "messages": [{"role": "user", "content": "It was a fine day. " * 40}]}
        first, second = (client.messages.create(**request).usage for _ in range(2))
        assert first.input_tokens == second.input_tokens + second.cache_read_input_tokens < 19 * 40
        assert second.cache_read_input_tokens > 0
        assert daemon.stop() == 0
    scripted.start()
