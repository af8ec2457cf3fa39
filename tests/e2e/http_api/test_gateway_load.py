"""The gateway among many clients: bursts, tenants, slow clients, and the bound on its memory."""

import bisect
import contextlib
import json
import os
import random
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from chats import HELLO, WEATHER, WEATHER_CALL, tool
from gateway import BODIES, CHAT, Gateway, post_bytes, read_answer
from harness import DEMO_MODEL, ONE_CORE, PATIENCE, pb, preloading, wait_until
from http_crowd import CONTEXT, DESCRIPTORS, KEYS, HttpCrowd
from scripted import ScriptedDaemon

pytestmark = pytest.mark.threads

COUNT = "/v1/messages/count_tokens"
# A sanitizer's own memory hides the program's, so only a plain build is measured.
MEASURED = not os.environ.get("SANITIZE")
WORDS = [{"kind": pb.TEXT_STEP_KIND_SPLIT, "pattern": r"\w+"}]


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("\n".join(KEYS))
    return "--api-key-file", tmp_path / "keys"


@pytest.fixture
def sockets():
    """Keeps a socket open until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def as_key(key):
    return {"x-api-key": key}


def saying(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def padded(objects):
    """A request whose tree takes about a kilobyte for each of so many objects."""
    return {**BODIES[CHAT], "x": [{}] * objects}


def hold(scripted, gateway, body, key=None):
    """A socket whose request the daemon has, and never finishes."""
    asked = len(scripted.requests)
    scripted.say("Hi", hold=True)
    raw = gateway.connect(post_bytes(CHAT, body, key))
    wait_until(lambda: len(scripted.requests) > asked)
    return raw


def test_a_burst_is_served_with_few_descriptors(start_daemon, sockets):
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE, prefix=DESCRIPTORS)
    with Gateway(daemon.endpoint, prefix=DESCRIPTORS) as gateway:
        burst = [sockets(gateway.connect()) for _ in range(250)]
        for raw in burst:
            raw.sendall(post_bytes("/v1/completions", {"prompt": "It was", "max_tokens": 2}))
        assert {read_answer(raw).status for raw in burst} == {200}


def test_a_full_listen_queue_is_waited_for(sockets):
    with ScriptedDaemon() as daemon:
        path = f"{daemon.folder.name}/full.sock"
        full = sockets(socket.socket(socket.AF_UNIX))
        full.bind(path)
        full.listen(0)
        sockets(socket.socket(socket.AF_UNIX)).connect(path)
        with Gateway(f"ipc://{path}") as gateway:
            burst = [sockets(gateway.connect(post_bytes(CHAT, BODIES[CHAT]))) for _ in range(8)]
            assert not select.select(burst, [], [], 0.5)[0]
            os.rename(daemon.endpoint.removeprefix("ipc://"), path)
            assert {read_answer(raw).status for raw in burst} == {200}


def test_a_daemon_that_closes_new_connections_is_not_called_absent(sockets, tmp_path_factory):
    path = f"{tmp_path_factory.mktemp('full')}/s"
    full = sockets(socket.socket(socket.AF_UNIX))
    full.bind(path)
    full.listen()

    def refused(request):
        raw = sockets(gateway.connect(request))
        while raw not in select.select([raw, full], [], [], PATIENCE)[0]:
            full.settimeout(PATIENCE)
            full.accept()[0].close()
        answer = read_answer(raw)
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
        return answer.json

    with Gateway(f"ipc://{path}") as gateway:
        assert "too many connections" in refused(post_bytes(CHAT, BODIES[CHAT]))["error"]["message"]
        assert refused(b"GET /health HTTP/1.1\r\n\r\n") == {"status": "no_answer"}


@pytest.mark.parametrize("path", BODIES)
def test_each_key_and_salt_has_its_own_salt_and_each_key_one_tenant(scripted, gateway, keys, path):
    def sent(server, key, salt):
        assert server.ask(path, {**BODIES[path], "cache_salt": salt}, as_key(key)).status == 200
        return scripted.salts[-1], scripted.tenants[-1]

    salts = None, "a", "b", "a\0", "bob", "x" * 99_999, "x" * 99_999 + "y"
    with Gateway(scripted.endpoint, *keys) as keyed, Gateway(scripted.endpoint, *keys, "--salt", "a") as salted:
        cases = [(keyed, "alice"), (keyed, "bob"), (salted, "alice"), (gateway, "")]
        seen = [[sent(*case, salt) for salt in salts] for case in cases]
        assert seen[0][1] == sent(keyed, "alice", "a") and seen[0][0] == sent(keyed, "alice", "")
    assert len({salt for row in seen for salt, _ in row}) == len(cases) * len(salts)
    alice, bob, _, nobody = ({tenant for _, tenant in row} for row in seen)
    assert len(alice) == len(bob) == 1 and len(alice | bob | nobody) == 3 and seen[-1][0] == (b"", b"")
    answer = gateway.ask(path, {**BODIES[path], "cache_salt": 1})
    assert (answer.status, answer.json["error"]["param"]) == (400, "cache_salt")


def test_no_key_finds_anothers_prefix(start_daemon, keys):
    def cached(key, **more):
        answer = gateway.ask(CHAT, saying("It was a fine morning. " * 30, max_tokens=1, **more), as_key(key))
        return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with Gateway(start_daemon(DEMO_MODEL, *ONE_CORE).endpoint, *keys) as gateway:
        assert [cached("alice"), cached("bob"), cached("bob", cache_salt="alice")] == [False] * 3
        assert [cached("alice"), cached("bob", cache_salt="alice")] == [True] * 2


def test_one_key_leaves_connections_for_the_others(scripted, keys, sockets):
    with Gateway(scripted.endpoint, *keys, "--max-connections", 8) as gateway:
        held = [sockets(hold(scripted, gateway, BODIES[CHAT], "alice")) for _ in range(6)]
        asked = len(scripted.requests)
        waiting = [sockets(gateway.connect(post_bytes(CHAT, BODIES[CHAT], "alice"))) for _ in range(2)]
        wait_until(lambda: "requests_in_flight 9" in gateway.ask("/metrics", headers=as_key("bob")).text)
        sockets(hold(scripted, gateway, BODIES[CHAT], "bob"))
        assert gateway.ask(CHAT, BODIES[CHAT], as_key("carol")).status == 200
        assert len(scripted.requests) == asked + 2
        answer = gateway.ask(CHAT, BODIES[CHAT], as_key("alice"))
        assert answer.status == 429 and "this key's share" in answer.json["error"]["message"]
        for raw in held:
            raw.close()
        assert [read_answer(raw).status for raw in waiting] == [200] * 2


def test_one_key_leaves_memory_for_the_others(scripted, keys, sockets):
    """A key may have 36 MiB, of which 4.5 are never reserved. Each of these takes 7."""
    body = padded(8000)
    with Gateway(scripted.endpoint, *keys, "--max-memory", "64M", "--idle-timeout", 1) as gateway:
        for _ in range(4):
            sockets(hold(scripted, gateway, body, "alice"))
        answer = gateway.ask(CHAT, body, as_key("alice"))
        assert answer.status == 429 and "--max-memory" in answer.json["error"]["message"]
        assert gateway.ask(CHAT, body, as_key("bob")).status == 200
        assert gateway.ask(CHAT, {**BODIES[CHAT], "x": "a" * 1_000_000}, as_key("carol")).status == 200
        assert gateway.ask(CHAT, BODIES[CHAT], as_key("alice")).status == 200


def test_requests_wait_for_memory_and_it_is_given_back(scripted):
    """Together, their trees would take 220 MiB."""
    with Gateway(scripted.endpoint, "--max-memory", "128M") as gateway, ThreadPoolExecutor(16) as pool:
        assert gateway.ask(CHAT, BODIES[CHAT]).status == 200
        idle = gateway.mib("VmRSS")
        for _ in range(16):
            scripted.say("Hi", prefill=0.2)
        assert {answer.status for answer in pool.map(lambda body: gateway.ask(CHAT, body), [padded(18_000)] * 16)} == {
            200
        }
        if MEASURED:
            assert gateway.mib("VmHWM") < idle + 128
            wait_until(lambda: gateway.mib("VmRSS") < idle + 8)


def nested_choices(branches):
    """A schema under which each "[" opens so many ways."""
    schema = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": 2 + i} for i in range(branches)]}
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


def multiples(count):
    members = {str(i): {"type": "integer", "multipleOf": 1000 - i} for i in range(count)}
    return {"type": "json_schema", "json_schema": {"schema": {"type": "object", "properties": members}}}


# A path, a small body, and what the model says.
GREEDY = {
    "tree": (CHAT, padded(100_000), ""),
    "tree in a string": (CHAT, {"messages": [call_with(json.dumps([{}] * 100_000))]}, ""),
    "one word": (COUNT, saying("a" * 300_000), ""),
    "normal form": (COUNT, saying("\ufdfa" * 50_000), ""),
    "template": (COUNT, saying("", chat_template_kwargs={"copies": 8_000_000}), ""),
    "grammar": (CHAT, saying("", response_format=multiples(8)), ""),
    "automaton": (CHAT, saying("", response_format=nested_choices(3)), "[" * 20),
    "logprobs": (CHAT, saying("", n=48, top_logprobs=64), "a" * 20),
    "logprobs in a response": ("/v1/responses", {"input": "", "top_logprobs": 64}, "a" * 900),
    "echoes": ("/v1/completions", {"prompt": "a " * 15_000, "echo": True, "max_tokens": 0, "n": 128}, ""),
}


def test_each_way_to_take_much_memory_meets_the_bound():
    template = "{{ 'a ' * (copies or 0) }}{{ messages | tojson }}"
    steps = {"pre_tokenizers": WORDS, "normalizers": [{"kind": pb.TEXT_STEP_KIND_NFKD}]}
    with ScriptedDaemon(template, **steps) as daemon, Gateway(daemon.endpoint, "--max-memory", "8M") as gateway:
        assert gateway.ask(CHAT, BODIES[CHAT]).status == 200
        idle = gateway.mib("VmRSS")
        for name, (path, body, said) in GREEDY.items():
            daemon.scripts.clear()
            for _ in range(body.get("n", 1)):
                daemon.say(said)
            answer = gateway.ask(path, body)
            assert answer.status == 413 and "--max-memory" in answer.json["error"]["message"], (name, answer.text[:300])
            assert not MEASURED or gateway.mib("VmHWM") < idle + 8 + 2, name
        daemon.scripts.clear()
        for _ in range(48):
            daemon.say("a" * 20)
        streamed = gateway.ask(CHAT, {**GREEDY["logprobs"][1], "stream": True})
        assert streamed.text.endswith("data: [DONE]\n\n")


TOOL = {"name": "weather", "strict": True}
CALLING = {
    CHAT: {
        "messages": [*HELLO, call_with('{"city": "Bern"}'), *HELLO],
        "tools": [tool("weather", WEATHER, strict=True)],
    },
    "/v1/responses": {"input": "Hello", "tools": [{**TOOL, "type": "function", "parameters": WEATHER}]},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99, "tools": [{**TOOL, "input_schema": WEATHER}]},
}


@pytest.mark.parametrize("path", CALLING)
def test_memory_that_runs_out_at_any_step_gives_a_refusal_and_no_other_prompt_or_reply(scripted, path):
    def served(padding):
        scripted.scripts.clear()
        scripted.say(WEATHER_CALL)
        answer = gateway.ask(path, {**CALLING[path], "x": "a" * padding, "y": [{}] * 1500})
        prompts.update(scripted.prompts[-1:] * (answer.status == 200))
        assert "Zürich" in answer.text if answer.status == 200 else answer.status == 413, answer.text
        return answer.status == 200

    prompts = set()
    with Gateway(scripted.endpoint, "--max-memory", "8M") as gateway:
        first_refused = bisect.bisect(range(2 << 20), False, key=lambda padding: not served(padding))
        for more in random.Random(0).sample(range(100_000), 40):
            served(first_refused + more)
    assert len(prompts) == 1


def test_what_agents_send_is_served_by_default():
    turn = [{"role": "user", "content": "Some words. " * 170}, {"role": "assistant", "content": "More words. " * 170}]
    history = {"messages": turn * 1000 + HELLO}
    image = {**BODIES[CHAT], "x": "QUJD" * 7_500_000}
    scored = {"prompt": [[97] * 8000] * 128, "echo": True, "max_tokens": 0}
    with ScriptedDaemon(context=1 << 20) as daemon, Gateway(daemon.endpoint) as gateway, ThreadPoolExecutor(6) as pool:
        answers = pool.map(
            lambda case: gateway.ask(*case), [(COUNT, history)] * 4 + [(CHAT, image), ("/v1/completions", scored)]
        )
        assert [answer.status for answer in answers] == [200] * 6


def test_the_deepest_schema_and_template_fit_the_stack(scripted, gateway):
    inner = [{"$ref": f"#/$defs/{i + 1}"} for i in range(500)]
    for nest in (
        lambda ref: {"anyOf": [{"type": "array", "items": ref}]},
        lambda ref: {"type": "object", "additionalProperties": ref},
        lambda ref: {"type": "object", "properties": {"a": ref}},
    ):
        schema = {"$ref": "#/$defs/0", "$defs": {**dict(enumerate(map(nest, inner))), 500: {}}}
        answer = gateway.ask(CHAT, saying("", response_format={"type": "json_object", "schema": schema}))
        assert answer.status == 400 and "deep" in answer.text
    for body in "{{ f() }}", "{% for i in [1] %}{% if f() | title %}{% endif %}{% endfor %}":
        scripted.load("{% macro f() %}" + body + "{% endmacro %}{{ f() }}")
        answer = gateway.ask(CHAT, BODIES[CHAT])
        assert answer.status == 400 and "deep" in answer.text


@pytest.mark.parametrize(("branches", "said"), [(3, "[" * 20), (100, "[[[[")])
def test_a_schema_that_is_too_ambiguous_is_the_clients_fault(scripted, gateway, branches, said):
    scripted.say(said)
    answer = gateway.ask(CHAT, saying("", response_format=nested_choices(branches)))
    assert (answer.status, answer.json["error"]["param"]) == (400, "response_format")
    assert "too many ways" in answer.json["error"]["message"]


def test_nobody_waits_for_anothers_tokenizing(scripted, tmp_path, sockets):
    def open_once_held():
        with contextlib.suppress(OSError):
            return os.open(tmp_path / "held", os.O_WRONLY | os.O_NONBLOCK)

    os.mkfifo(tmp_path / "held")
    scripted.load(pre_tokenizers=WORDS)
    with Gateway(
        scripted.endpoint, env={**preloading("held_search"), "HELD_SEARCH": str(tmp_path / "held")}
    ) as gateway:
        long = sockets(gateway.connect(post_bytes(COUNT, saying("HOLD"))))
        with open(wait_until(open_once_held), "w"):
            scripted.say("{}")
            assert gateway.ask(CHAT, saying("a b", response_format={"type": "json_object"})).status == 200
        assert read_answer(long).status == 200


def test_threads_share_a_tokenizer_while_the_model_changes(scripted, gateway):
    def converse(number):
        text = f"{number} words " * 200
        if number % 16 == 0:
            scripted.load("{{ messages[0].content }}{# %d #}" % number, pre_tokenizers=WORDS)  # noqa: UP031
        return gateway.ask(COUNT, saying(text)).json["input_tokens"] - len(text)

    converse(0)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(converse, range(1, 64))) == {0}


@pytest.mark.parametrize("env", [{}, preloading("receding_clock")], ids=["steady", "clock set back"])
def test_headers_and_bodies_have_a_deadline_however_often_a_byte_comes(scripted, sockets, env):
    with Gateway(scripted.endpoint, "--idle-timeout", 1, env=env) as gateway:
        kept_alive = sockets(gateway.connect(post_bytes(CHAT, BODIES[CHAT])))
        assert read_answer(kept_alive).status == 200
        kept_alive.sendall(b"GET / HTTP/1.1\r\nX: ")
        starts = b"", b"GET / HTTP/1.1\r\nX: ", post_bytes(CHAT, b" " * 99_999)[:-99_999]
        slow = [kept_alive, *(sockets(gateway.connect(start)) for start in starts)]

        def trickle():
            time.sleep(0.1)
            waiting = [raw for raw in slow if not select.select([raw], [], [], 0)[0]]
            for raw in waiting:
                with contextlib.suppress(ConnectionError):
                    raw.sendall(b"a")
            return not waiting

        wait_until(trickle)
        assert [read_answer(raw).status for raw in slow] == [408] * 4


def test_a_body_that_keeps_coming_may_take_longer_than_the_deadline(scripted):
    def pieces():
        for _ in range(30):
            time.sleep(0.1)
            yield b" " * 20_000
        yield json.dumps(BODIES[CHAT]).encode()

    with Gateway(scripted.endpoint, "--idle-timeout", 2) as gateway:
        assert gateway.ask(CHAT, pieces()).status == 200


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\nX: ", post_bytes(CHAT, b"{}")[:-1]], ids=["headers", "body"])
def test_slow_clients_make_room(scripted, sockets, start):
    """More of them than the gateway has places."""
    with Gateway(scripted.endpoint, "--max-connections", 2) as gateway:
        slow = [sockets(gateway.connect(start)) for _ in range(150)]
        assert gateway.ask(CHAT, BODIES[CHAT]).status == 200
        answer = read_answer(select.select(slow, [], [], 0)[0][0])
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_loses_its_place(scripted, sockets, stream):
    body = {"prompt": "a" * 30_000, "echo": True, "max_tokens": 0, "n": 128, "stream": stream}
    with Gateway(scripted.endpoint, "--idle-timeout", 1) as gateway:
        raw = sockets(socket.socket())
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.connect(gateway.address)
        raw.sendall(post_bytes("/v1/completions", {**body, "prompt": [body["prompt"]] * 4}))
        wait_until(lambda: "/v1/completions 499" in gateway.log)


def test_a_crowd_that_mostly_misbehaves(start_daemon, keys):
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE, "--ctx", CONTEXT, prefix=DESCRIPTORS)
    flags = "--max-connections", 16, "--max-memory", "32M", "--idle-timeout", 2
    cap = [f"--as={320 << 20}"] * MEASURED
    with Gateway(daemon.endpoint, *keys, *flags, prefix=(*DESCRIPTORS, *cap)) as gateway:
        descriptors = Path(f"/proc/{gateway.process.pid}/fd")
        idle, open_when_idle = gateway.mib("VmRSS"), len(list(descriptors.iterdir()))
        outcomes = HttpCrowd(gateway, 300_000).run(435, 1)
        assert outcomes["behave", 200] == 60 and outcomes["half_close", 200]
        wait_until(lambda: len(list(descriptors.iterdir())) <= open_when_idle)  # the start may still have had one
        wait_until(lambda: not (queue := daemon.client.status().queue).running + queue.waiting)
        assert not MEASURED or gateway.mib("VmHWM") < idle + 32 + 24
