"""A model hub on a free port of the loopback, with the faults that networks and mirrors have."""

import collections
import functools
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"
MIB = 1 << 20
PAGE = 3  # files in one page of a listing


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Sparse:
    """A file of the disk that is too large to hash, or to send: a range past its first 64 MiB is empty."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return self.path.stat().st_size

    def __getitem__(self, part):
        with self.path.open("rb") as file:
            file.seek(part.start)
            return file.read(max(0, min(part.stop, 64 * MIB) - part.start))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pulled(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.rstrip("\n"))


def refusal(result):
    assert result.returncode and not result.stdout
    return result.stderr


@functools.lru_cache(maxsize=32)
def entry(path, data):
    if isinstance(data, Sparse):
        return entry(path, b"") | {"lfs": {"oid": hashlib.sha256(path.encode()).hexdigest(), "size": len(data)}}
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
        sent, revision = self.headers["Authorization"], path.split("/", 6)[-1]
        if hub.outages:
            status, headers = hub.outages.pop(0)
            self.send(status, b"<html>", headers)
        elif (hub.token and sent != f"Bearer {hub.token}") or sent in hub.expired:
            self.send(401, headers={"X-Error-Code": hub.refusal})
        elif path.startswith(f"/api/models/{REPOSITORY}/") and revision not in (*hub.revisions, hub.commit):
            self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path.startswith(f"/api/models/{REPOSITORY}/revision/"):
            self.send(200, json.dumps({"sha": hub.commit}).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            self.send_page(int(address.query) if address.query.isdigit() else 0)
        elif (name := path.removeprefix(f"/{REPOSITORY}/resolve/{hub.commit}/")) not in hub.files:
            self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.storage:
            self.send(302, headers={"Location": f"{hub.storage.url}{self.path}?{self.headers['Range']}"})
        elif hub.signs_ranges and address.query != self.headers["Range"]:
            self.send(403)
        else:
            self.send_file(name)

    def send_page(self, first):
        entries = [entry(*file) for file in self.server.files.items()]
        link = {"Link": f'<{self.server.url}{urlsplit(self.path).path}?{first + PAGE}>; rel="next"'}
        self.server.files |= self.server.uploads
        self.send(200, json.dumps(entries[first : first + PAGE]).encode(), link if first + PAGE < len(entries) else {})

    def send_file(self, name):
        hub = self.server
        data = hub.spoiled.get(name, hub.files[name])
        wanted = hub.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), int(wanted[2] or len(data)) + 1) if wanted else (0, len(data))
        if hub.max_range and not (wanted and wanted[2] and end - start <= hub.max_range):
            return self.send(400)
        end = min(end, len(data), start + (hub.max_reply or len(data)))
        hub.starts[name].append(start)
        hub.before_sending(name, start)
        cut = hub.cuts.pop(0) if hub.cuts else len(data)
        if cut is None:
            return self.send(503)
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"} if wanted else {}
        return self.send(206 if wanted else 200, data[start : min(end, start + cut)], headers, end - start)


class Hub(ThreadingHTTPServer):
    """`cuts` has, for each next download, the bytes after which it breaks off, or None for status 503. `spoiled` has
    what is sent in place of a file, `uploads` the files that arrive during a listing, and `starts` the byte at which
    each download of a file began. `outages` has the status and headers for each next request. A range over `max_range`
    is refused, and one over `max_reply` is shortened. Storage that `signs_ranges` serves only the one that the hub was
    asked for."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.spoiled, self.uploads, self.cuts = files, {}, {}, []
        self.token, self.refusal, self.ranges, self.storage = None, "RepoNotFound", True, None
        self.outages, self.expired, self.revisions = [], [], ["main"]
        self.max_range, self.max_reply, self.signs_ranges = None, None, False
        self.before_sending = lambda name, start: None
        self.requests, self.starts = [], collections.defaultdict(list)

    @property
    def commit(self):
        return git_hash(json.dumps([entry(*file) for file in self.files.items()]).encode())

    def handle_error(self, request, client_address):
        """A client may hang up."""

    def environment(self, home):
        """Variables that send a client here, and nowhere else."""
        unset = "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"
        unset += "HF_PROFILE", "HF_HUB_DISABLE_SYMLINKS"
        places = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": f"{home}/hub", "no_proxy": "*"}
        return dict.fromkeys(unset, "") | places

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
