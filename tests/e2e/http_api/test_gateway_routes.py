"""What clients of other servers expect: their routes and members, limits that they can use, and replies in batches."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from chats import HELLO, WEATHER, WEATHER_CALL, post, tool
from gateway import BODIES, CHAT, Gateway
from harness import DEMO_MODEL, ONE_CORE, wait_until
from scripted import CONTROL, TEMPLATE

pytestmark = pytest.mark.threads

FILL_IN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
NEW_ROUTES = {
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [97]},
    "/apply-template": {"messages": HELLO},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/props": None,
}


def test_a_path_may_have_v1_any_number_of_times(scripted, gateway):
    for path, body in {**BODIES, "/v1/models": None, "/v1/tokenize": {}}.items():
        for spelled in path[3:], "/v1" + path, "/v1/" + path[3:]:
            assert gateway.ask(spelled, body).status == 200, spelled
    assert gateway.ask("/messages", {}).json["type"] == "error"
    assert gateway.ask("/v1models").status == 404


def test_a_models_output_limit_leaves_most_of_its_context(scripted, gateway):
    [model] = gateway.ask("/v1/models").json["data"]
    assert {model[name] for name in ("context_length", "context_window", "max_model_len")} == {32768}
    assert {model[name] for name in ("max_output_tokens", "max_tokens", "max_completion_tokens")} == {8192}


@pytest.mark.parametrize("path", BODIES)
def test_members_of_other_servers_are_refused_unless_they_change_nothing(scripted, gateway, path):
    for name, neutral, changing in (
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("top_n_sigma", -1.0, 1),
        ("typical_p", 1, 0),
        ("bad_words", [], ["a"]),
        ("allowed_token_ids", None, [0]),
        ("regex", "", "a+"),
        ("skip_special_tokens", True, False),
        ("prompt_logprobs", None, 0),
        ("min_tokens", 0, 5),
        ("use_beam_search", False, True),
    ):
        assert gateway.ask(path, {**BODIES[path], name: neutral}).status == 200, name
        answer = gateway.ask(path, {**BODIES[path], name: changing})
        assert answer.status == 400 and answer.json["error"]["message"].startswith(name + " is not supported; ")
    assert gateway.ask(path, {**BODIES[path], "repeat_last_n": 64}).status == 200
    assert gateway.ask(path, {**BODIES[path], "repeat_last_n": 64, "repeat_penalty": 1.1}).status == 400
    gateway.ask(path, {**BODIES[path], "top_k": 5, "min_p": 0.5, "samplers": ["top_k"]})
    assert (scripted.requests[-1].sampling.top_k, scripted.requests[-1].sampling.min_p) == (5, 0)
    for cached in False, False, True:
        gateway.ask(path, {**BODIES[path], "cache_prompt": cached})
    assert len(set(scripted.salts[-3:])) == 3 and not scripted.salts[-1]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_max_tokens_of_minus_1_and_0(scripted, gateway, path):
    scripted.say("x" * 40)
    assert gateway.ask(path, {**BODIES[path], "max_tokens": -1}).json["usage"]["completion_tokens"] == 40
    for script in "Hi", "":
        scripted.say(script)
        answer = gateway.ask(path, {**BODIES[path], "max_tokens": 0}).json
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (0, "length")
        assert not scripted.scripts and scripted.requests[-1].max_tokens == 1
    assert gateway.ask(path, {**BODIES[path], "max_tokens": -2}).json["error"]["param"] == "max_tokens"


def test_hosted_tools_are_left_out_and_custom_ones_take_text(scripted, gateway):
    patch = {"type": "custom", "custom": {"name": "patch"}}
    request = {"tools": [{"type": "web_search"}, patch, tool("weather", WEATHER)], "tool_choice": patch}
    call = '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    scripted.say(call), scripted.say(call)
    message = json.loads(post(gateway, request))["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "a\nb"}
    assert "web_search" not in scripted.prompts[-1]
    chunks = gateway.ask(CHAT, {"messages": HELLO, **request, "stream": True}).events
    pieces = [each["custom"] for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert pieces == [{"name": "patch", "input": ""}, {"input": "a\nb"}]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "done"}
    post(gateway, {"tools": request["tools"], "messages": [*HELLO, message, result]})
    assert call in scripted.prompts[-1]
    post(gateway, {}), post(gateway, {"web_search_options": {"search_context_size": "low"}})
    assert scripted.requests[-1].tokens == scripted.requests[-2].tokens
    wrong = gateway.ask(CHAT, {"messages": HELLO, "tools": [{"type": "web_search"}, tool("a b")]})
    assert wrong.json["error"]["param"] == "tools[1].function.name"


def test_a_history_in_the_form_from_before_tool_calls(scripted, gateway):
    called = {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
    post(gateway, {"messages": [*HELLO, called, {"role": "function", "name": "weather", "content": "12 °C"}]})
    assert f"{WEATHER_CALL}<|im_end|>\n<|im_start|>tool\n12 °C" in scripted.prompts[-1]


def test_tokenize_and_detokenize(scripted, gateway):
    scripted.load(prefix_ids=[257])

    def tokens(content, **more):
        return gateway.ask("/tokenize", {"content": content, **more}).json["tokens"]

    assert tokens("a<|im_end|>") == [97, 256] and tokens("") == []
    assert tokens("<|im_end|>", parse_special=False) == list(b"<|im_end|>")
    assert tokens(["a", 5, "b"], add_special=True) == [257, 97, 5, 98]
    assert [token["piece"] for token in tokens("aé<|im_end|>", with_pieces=True)] == ["a", [195], [169], "<|im_end|>"]
    assert gateway.ask("/detokenize", {"tokens": tokens("é🙂\0<|im_end|>")}).json == {"content": "é🙂\0<|im_end|>"}
    for path, body, name in (
        ("/detokenize", {"tokens": [97, 9999]}, "tokens[1]"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
        ("/tokenize", {"content": 5}, "content"),
        ("/tokenize", {"prompt": "a"}, "prompt"),
    ):
        answer = gateway.ask(path, body)
        assert (answer.status, answer.json["error"]["param"]) == (400, name)


def test_apply_template_and_props(scripted, gateway):
    request = {"messages": HELLO, "tools": [tool("weather", WEATHER)], "enable_thinking": False}
    post(gateway, request)
    assert gateway.ask("/apply-template", request).json == {"prompt": scripted.prompts[-1]}
    props = gateway.ask("/props").json
    assert (props["default_generation_settings"]["n_ctx"], props["chat_template"]) == (32768, TEMPLATE)


def test_infill(scripted, gateway):
    scripted.load(control=(*CONTROL, *FILL_IN))
    request = {"input_prefix": "a", "prompt": "b", "input_suffix": "c"}
    answer = gateway.ask("/infill", request).json
    assert (answer["content"], answer["stop_type"], answer["tokens_predicted"]) == ("OK", "eos", 2)
    gateway.ask("/v1/completions", {"prompt": "ab", "suffix": "c"})
    assert scripted.prompts[-2:] == ["{}ab{}c{}".format(*FILL_IN)] * 2
    events = gateway.ask("/infill", {**request, "stream": True}).events
    assert [(event["content"], event["stop"]) for event in events] == [("O", False), ("K", False), ("", True)]
    scripted.say("x\n  y\n\n z")
    chosen = {"n_indent": 2, "response_fields": ["content", "timings/predicted_n", "absent"]}
    assert gateway.ask("/infill", request | chosen).json == {"content": "x\n  y\n\n ", "timings/predicted_n": 9}
    scripted.say("abc\ndef", delay=0.1)
    assert gateway.ask("/infill", {**request, "t_max_predict_ms": 1}).json["content"] == "abc"
    assert [each["index"] for each in gateway.ask("/infill", {**request, "n_cmpl": 2}).json] == [0, 1]


def test_these_routes_have_keys_limits_and_metrics(scripted):
    scripted.load(control=(*CONTROL, *FILL_IN))
    key = {"x-api-key": "key"}
    with Gateway(scripted.endpoint, "--max-memory", "8M", env={"KMOE_API_KEY": "key"}) as gateway:
        for path, body in NEW_ROUTES.items():
            assert (gateway.ask(path, body).status, gateway.ask(path, body, key).status) == (401, 200), path
            wait_until(lambda path=path: f'route="{path}",status="200"}} 1' in gateway.ask("/metrics", None, key).text)
        assert gateway.ask("/tokenize", {"content": "a " * 10000, "with_pieces": True}, key).status == 413


def test_all_replies_are_in_flight_at_once_and_end_together(scripted, gateway):
    asked, cancelled = len(scripted.requests), scripted.cancelled
    for _ in range(6):
        scripted.say("Hi", hold=True)
    connection = gateway.send("/v1/completions", {"prompt": ["a", "b"], "n": 3})
    wait_until(lambda: len(scripted.requests) == asked + 6)
    assert len({peer for peer, _ in scripted.calls}) == 1 and scripted.prompts[-6:] == list("aaabbb")
    connection.close()
    wait_until(lambda: scripted.cancelled == cancelled + 6)


def test_replies_that_interleave_stay_apart(scripted, gateway):
    texts = ['{"a": "longest"}', "{}", '{"b": 1}', '{"c": []}']
    request = {
        "prompt": ["x", "yz"],
        "n": 2,
        "logprobs": 0,
        "response_format": {"type": "json_object"},
        "max_tokens": 99,
    }
    for text in texts * 2:
        scripted.say(text)
    choices = gateway.ask("/v1/completions", request).json["choices"]
    assert [each["text"] for each in choices] == ["".join(each["logprobs"]["tokens"]) for each in choices] == texts
    assert [each["logprobs"]["text_offset"][0] for each in choices] == [1, 1, 2, 2]
    events, joined = gateway.ask("/v1/completions", {**request, "stream": True}).events, [""] * 4
    for event in events:
        joined[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert joined == texts and ["timings" in event for event in events].index(True) == len(events) - 1


def test_requests_at_once_share_a_token_cache_that_overflows(scripted):
    """Each half of the cache has 512 KiB, and their messages take three times that."""
    turns = [f"<{turn}> " * 80 for turn in range(120)]

    def ask(number):
        texts = turns[number % 7 * 15 :][:30]
        messages = [{"role": "user", "content": text} for text in texts]
        answer = gateway.ask(CHAT, {"messages": messages, "cache_salt": str(number // 7 % 6), "n": 2})
        assert answer.status == 200, answer.text
        return "".join(f"<|im_start|>user\n{text}<|im_end|>\n" for text in texts) + "<|im_start|>assistant\n"

    with Gateway(scripted.endpoint, "--max-memory", "32M") as gateway, ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(ask, range(100)))
    assert sorted(scripted.prompts[-200:]) == sorted(expected * 2)


def test_more_replies_than_one_batch_holds(scripted, gateway):
    answer = gateway.ask("/v1/completions", {"prompt": list("abc"), "n": 100, "echo": True}).json
    assert [each["text"] for each in answer["choices"]] == [prompt + "OK" for prompt in "abc" for _ in range(100)]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 600)


def test_choices_share_their_prompt(start_daemon):
    request = {"prompt": list(range(40, 297)), "n": 8, "max_tokens": 20, "ignore_eos": True}
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE)
    with Gateway(daemon.endpoint) as gateway:
        assert gateway.ask("/v1/completions", request).json["usage"]["completion_tokens"] == 160
        assert int(gateway.ask("/status").json["rates"]["prefill_tokens"]) < 2 * 257


def test_choices_wait_for_a_daemon_that_takes_fewer(start_daemon):
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE, "--max-requests", 2)
    with Gateway(daemon.endpoint) as gateway:
        answer = gateway.ask("/v1/completions", {"prompt": "It", "n": 9, "max_tokens": 30, "ignore_eos": True})
        assert answer.json["usage"]["completion_tokens"] == 270, answer.text
