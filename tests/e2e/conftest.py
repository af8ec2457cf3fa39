"""Fixtures for tests of the real programs, which are in $KMOE_BIN (default: build/bin)."""

import collections
import ctypes
import functools
import gc
import itertools
import os
import re
import tempfile
from pathlib import Path

import pytest

# Imports and fixtures make many objects and few cycles. Large arrays stay on the heap, so their pages fault only once.
gc.set_threshold(100_000)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)

pytest.register_assert_rewrite("harness", "drafters")

from conversions import widen, with_every_expert  # noqa: E402
from fd_store import FdStore  # noqa: E402
from gateway import Gateway  # noqa: E402
from harness import ONE_CORE, Daemon  # noqa: E402
from model_files import write_folder  # noqa: E402
from scripted import ScriptedDaemon  # noqa: E402

LEAVE_TO_ASAN = os.environ.pop("KMOE_LEAVE_TO_ASAN", "")  # a pytest that a test starts leaves nothing out
ALL_LEFT_OUT = pytest.StashKey[bool]()


@pytest.fixture(scope="session", autouse=True)
def private_home():
    """Keeps every program away from the user's own sockets, caches, state and service manager."""
    with tempfile.TemporaryDirectory(prefix="kmoe-") as folder, pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, folder)
        for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "RUNTIME_DIRECTORY", "STATE_DIRECTORY"):
            patch.delenv(name, raising=False)
        yield Path(folder)


def daemons():
    """Yields a function that starts daemons, and then stops them. Each must exit cleanly, so sanitizers are heard."""
    started = []
    numbers = itertools.count()
    # A socket's path has at most 107 bytes, which pytest's own folders can pass.
    with tempfile.TemporaryDirectory(prefix="kmoe-") as top:

        def start(model, *flags, wait=True, **keywords):
            folder = Path(top) / str(next(numbers))
            os.mkdir(folder, 0o700)
            started.append(Daemon(folder, model, *flags, **keywords))
            if wait:
                started[-1].wait_ready()
            return started[-1]

        yield start
        unclean = [daemon.log for daemon in started if not daemon.ended and daemon.stop() != 0]
        assert not unclean, "\n".join(unclean)


@pytest.fixture
def start_daemon():
    """start_daemon(model, *flags, wait=True, env=None, listen=True, bin_dir=BIN, prefix=()) gives a harness.Daemon."""
    yield from daemons()


@pytest.fixture(scope="module")
def start_module_daemon():
    """Likewise, for a daemon that the tests of one file share."""
    yield from daemons()


@pytest.fixture
def fd_store(private_home, start_daemon):
    fd_store = FdStore(private_home / "fd_store", start_daemon)
    yield fd_store
    fd_store.close()


@pytest.fixture
def cpu_logits(start_daemon):
    """cpu_logits(model, tokens, *flags) starts a daemon with no GPU for one prompt."""

    def compute(model, tokens, *flags):
        daemon = start_daemon(model, *ONE_CORE, "--ctx", len(tokens), *flags)
        logits = daemon.client.logits(tokens)
        assert daemon.stop() == 0, daemon.log
        return logits

    return compute


@pytest.fixture(scope="session")
def without_ties(tmp_path_factory):
    """without_ties(folder) gives that model with F32 weights, and with every expert chosen for every token.

    No batch then rounds its activations and no router has a tie, so two runs on any tokens agree in every row.
    """

    @functools.cache
    def make(folder):
        scratch = tmp_path_factory.mktemp("widened")
        return with_every_expert(write_folder(scratch, *widen(folder, scratch)), tmp_path_factory.mktemp("model"))

    return make


@pytest.fixture(scope="module")
def scripted_daemon():
    with ScriptedDaemon() as daemon:
        yield daemon


@pytest.fixture
def scripted(scripted_daemon):
    """A daemon whose replies the test dictates, as it was at first."""
    scripted_daemon.scripts.clear()
    scripted_daemon.sampling = None
    scripted_daemon.load()
    return scripted_daemon


@pytest.fixture(scope="module")
def gateway(scripted_daemon):
    with Gateway(scripted_daemon.endpoint) as started:
        yield started


def sanitizer_stride(item):
    """Most tests sweep many cases through one path. A sanitizer makes them ten times slower, so it gets a share."""
    marker = item.get_closest_marker("sanitizer_every")
    return marker.args[0] if marker else 3


@functools.cache
def same_in_any_build(path):
    """Not so for a file that asks which build it has, or for the folders that check the optimised kernels' numbers."""
    return path.parent.name not in ("models", "engine") and not re.search("SANITIZE|ASAN_OPTIONS", path.read_text())


def is_wanted(item, number):
    if "KMOE_EVERY" in os.environ:
        return number % int(os.environ["KMOE_EVERY"]) == 0
    is_sanitized = number % sanitizer_stride(item) == 0
    if os.environ.get("SANITIZE"):
        return is_sanitized
    stays = item.get_closest_marker("plain_only") or item.get_closest_marker("threads")
    return not (LEAVE_TO_ASAN and is_sanitized and same_in_any_build(item.path) and not stays)


def pytest_collection_modifyitems(config, items):
    """A sanitizer's build runs every Nth of each test's cases, from the first. KMOE_EVERY=N sets that for any build.

    With KMOE_LEAVE_TO_ASAN=1, the plain build leaves out the cases for which ASan's makes the same checks.
    """
    numbers = collections.defaultdict(itertools.count)
    dropped = [item for item in items if not is_wanted(item, next(numbers[item.path, item.originalname]))]
    config.hook.pytest_deselected(items=dropped)
    config.stash[ALL_LEFT_OUT] = len(dropped) == len(items) > 0
    items[:] = [item for item in items if item not in dropped]


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and session.config.stash.get(ALL_LEFT_OUT, False):
        session.exitstatus = pytest.ExitCode.OK
    gc.freeze()  # or Python's exit would search all objects for cycles, several times
