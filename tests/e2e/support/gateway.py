"""Starts kmoe serve, and talks plain HTTP to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from chats import HELLO
from harness import BIN, PATIENCE, wait_until

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99},
}


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]


def answer_of(response):
    with response:
        return Answer(response.status, response.headers, response.read().decode())


def read_answer(raw):
    """The next answer on a socket."""
    response = http.client.HTTPResponse(raw)
    response.begin()
    return answer_of(response)


def post_bytes(path, body, key=None):
    """A whole request. A body that is a dict goes as JSON."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    return (head + (f"x-api-key: {key}\r\n" if key else "") + "\r\n").encode() + data


class Gateway:
    """On a free port. It must exit cleanly, so that sanitizers are heard. `prefix` is a command to run it under."""

    def __init__(self, endpoint, *flags, env=None, prefix=(), bin_dir=BIN):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*prefix, bin_dir / "kmoe", "--connect", endpoint, "serve", "--port", 0, *flags]
        env = {**os.environ, "KMOE_API_KEY": "", **(env or {})}
        self.process = subprocess.Popen(map(str, command), stdout=self.output, stderr=self.output, env=env)

    @property
    def log(self):
        return os.pread(self.output.fileno(), 1 << 24, 0).decode()

    def __enter__(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on http://\S+:(\d+) ", self.log)

        self.address = ("127.0.0.1", int(wait_until(listening)[1]))
        self.url = "http://{}:{}".format(*self.address)
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log
        self.output.close()

    def mib(self, name):
        """A figure from /proc: VmRSS for resident memory, VmHWM for its peak, or VmPeak for that of all mappings."""
        return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) >> 10

    def connect(self, sent=b""):
        """A socket, on which these bytes have been sent."""
        raw = socket.create_connection(self.address, PATIENCE)
        raw.sendall(sent)
        return raw

    def send(self, path, body=None, headers=None, method=None, timeout=PATIENCE):
        """Returns the connection. A body that is a dict goes as JSON."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=timeout)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *arguments, **keywords):
        connection = self.send(*arguments, **keywords)
        answer = answer_of(connection.getresponse())
        connection.close()
        return answer
