"""Stalls one of a daemon's workers, or its disk."""

import contextlib
import ctypes
import os
from pathlib import Path

import pytest
from harness import preloading

# With a shard for each worker, neither can do the work of the other.
TWO_SHARDS = ("--gpus", 0, "--threads", 2, "--shards", 2)
SEIZE, INTERRUPT, DETACH, ANY_THREAD = 0x4206, 0x4207, 17, 0x40000000


@contextlib.contextmanager
def frozen_worker(daemon):
    """For a daemon with TWO_SHARDS. Gives a function that is true once, when the daemon's exit has ended the worker."""
    tasks = Path(f"/proc/{daemon.process.pid}/task")
    [thread] = (int(path.parent.name) for path in tasks.glob("*/comm") if "worker" in path.read_text())
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(SEIZE, thread, None, None):
        pytest.skip("ptrace is forbidden here")
    ptrace(INTERRUPT, thread, None, None)
    os.waitpid(thread, ANY_THREAD)
    try:
        yield lambda: os.waitpid(thread, ANY_THREAD | os.WNOHANG)[0]
    finally:
        ptrace(DETACH, thread, None, None)


class BusyDisk:
    """The syncs of the expert counts wait while `switch` exists."""

    def __init__(self, folder):
        self.switch, self.path = folder / "busy", folder / "state/counts.json"
        self.switch.touch()
        self.flags = ("--expert-counts", self.path)
        self.env = preloading("slow_syncs") | {"HOLD_SYNCS_IF": str(self.switch)}

    def files(self):
        return list(self.path.parent.glob("*"))
