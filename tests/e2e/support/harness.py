"""Starts kmoed, and talks to it through the protocol or the kmoe command."""

import importlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zmq
from seeded import SEEDED, unpacked

ROOT = Path(__file__).resolve().parents[3]
FORBID = ROOT / "tests/e2e/support/forbid.py"
BIN = Path(os.environ.get("KMOE_BIN", ROOT / "build/bin")).resolve()
DEMO_MODEL = ROOT / "client/demo/tiny-austen"
MODELS = ROOT / "tests/fixtures/models"
CASES = sorted(path.parent.name for path in MODELS.glob("*/case.json"))
FAMILY_FOLDERS = {
    path.parent.name: path.parent
    for path in sorted([*MODELS.parent.glob("families/*/case.json"), *SEEDED.glob("*/case.json")])
}
FAMILIES = list(FAMILY_FOLDERS)
# Those with linear attention, sparse attention or compressed KV, which have logits of a long prompt too.
HYBRID_FAMILIES = [name for name, folder in FAMILY_FOLDERS.items() if (folder / "long.npz").exists()]
# For tests that compute much. Files of tests run side by side, and spinning workers would take each other's cores.
ONE_CORE = ("--gpus", 0, "--threads", 1)
HAS_AMX = "amx_int8" in Path("/proc/cpuinfo").read_text()
# AMX rounds differently from so many tokens on. With these flags, the others in a batch change next to nothing.
SAME_IN_ANY_BATCH = ("--isa", "avx512") if HAS_AMX else ()
PATIENCE = 120  # seconds; it only keeps a broken build from hanging the tests


def generate_protocol(folder):
    subprocess.run(["protoc", f"-I{ROOT / 'proto'}", f"--python_out={folder}", "kmoe.proto"], check=True)


def import_protocol():
    with tempfile.TemporaryDirectory() as folder:
        generate_protocol(folder)
        sys.path.insert(0, folder)
        try:
            return importlib.import_module("kmoe_pb2")
        finally:
            sys.path.remove(folder)


pb = import_protocol()


def run(program, *arguments, env=None, bin_dir=BIN, **keywords):
    """Runs one of the programs to its end; its output is text unless text=False."""
    keywords = {"capture_output": True, "text": True, "timeout": PATIENCE, **keywords}
    return subprocess.run([bin_dir / program, *map(str, arguments)], env={**os.environ, **(env or {})}, **keywords)


def preloading(name):
    """The environment that preloads tests/e2e/preload/NAME.c, under a sanitizer too."""
    return {"LD_PRELOAD": str(BIN.parent / f"tests/{name}.so"), "ASAN_OPTIONS": "verify_asan_link_order=0"}


def wait_until(condition):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def cpu_ticks(pid):
    """The time that a process has run, in hundredths of a second."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def row_errors(got, expected):
    assert got.shape == expected.shape
    assert np.isfinite(got).all()
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def logits_error(got, expected):
    """The relative error of the worst row. Rounding can flip a near tie in a top-k, so the prompt must have none."""
    return float(row_errors(got, expected).max())


def logits_distance(first, second):
    """The relative error of the median row. It can show that two results differ, but never alone that they agree."""
    return float(np.median(row_errors(first, second)))


def logprobs_error(client, prompt, reply):
    """The worst difference of a reply's log-probabilities from those of one prompt that `client` computes anew."""
    rows = client.logits(prompt + ids_of(reply))[len(prompt) - 1 : -1].astype("f8")
    expected = rows[np.arange(len(rows)), ids_of(reply)] - np.log(np.exp(rows).sum(1))
    return float(abs(expected - [token.logprob for token in reply.tokens]).max())


# For each fixture, the bound on every row: token by token, and on any path. With float weights, the first is set by
# the F16 KV cache, and the second by prompts' activations in BF16. Quantised weights take 8-bit activations.
FLOAT_TOLERANCES = 0.001, 0.02
TOLERANCES = {
    "deepseek-v2": (0.001, 0.025),
    "deepseek-v2-lite": (0.002, 0.025),
    "deepseek-v3.2": (0.002, 0.03),
    "glm-5": (0.001, 0.03),
    "glm5-next": (0.001, 0.03),
    "deepseek-v3-fp8": (0.01, 0.03),  # its absorbed matrices are derived in BF16
    "qwen3-next": (0.001, 0.08),  # these have RMSNorm on heads of 8 values, which may all be small
    "qwen3.5": (0.001, 0.04),
    "qwen3.5-moe": (0.001, 0.05),
    "gpt-oss-mxfp4": (0.025, 0.025),
    "kimi-k2-int4": (0.02, 0.03),
    "deepseek-v4": (0.08, 0.08),
    "deepseek-v4.1": (0.02, 0.03),
    "deepseek-v3-q4_k_m": (0.04, 0.05),
    "qwen3-moe-q4_k_m": (0.025, 0.03),
    "qwen3-moe-wide-experts": (0.025, 0.03),
}
# The fixtures' prompts have 134 tokens. Chunks of this size end with a pass of 2, for the decode kernels.
CHUNK = 66


@dataclass
class Case:
    """A tiny model, a prompt, and the logits that transformers computes for it."""

    model: Path
    tokens: list[int]
    logits: np.ndarray
    decode_tolerance: float
    tolerance: float


def load_case(name):
    folder = unpacked(FAMILY_FOLDERS[name.removeprefix("../families/")] if "/" in name else MODELS / name)
    case = json.loads((folder / "case.json").read_text())
    logits = np.load(folder / "logits.npy").astype(np.float32)
    return Case(folder / case["model"], case["tokens"], logits, *TOLERANCES.get(folder.name, FLOAT_TOLERANCES))


def load_family(name):
    return load_case(f"../families/{name}")


class Refused(Exception):
    """The daemon answered with an Error; `code` is its name."""

    def __init__(self, error):
        self.code = pb.Error.Code.Name(error.code)
        self.message, self.fatal = error.message, error.fatal
        super().__init__(f"{self.code}: {self.message}")


class Client:
    """One connection. Request bodies are keywords, as in send(generate={"tokens": [1]})."""

    def __init__(self, endpoint, **socket_options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        limits = {"rcvtimeo": PATIENCE * 1000, "sndtimeo": PATIENCE * 1000}
        for name, value in {"linger": 0, "reconnect_ivl": 5, **limits, **socket_options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)
        self.ids = itertools.count(1)
        self.unclaimed = {}

    def close(self):
        self.socket.close()

    def send(self, **body):
        request = pb.Request(version=pb.VERSION_CURRENT, id=next(self.ids), **body)
        self.socket.send(request.SerializeToString())
        return request.id

    def receive(self, request_id):
        """The next reply to one request, whatever it is."""
        while not self.unclaimed.get(request_id):
            reply = pb.Reply.FromString(self.socket.recv())
            self.unclaimed.setdefault(reply.id, []).append(reply)
        return self.unclaimed[request_id].pop(0)

    def collect(self, request_id):
        """The bodies of a request's remaining replies, without Progress."""
        bodies, deadline = [], time.monotonic() + PATIENCE
        while True:
            reply = self.receive(request_id)
            kind = reply.WhichOneof("body")
            if kind == "error":
                assert reply.last
                raise Refused(reply.error)
            if kind != "progress":
                bodies.append(getattr(reply, kind))
                deadline = time.monotonic() + PATIENCE
            assert time.monotonic() < deadline, "the request gets nothing but Progress"
            if reply.last:
                return bodies

    def collect_generated(self, request_id):
        """One Generated that holds all the tokens."""
        whole = pb.Generated()
        for part in self.collect(request_id):
            whole.MergeFrom(part)
        return whole

    def collect_logits(self, request_id):
        parts = self.collect(request_id)
        return np.concatenate([np.frombuffer(p.values, "<f4").reshape(p.rows, p.vocabulary) for p in parts])

    def call(self, **body):
        return self.collect(self.send(**body))

    def status(self):
        return self.call(status={})[0]

    def generate(self, tokens, **fields):
        return self.collect_generated(self.send(generate={"tokens": tokens, **fields}))

    def generate_ids(self, tokens, count, **sampling):
        return ids_of(self.generate(tokens, max_tokens=count, ignore_eos=True, sampling=sampling))

    def logits(self, tokens, last_only=False):
        return self.collect_logits(self.send(logits={"tokens": tokens, "last_only": last_only}))


def ids_of(generated):
    return [token.id for token in generated.tokens]


class Daemon:
    """A running kmoed with a connection to it in `client`. Tests get one from the start_daemon fixture.

    `listen` is an endpoint, True for a socket in `folder`, or False for the default one, which is then under `folder`.
    `prefix` is a command to run it under.
    """

    def __init__(self, folder, model, *flags, env=None, listen=True, bin_dir=BIN, prefix=()):
        self.folder = folder
        self.bin_dir = bin_dir
        self.env = {"XDG_RUNTIME_DIR": str(folder), "XDG_STATE_HOME": str(folder), **(env or {})}
        self.endpoint = f"ipc://{folder}/kmoed.sock" if listen is True else listen or f"ipc://{folder}/kmoe/kmoed.sock"
        self.ended = False
        command = [*prefix, bin_dir / "kmoed", *flags]
        command += ["--model", model] if model else []
        command += ["--listen", self.endpoint] if listen else []
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(map(str, command), stdout=log, stderr=log, env={**os.environ, **self.env})
        self.clients = []
        self.client = self.connect()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def connect(self, **socket_options):
        self.clients.append(Client(self.endpoint, **socket_options))
        return self.clients[-1]

    def wait_ready(self):
        def answered():
            assert self.process.poll() is None, f"kmoed ended with status {self.process.returncode}:\n{self.log}"
            return self.client.socket.poll(20)

        def ready():
            request_id = self.client.send(status={})
            wait_until(answered)
            return self.client.receive(request_id).status.state == pb.Status.READY

        wait_until(ready)

    def command(self, *arguments):
        """The command line of a kmoe that talks to this daemon."""
        return [str(self.bin_dir / "kmoe"), "--connect", self.endpoint, *map(str, arguments)]

    def kmoe(self, *arguments, **keywords):
        """Runs kmoe against this daemon, with subprocess.run's keywords."""
        return run("kmoe", "--connect", self.endpoint, *arguments, bin_dir=self.bin_dir, **keywords)

    def wait(self):
        """Waits for the daemon to end, and returns its exit status, which the test then answers for."""
        self.ended = True
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            for client in self.clients:
                client.close()

    def stop(self):
        self.process.terminate()
        return self.wait()
