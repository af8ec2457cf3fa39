"""Starts kmoe serve, and talks plain HTTP to it."""

import http.client
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from urllib.parse import urlsplit

from harness import BIN, PATIENCE, wait_until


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


class Gateway:
    """On a free port. It must exit cleanly, so that sanitizers are heard."""

    def __init__(self, endpoint, *flags, env=None):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [BIN / "kmoe", "--connect", endpoint, "serve", "--port", 0, *flags]
        env = {**os.environ, "KMOE_API_KEY": "", **(env or {})}
        self.process = subprocess.Popen(map(str, command), stdout=self.output, stderr=self.output, env=env)

    @property
    def log(self):
        return os.pread(self.output.fileno(), 1 << 24, 0).decode()

    def __enter__(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on http://\S+:(\d+) ", self.log)

        self.url = f"http://127.0.0.1:{wait_until(listening)[1]}"
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log
        self.output.close()

    def send(self, path, body=None, headers=None, method=None, timeout=PATIENCE):
        """Returns the connection. A body that is a dict goes as JSON."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=timeout)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *arguments, **keywords):
        connection = self.send(*arguments, **keywords)
        with connection.getresponse() as response:
            answer = Answer(response.status, response.headers, response.read().decode())
        connection.close()
        return answer
