"""Thinking: its budget, the names that clients have for it, and the gateway's defaults for it and for sampling."""

import json

import pytest
from chats import HELLO, WEATHER, WEATHER_CALL, post, streamed, tool, whole
from gateway import BODIES, CHAT, Gateway
from harness import DEMO_MODEL, ONE_CORE
from scripted import TEMPLATE

LONG = "<think>" + "abcdefghij" * 5
OPENS = TEMPLATE + "<think>"
SHOWS = "{{ enable_thinking }} {{ reasoning_effort }} {{ a }}{{ b }}|" + TEMPLATE
START, CHANNEL, CONSTRAIN, MESSAGE, END = CHANNELS = [
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
]


@pytest.fixture
def reply(scripted, gateway):
    """The reply to some scripts, one for each request to the daemon. It must be the same whole and streamed."""

    def both(*scripts, **request):
        results = []
        for ask in whole, streamed:
            for script in scripts:
                scripted.say(script)
            results.append(ask(gateway, **request))
            assert not scripted.scripts
        assert results[0] == results[1]
        return results[0]

    return both


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_budget_tokens": 4},
        {"reasoning_budget_tokens": 4},
        {"thinking_token_budget": 4},
        {"thinking_budget": 4},
        {"reasoning": {"max_tokens": 4}},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
    ],
)
def test_at_the_budget_the_answer_follows(scripted, reply, budget):
    assert reply(LONG, "Hi", **budget) == ("abc", "Hi", [], "stop")
    assert scripted.prompts[-1] == scripted.prompts[-2] + "<think>abc</think>"
    assert not scripted.requests[-1].mask and not scripted.requests[-2].mask  # masks would rule out drafts


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_the_other_apis_have_it(scripted, gateway, path):
    asked = {"thinking": {"type": "enabled", "budget_tokens": 4}} if "messages" in path else {"thinking_budget": 4}
    scripted.say(LONG), scripted.say("Hi")
    answer = gateway.ask(path, {**BODIES[path], **asked})
    assert '"abc"' in answer.text and '"Hi"' in answer.text and answer.json["usage"]["output_tokens"] == 6


def test_a_reply_within_its_budget_is_one_request(reply):
    for budget in 4, -1:
        assert reply("<think>ab</think>" + "x" * 20, thinking_budget_tokens=budget) == ("ab", "x" * 20, [], "stop")
    assert reply("Hello", thinking_budget_tokens=0)[1] == "Hello"


def test_no_character_is_cut_and_the_mark_is_written_as_the_template_does(scripted, reply):
    scripted.load(TEMPLATE.replace("}}</think>", "}}\n</think>"))
    assert reply("<think>a🙂bcd", "\n\nHi", thinking_budget_tokens=3) == ("a🙂", "Hi", [], "stop")
    assert scripted.prompts[-1].endswith("<think>a🙂\n</think>")


@pytest.mark.parametrize("literal", [(), ("<think>", "</think>")])
def test_a_budget_of_0_closes_what_the_template_opened(scripted, reply, literal):
    scripted.load(OPENS, literal=literal)
    assert reply("Hi", thinking_budget_tokens=0) == ("", "Hi", [], "stop")
    assert scripted.prompts[-1].endswith("<think></think>")


def test_limits_and_counts_span_both_requests(scripted, gateway, reply):
    assert reply(LONG, "Hello", thinking_budget_tokens=4, max_tokens=6) == ("abc", "He", [], "length")
    assert reply(LONG, thinking_budget_tokens=4, max_tokens=4) == ("abc", "", [], "length")
    scripted.say(LONG), scripted.say("Hi")
    answer = json.loads(post(gateway, {"thinking_budget_tokens": 4, "logprobs": True}))
    usage = answer["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (6, 4)
    assert usage["prompt_tokens"] == len(scripted.requests[-2].tokens)
    assert len(answer["choices"][0]["logprobs"]["content"]) == 6
    nearly_full = [{"role": "user", "content": "a" * (scripted.context - usage["prompt_tokens"] + 1)}]
    assert reply(LONG, thinking_budget_tokens=4, messages=nearly_full) == ("abc", "", [], "length")


def test_a_grammar_goes_on_after_the_budget(scripted, gateway, reply):
    request = {"thinking_budget_tokens": 4, "response_format": {"type": "json_object"}}
    assert reply(LONG, "{}", **request) == ("abc", "{}", [], "stop")
    scripted.say(LONG), scripted.say("no JSON")
    assert "the mask forbids" in gateway.ask(CHAT, {"messages": HELLO, **request}).text
    called = reply(
        LONG, WEATHER_CALL, thinking_budget_tokens=4, tools=[tool("weather", WEATHER)], tool_choice="required"
    )
    assert called == ("abc", "", [("weather", '{"city": "Zürich"}')], "tool_calls")


def test_channels_are_closed_too(scripted, reply):
    scripted.load("{{ tools }}{# " + "".join(CHANNELS) + " #}", ("</s>", *CHANNELS))
    analysis, next_channel = f"analysis{MESSAGE}abcdefgh", f"{END}{START}assistant{CHANNEL}"
    for more in {}, {"response_format": {"type": "json_object"}}:
        assert reply(CHANNEL + analysis, "{}", thinking_budget_tokens=4, **more) == ("abc", "{}", [], "stop")
        assert scripted.prompts[-1].endswith(f"abc{next_channel}final{MESSAGE}")
    request = {"thinking_budget_tokens": 4, "tools": [tool("f")]}
    call = f"commentary to=functions.f{MESSAGE}{{}}"
    for choice in "auto", "required":
        assert reply(CHANNEL + analysis, call, tool_choice=choice, **request)[2] == [("f", "{}")]
        assert scripted.prompts[-1].endswith("abc" + next_channel)
    assert reply(CHANNEL + analysis, analysis, "Hi", **request) == ("abc", "Hi", [], "stop")


def test_the_daemon_computes_the_reasoning_once(start_daemon, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}<think>")
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE)
    with Gateway(daemon.endpoint, "--chat-template", tmp_path / "t.jinja", "--temperature", 0) as gateway:
        answer = json.loads(post(gateway, {"thinking_budget_tokens": 200, "max_tokens": 210, "ignore_eos": True}))
        assert answer["choices"][0]["message"]["content"]
        assert answer["usage"]["completion_tokens"] == 210
        assert int(gateway.ask("/status").json["rates"]["prefill_tokens"]) < 100


def test_the_terminal_has_it(scripted):
    scripted.say(LONG), scripted.say("Hi")
    result = scripted.kmoe("chat", "--thinking-budget", 4, "Hello")
    assert (result.stdout.strip(), result.stderr.strip()) == ("Hi", "Thinking: abc")


@pytest.mark.parametrize("on", [False, True])
def test_the_names_of_the_switch(scripted, gateway, on):
    scripted.load(SHOWS)
    for asked in (
        {"enable_thinking": on},
        {"think": on},
        {"thinking": on},
        {"thinking": {"type": "enabled" if on else "disabled"}},
        {"reasoning": {"enabled": on}},
        {"reasoning": {"effort": "high" if on else "none"}},
    ):
        post(gateway, asked)
        assert scripted.prompts[-1].startswith(str(on)), asked
    for wrong, name in ({"thinking": {"type": "x"}}, "thinking.type"), ({"thinking_budget": "x"}, "thinking_budget"):
        assert gateway.ask(CHAT, {"messages": HELLO, **wrong}).json["error"]["param"] == name


def test_reasoning_can_be_left_out_of_the_answer(reply):
    for asked in {"reasoning": {"exclude": True}}, {"include_reasoning": False}:
        assert reply("<think>Hm</think>Hi", **asked) == ("", "Hi", [], "stop")


def test_defaults_hold_in_every_api_unless_the_request_differs(scripted, tmp_path):
    scripted.load(SHOWS)
    lines = ["temperature = 0.25", "top-k = 7", "top-p = 0.5", "min-p = 0.125", "repetition-penalty = 1.5"]
    lines += ["presence-penalty = 1", "frequency-penalty = 2", "max-tokens = 50", "think = high", "thinking-budget = 4"]
    (tmp_path / "conf").write_text("\n".join([*lines, 'chat-template-kwargs = {"a": 1, "b": 2}']))
    with Gateway(scripted.endpoint, "--config", tmp_path / "conf") as gateway:
        for path, body in BODIES.items():
            assert gateway.ask(path, body).status == 200
            asked = scripted.requests[-1]
            assert [value for _, value in asked.sampling.ListFields()] == [0.25, 7, 0.5, 0.125, 1.5, 1, 2]
            assert asked.max_tokens == body.get("max_tokens", 50)
            assert "prompt" in body or scripted.prompts[-1].startswith("True high 12|"), path
        scripted.say(LONG)
        assert whole(gateway)[:2] == ("abc", "OK")
        scripted.say(LONG)
        assert whole(gateway, thinking_budget_tokens=-1, max_completion_tokens=-1)[0] == LONG[7:]
        post(gateway, {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False, "b": 3}})
        assert scripted.prompts[-1].startswith("False low 13|") and scripted.requests[-1].sampling.temperature == 0
        assert gateway.ask("/v1/models").json["data"][0]["max_output_tokens"] == 50
        assert gateway.ask("/props").json["default_generation_settings"]["params"]["top_k"] == 7
    for flag, value in ("--top-p", 2), ("--think", "much"), ("--chat-template-kwargs", "[]"):
        result = scripted.kmoe("serve", flag, value)
        assert result.returncode == 2 and flag in result.stderr
