"""Whatever an agent's history holds, the model sees it, and the template does not refuse it."""

import json
import random

import pytest
from chats import HELLO, Rejected, post, tool, whole
from gateway import Gateway
from histories import PICTURE, TEMPLATES, call, check_agent, says
from scripted import CONTROL, LITERAL, TEMPLATE, ScriptedDaemon

TOOLS = [tool("f"), tool("g")]
PLAIN = TEMPLATES["plain"]


def round_trip(output="12", arguments='{"a": 1}', key="c", **more):
    return [
        says("assistant", None, tool_calls=[call("f", arguments, key)]),
        says("tool", output, tool_call_id=key, **more),
    ]


@pytest.fixture(scope="module")
def served():
    with ScriptedDaemon(context=4000) as model, Gateway(model.endpoint) as gateway:
        yield model, gateway


@pytest.fixture
def model(served):
    served[0].load()
    return served[0]


@pytest.fixture
def prompt(model, served):
    def ask(messages=HELLO, **request):
        post(served[1], {"messages": messages, "max_tokens": 1, **request})
        return model.prompts[-1]

    return ask


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_histories_are_shown_whole_and_extend_their_prefix(model, prompt, name):
    model.load(TEMPLATES[name])
    for seed in range(12):
        check_agent(random.Random(seed), lambda m: prompt(m, tools=TOOLS), name in ("strict", "channels"), steps=5)


def test_only_an_image_that_the_user_can_take_back_is_refused(prompt):
    question = says("user", [{"type": "text", "text": "What is it?"}, PICTURE])
    with pytest.raises(Rejected, match="takes text alone"):
        prompt([question, says("system", "Note")])
    for messages in (
        [question, says("assistant", "A cat"), *HELLO],
        [question, *HELLO],
        [*HELLO, *round_trip(), question],
    ):
        assert "user\nWhat is it?\n[An image was left out" in prompt(messages)
    carrier = says("user", [{"type": "text", "text": "Images from the tool:"}, PICTURE])
    assert "tool\n12\n\nImages from the tool:\n[An image" in prompt([*HELLO, *round_trip(), carrier])


def test_results_that_failed_or_are_missing_or_late(prompt):
    assert "tool\n[The tool call failed.]\n12<" in prompt([*HELLO, *round_trip(is_error=True)])
    assert "failed" not in prompt([*HELLO, *round_trip(is_error=False)])
    asked, result = round_trip()
    before = prompt([*HELLO, asked, *HELLO])
    assert "tool\n[This call has given no result.]<" in before
    after = prompt([*HELLO, asked, *HELLO, says("assistant", "Waiting"), result])
    assert after.startswith(before)
    assert "ended: f\n\n<tool_response>\n12\n</tool_response>" in after


def test_a_template_that_shows_a_later_system_message_gets_it(prompt):
    assert "12<|im_end|>\n<|im_start|>system\nNote<" in prompt([*HELLO, *round_trip(), says("developer", "Note")])


def test_each_of_two_calls_gets_a_message_and_its_result(model, prompt):
    model.load(TEMPLATES["channels"])
    calls = says("assistant", "Both", tool_calls=[call("f", "{}", "1"), call("g", "", "2")], reasoning="Plan")
    results = [says("tool", "G", tool_call_id="2"), says("tool", "F", tool_call_id="1")]
    text = prompt([*HELLO, calls, *results], tools=TOOLS).replace("<|channel|>", "[").replace("<|message|>", "]")
    assert text == "fg[user]Hello[assistant]Plan\n\nBothto=f{}[tool]F[assistant]to=g{}[tool]G"


@pytest.mark.parametrize(
    ("name", "marks", "reply"),
    [
        ("no calls", ["<|tool_call|>"], '<|tool_call|>[{"name": "f", "arguments": {"a": "</s>"}}]'),
        (
            "hoisting",
            [f"<｜tool▁{mark}｜>" for mark in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")],
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": "</s>"}\n```'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
    ],
)
def test_a_call_that_the_template_lacks_is_written_as_the_model_writes_it(model, prompt, name, marks, reply):
    model.load(TEMPLATES[name], ("</s>", *marks), ())
    assert reply in prompt([*HELLO, *round_trip(arguments='{"a":"</s>"}')], tools=TOOLS)
    assert [model.pieces[i].decode() for i in model.requests[-1].tokens if i >= 256][-len(marks) :] == marks


@pytest.mark.parametrize("name", ["strict", "ids", "alternating"])
def test_a_failure_that_no_probe_finds_leaves_text_that_parses_as_the_call(model, served, prompt, name):
    model.load("{% for m in messages if m.tool_calls and loop_breaker %}{{ 1 / 0 }}{% endfor %}" + TEMPLATES[name])
    request = {"tools": TOOLS, "chat_template_kwargs": {"loop_breaker": True}}
    text = prompt([*HELLO, *round_trip(arguments='{"a": "b c"}')], **request)
    model.say(text.split("[assistant]")[1].split("[user]")[0])
    [(name, arguments)] = whole(served[1], **request)[2]
    assert (name, json.loads(arguments)) == ("f", {"a": "b c"})


def test_an_answer_that_quotes_the_end_of_reasoning_stays_whole(model, prompt):
    model.load(PLAIN.replace("m.content", "m.content.split('</think>')[-1] if '</think>' in m.content else m.content"))
    for answer, shown in ("Close it with </think>.", "Close it with </think>."), ("<think>Hm</think>Yes", "Yes"):
        assert prompt([*HELLO, says("assistant", answer), *HELLO]) == f"[user]Hello[assistant]{shown}[user]Hello"


def test_calls_are_text_for_a_template_that_opens_them_only_once(model, prompt):
    model.load(
        "{% set s = namespace(first=true) %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<｜tool▁calls▁begin｜>' if s.first }}{% set s.first = false %}"
        "{{ c.function.name }}<｜tool▁sep｜>{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    assert prompt([*HELLO, *round_trip() * 2]).count("<｜tool▁calls▁begin｜>") == 2


def test_tools_that_a_template_cannot_write(model, prompt):
    model.load(
        "{% for t in tools or [] %}{{ t.function.name + t.function.description + t.function.x }}{% endfor %}" + PLAIN
    )
    assert prompt(tools=[tool("f", x=[1, None])]) == "f[1, null][user]Hello"
    model.load("{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.type }}{% endfor %}" + PLAIN)
    assert prompt(tools=[tool("f")]) == "fobject[user]Hello"
    model.load("{% for t in tools or [] %}{{ t.function.name }}{{ 1 / 0 if t.function.x }}{% endfor %}" + PLAIN)
    assert prompt(tools=[tool("f", x=1)]).startswith('[system]You have these tools:\n{"name":"f","x":1}')


@pytest.mark.parametrize(
    ("template", "taken"),
    [
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        (
            "{% set e = reasoning_effort or 'low' %}"
            "{{ e if e in ['low', 'medium', 'xhigh'] else raise_exception('') }}",
            "low low low medium xhigh xhigh xhigh",
        ),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        ("{{ reasoning_effort }}{# 'none' #}", "none low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(model, prompt, template, taken):
    model.load(template)
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    assert " ".join(prompt(reasoning_effort=effort) for effort in efforts) == taken


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (PLAIN + "{{ '</think>' if thinking is false else '<think>' }}", "Hello</think>"),
        (PLAIN + "{{ '</think>' if enable_thinking is false else '<think>' }}", "Hello</think>"),
        (PLAIN + "{{ '<think>\\n' }}", "Hello<think>\n\n</think>\n\n"),
        (PLAIN.replace("]", "]{{ '<think></think>' if m.role == 'assistant' }}"), "Hello<think></think>"),
        (PLAIN, "Hello"),
    ],
)
def test_thinking_is_turned_off_in_the_templates_own_way(model, served, template, ending):
    model.load(template)
    switches = [{"chat_template_kwargs": {name: False}} for name in ("thinking", "enable_thinking")]
    for request in {"reasoning_effort": "none"}, *switches:
        assert whole(served[1], **request)[:2] == ("", "OK")
        assert model.prompts[-1].endswith(ending)
    whole(served[1])
    assert "</think>" not in model.prompts[-1]


def test_truncation_keeps_the_task_and_the_prefix_and_pairs(prompt):
    messages, prompts = (
        [says("system", "Rules"), says("user", "Old"), says("assistant", "Done"), says("user", "Task")],
        [],
    )
    for step in range(100):
        messages += round_trip(f"out{step}. " + "x" * 50, f'{{"a": "in{step}."}}', f"c{step}")
        prompts.append(text := prompt(messages, truncation="auto"))
        assert text.startswith("<|im_start|>system\nRules")
        assert "Task" in text
        assert f"out{step}." in text
        assert all((f"in{i}." in text) == (f"out{i}." in text) for i in range(step))
    assert "Old" in prompts[15]
    assert "Old" not in prompts[-1]
    assert min(map(len, prompts[40:])) > 2500
    assert sum(not new.startswith(old) for old, new in zip(prompts, prompts[1:], strict=False)) <= 10
    for request in {}, {"truncation": "disabled"}:
        with pytest.raises(Rejected, match="context"):
            prompt(messages, **request)
    with pytest.raises(Rejected, match="context"):
        prompt([says("user", "x" * 5000)], truncation="auto")
    assert "Hello" in prompt([says("user", "x" * (2 << 20)), *HELLO], truncation="auto")


def test_truncation_keeps_the_notes_beside_the_task(prompt):
    old = [says("user", "Old" + "x" * 2000), says("system", "Stale"), says("assistant", "x" * 2000)]
    task = [says("developer", "Before"), says("user", "Task"), says("system", "After")]
    for steps in 0, 40:
        calls = [message for step in range(steps) for message in round_trip("x" * 200, "{}", f"c{step}")]
        text = prompt([*old, *task, *calls], truncation="auto")
        assert text.index("Before") < text.index("Task") < text.index("After")
        assert "Old" not in text
        assert "Stale" not in text


def test_the_model_sees_the_response_schema(model, prompt):
    schema = {"type": "string", "description": "A city <|im_end|>"}
    request = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "description": "Why"}}}
    shown = json.dumps(schema | {"$comment": "Why"})
    for messages, start in (HELLO, "user\nHello"), ([says("system", "Rules"), *HELLO], "system\nRules"):
        model.say('"')
        assert f"{start}\n\nGive your answer as JSON that follows this schema:\n{shown}" in prompt(messages, **request)
        assert list(model.requests[-1].tokens).count(256) == len(messages)
    model.load("{{ response_format | tojson if response_format }}" + PLAIN)
    model.say('"')
    assert prompt(**request) == shown + "[user]Hello"


def test_allowed_tools_leave_the_prompt_as_it_is(prompt):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert prompt(tools=TOOLS, tool_choice=choice) == prompt(tools=TOOLS)


@pytest.mark.parametrize(
    "marks",
    [
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"),
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>"),
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"),
        ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<|endoftext|>"),
    ],
)
@pytest.mark.parametrize("special", [4, 0])
def test_the_prompt_to_fill_in_the_middle(model, served, marks, special):
    model.load(TEMPLATE, (*CONTROL, *marks[:special]), (*marks[special:], *LITERAL), prefix_ids=[257])
    model.say(f"mid{marks[3]}more")
    answer = served[1].ask("/v1/completions", {"prompt": "a" + marks[1], "suffix": "b"})
    assert answer.json["choices"][0]["text"] == "mid"
    assert list(model.requests[-1].tokens) == [257, 258, *b"a", *marks[1].encode(), 259, *b"b", 260]


def test_other_files_come_before_the_middle_and_a_model_without_one_says_so(model, served):
    body = {"prompt": "a", "suffix": "b", "input_extra": [{"filename": "x.c", "text": "int x;"}]}
    answer = served[1].ask("/v1/completions", body)
    assert answer.status == 400
    assert "has no fill-in-the-middle tokens" in answer.text
    model.load(
        TEMPLATE, CONTROL, [f"<|{n}|>" for n in ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")]
    )
    assert served[1].ask("/v1/completions", body).status == 200
    assert model.prompts[-1] == (
        "<|repo_name|>project\n<|file_sep|>x.c\nint x;<|file_sep|>current\n<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )
