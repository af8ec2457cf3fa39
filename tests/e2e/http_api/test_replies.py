"""Replies through the gateway: their parts, their ends, their sampling and their constraints."""

import json
import os
import random
import shutil

import jsonschema
import pytest
from chats import HELLO, Rejected, post, streamed, tool, whole
from gateway import Gateway
from harness import DEMO_MODEL, ONE_CORE
from nested_calls import NS, minimax_calls
from schemas import random_schema
from scripted import TEMPLATE

ROUNDS = int(os.environ.get("KMOE_ROUNDS", "12"))
PARAMETERS = {
    "type": "object",
    "properties": {"s": {"type": "string"}, "n": {"type": "integer"}},
    "required": ["s", "n"],
}
TOOLS = [tool("f", PARAMETERS), tool("g")]
ARGUMENTS = '{"s": "é🙂", "n": 2}'
CALLS = [("f", ARGUMENTS), ("g", "{}")]
OBJECTS = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
TWO_CALLS = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in OBJECTS)
DEEPSEEK = [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")]
KIMI = [
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
]
CHANNELS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
DSML = (
    '<think>Hm</think>\n\n<|{0}>\n<|invoke name="f">\n<|parameter name="s" string="true">é🙂</|parameter>\n'
    '<|parameter name="n" string="false">2</|parameter>\n</|invoke>\n<|invoke name="g">\n</|invoke>\n</|{0}>'
).replace("|", "｜DSML｜")

# What marks a family's template, its control tokens, and its calls after its reasoning.
DIALECTS = {
    "qwen": ("", [], "<think>\nHm\n</think>\n\n" + TWO_CALLS),
    "qwen3-coder": (
        "<tool_call><parameter=",
        [],
        "<think>Hm</think><tool_call>\n<function=f>\n<parameter=s>\né🙂\n</parameter>\n<parameter=n>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    "glm": (
        "<tool_call><arg_key>",
        [],
        "\n<think>Hm</think>\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>é🙂</arg_value>\n<arg_key>n</arg_key>"
        "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>g</tool_call>",
    ),
    "minimax": (
        "<minimax:tool_call>",
        [],
        '<think>Hm</think>\n<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">é🙂</parameter>\n'
        '<parameter name="n">2</parameter>\n</invoke>\n<invoke name="g">\n</invoke>\n</minimax:tool_call>',
    ),
    "kimi": (
        KIMI[2],
        KIMI,
        "<think>Hm</think>{0}{1}functions.f:0{2}{a}{3}{1}functions.g:1{2}{{}}{3}{4}".format(*KIMI, a=ARGUMENTS),
    ),
    "deepseek-v3": (
        DEEPSEEK[2] + "```json",
        DEEPSEEK,
        "<think>Hm</think>{0}{1}function{2}f\n```json\n{a}\n```{3}\n{1}function{2}g\n```json\n{{}}\n```{3}{4}".format(
            *DEEPSEEK, a=ARGUMENTS
        ),
    ),
    "deepseek-v3.1": (
        DEEPSEEK[2],
        DEEPSEEK,
        "<think>Hm</think>{0}{1}f{2}{a}{3}{1}g{2}{{}}{3}{4}".format(*DEEPSEEK, a=ARGUMENTS),
    ),
    "deepseek-v3.2": ("｜DSML｜function_calls", [], DSML.format("function_calls")),
    "deepseek-v4": ("｜DSML｜", ["｜DSML｜"], DSML.format("tool_calls")),
    "deepseek-v4.1": ("｜DSML｜ calls>", ["｜DSML｜"], DSML.format("calls").replace("｜DSML｜", "｜DSML｜ ")),
    "minimax-m3": (
        NS + "<mm:think>",
        [NS],
        "<mm:think>Hm</mm:think>" + minimax_calls(("f", json.loads(ARGUMENTS)), ("g", {})),
    ),
    "granite": (
        "<|tool_call|><|start_of_role|>",
        ["<|tool_call|>"],
        f"<think>Hm</think><|tool_call|>[{', '.join(OBJECTS)}]",
    ),
    "mistral": (
        "[TOOL_CALLS][THINK]",
        ["[TOOL_CALLS]", "[THINK]", "[/THINK]"],
        f"[THINK]Hm[/THINK][TOOL_CALLS][{', '.join(OBJECTS)}]",
    ),
    "mistral-args": (
        "[TOOL_CALLS][ARGS][THINK]",
        ["[TOOL_CALLS]", "[ARGS]"],
        f"[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
    ),
    "llama-3": (
        "<|start_header_id|>ipython",
        ["<|python_tag|>"],
        f'<think>Hm</think>{{"name": "f", "parameters": {ARGUMENTS}}}',
    ),
    "gpt-oss": (
        "".join(CHANNELS),
        CHANNELS,
        "{1}analysis{3}Hm{4}{0}assistant{1}commentary to=functions.f {2}json{3}{a}".format(*CHANNELS, a=ARGUMENTS),
    ),
}


@pytest.fixture
def daemon(scripted):
    return scripted


@pytest.fixture
def reply(daemon, gateway):
    """The reply to a script, which must be the same whole and streamed."""

    def both(script, **request):
        daemon.say(script)
        result = whole(gateway, **request)
        daemon.say(script)
        assert streamed(gateway, **request) == result
        return result

    return both


def speak(daemon, dialect):
    sign, control, script = DIALECTS[dialect]
    daemon.load("{{ tools }}{# <think>" + sign + " #}", ("<eos>", *control))
    return script


@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_take_drafts_under_the_same_masks(daemon, gateway, dialect):
    def ask(guided_drafts=0, proposed=0):
        script = speak(daemon, dialect)
        daemon.guided_drafts, daemon.proposed = guided_drafts, proposed
        daemon.say(script)
        result = whole(gateway, tools=TOOLS, tool_choice="required"), daemon.masks
        return result, daemon.passes / len(daemon.masks)

    (plain, _), (guessed, by_grammar), (proposed, by_both) = ask(), ask(12), ask(12, proposed=3)
    assert plain == guessed == proposed and plain[0][2]
    assert 0 < by_both < 0.25 and by_both < by_grammar < 0.65


def test_two_calls_and_a_wide_character_cut_at_every_byte(daemon, reply):
    daemon.load(literal=())
    script = "<think>é</think>🙂 " + TWO_CALLS
    assert reply(script, tools=TOOLS) == ("é", "🙂", CALLS, "tool_calls")
    for limit in range(1, len(script.encode()) + 1):
        *parts, finish = reply(script, tools=TOOLS, max_tokens=limit)
        assert finish == "length" and "\ufffd" not in str(parts)
        assert all(
            name == full[0] and full[1].startswith(text) for (name, text), full in zip(parts[2], CALLS, strict=False)
        )


def test_bytes_that_are_not_utf8_are_replaced(reply):
    assert reply([0x61, 0xFF, 0xF0, 0x9F, 0x62, 0xC3])[1] == "a\ufffd\ufffdb\ufffd"


def test_a_template_that_opens_the_reasoning(daemon, reply):
    daemon.load(TEMPLATE + "<think>\n{{ '' }}")
    assert reply("Hm.\n</think>\n\nHi") == ("Hm.", "Hi", [], "stop")
    daemon.load("{{ messages[0].content }}")
    assert reply("Hi</think>", messages=[{"role": "user", "content": "<think>"}])[:2] == ("", "Hi</think>")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_familys_calls_are_read_and_can_be_required(daemon, gateway, reply, dialect):
    script, calls = speak(daemon, dialect), CALLS[: 1 if dialect in ("llama-3", "gpt-oss") else 2]
    strict = [tool("f", PARAMETERS, strict=True), tool("g")]
    for request in {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}:
        assert reply(script, **request) == ("Hm", "", calls, "tool_calls")
    for request in (
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": tool("g")},
        {"tools": strict},
    ):
        daemon.say(script.replace("2", "x"))
        with pytest.raises(Rejected, match="the mask forbids"):
            whole(gateway, **request)


@pytest.mark.parametrize("mistake", [('"true">é', '"false">é'), ('"false">2', '"true">2')])
def test_a_tag_that_tells_the_type_must_tell_the_schemas(daemon, gateway, mistake):
    daemon.say(speak(daemon, "deepseek-v4").replace(*mistake))
    with pytest.raises(Rejected, match="the mask forbids"):
        whole(gateway, tools=TOOLS, tool_choice="required")


def test_a_spelled_name_is_no_control_token(daemon, reply):
    script = speak(daemon, "kimi")
    assert reply(list(script.encode()), tools=TOOLS)[1:3] == (script.removeprefix("<think>Hm</think>"), [])


def test_one_call_if_they_may_not_be_parallel(reply):
    assert reply(TWO_CALLS, tools=TOOLS, parallel_tool_calls=False)[2:] == (CALLS[:1], "tool_calls")


def test_json_follows_reasoning_or_gives_way_to_calls(daemon, gateway, reply):
    request = {"response_format": {"type": "json_object"}}
    assert reply('<think>Hm</think>\n{"a": "<tool_call>"}', tools=TOOLS, **request) == (
        "Hm",
        '{"a": "<tool_call>"}',
        [],
        "stop",
    )
    assert reply(TWO_CALLS, tools=TOOLS, **request)[2] == CALLS
    for script in "Hi", "[]", "{", "<think>Hm":
        daemon.say(script)
        with pytest.raises(Rejected, match="the mask forbids"):
            whole(gateway, **request)
    speak(daemon, "gpt-oss")
    assert reply("{1}analysis{3}Hm{4}{0}assistant{1}final {2}json{3}{{}}".format(*CHANNELS), **request)[:2] == (
        "Hm",
        "{}",
    )


@pytest.mark.parametrize(
    ("stop", "content"),
    [("🙂 t", "one "), (["three", "wo t"], "one 🙂 t"), (["e!", ""], "one 🙂 two three"), ("Hm", "one 🙂 two three")],
)
def test_stop_strings_span_tokens_and_spare_the_reasoning(reply, stop, content):
    assert reply("<think>Hm</think>one 🙂 two three", stop=stop) == ("Hm", content, [], "stop")


def test_log_probabilities_have_each_tokens_bytes(daemon, gateway):
    daemon.say("é")
    [choice] = json.loads(post(gateway, {"logprobs": True, "top_logprobs": 2}))["choices"]
    first, second = choice["logprobs"]["content"]
    assert (first["bytes"] + second["bytes"], first["token"], first["logprob"]) == (list("é".encode()), "\ufffd", -0.25)
    assert [top["bytes"] for top in first["top_logprobs"]] == [[0xC3], [0xC4]]


def test_sampling_comes_from_the_model_unless_it_is_given(daemon, gateway):
    def sent(**request):
        whole(gateway, **request)
        sampling = daemon.requests[-1].sampling
        return sampling.temperature, sampling.top_k, sampling.top_p

    assert sent() == pytest.approx((0.7, 0, 0.95))
    daemon.sampling = {"temperature": 0.5, "top_k": 20}
    daemon.load()
    assert sent(temperature=None) == (0.5, 20, 1)
    assert sent(temperature=0, top_k=-1, top_p=0.25) == (0, 0, 0.25)


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ("temperature", -1),
        ("top_p", "1"),
        ("max_tokens", -2),
        ("seed", 1.5),
        ("stop", [1]),
        ("stop", ["a"] * 65),
        ("logit_bias", {"a": 1}),
    ],
)
def test_a_wrong_setting_is_named(daemon, gateway, member, value):
    with pytest.raises(Rejected, match=member) as caught:
        whole(gateway, **{member: value})
    assert (caught.value.status, caught.value.parameter) == (400, member)


def test_a_keyword_that_is_not_enforced_is_refused(daemon, gateway):
    schema = {"type": "object", "properties": {"a": {"unevaluatedItems": False}}}
    with pytest.raises(Rejected, match='"unevaluatedItems"'):
        whole(gateway, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    with pytest.raises(Rejected, match='"unevaluatedItems"'):
        whole(gateway, tools=[tool("f", schema, strict=True)])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_loose_tool_never_fails_a_request(daemon, reply, dialect):
    script = speak(daemon, dialect)
    odd = tool("f", {"properties": {"n": {"$ref": "https://schemas.test/n"}, "s": {"pattern": "("}}})
    for request in {"tools": [odd, tool("g", strict=True)]}, {"tools": [odd, tool("g")], "tool_choice": "required"}:
        assert reply(script, **request)[2][0] == CALLS[0]
    reordered = tool("f", {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}, "required": ["n"]})
    assert reply(script, tools=[reordered, tool("g", strict=True)])[2][0] == CALLS[0]


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name not in ("llama-3", "gpt-oss")])
def test_calls_end_reasoning_that_is_not_closed(daemon, reply, dialect):
    script = speak(daemon, dialect).replace("</think>", "").replace("</mm:think>", "").replace("[/THINK]", "")
    for choice in "auto", "required":
        assert reply(script, tools=TOOLS, tool_choice=choice) == ("Hm", "", CALLS, "tool_calls")


@pytest.mark.parametrize("dialect, close", [("qwen3-coder", "</parameter>"), ("glm", "</arg_value>")])
@pytest.mark.parametrize("strict", [False, True])
def test_a_value_may_hold_its_closing_tag(daemon, reply, dialect, close, strict):
    text = f"<job>\n  3{close}\n  <queue>a{close}b\n{close}\n</job>"
    script = speak(daemon, dialect).replace("é🙂", text)
    calls = reply(script, tools=[tool("f", PARAMETERS, strict=strict), tool("g")])[2]
    assert json.loads(calls[0][1]) == {"s": text, "n": 2}


def test_a_near_miss_is_checked_if_its_tool_is_strict(daemon, gateway, reply):
    strict = [tool("f", PARAMETERS, strict=True)]
    assert reply(OBJECTS[0], tools=strict)[2] == CALLS[:1]
    daemon.say(OBJECTS[0].replace("2", "2.5"))
    with pytest.raises(Rejected, match='call to f does not meet "type" at #/properties/n'):
        whole(gateway, tools=strict)


def test_a_near_miss_cannot_call_a_tool_that_is_not_allowed(daemon, gateway):
    speak(daemon, "granite")
    daemon.say(f"<tool_call>[{OBJECTS[0]}]")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("g")]}}
    with pytest.raises(Rejected, match="called f, which the request does not allow"):
        whole(gateway, tools=TOOLS, tool_choice=choice)


@pytest.fixture(scope="module")
def bundled(start_module_daemon, tmp_path_factory):
    """The bundled model, for which two more tokens end a reply."""
    model = shutil.copytree(DEMO_MODEL, tmp_path_factory.mktemp("bundled") / "model")
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    ends = [1, vocabulary["Z"], vocabulary["~"]]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "temperature": 0.5, "top_k": -1}))
    daemon = start_module_daemon(model, *ONE_CORE)
    with Gateway(daemon.endpoint) as gateway:
        yield daemon, gateway, ends


def test_each_eos_ends_the_reply_and_none_shows(bundled):
    daemon, gateway, ends = bundled
    for end in ends:
        assert whole(gateway, logit_bias={end: 100}) == ("", "", [], "stop")
    advice = daemon.client.status().model.sampling
    assert (advice.temperature, advice.top_k) == (0.5, 0)


def test_a_stop_string_keeps_the_count_of_cached_tokens(bundled):
    request = {"messages": [{"role": "user", "content": "It was a fine morning. " * 30}], "stop": " ", "temperature": 0}
    cached = [
        json.loads(post(bundled[1], request))["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in range(2)
    ]
    assert cached[0] == 0 and cached[1] >= 128


@pytest.fixture(scope="module")
def real_gateway(start_module_daemon):
    with Gateway(
        start_module_daemon(os.environ.get("KMOE_MODEL", DEMO_MODEL), *ONE_CORE, "--ctx", 4096).endpoint
    ) as gateway:
        yield gateway


def test_every_finished_reply_is_valid_under_its_schema(real_gateway):
    finished = 0
    for seed in range(ROUNDS):
        schema = random_schema(random.Random(seed))
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        request = {"messages": HELLO, "max_tokens": 80, "seed": seed, "temperature": 2 + seed % 3, "top_p": 1}
        _, content, _, finish = whole(real_gateway, response_format=form, **request)
        if finish == "stop":
            jsonschema.validate(json.loads(content), schema, format_checker=jsonschema.FormatChecker())
            finished += 1
    print(f"{finished} of {ROUNDS} replies finished")
    assert finished >= ROUNDS // 3
