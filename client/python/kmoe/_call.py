"""One request on a connection of its own: its replies, and noticing a daemon that is absent or gone.

Closing the connection cancels the request. As no socket outlives its request, threads, forks and restarts of the daemon
need no care.
"""

import errno
import itertools
import math
import time
import weakref
from typing import Generic, TypeVar

import zmq
from google.protobuf.message import DecodeError
from zmq.utils.monitor import recv_monitor_message

from . import _endpoint, protocol
from ._errors import AccessDenied, DaemonLost, Error, InvalidArgument, Unsupported, from_daemon
from ._keys import Keys

_REQUEST_LIMIT = 16 << 20
# Replies may be a MiB each: a slow caller pauses the daemon before they fill memory.
_QUEUED_REPLIES = 32
# ZeroMQ hides refused and broken connections from the socket's user, so a monitor watches for them.
_EVENTS = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_monitors = itertools.count()
Body = TypeVar("Body")


def _close(sockets: list["zmq.Socket[bytes]"]) -> None:
    # Otherwise ZeroMQ's thread could block on telling a closed monitor of an event.
    if sockets and not sockets[0].closed:
        sockets[0].monitor(None, 0)
    for socket in sockets:
        socket.close(linger=0)


class Call(Generic[Body]):
    """Sends `request`. As an iterator, it gives the bodies of one type, and closes at the end or on any exception."""

    def __init__(
        self, endpoint: str, keys: Keys | None, silence_limit: float, request: protocol.Request, body: type[Body]
    ) -> None:
        self._endpoint, self._silence_limit, self._body = endpoint, silence_limit, body
        self._keys = None if endpoint.startswith("ipc://") else keys
        self._answered = False
        self._sockets: list[zmq.Socket[bytes]] = []  # the DEALER, and its monitor
        self.close = weakref.finalize(self, _close, self._sockets)
        frame = request.SerializeToString()
        if len(frame) > _REQUEST_LIMIT:
            raise InvalidArgument(f"the request has {len(frame):,} bytes, and the most is 16 MiB; send fewer tokens")
        try:
            self._connect().send(frame, zmq.DONTWAIT)
        except zmq.Again:
            pass  # the handshake has already been refused, which the monitor will tell
        except zmq.ZMQError as error:
            self.close()
            if error.errno in (errno.EINVAL, errno.EPROTONOSUPPORT):
                raise InvalidArgument(
                    f'"{endpoint}" is not an endpoint; write ipc:///PATH or tcp://127.0.0.1:PORT'
                ) from None
            raise Error(f"cannot connect to {endpoint}: {error}") from None
        except BaseException:  # a Ctrl-C, once the request has left
            self.close()
            raise

    def _connect(self) -> "zmq.Socket[bytes]":
        for kind in (zmq.DEALER, zmq.PAIR):
            self._sockets.append(zmq.Context.instance().socket(kind))
        socket, monitor = self._sockets
        socket.rcvhwm = _QUEUED_REPLIES
        socket.ipv6 = "[" in self._endpoint
        if self._keys:
            socket.curve_serverkey = self._keys.daemon
            socket.curve_publickey = self._keys.public
            socket.curve_secretkey = self._keys.secret
        address = f"inproc://kmoe-monitor-{next(_monitors)}"
        socket.monitor(address, _EVENTS)
        monitor.connect(address)
        socket.connect(self._endpoint)
        return socket

    def __iter__(self) -> "Call[Body]":
        return self

    def __next__(self) -> Body:
        try:
            while self.close.alive:
                reply = self._decode(self._receive())
                body = getattr(reply, reply.WhichOneof("body") or "", None)
                if isinstance(body, protocol.Error):
                    raise from_daemon(reply.error)
                if reply.last:
                    self.close()
                if isinstance(body, self._body):
                    return body
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def _receive(self) -> bytes:
        """What the daemon sent before it went is delivered first."""
        socket, monitor = self._sockets
        deadline = time.monotonic() + self._silence_limit
        while True:
            left = max(0.0, deadline - time.monotonic())
            ready = dict(zmq.zmq_poll([(monitor, zmq.POLLIN), (socket, zmq.POLLIN)], math.ceil(min(left, 3600) * 1e3)))
            if socket in ready:
                return socket.recv()
            if monitor in ready:
                raise self._explain_event(recv_monitor_message(monitor)["event"])
            if not left:
                raise DaemonLost(
                    f"the daemon at {self._endpoint} has been silent for {self._silence_limit:.3g} s; see its log"
                )

    def _decode(self, frame: bytes) -> protocol.Reply:
        try:
            reply: protocol.Reply = protocol.Reply.FromString(frame)
        except DecodeError:
            reply = protocol.Reply()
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
            return _endpoint.explain_absence(self._endpoint)
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and self._keys:
            return AccessDenied(
                f"the daemon at {self._endpoint} does not allow this key; add the line "
                f'"public {self._keys.public.decode()}" to its --allowed-keys'
            )
        if self._answered:
            return DaemonLost(f"the daemon at {self._endpoint} went away before it finished the reply; see its log")
        cause = "the daemon's key is another or it uses none, " if self._keys else "it needs key and daemon_key, "
        return DaemonLost(
            f"{self._endpoint} closed the connection without a reply: "
            f"{'' if self._endpoint.startswith('ipc://') else cause}kmoed has stopped, or that is another program; "
            "see the daemon's log"
        )
