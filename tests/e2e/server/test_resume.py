"""Replies that outlive their daemon: the protocol, the gateway, the chat, and libkmoe through kmoe's commands."""

import itertools
import json
import random
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import numpy as np
import pytest
from chats import WEATHER, WEATHER_CALL, streamed, tool, whole
from gateway import BODIES, CHAT, Gateway, answer_of
from harness import DEMO_MODEL, ONE_CORE, PATIENCE, Refused, ids_of, load_family, wait_until
from restarts import ROUNDS, Restarts, away, seeded_fates, through_a_crash
from terminal import Terminal, plain

pytestmark = pytest.mark.threads
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.7, "frequency_penalty": 0.4}
SAMPLING = {"temperature": 1, "top_p": 1, "seed": 7, **PENALTIES}
LENGTH = 24
REQUEST = {**SAMPLING, "ignore_eos": True, "max_tokens": LENGTH}
GENERATE = ("generate", "It is a truth", "--seed", 7, "--frequency-penalty", 1, "--ignore-eos", "-n", LENGTH)
WAITS = ("--restart-wait", PATIENCE)
salts = map(str, itertools.count())


@pytest.fixture(scope="module")
def shared(start_module_daemon):
    restarts = Restarts(start_module_daemon).start()
    with Gateway(restarts.endpoint) as restarts.gateway:
        yield restarts


@pytest.fixture
def own(start_daemon):
    """For a test that leaves no daemon, or another one."""
    return Restarts(start_daemon).start()


def steady(value):
    """Without what differs from one request to the next."""
    if isinstance(value, list):
        return [steady(item) for item in value if not (isinstance(item, dict) and item.get("type") == "ping")]
    if isinstance(value, dict):
        changing = ("id", "item_id", "created", "created_at", "completed_at", "timings")
        return {key: steady(item) for key, item in value.items() if key not in changing}
    return value


def answer(gateway, path=CHAT, **members):
    """A salt of its own gives each request the same count of cached tokens."""
    got = gateway.ask(path, {**BODIES[path], **REQUEST, "cache_salt": next(salts), **members})
    assert got.status == 200 and "error" not in [key for event in got.events for key in event], got.text
    return steady(got.events if members.get("stream") else got.json)


def await_keep_alives(stream, count):
    signs = (line for line in stream if line in (b": keep-alive\n", b"event: ping\n"))
    assert len(list(itertools.islice(signs, count))) == count


def refusal(gateway):
    got = gateway.ask(CHAT, {**BODIES[CHAT], **REQUEST, "max_tokens": 200})
    assert got.status != 200
    return got


@pytest.mark.parametrize("family", [None, "qwen3-next", "gemma4-moe"])
def test_a_request_with_reply_tokens_gives_the_rest_of_the_reply(start_daemon, family):
    model = load_family(family).model if family else DEMO_MODEL
    client = start_daemon(model, *ONE_CORE, "--ctx", 128, "--chunk", 4).client
    prompt, fields = list(range(5, 60)), {"max_tokens": LENGTH, "ignore_eos": True, "sampling": SAMPLING}
    reply = ids_of(client.generate(prompt, **fields))
    for done in 1, 9, 10, LENGTH - 1:
        rest = client.generate(prompt + reply[:done], reply_tokens=done, **fields)
        assert ids_of(rest) == reply[done:]
        assert (rest.usage.prompt_tokens, rest.usage.generated_tokens) == (len(prompt), LENGTH)
        assert rest.usage.cached_tokens <= len(prompt)
    assert ids_of(client.generate(prompt + reply[:9], **fields))[: LENGTH - 9] != reply[9:]
    for wrong in {"reply_tokens": len(prompt)}, {"reply_tokens": 3, "max_tokens": 3}:
        with pytest.raises(Refused, match="INVALID_ARGUMENT: reply_tokens"):
            client.generate(prompt, **wrong)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("path", BODIES)
def test_each_api_gives_the_reply_that_it_would_have(shared, path, stream):
    members = {"stream": stream, "max_output_tokens": LENGTH}
    members |= {"stream_options": {"include_usage": True}} if stream and "completions" in path else {}
    expected = answer(shared.gateway, path, **members)
    assert expected != answer(shared.gateway, path, **members, seed=8)
    for fate in seeded_fates(f"{path} {stream}", LENGTH - 4):
        assert shared.through(lambda: answer(shared.gateway, path, **members), fate) == expected, fate


def test_a_schema_and_several_choices_go_on(shared):
    words = {"type": "array", "items": {"enum": ["tea", "ball", "letter"]}, "minItems": 4, "maxItems": 4}
    members = {"n": 3, "max_tokens": 99, "response_format": {"type": "json_schema", "json_schema": {"schema": words}}}
    expected = answer(shared.gateway, **members)
    assert [len(json.loads(choice["message"]["content"])) for choice in expected["choices"]] == [4] * 3
    for fate in seeded_fates("schema", expected["usage"]["completion_tokens"]):
        assert shared.through(lambda: answer(shared.gateway, **members), fate) == expected, fate


@pytest.mark.parametrize(
    ("text", "members", "drafts"),
    [
        ("<think>Hm 🙂</think>Grüezi<END>no", {"stop": "<END>"}, 0),
        ("<think>Hm</think>" + WEATHER_CALL, {"tools": [tool("weather", WEATHER)], "tool_choice": "required"}, 0),
        ('{"city": "Zürich"}', {"response_format": {"type": "json_object", "schema": WEATHER}}, 16),
    ],
    ids=["stop string", "tool call", "drafts"],
)
def test_the_parser_and_the_grammar_keep_their_place(scripted, gateway, text, members, drafts):
    scripted.guided_drafts = drafts
    scripted.say(text)
    expected, prompt = streamed(gateway, **members), list(scripted.requests[-1].tokens)
    ids = scripted.encode(text)
    for sent in random.Random(text).choices(range(len(ids) - 2), k=3 * ROUNDS):
        assert through_a_crash(scripted, lambda: streamed(gateway, **members), text, sent) == expected, sent
        resumed = scripted.requests[-1]
        assert resumed.tokens == prompt + ids[: resumed.reply_tokens] and resumed.guide_drafts == bool(drafts)


def test_a_new_daemon_that_takes_no_drafts_is_sent_none(scripted, gateway):
    def ask():
        return whole(gateway, response_format={"type": "json_object"})[1]

    scripted.guided_drafts = 16
    assert through_a_crash(scripted, ask, '{"a": 1}', 3, between=scripted.load) == '{"a": 1}'
    assert [request.guide_drafts for request in scripted.requests[-2:]] == [True, False]


def test_an_answer_goes_on_after_its_reasoning_was_closed(scripted, gateway):
    scripted.say("<think>abcdefgh")
    got = through_a_crash(scripted, lambda: whole(gateway, thinking_budget_tokens=4), "Hello", 3)
    assert got == ("abc", "Hello", [], "stop") and "<think>abc</think>" in scripted.prompts[-1]


def test_streams_are_kept_alive_meanwhile(scripted, gateway):
    paths, streams = [CHAT, "/v1/responses", "/v1/messages"], []
    for path in paths:
        scripted.say("Hel", hold=True)
        streams.append(gateway.send(path, {**BODIES[path], "stream": True}).getresponse())
    with away(scripted):
        for stream in streams:
            await_keep_alives(stream, 2)
            scripted.say("Hello")
    for stream, end in zip(streams, ["[DONE]", "response.completed", "message_stop"], strict=True):
        with stream:
            assert end in stream.read().decode()


def test_streams_that_no_daemon_has_taken_are_kept_alive(start_daemon):
    """One comes during the drain, and the others after it."""
    own = Restarts(start_daemon, drain=PATIENCE).start()
    with Gateway(own.endpoint) as gateway, ThreadPoolExecutor(1) as pool:

        def send(path, **members):
            body = {**BODIES[path], **REQUEST, "max_output_tokens": LENGTH, "cache_salt": next(salts), **members}
            return gateway.send(path, {**body, "stream": True})

        expected = {path: steady(answer_of(send(path).getresponse()).events) for path in BODIES}
        own.arm(2, SIGTERM)
        drained = pool.submit(answer, gateway, stream=True)
        wait_until(lambda: own.daemon.client.status().stopping)
        connections = [(CHAT, send(CHAT))]
        assert drained.result() == expected[CHAT]
        own.await_end()
        connections += [(path, send(path)) for path in BODIES]
        too_long = send("/v1/completions", prompt=[5] * 300).getresponse()
        streams = [(path, connection.getresponse()) for path, connection in connections]
        for _, stream in streams:
            await_keep_alives(stream, 1)
        own.start()
        for path, stream in streams:
            assert steady(answer_of(stream).events) == expected[path]
        assert [event["error"]["code"] for event in answer_of(too_long).events] == ["context_length_exceeded"]


def test_a_reply_with_no_seed_keeps_its_penalties_and_its_length(shared):
    """A huge presence penalty lets no token come twice."""

    def ids():
        flags = ("--temperature", 1, "--presence-penalty", 1000, "--ignore-eos", "-n", LENGTH, "--ids", *WAITS)
        return shared.daemon.kmoe("generate", "It is a truth", *flags, check=True).stdout.split()

    replies = [tuple(shared.through(ids, fate)) for fate in seeded_fates("no seed", LENGTH)]
    assert {(len(reply), len(set(reply))) for reply in replies} == {(LENGTH, LENGTH)}
    assert len(set(replies)) == len(replies)


def test_a_reload_of_the_gateway_waits_for_replies(scripted):
    with Gateway(scripted.endpoint) as gateway:
        scripted.say("Hel", hold=True)
        stream = gateway.send(CHAT, {**BODIES[CHAT], "stream": True}).getresponse()
        gateway.process.send_signal(SIGUSR1)
        wait_until(lambda: "stopping once no request is in flight" in gateway.log)
        assert whole(gateway)[1] == "OK"
        with away(scripted):
            scripted.say("Hello")
        assert answer_of(stream).text.endswith("data: [DONE]\n\n")
        assert gateway.process.wait(PATIENCE) == 0


def test_a_second_crash_ends_a_request_and_restarts_do_not(shared):
    gateway, expected = shared.gateway, answer(shared.gateway)
    assert shared.through(lambda: answer(gateway), (2, SIGTERM), (6, SIGKILL), (2, SIGTERM)) == expected
    got = shared.through(lambda: refusal(gateway), (5, SIGKILL), (5, SIGKILL))
    assert (got.status, got.json["error"]["code"], got.headers["x-should-retry"]) == (500, "daemon_crashed", "false")
    assert shared.daemon.client.status().rates.passes == 0


def test_a_failure_that_ends_the_daemon_is_a_crash_and_another_is_not(scripted, gateway):
    def fail_after_a_token(fatal):
        scripted.say("O", error={"code": "INTERNAL", "message": "gpu0 has failed", "fatal": fatal})

    fail_after_a_token(True)
    assert whole(gateway)[1] == "OK" and scripted.requests[-1].reply_tokens == 1
    for fatals, code in ([True, True], "daemon_crashed"), ([False], "server_error"):
        for fatal in fatals:
            fail_after_a_token(fatal)
        error = refusal(gateway).json["error"]
        assert error["code"] == code and "gpu0 has failed" in error["message"]


def test_a_request_that_comes_between_two_daemons_waits(shared):
    gateway, expected = shared.gateway, answer(shared.gateway)
    warnings = gateway.log.count("the daemon has gone")
    assert shared.daemon.stop() == 0
    with ThreadPoolExecutor(2) as pool:
        result = pool.submit(answer, gateway)
        too_long = pool.submit(gateway.ask, "/v1/completions", {"prompt": [5] * 300})
        wait_until(lambda: gateway.log.count("the daemon has gone; waiting up to 120 s") > warnings)
        assert gateway.ask("/health").status == 503
        shared.start()
        assert (result.result(), too_long.result().status) == (expected, 400)
    assert gateway.log.count("the daemon has gone") == warnings + 1


def test_another_model_does_not_go_on(own, tmp_path):
    other = shutil.copytree(DEMO_MODEL, tmp_path / DEMO_MODEL.name)
    weights = other / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with Gateway(own.endpoint) as gateway:
        got = own.through(lambda: refusal(gateway), (5, SIGKILL), then=lambda: own.start(other))
        assert got.status == 503 and "came back with another model" in got.text
        assert own.daemon.client.status().rates.passes == 0 and answer(gateway)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [(("--restart-wait", 0.2), 503, "not back within 0.2 s"), (("--deadline", 0.2), 504, "time ran out")],
)
def test_the_wait_has_a_limit(scripted, flags, status, words):
    """The scripted daemon heeds no deadline."""
    with Gateway(scripted.endpoint, *flags) as gateway:
        scripted.say("Hel", hold=True)
        connection = gateway.send(CHAT, BODIES[CHAT])
        wait_until(lambda: scripted.calls)
        with away(scripted):
            got = answer_of(connection.getresponse())
        assert got.status == status and words in got.text


@pytest.mark.parametrize(("how", "over_tcp"), [("stop", 0), ("stop --force", 0), ("stop", 1), (SIGINT, 0), (SIGINT, 1)])
def test_nothing_waits_after_a_stop(start_daemon, how, over_tcp):
    """Ctrl-C and "systemctl stop" send SIGINT."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        tcp = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    own = Restarts(start_daemon, "--listen", tcp).start()
    with Gateway(tcp if over_tcp else own.endpoint, "--restart-wait", 10 * PATIENCE) as gateway:
        own.arm(2, 0)
        with gateway.send(CHAT, {**BODIES[CHAT], **REQUEST, "stream": True}).getresponse() as stream:
            own.daemon.process.send_signal(how) if how == SIGINT else own.daemon.kmoe(*how.split(), check=True)
            assert b"the daemon has been stopped" in stream.read()
        own.await_end()
        assert refusal(gateway).json["error"]["code"] == "no_daemon"
        assert "waiting up to" not in gateway.log

        own.start()
        expected = answer(gateway)
        assert own.through(lambda: answer(gateway), (5, SIGKILL)) == expected


def test_nothing_waits_after_a_stop_that_cuts_a_restarts_drain_short(start_daemon):
    own = Restarts(start_daemon, drain=PATIENCE).start()
    with Gateway(own.endpoint, "--restart-wait", 10 * PATIENCE) as gateway:
        own.arm(2, 0)
        with gateway.send(CHAT, {**BODIES[CHAT], **REQUEST, "stream": True}).getresponse() as stream:
            own.daemon.process.send_signal(SIGTERM)
            wait_until(lambda: "stopping" in own.daemon.log)
            own.daemon.process.send_signal(SIGINT)
            assert b"the daemon has been stopped" in stream.read()


@pytest.mark.parametrize("how", ["kmoe stop", "systemctl stop"])
def test_a_stop_ends_the_wait_for_a_daemon_that_crashed(own, how):
    def stop():
        wait_until(lambda: "waiting up to" in gateway.log)
        own.daemon.kmoe("stop", check=True) if how == "kmoe stop" else shutil.rmtree(own.daemon.folder)

    with Gateway(own.endpoint, "--restart-wait", 10 * PATIENCE) as gateway:
        assert "has been stopped" in own.through(lambda: refusal(gateway), (5, SIGKILL), then=stop).text


def test_a_client_that_leaves_ends_its_wait(own):
    with Gateway(own.endpoint, "--restart-wait", 10 * PATIENCE) as gateway:
        own.arm(5, SIGKILL)
        connection = gateway.send(CHAT, {**BODIES[CHAT], **REQUEST})
        own.await_end()
        wait_until(lambda: "waiting up to" in gateway.log)
        connection.close()
        wait_until(lambda: 'status="499"} 1' in gateway.ask("/metrics").text)


@pytest.mark.parametrize("command", [("chat",), ("run", DEMO_MODEL), GENERATE + WAITS], ids=lambda words: words[0])
def test_a_command_prints_the_same_text(shared, command):
    def work():
        more = () if command[0] == "generate" else ("Hello", "--seed", 3, "--max-tokens", LENGTH)
        return shared.daemon.kmoe(*command, *more, "--salt", next(salts), check=True).stdout

    expected = work()
    for fate in seeded_fates(command[0], 8):
        assert shared.through(work, fate) == expected, fate


def test_the_library_counts_the_whole_reply_and_waits_only_when_asked(shared):
    def work(*flags):
        return shared.daemon.kmoe(*GENERATE, "--json", "--salt", next(salts), *flags)

    def counts(result):
        return [line if "seconds" not in line else re.findall(r'"(?:prompt|cached|generated)_tokens": ?\d+', line)
                for line in result.stdout.splitlines()]  # fmt: skip

    assert counts(shared.through(lambda: work(*WAITS), (9, SIGKILL))) == counts(work())
    failed = shared.through(work, (9, SIGKILL))
    assert failed.returncode == 1 and "went away before it finished" in failed.stderr


def test_logits_and_scores_go_on(shared, tmp_path):
    tokens = ("--tokens", ",".join(map(str, range(5, 45))), *WAITS)

    def logits():
        shared.daemon.kmoe("logits", *tokens, "--output", tmp_path / "rows.npy", check=True)
        return np.load(tmp_path / "rows.npy")

    def perplexity():
        return json.loads(shared.daemon.kmoe("perplexity", *tokens, "--json", check=True).stdout)["perplexity"]

    assert np.array_equal(logits(), shared.through(logits, (4, SIGKILL)))
    assert perplexity() == shared.through(perplexity, (4, SIGKILL))


def test_a_terminal_says_that_it_waits_and_ctrl_c_ends_that(scripted):
    with Terminal("--connect", scripted.endpoint, "chat", "--no-history") as chat:
        chat.prompt()
        for goes_on in True, False:
            scripted.say("Once upon", hold=True)
            chat.type("Story\r")
            chat.until("Once upon")
            with away(scripted):
                assert plain(chat.until("the daemon has gone; waiting up to 120 s")).startswith("\r\n")
                scripted.say("Once upon a time") if goes_on else chat.interrupt()
            assert (" a time\r\n[16 tokens" if goes_on else "[stopped after 9 tokens") in plain(chat.prompt())
        assert chat.leave() == 0
