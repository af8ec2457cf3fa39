"""What coding agents send to Anthropic's Messages API, through the real anthropic package."""

import anthropic
import pytest
from anthropic_client import REQUEST, TOOLS
from chats import HELLO, WEATHER, WEATHER_CALL, call, in_order
from gateway import Gateway
from harness import DEMO_MODEL, ONE_CORE

pytestmark = pytest.mark.sdk

PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "ENCODED"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "ENCODED"}}
PAINT = {"name": "paint", "description": "Paints a wall", "input_schema": WEATHER, "defer_loading": True}
THINKING = {"type": "adaptive"}


def text(words):
    return {"type": "text", "text": words}


def use(id="a"):
    return {"type": "tool_use", "id": id, "name": "weather", "input": {"city": id}}


def result(content, id="a", **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def loop(*answers, said=None):
    return [*HELLO, {"role": "assistant", "content": said or [use()]}, {"role": "user", "content": list(answers)}]


@pytest.fixture
def prompt(scripted, gateway):
    def ask(**members):
        answer = gateway.ask("/v1/messages", REQUEST | {"tools": TOOLS} | members)
        assert answer.status == 200, answer.text
        return scripted.prompts[-1]

    return ask


@pytest.mark.parametrize("file", [PICTURE, PDF])
def test_a_file_in_the_history_becomes_a_line_of_text(prompt, file):
    without = prompt(messages=loop(result([text("Before"), text("After")])))
    within = prompt(messages=loop(result([text("Before"), file, text("After")])))
    beside = prompt(messages=loop(result("Before"), file))
    earlier = prompt(messages=[{"role": "user", "content": [file]}, *HELLO])
    assert in_order(within, "Before", "After") and len(within) > len(without) + 10
    assert beside.count("<|im_start|>user") == 1
    assert "ENCODED" not in within + beside + earlier


@pytest.mark.parametrize(("file", "words"), [(PICTURE, "Could not process image"), (PDF, "Could not process PDF")])
def test_a_new_file_is_refused_in_words_at_which_claude_code_removes_it(gateway, file, words):
    answer = gateway.ask("/v1/messages", REQUEST | {"messages": [{"role": "user", "content": [file]}]})
    assert (answer.status, answer.json["error"]["param"]) == (400, "messages[0].content[0]")
    assert answer.json["error"]["message"].startswith(words)


def test_documents_and_search_results_are_read(prompt):
    plain = {"type": "text", "media_type": "text/plain", "data": "Plain words"}
    blocks = [
        {"type": "document", "source": plain, "title": "A title", "context": "From 1813"},
        {"type": "document", "source": {"type": "content", "content": [text("In blocks")]}},
        {"type": "search_result", "title": "Found", "source": "a.example", "content": [text("A passage")]},
    ]
    for messages in [{"role": "user", "content": blocks}], loop(result(blocks)):
        wanted = "A title", "From 1813", "Plain words", "In blocks", "Found", "a.example", "A passage"
        assert in_order(prompt(messages=messages), *wanted)


def test_an_unknown_block_is_refused_only_while_the_user_can_mend_it(prompt, create):
    block = {"type": "hologram", "caption": "A cube", "data": "ENCODED"}
    for messages in loop(result([block])), [{"role": "user", "content": [block]}, *loop(result("ok"))]:
        shown = prompt(messages=messages)
        assert "A cube" in shown and "ENCODED" not in shown
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\] has the type"):
        create(messages=[{"role": "user", "content": [block]}])


def test_hosted_tools_are_left_out_and_their_history_is_read(prompt, create):
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert prompt(tools=[*TOOLS, search]) == prompt()
    page = {"type": "web_search_result", "title": "A page", "url": "a.example", "encrypted_content": "ENCODED"}
    said = [
        {"type": "redacted_thinking", "data": "ENCODED"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "fjords"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        text("They are deep."),
    ]
    shown = prompt(messages=loop(text("Thanks"), said=said))
    assert in_order(shown, "fjords", "<|im_start|>tool\n", "A page", "They are deep.") and "ENCODED" not in shown
    with pytest.raises(anthropic.BadRequestError, match="web_search"):
        create(tools=[*TOOLS, search], tool_choice={"type": "tool", "name": "web_search"})


def test_the_clients_built_in_tools_get_schemas(scripted, create):
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "strict": True}
    scripted.say(call(editor["name"], command="view", path="a", view_range=[1, 2]))
    [block] = create(tools=[editor, {"type": "bash_20250124", "name": "bash"}]).content
    assert (block.name, block.input) == (editor["name"], {"command": "view", "path": "a", "view_range": [1, 2]})
    assert in_order(scripted.prompts[-1], "old_str", "restart")


def test_a_deferred_tool_is_described_where_it_is_found(scripted, prompt, create):
    before = prompt()
    assert prompt(tools=[*TOOLS, PAINT]) == before
    found = [{"type": "tool_reference", "tool_name": name} for name in ("paint", "gone")]
    scripted.say(call("paint", city="Bern"))
    [block] = create(tools=[*TOOLS, PAINT], messages=loop(result(found), text("Tool loaded."))).content
    assert (block.name, block.input) == ("paint", {"city": "Bern"})
    after = scripted.prompts[-1]
    assert after.startswith(before.removesuffix("<think></think>")) and after.count("<|im_start|>user") == 1
    assert in_order(after, "<|im_start|>tool\n", "Paints a wall", "gone is not available")
    # A hosted search cannot run, so nothing is kept back for it.
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert in_order(prompt(tools=[*TOOLS, PAINT, search]), "Paints a wall", "Hello")


def test_tools_come_and_go_in_system_messages(scripted, prompt, create):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": PAINT}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    request = {"tools": TOOLS, "messages": [*HELLO, {"role": "system", "content": changes}]}
    assert in_order(prompt(**request), "Hello", "Paints a wall", "weather is no longer available")
    scripted.say(call("paint", city="Bern"))
    assert create(**request, tool_choice={"type": "any"}).content[0].name == "paint"
    scripted.say(WEATHER_CALL)
    with pytest.raises(anthropic.APIStatusError, match="the mask forbids"):
        create(**request, tool_choice={"type": "any"})


def test_notes_after_a_result_are_not_the_users(prompt):
    reminder = "<system-reminder>Hurry.</system-reminder>"
    as_note = prompt(messages=[*loop(result("ok")), {"role": "system", "content": reminder}])
    assert prompt(messages=loop(result("ok"), text(reminder))) == as_note
    assert "Hurry." in as_note and as_note.count("<|im_start|>user") == 1
    assert "<|im_start|>user\nStop." in prompt(messages=loop(result("ok"), text("Stop.")))


def test_results_keep_their_calls_and_their_status(prompt):
    assert in_order(
        prompt(messages=loop(result("For b", "b"), result("For a"), said=[use(), use("b")])), "For a", "For b"
    )
    well, failed = (prompt(messages=loop(result("ok", status=status))) for status in ("completed", "failed"))
    assert well != failed == prompt(messages=loop(result("ok", is_error=True)))


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_comes_back(scripted, create, display):
    request = {"tools": TOOLS, "thinking": THINKING | {"display": display}}
    scripted.say(f"<think>A plän.</think>{WEATHER_CALL}")
    thinking, used = create(**request).content
    assert thinking.thinking == ("" if display == "omitted" else "A plän.")
    create(**request, messages=loop(result("ok", used.id), said=[thinking, used]))
    assert scripted.prompts[-1].startswith(f"{scripted.prompts[-2]}<think>A plän.</think>{WEATHER_CALL}")


def test_old_thinking_is_cleared_as_asked(prompt):
    turns = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": f"Plan {n}"}, text("Yes")]} for n in "abc"
    ]
    messages = [*HELLO, turns[0], *HELLO, turns[1], *HELLO, turns[2], *HELLO]
    for keep, kept in ("all", "abc"), ({"type": "thinking_turns", "value": 2}, "bc"):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}]
        shown = prompt(messages=messages, thinking=THINKING, context_management={"edits": edits})
        assert "".join(n for n in "abc" if f"Plan {n}" in shown) == kept


def test_a_summary_replaces_what_came_before(prompt):
    shown = prompt(system="Be brief.", messages=loop(text("Go on"), said=[{"type": "compaction", "content": "So far"}]))
    assert in_order(shown, "Be brief.", "So far", "Go on") and "Hello" not in shown


def test_no_tokens_only_fill_the_cache(scripted, create):
    message = create(max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert message.usage.input_tokens == len(scripted.requests[-1].tokens)


def test_an_overflow_has_the_words_that_claude_code_reads(scripted, create):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(messages=[{"role": "user", "content": "a" * 40000}])
    start = f"prompt is too long: {len(scripted.requests[-1].tokens)} tokens > 32768 maximum"
    assert caught.value.body["error"]["message"].startswith(start)


def test_a_reply_that_fills_the_context_says_so(start_daemon):
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE, "--ctx", 64)
    with Gateway(daemon.endpoint) as gateway:
        for limit, reason in (2, "max_tokens"), (200, "model_context_window_exceeded"):
            answer = gateway.ask("/v1/messages", REQUEST | {"max_tokens": limit, "ignore_eos": True})
            assert answer.json["stop_reason"] == reason
