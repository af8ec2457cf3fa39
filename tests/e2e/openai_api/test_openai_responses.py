"""What coding agents send to OpenAI's Responses API, through the real openai package."""

import base64
import json

import openai
import pytest
from chats import HELLO, WEATHER, WEATHER_CALL, call, in_order

pytestmark = pytest.mark.sdk

PATH = "/v1/responses"
FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
PAINT = FUNCTION | {"name": "paint", "description": "Paints a wall", "defer_loading": True}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client"}
CALL = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,ENCODED"}


def output(content, id="a", type="function_call_output", **more):
    return {"type": type, "call_id": id, "output": content, **more}


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def streamed(**members):
        events = list(client.responses.create(**members, stream=True))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        return events[-1].response

    ask = client.responses.create if request.param == "whole" else streamed
    return lambda **members: ask(**{"model": "any", "input": HELLO} | members)


@pytest.fixture
def prompt(scripted, gateway):
    def ask(*items, **members):
        answer = gateway.ask(PATH, {"input": [*HELLO, *items], "tools": [FUNCTION]} | members)
        assert answer.status == 200, answer.text
        return scripted.prompts[-1]

    return ask


def test_a_custom_tool_round_trip(scripted, create):
    said = call("patch", input='-old\n+"new"')
    scripted.say(said)
    [item] = create(tools=[FUNCTION, PATCH], tool_choice={"type": "custom", "name": "patch"}).output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", '-old\n+"new"')
    assert in_order(scripted.prompts[-1], "Edits files", "start: hunk+")
    create(tools=[FUNCTION, PATCH], input=[*HELLO, item, output("Done", item.call_id, "custom_tool_call_output")])
    assert scripted.prompts[-1].startswith(f"{scripted.prompts[-2]}{said}<|im_end|>\n<|im_start|>tool\nDone")
    scripted.say(call("patch", diff="Misnamed"))
    assert create(tools=[PATCH]).output[0].input == "Misnamed"


def test_a_custom_tools_events(scripted, client):
    scripted.say(call("patch", input="Text"))
    with client.responses.stream(model="any", input=HELLO, tools=[PATCH]) as stream:
        added, delta, done, item = list(stream)[2:-1]
    assert (added.item.input, delta.delta, done.input, item.item.input) == ("", "Text", "Text", "Text")
    assert delta.item_id == done.item_id == added.item.id


def test_a_custom_call_that_was_cut_short_is_never_handed_out(scripted, create):
    scripted.say(call("patch", input="rm -r build/" + "a" * 99))
    response = create(tools=[PATCH], max_output_tokens=60)
    assert (response.status, response.output) == ("incomplete", [])


@pytest.mark.parametrize(
    ("tool", "member", "arguments", "answer"),
    [
        ("local_shell", "action", {"command": ["ls"]}, "Done"),
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "Done", "outcome": {"type": "exit", "exit_code": 0}}]),
        ("apply_patch", "operation", {"type": "create_file", "path": "a", "diff": "+b"}, "Done"),
    ],
)
def test_a_built_in_tool_round_trip(scripted, create, tool, member, arguments, answer):
    scripted.say(call(tool, **arguments))
    [item] = create(tools=[{"type": tool}], tool_choice="required" if tool == "local_shell" else {"type": tool}).output
    assert item.type == f"{tool}_call" and item.to_dict()[member].items() >= arguments.items()
    create(tools=[{"type": tool}], input=[*HELLO, item, output(answer, item.call_id, f"{tool}_call_output")])
    assert scripted.prompts[-1].startswith(scripted.prompts[-2] + call(tool, **arguments))
    assert in_order(scripted.prompts[-1], "<|im_start|>tool\n", "Done")


def test_a_search_finds_tools_in_a_namespace(scripted, create):
    group = {"type": "namespace", "name": "house", "description": "Home repairs", "tools": [PAINT]}
    scripted.say(call("tool_search", query="walls"))
    [search] = create(tools=[SEARCH, group]).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "walls"})
    first = scripted.prompts[-1]
    assert "Paints" not in first
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [group]}
    for tools in [SEARCH, group], [SEARCH]:
        scripted.say(call("house__paint", city="Bern"))
        [item] = create(tools=tools, input=[*HELLO, search, found], tool_choice="required").output
        assert (item.type, item.namespace, item.name) == ("function_call", "house", "paint")
        assert scripted.prompts[-1].startswith(first)
        assert in_order(scripted.prompts[-1], "walls", "Paints a wall", "Home repairs")


def test_tools_that_come_later_leave_the_prefix_alone(prompt):
    start = prompt().removesuffix("<|im_end|>\n<|im_start|>assistant\n")
    more = {"type": "additional_tools", "role": "developer", "tools": [PAINT]}
    update = {"type": "configuration_update", "tools": {"replace": [{"definition": PAINT}]}}
    for item in more, update:
        assert prompt(item).startswith(start) and "Paints a wall" in prompt(item)
    assert "weather is no longer available" in prompt(update)
    assert prompt(input=[more, *HELLO]) == prompt(tools=[FUNCTION, PAINT])


def test_hosted_tools_are_left_out_and_their_history_is_read(prompt, create):
    hosted = [{"type": name} for name in ("web_search", "file_search", "image_generation", "mcp", "tool_search")]
    assert prompt(tools=[FUNCTION, *hosted]) == prompt()
    shown = prompt(
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "fjords"}},
        {"type": "mcp_call", "id": "m", "name": "look", "arguments": "{}", "output": "Deep water"},
        {"type": "image_generation_call", "id": "i", "result": "ENCODED"},
        {"type": "compaction", "encrypted_content": "ENCODED"},
        {"type": "current_time_reminder", "id": "t", "current_time": "Noon"},
    )
    assert in_order(shown, "fjords", "look", "Deep water", "a summary", "Noon") and "ENCODED" not in shown
    with pytest.raises(openai.BadRequestError, match="hosted"):
        create(tools=[FUNCTION, *hosted], tool_choice={"type": "file_search"})


def test_only_allowed_tools_are_called(scripted, create):
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "custom", "name": "patch"}, {"type": "mcp"}],
    }
    scripted.say(call("patch", input="a"))
    assert create(tools=[FUNCTION, PATCH], tool_choice=choice).output[0].name == "patch"
    assert "weather" in scripted.prompts[-1]
    scripted.say(WEATHER_CALL)
    with pytest.raises(openai.APIError, match="the mask forbids"):
        create(tools=[FUNCTION, PATCH], tool_choice=choice)


def test_references_to_tools_have_a_limit(gateway):
    tools = [{"type": "function", "name": f"f{n}"} for n in range(2048)]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp"}] * 5000}
    error = gateway.ask(PATH, {"input": HELLO, "tools": tools, "tool_choice": choice}).json["error"]
    assert error["param"] == "tool_choice.tools[4096]"


def test_only_a_picture_in_the_last_message_is_refused(prompt, create):
    question = {"role": "user", "content": [PICTURE]}
    with pytest.raises(openai.BadRequestError) as caught:
        create(input=[*HELLO, question])
    assert caught.value.param == "input[1].content[0]"
    assert "ENCODED" not in prompt(question, *HELLO) + prompt(CALL, output([PICTURE]))


def test_a_file_of_text_is_read(prompt):
    def file(data):
        return {
            "type": "input_file",
            "filename": "a.txt",
            "file_data": "data:;base64," + base64.b64encode(data).decode(),
        }

    assert in_order(prompt({"role": "user", "content": [file("Grüße".encode())]}), "a.txt", "Grüße")
    assert prompt(CALL, output([file("Grüße".encode("utf-8-sig"))])) == prompt(CALL, output([file("Grüße".encode())]))
    for data in b"%PDF-1.4 Hidden", b"\xff Hidden", b"Hidden\0":
        assert "Hidden" not in prompt(CALL, output([file(data)]))


def test_results_keep_their_calls_and_notes_their_place(prompt):
    note = {"role": "developer", "content": "Hurry."}
    shown = prompt(CALL, CALL | {"call_id": "b"}, output("For b", "b"), output("For a"), note)
    assert in_order(shown, "For a", "For b", "Hurry.") and shown.count("<|im_start|>user") == 1
    well, failed = (output("ok", type="apply_patch_call_output", status=status) for status in ("completed", "failed"))
    assert prompt(CALL, well) != prompt(CALL, failed)


def test_reasoning_comes_back_in_any_of_its_forms(scripted, create, prompt):
    scripted.say("<think>A plän.</think>Yes")
    item = create(include=["reasoning.encrypted_content"]).output[0].to_dict()
    summary = [{"type": "summary_text", "text": "A plän."}]
    for back in (
        item,
        item | {"content": None},
        {"type": "reasoning", "summary": summary, "encrypted_content": "ENCODED"},
    ):
        assert "<think>A plän.</think>" in prompt(back, CALL, output("ok"))


def test_truncation_drops_the_oldest_turns(prompt, create):
    history = [{"role": role, "content": f"{n} " + "a" * 9000} for n in range(3) for role in ("user", "assistant")]
    shown = prompt(input=[*history, *HELLO], truncation="auto", instructions="Be brief.")
    assert in_order(shown, "Be brief.", "2 a", "Hello") and "0 a" not in shown
    with pytest.raises(openai.BadRequestError) as caught:
        create(input=[*history, *HELLO])
    assert caught.value.code == "context_length_exceeded"


def test_codex_is_told_once_to_compact_and_go_on(scripted, gateway):
    def ask(items, kind="turn"):
        metadata = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
        return gateway.ask(PATH, {"input": items, "stream": True, "client_metadata": metadata})

    history = [*HELLO, CALL, output("a" * 40000)]
    answer = ask(history)
    response = answer.events[-1]["response"]
    assert (response["status"], response["end_turn"]) == ("completed", False)
    assert response["usage"]["total_tokens"] == len(scripted.requests[-1].tokens) > scripted.context
    assert answer.headers["X-Reasoning-Included"]
    # It did not compact; it is compacting; there is nothing to compact.
    for answer in ask([*history, *response["output"]]), ask(history, "compaction"), ask("a" * 40000):
        assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
