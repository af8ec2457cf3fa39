"""Each member of the openai package's request for a response is honoured, refused by name, or harmless."""

import json
import re

import members
import pytest
from chats import HELLO, WEATHER, WEATHER_CALL
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Request
from scripted import SHOWS_ALL

pytestmark = pytest.mark.sdk

FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER}
GROUP = {"type": "namespace", "name": "one", "tools": [FUNCTION, {"type": "custom", "name": "patch"}]}
TOOLS = [FUNCTION, {"type": "custom", "name": "patch"}, GROUP, {"type": "shell"}, {"type": "apply_patch"}]
CALL = {"type": "function_call", "call_id": "one", "name": "weather", "arguments": "{}"}
THOUGHT = [{"type": "reasoning", "summary": [{"text": "Hm."}]}, {"role": "assistant", "content": "Yes"}]

# Hosted tools are left out, with their settings.
HOSTED = [
    *(f"*<{name}>.*" for name in ("file_search", "mcp", "code_interpreter", "image_generation", "clock")),
    *("*<programmatic_tool_calling>.*", "*<container_auto>.*", "*<container_reference>.*", "max_tool_calls"),
    *("*tools.type", "*.external_web_access", "*.filters*", "*.image_settings*"),  # web_search
    *("*.search_content_types", "*.search_context_size", "*.user_location*"),
]
# A tool that needs sight is refused in the request's own list, and left out where a history brings it.
UNSEEN = ["input*.tools*<computer*>.*"]
# They cannot change a reply.
HARMLESS = [
    "model",  # the daemon has one
    *("metadata", "store", "user", "safety_identifier", "service_tier"),  # the provider's records and prices
    *("access_programs*", "storage_routing*", "background_options", "background_options.completion_window"),
    *("prompt_cache_*", "*.prompt_cache_breakpoint*"),  # every prefix is cached
    "stream_options*",  # padding against eavesdroppers on TLS
    *("reasoning.summary", "reasoning.generate_summary"),  # the reasoning itself is returned
    *("text", "*reasoning", "*.experimental", "input<configuration_update>.t[ey]??"),  # when they are empty
    *("*.format<text>.type", "*.environment<local>.type", "input<user>.type"),  # the defaults
    *("*.format<json_schema>.name", "*.format<json_schema>.strict"),  # a label; every schema is enforced
    "*.async",  # a result may come at any later time
    "input*.defer_loading",  # a tool in the history has been loaded
    # The model cannot see or hear, so only the fact that there was a file reaches it.
    *("image*", "*<input_image>.*", "*<input_file>.*", "*<input_audio>.*", "*<input_video_reference>.*"),
    *("*<computer_screenshot>.*", "input<image_generation_call>.result"),
    # Records of how an item came about, and what only its provider can read.
    *("input*.id", "input*.status", "input*.phase", "input*.caller*", "input*.execution", "input*.fingerprint"),
    *("input*.annotations*", "input*.logprobs*", "input*.encrypted_content", "input<*_output>.name*"),
    *("input<shell_call>.environment*", "input<shell_call_output>.max_output_length", "*.acknowledged_safety_checks*"),
]


class ResponseWalker(members.OnceWalker):
    def least(self, kind, path):
        """With what makes its other members matter."""
        least = super().least(kind, path)
        if least.get("type") in ("function_call_output", "tool_search_call", "tool_search_output"):
            return least | {"call_id": "one"}
        return least | ({"execution": "client"} if least.get("type") == "tool_search" else {})

    def request(self, path, given):
        """A question follows each item, so that the item is history."""
        request = super().request(path, given)
        return request | {"input": [*request["input"], *HELLO]} if path.startswith("input<") else request


def test_the_members_of_a_response(scripted, gateway):
    scripted.load(SHOWS_ALL)

    def look(request):
        says = (
            ""
            if "tool_choice" in request
            else '{"city": "one"}'
            if '"json_' in json.dumps(request)
            else "<think>Hm.</think>a"
        )
        calls = 2 * WEATHER_CALL if {"tool_choice", "parallel_tool_calls"} & request.keys() else ""
        refusal, seen = members.observe(scripted, gateway, "/v1/responses", request, says + calls)
        # A response repeats its request's settings, which proves nothing.
        answer = json.loads(seen[1]) if seen else None
        return refusal, seen and (seen[0], answer.get("output", answer) if isinstance(answer, dict) else "a stream")

    samples = {
        "tool_choice*.tools": [TOOLS[:1], TOOLS[1:2]],
        "tool_choice*.name": ["weather", "patch"],
        "*<namespace>.name": ["one", "two"],
        "input*.tools.re*<function>.name": ["weather", "two"],
        "input*.tools.*.reference<function>.name": ["weather", "two"],
        "input*.tools.re*<custom>.name": ["patch", "two"],
        "input*.tools.*.reference<custom>.name": ["patch", "two"],
        "*.format<json_schema>.schema": [WEATHER, {"type": "array"}],
        "*.reference.type": ["web_search", "shell"],
        "input<reasoning>.summary<summary_text>.text": ["three", "four"],
        "*<refusal>.refusal": ["three", "four"],
    }
    contexts = {
        "*_output>.call_id": {"input": [*HELLO, CALL]},
        "tool_choice*": {"tools": TOOLS},
        "parallel_tool_calls": {"tools": TOOLS},
        "input<configuration_update>.tools*": {"tools": TOOLS},
        "tools*.defer_loading": {"tools": [{"type": "tool_search", "execution": "client"}]},
        "reasoning.context": {"input": [*HELLO, *THOUGHT] * 2 + HELLO},
        "truncation": {"input": [{"role": "user", "content": "a" * 40000}, *THOUGHT, *HELLO]},
    }
    walker = ResponseWalker({"input": HELLO}, samples, contexts)
    classes = members.check(Request, walker, look, HOSTED + UNSEEN + HARMLESS)
    refused = {re.match(r"\w*(<\w+>)?", path)[0] for path, found in classes.items() if found == "refused"}
    of_history = {name for name in refused if name.startswith("input")}
    assert of_history == {"input<item_reference>", "input<compaction_trigger>", "input<configuration_update>"}
