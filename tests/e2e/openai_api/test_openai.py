"""The gateway, through the real openai package."""

import openai
import pydantic
import pytest
from chats import HELLO, WEATHER, WEATHER_CALL, tool
from gateway import Gateway
from harness import DEMO_MODEL, ONE_CORE
from openai_client import connect

pytestmark = pytest.mark.sdk

SCRIPT = "<think>Hm.</think>Hello, wörld 🙂"
ROUND_TRIP = (
    f"<|im_start|>assistant\n{WEATHER_CALL}<|im_end|>\n<|im_start|>tool\n12 °C<|im_end|>\n<|im_start|>assistant\n"
)


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=10)
    people: int | None = pydantic.Field(ge=0)


def test_a_chat_whole_and_streamed(scripted, client):
    for _ in range(2):
        scripted.say(SCRIPT)
    whole = client.chat.completions.create(model="any", messages=HELLO)
    with client.chat.completions.stream(model="any", messages=HELLO, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert "".join(pieces) == "Hello, wörld 🙂" and len(pieces) > 5
    for reply in whole, streamed:
        message, usage = reply.choices[0].message, reply.usage
        assert (message.reasoning_content, message.content) == ("Hm.", "Hello, wörld 🙂")
        assert (reply.model, reply.choices[0].finish_reason) == ("scripted", "stop")
        assert usage.prompt_tokens == len(scripted.requests[-1].tokens)
        assert usage.completion_tokens == len(scripted.encode(SCRIPT))
        assert usage.completion_tokens_details.reasoning_tokens == 5


def test_choices_log_probabilities_and_template_arguments(scripted, client):
    more = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = client.chat.completions.create(
        model="any", messages=HELLO, n=2, seed=1, logprobs=True, top_logprobs=3, extra_body=more
    )
    assert [[token.token for token in choice.logprobs.content] for choice in reply.choices] == [["O", "K"]] * 2
    assert scripted.prompts[-1].endswith("<think></think>")
    assert scripted.requests[-1].sampling.seed != scripted.requests[-2].sampling.seed


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip(scripted, client, streamed):
    request = {"model": "any", "messages": HELLO, "tools": [tool("weather", WEATHER, strict=True)]}
    scripted.say(WEATHER_CALL)
    if streamed:
        with client.chat.completions.stream(**request) as stream:
            [choice] = stream.get_final_completion().choices
    else:
        [choice] = client.chat.completions.create(**request).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    request["messages"] = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "12 °C"}]
    assert client.chat.completions.create(**request).choices[0].message.content == "OK"
    assert scripted.prompts[-1].endswith(ROUND_TRIP)


def test_a_schema(scripted, client):
    for _ in range(2):
        scripted.say('{"name": "Bern", "people": null}')
    reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=City)
    response = client.responses.parse(model="any", input="Hello", text_format=City)
    assert reply.choices[0].message.parsed == response.output_parsed == City(name="Bern", people=None)
    scripted.say('{"name": "Bern", "people": -1}')
    with pytest.raises(openai.InternalServerError, match="the mask forbids"):
        client.responses.parse(model="any", input="Hello", text_format=City)


def test_completions_and_models(scripted, gateway, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("scripted").id]
    [choice] = client.completions.create(model="any", prompt="a<|im_end|>", echo=True, max_tokens=1).choices
    assert (choice.text, choice.finish_reason, list(scripted.requests[-1].tokens)) == (
        "a<|im_end|>O",
        "length",
        [97, 256],
    )
    # The package's type for a chunk has no room for the null finish_reason that OpenAI itself sends.
    with openai.OpenAI(base_url=gateway.url + "/v1", api_key="none") as lenient:
        chunks = lenient.completions.create(model="any", prompt="a", stream=True)
        assert [chunk.choices[0].text for chunk in chunks] == ["O", "K", ""]


def test_a_response_whole_and_streamed(scripted, client):
    request = {"model": "any", "input": "Hello", "instructions": "Be brief."}
    for _ in range(2):
        scripted.say(SCRIPT)
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Hello, wörld 🙂"
    for response in whole, streamed:
        assert (response.output[0].content[0].text, response.output_text) == ("Hm.", "Hello, wörld 🙂")
        assert response.usage.input_tokens == client.responses.input_tokens.count(**request).input_tokens
    assert scripted.prompts[-1].startswith("<|im_start|>system\nBe brief.")
    assert client.responses.create(**request, max_output_tokens=1).incomplete_details.reason == "max_output_tokens"


def test_a_tool_round_trip_in_responses(scripted, client):
    request = {
        "model": "any",
        "tools": [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}],
    }
    scripted.say(WEATHER_CALL)
    with client.responses.stream(input=HELLO, tool_choice="required", **request) as stream:
        [call] = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12 °C"}
    assert client.responses.create(input=[*HELLO, call, result], **request).output_text == "OK"
    assert scripted.prompts[-1].endswith(ROUND_TRIP)


def test_errors(scripted, client):
    for stream in False, True:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 32768") as caught:
            client.chat.completions.create(
                model="any", messages=[{"role": "user", "content": "a" * 40000}], stream=stream
            )
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": [picture]}])
    assert caught.value.param.startswith("messages[0].content[0]")
    with pytest.raises(openai.BadRequestError, match="nothing is stored") as caught:
        client.responses.create(model="any", input="Hello", previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="Hello")
    with Gateway(scripted.endpoint, env={"KMOE_API_KEY": "key"}) as locked, connect(locked) as stranger:
        with pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        assert stranger.with_options(api_key="key").models.list().data


def test_the_daemon_restarts_underneath(start_daemon):
    model = DEMO_MODEL
    daemon = start_daemon(model, *ONE_CORE)
    request = {"model": "any", "messages": HELLO, "temperature": 0}
    with Gateway(daemon.endpoint, "--restart-wait", 0) as gateway, connect(gateway) as client:
        before = client.chat.completions.create(**request, max_tokens=8).choices[0].message.content
        stream = client.chat.completions.create(**request, n=100, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        daemon.process.kill()
        daemon.wait()
        with pytest.raises(openai.APIError, match="daemon"):
            list(stream)
        with pytest.raises(openai.InternalServerError) as caught:
            client.chat.completions.create(**request)
        assert caught.value.status_code == 503

        start_daemon(model, *ONE_CORE, listen=daemon.endpoint)
        assert client.chat.completions.create(**request, max_tokens=8).choices[0].message.content == before != ""
