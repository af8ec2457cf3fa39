"""The real openai and anthropic packages, while the daemon crashes or restarts."""

from signal import SIGKILL, SIGTERM

import anthropic_client
import openai
import openai_client
import pytest
from chats import HELLO
from gateway import Gateway
from restarts import Restarts

pytestmark = pytest.mark.sdk
MORE = {"model": "any", "extra_body": {"temperature": 1, "seed": 1, "ignore_eos": True}}


@pytest.fixture(scope="module")
def restarts(start_module_daemon):
    restarts = Restarts(start_module_daemon).start()
    with Gateway(restarts.endpoint) as restarts.gateway:
        yield restarts


def chat(gateway):
    with openai_client.connect(gateway) as client:
        chunks = client.chat.completions.create(messages=HELLO, max_tokens=20, stream=True, **MORE)
        return [chunk.choices[0].delta.content for chunk in chunks]


def response(gateway):
    with openai_client.connect(gateway) as client:
        *_, last = client.responses.create(input="Hello", max_output_tokens=20, stream=True, **MORE)
        return last.response.output_text, last.response.usage.output_tokens


def message(gateway):
    with (
        anthropic_client.connect(gateway) as client,
        client.messages.stream(messages=HELLO, max_tokens=20, **MORE) as stream,
    ):
        return stream.get_final_text(), stream.get_final_message().usage.output_tokens


@pytest.mark.parametrize("ask", [chat, response, message])
def test_a_stream_is_one_whole_reply(restarts, ask):
    expected = ask(restarts.gateway)
    assert restarts.through(lambda: ask(restarts.gateway), (4, SIGKILL), (8, SIGTERM)) == expected


def test_the_package_does_not_retry_what_has_been_in_two_crashes(restarts):
    def ask():
        with openai_client.connect(restarts.gateway) as client:
            client.with_options(max_retries=5).chat.completions.create(messages=HELLO, max_tokens=20, **MORE)

    with pytest.raises(openai.InternalServerError, match="crashed twice"):
        restarts.through(ask, (4, SIGKILL), (4, SIGKILL))
