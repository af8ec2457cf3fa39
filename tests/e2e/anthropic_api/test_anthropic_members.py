"""Each member of the anthropic package's requests, the beta ones too, is honoured, refused by name, or harmless."""

import members
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as BetaRequest
from anthropic.types.message_create_params import MessageCreateParamsStreaming as Request
from chats import HELLO, WEATHER, WEATHER_CALL
from scripted import SHOWS_ALL

pytestmark = pytest.mark.sdk

TOOL = {"name": "weather", "input_schema": WEATHER}
USE = {"type": "tool_use", "id": "one", "name": "weather", "input": {}}
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}]}

# Hosted tools are left out, with their settings.
HOSTED = ["*<web_search_20*", "*<web_fetch_20*", "*<code_execution_20*", "tools.*"]  # the last is the hosted search
HOSTED_IN_BETA = [
    "*<advisor_20*",
    "*<mcp_toolset*",
    "*<mcp_tool_reference>.*",
    "*<mcp_tool_listing>.*",
    "*.definition.*",
]
# They cannot change a reply.
HARMLESS = [
    "model",  # the daemon has one
    *("metadata*", "diagnostics*", "inference_geo", "service_tier", "speed"),  # the provider's records and prices
    *("user_profile_id", "workspace_id"),  # the package sends them as headers
    "*cache_control*",  # every prefix is cached
    "*.citations*",  # they only mark up a text
    "thinking<disabled>.type",  # the default
    "tool_choice<tool>.disable_parallel_tool_use",  # a tool that is forced is called once
    "*.eager_input_streaming",  # arguments always stream as they come
    "*.max_characters",  # the client's editor applies it
    # The model cannot see, so only the fact that there was a file reaches it.
    *("*<image>.*", "*.source<base64>.*", "*.source<url>.*", "*.source<file>.*"),
    # Records of how a block came about, and what only its provider can read.
    *("messages<user>*.id", "*.caller*", "*.toolset_name", "*.signature", "*.encrypted_*", "*<redacted_thinking>.*"),
]
HARMLESS_IN_BETA = [
    *("betas", "billing_policy*", "server_timeout_minutes"),
    *("fallback*", "*<fallback>.*", "resumption*"),  # no request is declined or paused
    "*.block_binding*",  # no signature is checked
    *("context_management", "messages<system>.output_config"),  # when they are empty
    "*.server_name",  # of a hosted tool that was called
    "messages*.defer_loading",  # a tool in the history has been loaded
    # A tool that needs sight is refused in the request's own list, and left out where a history brings it.
    *("messages*<computer_*", "messages*<browser_toolset_*"),
]


class MessageWalker(members.OnceWalker):
    def least(self, kind, path):
        """With the content that makes its other members matter."""
        least = super().least(kind, path)
        return least | ({"content": "So far"} if least in ({"type": "compaction"}, {"role": "system"}) else {})

    def request(self, path, given):
        """A question follows each message, so that the message is history, where nothing may be refused."""
        request = super().request(path, given)
        return request | {"messages": [*request["messages"], *HELLO]} if path.startswith("messages") else request


@pytest.mark.parametrize(
    ("kind", "more"), [(Request, []), (BetaRequest, HOSTED_IN_BETA + HARMLESS_IN_BETA)], ids=["plain", "beta"]
)
def test_the_members_of_a_message(scripted, gateway, kind, more):
    scripted.load(SHOWS_ALL)

    def look(request):
        says = (
            '{"city": "one"}'
            if "output_config" in request
            else ""
            if "tool_choice" in request
            else "<think>A plan.</think>one two"
        )
        calls = 2 * WEATHER_CALL if {"tool_choice", "tools"} & request.keys() else ""
        return members.observe(scripted, gateway, "/v1/messages", request, says + calls)

    samples = {"tool_choice*.name": ["weather", "other"], "*.source<base64>.data": ["AAAA", "BBBB"]}
    contexts = {
        "*.tool_use_id": {"messages": [*HELLO, {"role": "assistant", "content": [USE]}]},
        "tool*": {"tools": [TOOL, TOOL | {"name": "other"}]},
        "context_management*": {"messages": [*HELLO, THOUGHT] * 4 + HELLO},
    }
    classes = members.check(
        kind, MessageWalker({"messages": HELLO, "max_tokens": 500}, samples, contexts), look, HOSTED + HARMLESS + more
    )
    assert not [path for path, found in classes.items() if found == "refused" and path.startswith("messages")]
