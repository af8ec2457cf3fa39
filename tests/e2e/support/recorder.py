"""An HTTP server that lists one model, refuses every other request, and keeps each request's line and headers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.requestline}\n{self.headers}")
        listed = self.path == "/v1/models"
        body = json.dumps({"data": [self.server.model]} if listed else {"error": {"message": "refused"}}).encode()
        self.send_response(200 if listed else 400)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class Recorder(ThreadingHTTPServer):
    def __init__(self, **model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model = {"id": "recorded", "context_length": 131072, "max_output_tokens": 16384, **model}
        self.requests, self.url = [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
