"""The gateway as an HTTP server: who may use it, its limits, and clients that leave."""

import codecs
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gateway import BODIES, CHAT, Gateway, post_bytes, read_answer
from harness import DEMO_MODEL, ONE_CORE, PATIENCE, run, wait_until

pytestmark = [pytest.mark.threads, pytest.mark.sanitizer_every(1)]


def test_health_models_and_metrics(scripted, gateway):
    assert gateway.ask("/health").json == {"status": "ok"}
    [model] = gateway.ask("/v1/models").json["data"]
    assert (model["id"], model["context_length"]) == ("scripted", 32768)
    assert gateway.ask(CHAT, BODIES[CHAT]).status == 200
    wait_until(lambda: f'kmoe_gateway_requests_total{{route="{CHAT}",status="200"}} ' in gateway.ask("/metrics").text)
    assert "kmoe_gateway_daemon_up 1\n" in gateway.ask("/metrics").text


def test_without_a_daemon(tmp_path):
    with Gateway("ipc:///nonexistent/kmoed.sock") as gateway:
        health, chat = gateway.ask("/health"), gateway.ask(CHAT, BODIES[CHAT])
        assert (health.status, health.json) == (503, {"status": "no_daemon"})
        assert (chat.status, chat.json["error"]["code"], chat.headers["Retry-After"]) == (503, "no_daemon", "1")
        assert gateway.ask("/").status == 200


def test_health_tells_a_fault_and_its_cause_only_to_who_may_read_the_status(scripted, gateway):
    scripted.fault = "/models/a.gguf has changed; restart the daemon"
    answer = gateway.ask("/health")
    assert (answer.status, answer.json) == (503, {"status": "fault", "reason": scripted.fault})
    with Gateway(scripted.endpoint, env={"KMOE_API_KEY": "key"}) as keyed:
        assert keyed.ask("/health", headers={"x-api-key": "key"}).json["reason"] == scripted.fault
        answer = keyed.ask("/health")
        assert (answer.status, answer.json["status"]) == (503, "fault") and "a.gguf" not in answer.text
    waited = scripted.kmoe("wait")
    assert waited.returncode and scripted.fault in waited.stderr


def test_beyond_loopback_it_needs_a_key():
    result = run("kmoe", "serve", "--host", "0.0.0.0", "--port", 0, env={"KMOE_API_KEY": ""})
    assert result.returncode == 2 and "needs an API key" in result.stderr


def test_keys_from_a_file_saved_on_windows_and_from_the_environment(scripted, tmp_path):
    (tmp_path / "keys").write_bytes(codecs.BOM_UTF8 + b"first \r\n\r\n# note\r\nsecond")
    (tmp_path / "gateway.conf").write_bytes(codecs.BOM_UTF8 + b"api-key-file = keys\r\nport = 1\r\n")
    with Gateway(scripted.endpoint, "--config", tmp_path / "gateway.conf", env={"KMOE_API_KEY": "third"}) as gateway:
        for headers in {"Authorization": "Bearer first"}, {"x-api-key": "second"}, {"Authorization": "bearer third"}:
            assert gateway.ask("/v1/models", headers=headers).status == 200
        for headers in {}, {"Authorization": "Bearer firs"}, {"x-api-key": "# note"}, {"Authorization": "first"}:
            assert {gateway.ask(path, headers=headers).status for path in ("/v1/models", "/metrics", "/status")} == {
                401
            }
            assert {gateway.ask(path, body, headers).status for path, body in BODIES.items()} == {401}
        assert gateway.ask("/health").status == gateway.ask("/").status == 200
        assert "firs" not in gateway.log


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"", "no key"), (b"a\nb c\n", "line 2"), (b'"a"', "without quotes"), ("a".encode("utf-16"), "UTF-16")],
)
def test_a_wrong_key_file_is_explained(tmp_path, text, cause):
    (tmp_path / "keys").write_bytes(text)
    result = run("kmoe", "serve", "--port", 0, "--api-key-file", tmp_path / "keys")
    assert result.returncode == 2 and cause in result.stderr


def test_host_and_origin(scripted, gateway):
    def status(server, **headers):
        return server.ask(CHAT, BODIES[CHAT], headers).status

    assert [status(gateway, Host=host) for host in ("localhost:1", "[::1]:2", "192.0.2.1")] == [200] * 3
    assert [status(gateway, Host=host) for host in ("llm.example", "localhost.example", "127.0.0.1.example")] == [
        403
    ] * 3
    origins = gateway.url, "http://app.example", "null", "http://127.0.0.1:1"
    assert [status(gateway, Origin=origin) for origin in origins] == [200, 403, 403, 403]
    with Gateway(scripted.endpoint, "--allow-host", "llm.example", "--allow-origin", "http://app.example/") as wider:
        assert status(wider, Host="LLM.example:80", Origin="http://app.example") == 200
        assert status(wider, Origin="http://app.example.org") == 403
        asked = {"Origin": "http://app.example", "Access-Control-Request-Headers": "authorization"}
        answer = wider.ask(CHAT, None, asked, "OPTIONS")
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (204, "http://app.example")


def test_a_body_past_the_limit_is_refused_whether_or_not_it_is_announced(scripted):
    body = json.dumps({"messages": [{"role": "user", "content": "a" * 5000}]}).encode()
    with Gateway(scripted.endpoint, "--max-body", "4K") as gateway:
        for sent in body, iter([body[:3000], body[3000:]]):
            answer = gateway.ask(CHAT, sent)
            assert answer.status == 413 and "--max-body" in answer.json["error"]["message"]
        assert gateway.ask(CHAT, iter([codecs.BOM_UTF8, json.dumps(BODIES[CHAT]).encode()])).status == 200


@pytest.mark.parametrize("path", BODIES)
def test_bodies_that_are_not_requests(scripted, gateway, path):
    for body in b"", b"{", b"[]", b"{}", b'{"a": NaN}', b'{"a": "\xff"}', b"[" * 100_000, b'{"stream": 1}':
        answer = gateway.ask(path, body)
        assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error"), body
        assert answer.json.get("type") == ("error" if path == "/v1/messages" else None)


@pytest.mark.parametrize("line", [b"SSH-2.0-OpenSSH_9.2 Debian", b"a b c"])
def test_a_request_line_that_is_not_http_is_refused(scripted, line):
    with Gateway(scripted.endpoint) as gateway, gateway.connect(line + b"\r\n\r\n") as raw:
        assert read_answer(raw).status == 400


def test_wrong_paths_and_methods_are_explained_and_stay_on_one_line_of_the_log(gateway):
    answer = gateway.ask("/chat/completions%0Aforged%1B", {})
    assert answer.status == 404 and "the APIs are /v1/chat/completions" in answer.json["error"]["message"]
    wait_until(lambda: r"completions\x0aforged\x1b 404" in gateway.log)
    answer = gateway.ask(CHAT)
    assert (answer.status, answer.headers["Allow"]) == (405, "POST, OPTIONS")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(scripted, gateway, stream):
    for script in {"hold": True}, {"prefill": PATIENCE}:
        before, asked = scripted.cancelled, len(scripted.requests)
        scripted.say("Hi", **script)
        connection = gateway.send(CHAT, {**BODIES[CHAT], "stream": stream})
        wait_until(lambda: len(scripted.requests) > asked)  # noqa: B023
        connection.close()
        wait_until(lambda: scripted.cancelled > before)  # noqa: B023


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prefill", [0, 1])
def test_a_client_that_shuts_its_sending_side_gets_its_answer(scripted, gateway, stream, prefill):
    scripted.say("Z", prefill=prefill)
    with gateway.connect(post_bytes(CHAT, {**BODIES[CHAT], "stream": stream})) as raw:
        raw.shutdown(socket.SHUT_WR)
        answer = read_answer(raw)
    assert answer.status == 200 and '"Z"' in answer.text
    assert answer.text.endswith("data: [DONE]\n\n") if stream else answer.json["usage"]["completion_tokens"] == 1


def test_such_a_client_gets_a_late_error_under_its_own_status(scripted, gateway):
    scripted.say("Z", prefill=1)  # which the mask forbids
    with gateway.connect(post_bytes(CHAT, {**BODIES[CHAT], "response_format": {"type": "json_object"}})) as raw:
        raw.shutdown(socket.SHUT_WR)
        answer = read_answer(raw)
    assert answer.status == 500 and "the mask forbids" in answer.json["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_such_a_client_is_cancelled_once_it_has_left(scripted, gateway, stream):
    before = scripted.cancelled
    scripted.say("Hi", hold=True)
    with gateway.connect(post_bytes(CHAT, {**BODIES[CHAT], "stream": stream})) as raw:
        raw.shutdown(socket.SHUT_WR)
        assert raw.recv(4096).startswith(b"H") and scripted.cancelled == before
    wait_until(lambda: scripted.cancelled > before)


def test_keep_alives_hold_streams_open_through_a_slow_prefill(scripted):
    """The prefill also outlasts the gateway's own idle limit."""
    with Gateway(scripted.endpoint, "--idle-timeout", 1) as gateway, ThreadPoolExecutor(4) as pool:
        for _ in BODIES:
            scripted.say("Z", prefill=3.5)
        answers = pool.map(lambda path: gateway.ask(path, {**BODIES[path], "stream": True}), BODIES)
        for answer in answers:
            before, found, _ = answer.text.partition('"Z"')
            assert found and before.count(": keep-alive\n\n") + before.count("event: ping\n") >= 2


def test_connections_past_the_limit_are_told_so(scripted):
    with Gateway(scripted.endpoint, "--max-connections", 1) as gateway:
        scripted.say("Hi", hold=True)
        connection = gateway.send(CHAT, {**BODIES[CHAT], "stream": True})
        with connection.getresponse():
            answer = gateway.ask(CHAT, BODIES[CHAT])
            assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
            assert "--max-connections" in answer.json["error"]["message"]
            assert gateway.ask("/health").status == 200
        connection.close()
        wait_until(lambda: gateway.ask(CHAT, BODIES[CHAT]).status == 200)


def test_a_stop_ends_streams_with_an_error(scripted):
    scripted.say("Hi", hold=True)
    with Gateway(scripted.endpoint) as gateway:
        connection = gateway.send(CHAT, {**BODIES[CHAT], "stream": True})
        response = connection.getresponse()
    assert b"gateway_stopping" in response.read()
    connection.close()


def test_completions_of_several_prompts_with_the_prompts_own_log_probabilities(start_daemon):
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE)
    tokens = [40, 300, 41, 500]
    logits = daemon.client.logits(tokens).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    request = {"prompt": [tokens, tokens[:1]], "echo": True, "logprobs": 1, "temperature": 0}
    with Gateway(daemon.endpoint) as gateway:
        for more in 0, 1:
            long, short = gateway.ask("/v1/completions", {**request, "max_tokens": more}).json["choices"]
            first, *rest = long["logprobs"]["token_logprobs"]
            wanted = [expected[i, token] for i, token in enumerate([*tokens[1:], expected[-1].argmax()])]
            assert first is None and rest == pytest.approx(wanted[: 3 + more], abs=0.05)
            assert max(long["logprobs"]["top_logprobs"][1].values()) == pytest.approx(expected[0].max(), abs=0.05)
            assert (short["index"], len(short["logprobs"]["tokens"])) == (1, 1 + more)
