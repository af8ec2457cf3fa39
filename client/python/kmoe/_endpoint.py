"""Finds the daemon, by the rules of proto/support/endpoint.c."""

import os
import socket
import stat
from contextlib import suppress

from ._errors import AccessDenied, NoDaemon

SYSTEM_SOCKET = "/run/kmoe/kmoed.sock"
TEMPORARY = "/tmp"


def _user_folders() -> list[str]:
    """The preferred one first."""
    folders = [f"{TEMPORARY}/kmoe-{os.geteuid()}"]
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    # After su, the variable may still name the first user's folder.
    with suppress(OSError):
        if runtime.startswith("/") and os.stat(runtime).st_uid == os.geteuid():
            folders.insert(0, f"{runtime}/kmoe")
    return folders


def _is_private(folder: str) -> bool:
    """Whoever can write to the folder can put a socket of their own there, and read the prompts."""
    try:
        info = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o022


def _listens(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except PermissionError:
            raise AccessDenied(
                f"you may not use the daemon's socket, {path}; run as its owner, or join its group"
            ) from None
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True


def is_absent(endpoint: str) -> bool:
    """Only an ipc endpoint can be known to have no listener."""
    return endpoint.startswith("ipc://") and not _listens(endpoint.removeprefix("ipc://"))


def _lock_size(endpoint: str) -> int | None:
    with suppress(OSError):
        if endpoint.startswith("ipc://"):
            return os.lstat(endpoint.removeprefix("ipc://") + ".lock").st_size
    return None


def may_return(endpoint: str) -> bool:
    """Whether the socket has a lock that "kmoe stop" has not marked."""
    return _lock_size(endpoint) not in (None, 1)


def is_stopped(endpoint: str) -> bool:
    """Whether "kmoe stop" has marked the socket's lock, or systemd has removed its folder."""
    folder = os.path.dirname(endpoint.removeprefix("ipc://")) if endpoint.startswith("ipc://") else ""
    return _lock_size(endpoint) == 1 or not os.path.exists(folder or ".")


def find() -> str:
    """The first live one of this user's default endpoints and the system's."""
    folders = _user_folders()
    for folder in filter(_is_private, folders):
        with suppress(AccessDenied):
            if _listens(f"{folder}/kmoed.sock"):
                return f"ipc://{folder}/kmoed.sock"
    if _listens(SYSTEM_SOCKET):
        return f"ipc://{SYSTEM_SOCKET}"
    raise NoDaemon(
        f"no daemon is running (looked at ipc://{folders[0]}/kmoed.sock and ipc://{SYSTEM_SOCKET}); start one with "
        '"kmoed --model PATH", or with "systemctl start kmoed" if the service is installed'
    )


def explain_absence(endpoint: str) -> AccessDenied | NoDaemon:
    """ZeroMQ does not say why it could not connect."""
    try:
        if endpoint.startswith("ipc://"):
            _listens(endpoint.removeprefix("ipc://"))
    except AccessDenied as denied:
        return denied
    return NoDaemon(f'no daemon is listening at {endpoint}; start one with "kmoed --model PATH --listen {endpoint}"')
