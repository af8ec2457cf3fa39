"""Connections to a daemon, each of which lasts only as long as it has requests in flight.

A request gets one of its own while there are few. Each takes four descriptors, so further requests share them.
"""

import contextlib
import itertools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator

import zmq
from google.protobuf.message import DecodeError
from zmq.utils.monitor import recv_monitor_message

from . import protocol
from ._keys import Keys

_UNSHARED_CONNECTIONS = 32
_MAX_REQUESTS = 256  # the daemon's limit for a connection
# Replies may be a MiB each: a slow caller pauses the daemon before they fill memory.
_QUEUED_REPLIES = 32
# ZeroMQ hides refused and broken connections from the socket's user, so a monitor watches for them.
_EVENTS = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
# Another thread's use of a socket can take the signal that this one waits for.
_RECHECK_MILLISECONDS = 50

_monitors = itertools.count()
_open: list["Connection"] = []
_opening = threading.Lock()


def _forget_all() -> None:
    global _open, _opening
    _open, _opening = [], threading.Lock()


os.register_at_fork(after_in_child=_forget_all)


class Connection:
    """Any thread may use it."""

    def __init__(self, endpoint: str, keys: Keys | None) -> None:
        self.endpoint, self.keys = endpoint, keys
        self.event: int | None = None
        """The monitor's, once the connection has failed."""
        self.replies: dict[int, deque[protocol.Reply]] = {}
        """The unread ones of each request, by its id."""
        self._sockets: list[zmq.Socket[bytes]] = []  # the DEALER, and its monitor
        self._ids, self._pid, self._heard = itertools.count(1), os.getpid(), 0.0
        self._lock = threading.Lock()
        self._ended: deque[int] = deque()
        try:
            self._connect()
            self._descriptors = [socket.fileno() for socket in self._sockets]
        except BaseException:
            self._close()
            raise

    def _connect(self) -> None:
        for kind in (zmq.DEALER, zmq.PAIR):
            self._sockets.append(zmq.Context.instance().socket(kind))
        socket, monitor = self._sockets
        socket.rcvhwm, socket.sndhwm = _QUEUED_REPLIES, 0
        socket.ipv6 = "[" in self.endpoint
        if self.keys:
            socket.curve_serverkey = self.keys.daemon
            socket.curve_publickey = self.keys.public
            socket.curve_secretkey = self.keys.secret
        address = f"inproc://kmoe-monitor-{next(_monitors)}"
        socket.monitor(address, _EVENTS)
        monitor.connect(address)
        socket.connect(self.endpoint)

    def _close(self) -> None:
        # Otherwise ZeroMQ's thread could block on telling a closed monitor of an event.
        if self._sockets and not self._sockets[0].closed:
            self._sockets[0].monitor(None, 0)
        while self._sockets:
            self._sockets.pop(0).close(linger=0)

    @property
    def usable(self) -> bool:
        return bool(self._sockets) and self.event is None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._drop_ended()

    def _send(self, request: protocol.Request) -> None:
        with contextlib.suppress(zmq.Again):  # the handshake has already been refused, which the monitor will tell
            self._sockets[0].send(request.SerializeToString(), zmq.DONTWAIT)

    def start(self, request: protocol.Request, *, first: bool) -> bool:
        """Gives the request its id, and sends it. False if the connection has closed or failed since the first."""
        with self._locked():
            if not first and (not self.usable or self._sockets[1].poll(0)):
                return False
            request.id = next(self._ids)
            self.replies[request.id] = deque()
            self._send(request)
            return True

    def end(self, request_id: int) -> None:
        """Cancels a request, if it still runs. It never waits, since the collector may call it under the lock."""
        if self._pid == os.getpid():
            self._ended.append(request_id)
            self._drop_ended()

    def _drop_ended(self) -> None:
        while self._ended and self._lock.acquire(blocking=False):
            try:
                while self._ended:
                    request_id = self._ended.popleft()
                    self.replies.pop(request_id, None)
                    if not self.replies:
                        self._close()
                    elif self.usable:
                        cancel = protocol.CancelRequest(id=request_id)
                        self._send(
                            protocol.Request(version=protocol.VERSION_CURRENT, id=next(self._ids), cancel=cancel)
                        )
            finally:
                self._lock.release()

    def _sort(self, frame: bytes) -> None:
        """A reply with no id concerns every request, and so does a frame that is no reply."""
        try:
            reply: protocol.Reply = protocol.Reply.FromString(frame)
        except DecodeError:
            reply = protocol.Reply()
        self._heard = time.monotonic()
        if reply.id in self.replies:
            self.replies[reply.id].append(reply)
        elif not reply.id or reply.version != protocol.VERSION_CURRENT:
            for unread in self.replies.values():
                unread.append(reply)

    def receive(self, request_id: int, silence_limit: float) -> protocol.Reply | None:
        """None after an `event`, or that many seconds of silence. What the daemon sent before it went comes first."""
        unread, began = self.replies[request_id], time.monotonic()
        poller = select.poll()
        for descriptor in self._descriptors:
            poller.register(descriptor, select.POLLIN)
        while True:
            with self._locked():
                socket, monitor = self._sockets
                broken = self.event is None and monitor.poll(0)
                while not unread and socket.poll(0):
                    self._sort(socket.recv())
                if unread:
                    return unread.popleft()
                if broken:
                    self.event = recv_monitor_message(monitor)["event"]
            if self.event is not None or time.monotonic() >= max(began, self._heard) + silence_limit:
                return None
            poller.poll(_RECHECK_MILLISECONDS)


def start(endpoint: str, keys: Keys | None, request: protocol.Request) -> Connection:
    """Sends the request, and gives it its id."""
    with _opening:
        _open[:] = [each for each in _open if each.usable]
        fitting = [each for each in _open if (each.endpoint, each.keys) == (endpoint, keys)]
        if len(fitting) >= _UNSHARED_CONNECTIONS:
            idlest = min(fitting, key=lambda each: len(each.replies))
            if len(idlest.replies) < _MAX_REQUESTS and idlest.start(request, first=False):
                return idlest
        connection = Connection(endpoint, keys)
        try:
            connection.start(request, first=True)
        except BaseException:  # a Ctrl-C, once the request has left
            connection.end(request.id)
            raise
        _open.append(connection)
        return connection
