"""A model hub on a free port of the loopback, with the faults that networks and mirrors have."""

import collections
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"
PAGE = 3  # files in one page of a listing


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def entry(path, data):
    about = {"type": "file", "path": path, "oid": git_hash(data), "size": len(data)}
    large = path.endswith((".gguf", ".safetensors"))
    return about | ({"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}} if large else {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        path = unquote(address.path)
        hub.requests.append((self.path, self.headers))
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.send(401, headers={"X-Error-Code": hub.refusal})
        elif path == f"/api/models/{REPOSITORY}/revision/main":
            self.send(200, json.dumps({"sha": hub.commit}).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}/revision/"):
            self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path == f"/api/models/{REPOSITORY}/tree/main":
            self.send_page(int(address.query) if address.query.isdigit() else 0)
        elif (name := path.removeprefix(f"/{REPOSITORY}/resolve/{hub.commit}/")) in hub.files:
            self.send(302, headers={"Location": hub.storage.url + self.path}) if hub.storage else self.send_file(name)
        else:
            self.send(404, headers={"X-Error-Code": "RepoNotFound"})

    def send_page(self, first):
        entries = [entry(*file) for file in self.server.files.items()]
        link = {"Link": f'<{self.server.url}{urlsplit(self.path).path}?{first + PAGE}>; rel="next"'}
        self.server.files |= self.server.uploads
        self.send(200, json.dumps(entries[first : first + PAGE]).encode(), link if first + PAGE < len(entries) else {})

    def send_file(self, name):
        hub = self.server
        data = hub.spoiled.get(name, hub.files[name])
        wanted = hub.ranges and re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(wanted[1]) if wanted else 0
        hub.starts[name].append(start)
        cut = hub.cuts.pop(0) if hub.cuts else len(data)
        if cut is None:
            return self.send(503)
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if wanted else {}
        return self.send(206 if wanted else 200, data[start : start + cut], headers, len(data) - start)


class Hub(ThreadingHTTPServer):
    """`cuts` has, for each next download, the bytes after which it breaks off, or None for status 503. `spoiled` has
    what is sent in place of a file, `uploads` the files that arrive during a listing, and `starts` the byte at which
    each download of a file began."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.spoiled, self.uploads, self.cuts = files, {}, {}, []
        self.token, self.refusal, self.ranges, self.storage = None, "RepoNotFound", True, None
        self.requests, self.starts = [], collections.defaultdict(list)

    @property
    def commit(self):
        return git_hash(json.dumps([entry(*file) for file in self.files.items()]).encode())

    def handle_error(self, request, client_address):
        """A client may hang up."""

    def environment(self, home):
        """Variables that send a client here, and nowhere else."""
        unset = "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"
        places = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": f"{home}/hub", "no_proxy": "*"}
        return dict.fromkeys(unset, "") | places

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
