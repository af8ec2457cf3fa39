"""The exceptions. Each one's text says what went wrong, and what to do."""

from . import protocol

INCOMPLETE = "the daemon's reply does not cover what was asked for"


class Error(Exception):
    """The base of all that this package raises."""


class NoDaemon(Error, ConnectionError):
    """Nothing listens at the endpoint."""


class DaemonLost(Error, ConnectionError):
    """The daemon stopped, died or fell silent during a request. The next request connects afresh."""


class Crashed(Error):
    """With restart_wait: the daemon has crashed twice during this request, which may be the cause."""


class AccessDenied(Error, PermissionError):
    """This user may not use the socket, or the daemon does not allow this key."""


class NotReady(Error):
    """The model is still loading."""


class Busy(Error):
    """The daemon has too many requests; try again later."""


class InvalidArgument(Error, ValueError):
    """A value is out of range or of the wrong kind, or a key file is unusable."""


class ContextExceeded(InvalidArgument):
    """The prompt has more tokens than the daemon's context."""


class DeadlineExceeded(Error, TimeoutError):
    """The request took longer than the client's deadline."""


class Unsupported(Error):
    """The daemon is of another version, or runs with --vocab-only."""


_KINDS: dict[int, type[Error]] = {
    protocol.Error.WRONG_VERSION: Unsupported,
    protocol.Error.UNSUPPORTED: Unsupported,
    protocol.Error.INVALID_ARGUMENT: InvalidArgument,
    protocol.Error.CONTEXT_EXCEEDED: ContextExceeded,
    protocol.Error.NOT_READY: NotReady,
    protocol.Error.BUSY: Busy,
    protocol.Error.STOPPING: DaemonLost,
    protocol.Error.DEADLINE_EXCEEDED: DeadlineExceeded,
}


def from_daemon(error: protocol.Error) -> Error:
    return _KINDS.get(error.code, Error)(error.message.replace('"kmoe wait"', "Client.wait()"))
