"""Each member of the openai package's chat and completion requests is honoured, refused by name, or harmless."""

import members
import pytest
from chats import HELLO, WEATHER, WEATHER_CALL, tool
from gateway import CHAT
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatRequest
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionRequest
from scripted import CONTROL, SHOWS_ALL

pytestmark = pytest.mark.sdk

FILL_IN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
SAMPLES = {"logit_bias": [{"65": 1}], "best_of": [1, 3]}
STREAMED = {"stream_options*": {"stream": True}}

# They cannot change a reply.
HARMLESS = [
    "model",  # the daemon has one
    "user",
    "stream_options",  # when it is empty
    "stream_options.include_obfuscation",  # padding against eavesdroppers on TLS
]
HARMLESS_IN_CHAT = [
    *("metadata", "store", "safety_identifier", "service_tier"),  # the provider's records and prices
    *("prompt_cache_*", "*.prompt_cache_breakpoint*"),  # every prefix is cached
    "prediction*",  # a hint for speculative decoding
    "web_search_options*",  # a hosted tool, which is left out
    "response_format<text>.type",  # the default
    "tools<custom>.custom.format<text>.type",  # likewise
    "response_format<json_schema>.json_schema.name",  # a label
    "response_format<json_schema>.json_schema.strict",  # every schema is enforced
]


class ChatWalker(members.Walker):
    def least(self, kind, path):
        """The type lets a json_schema lack its schema."""
        return super().least(kind, path) | ({"schema": WEATHER} if path.endswith(".json_schema") else {})


def script_for(request):
    """A context names a reply that its grammars allow, so that the masks after the first count too."""
    return request.get("metadata", {}).get("says", "one two" + 2 * WEATHER_CALL)


def test_the_members_of_a_chat(scripted, gateway):
    scripted.load(SHOWS_ALL)
    weather, custom = tool("weather", WEATHER), {"type": "custom", "custom": {"name": "patch"}}
    called = {"role": "assistant", "tool_calls": [{"id": "one", "function": {"name": "weather", "arguments": "{}"}}]}
    samples = {
        **SAMPLES,
        "tool_choice*.tools": [[weather], [custom]],
        "tool_choice*.name": ["weather", "patch"],
        "*.arguments": ['{"a": 1}', '{"a": 2}'],
    }
    contexts = {
        **STREAMED,
        "messages<tool>*": {"messages": [*HELLO, called]},
        "messages<function>*": {"messages": [*HELLO, called]},
        "response_format*": {"tools": [], "metadata": {"says": '{"city": "one"}'}},
        "tool_choice*": {"metadata": {"says": 2 * WEATHER_CALL}},
    }
    classes = members.check(
        ChatRequest,
        ChatWalker({"messages": HELLO, "tools": [weather, custom]}, samples, contexts),
        lambda request: members.observe(scripted, gateway, CHAT, request, script_for(request)),
        HARMLESS + HARMLESS_IN_CHAT,
    )
    assert classes["tools<custom>.custom.format<grammar>.grammar.definition"] == classes["seed"] == "honoured"
    assert classes["messages<user>.content<image_url>.image_url.detail"] == classes["verbosity"] == "refused"


def test_the_members_of_a_completion(scripted, gateway):
    scripted.load(control=(*CONTROL, *FILL_IN))
    classes = members.check(
        CompletionRequest,
        members.Walker({"prompt": "Hello"}, SAMPLES, STREAMED),
        lambda request: members.observe(scripted, gateway, "/v1/completions", request, "one two"),
        HARMLESS,
    )
    assert [path for path, found in classes.items() if found == "refused"] == ["best_of"]
