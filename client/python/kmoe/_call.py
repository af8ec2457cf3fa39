"""One request: its replies, and noticing a daemon that is absent or gone."""

import errno
import weakref
from typing import Generic, Literal, TypeVar

import zmq

from . import _connection, _endpoint, protocol
from ._errors import AccessDenied, DaemonLost, Error, InvalidArgument, Unsupported, from_daemon
from ._keys import Keys

_REQUEST_LIMIT = (16 << 20) - 16  # with room for an id
Body = TypeVar("Body")
Loss = Literal["shutdown", "crash", "stays down"]


class Call(Generic[Body]):
    """Sends `request`. As an iterator, it gives the bodies of one type, and closes at the end or on any exception.

    Closing it cancels the request.
    """

    def __init__(
        self, endpoint: str, keys: Keys | None, silence_limit: float, request: protocol.Request, body: type[Body]
    ) -> None:
        self._endpoint, self._silence_limit, self._body = endpoint, silence_limit, body
        self._keys = None if endpoint.startswith("ipc://") else keys
        self._answered = False
        self.loss: Loss | None = None
        """How the daemon went, if the request has ended for that reason."""
        if (size := request.ByteSize()) > _REQUEST_LIMIT:
            raise InvalidArgument(f"the request has {size:,} bytes, and the most is 16 MiB; send fewer tokens")
        try:
            self._connection = _connection.start(endpoint, self._keys, request)
        except zmq.ZMQError as error:
            if error.errno in (errno.EINVAL, errno.EPROTONOSUPPORT):
                raise InvalidArgument(
                    f'"{endpoint}" is not an endpoint; write ipc:///PATH or tcp://127.0.0.1:PORT'
                ) from None
            raise Error(f"cannot connect to {endpoint}: {error}") from None
        self._id = request.id
        self.close = weakref.finalize(self, self._connection.end, self._id)

    def __iter__(self) -> "Call[Body]":
        return self

    def __next__(self) -> Body:
        try:
            while self.close.alive:
                reply = self._receive()
                body = getattr(reply, reply.WhichOneof("body") or "", None)
                if isinstance(body, protocol.Error):
                    if body.code == protocol.Error.STOPPING:
                        self.loss = "stays down" if body.stays_down else "shutdown"
                    elif body.fatal:
                        self.loss = "crash"
                    raise from_daemon(body)
                if reply.last:
                    self.close()
                if isinstance(body, self._body):
                    return body
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def _receive(self) -> protocol.Reply:
        reply = self._connection.receive(self._id, self._silence_limit)
        if reply is None and self._connection.event is not None:
            raise self._explain_event(self._connection.event)
        if reply is None:
            raise DaemonLost(
                f"the daemon at {self._endpoint} has been silent for {self._silence_limit:.3g} s; see its log"
            )
        if not reply.version:
            raise Error(f"the program at {self._endpoint} does not speak kmoe's protocol")
        if reply.version != protocol.VERSION_CURRENT:
            raise Unsupported(
                f"the daemon speaks version {reply.version} of the protocol, and this client version "
                f"{protocol.VERSION_CURRENT}; install both from one release, and restart the daemon"
            )
        self._answered = True
        return reply

    def _explain_event(self, event: int) -> Error:
        if event == zmq.EVENT_CONNECT_RETRIED:
            absence = _endpoint.explain_absence(self._endpoint)
            self.loss = None if isinstance(absence, AccessDenied) else "shutdown"
            return absence
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and self._keys:
            return AccessDenied(
                f"the daemon at {self._endpoint} does not allow this key; add the line "
                f'"public {self._keys.public.decode()}" to its --allowed-keys'
            )
        self.loss = "crash"
        if self._answered:
            return DaemonLost(f"the daemon at {self._endpoint} went away before it finished the reply; see its log")
        cause = "the daemon's key is another or it uses none, " if self._keys else "it needs key and daemon_key, "
        return DaemonLost(
            f"{self._endpoint} closed the connection without a reply: "
            f"{'' if self._endpoint.startswith('ipc://') else cause}kmoed has stopped or has too many connections, "
            "or that is another program; see the daemon's log"
        )
