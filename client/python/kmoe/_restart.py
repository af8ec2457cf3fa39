"""Carries a request over a daemon's crash or restart, by the rules of client/lib/restart.c."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

from . import _endpoint, protocol
from ._call import Body, Call, Loss
from ._errors import INCOMPLETE, Crashed, DaemonLost, DeadlineExceeded, Error, NoDaemon
from ._keys import Keys

_MAX_CRASHES = 2  # a request that has been in so many may be their cause
_STATUS_PATIENCE = 2.0
_Result = TypeVar("_Result")


@dataclass
class Route:
    """A client's settings, and what its requests have seen of the daemon. They share one limit on the wait."""

    endpoint: str | None
    keys: Keys | None
    salt: bytes
    deadline: float | None
    silence_limit: float
    restart_wait: float
    expected_at: str | None = None
    """Where new requests wait for a daemon too."""
    gone_since: float | None = None

    def find(self) -> str:
        return self.endpoint or _endpoint.find()

    def call(
        self, endpoint: str, request: protocol.Request, body: type[Body], patience: float = math.inf
    ) -> Call[Body]:
        request.version, request.cache_salt = protocol.VERSION_CURRENT, self.salt
        return Call(endpoint, self.keys, min(self.silence_limit, patience), request, body)

    def status(self, endpoint: str, request: protocol.StatusRequest, patience: float = math.inf) -> protocol.Status:
        replies = list(self.call(endpoint, protocol.Request(status=request), protocol.Status, patience))
        if not replies:
            raise Error(INCOMPLETE)
        if self.restart_wait and _takes_requests(replies[-1]):
            self.expected_at = endpoint if _endpoint.may_return(endpoint) else None
            self.gone_since = None
        return replies[-1]


def _takes_requests(status: protocol.Status) -> bool:
    return status.state == protocol.Status.READY and not status.stopping


def _identity(model: protocol.Model) -> object:
    """Equal for two daemons that read the same files, whatever their names."""
    files = sorted((file.size, file.inode, file.modified_ns, file.content_hash) for file in model.files)
    return model.tokenizer_hash, files or model.path


class Attempts:
    """The tries of one request. With no restart_wait there is one, and nothing else is asked of the daemon."""

    def __init__(self, route: Route) -> None:
        self._route, self._crashes, self._waited = route, 0, False
        self._deadline = time.monotonic() + (route.deadline or math.inf)
        self._model: object = None
        if route.restart_wait:
            status = self._first_status()
            self._model = _identity(status.model) if status.HasField("model") else None
        else:
            self._endpoint = route.find()

    def _status(self, patience: float = math.inf) -> protocol.Status:
        endpoint = self._route.find()
        status = self._route.status(endpoint, protocol.StatusRequest(), patience)
        self._endpoint = endpoint
        return status

    def _first_status(self) -> protocol.Status:
        if not (expected_at := self._route.expected_at):
            return self._status()
        with suppress(NoDaemon, DaemonLost):
            if (status := self._status(_STATUS_PATIENCE)).state == protocol.Status.READY:
                return status
        self._endpoint = expected_at
        with suppress(DaemonLost):
            self._await_next_daemon()
        return self._status()

    def call(self, request: protocol.Request, body: type[Body]) -> Call[Body]:
        request.timeout_seconds = self._route.deadline or 0
        if self._waited and self._route.deadline:
            request.timeout_seconds = max(self._deadline - time.monotonic(), 1e-3)
        return self._route.call(self._endpoint, request, body)

    def outlast(self, error: Error, loss: Loss | None) -> None:
        """Returns once the request that ended in `error` can go on. Otherwise it raises that or its own."""
        if not self._route.restart_wait or not loss:
            raise error
        stays_down = loss == "stays down" or _endpoint.is_stopped(self._endpoint)
        self._crashes += loss == "crash" and not stays_down
        if self._crashes >= _MAX_CRASHES:
            raise Crashed(
                f"the daemon has crashed twice during this request, so it is not tried again ({error})"
            ) from None
        try:
            self._await_next_daemon(stays_down)
        except DaemonLost as reason:
            raise DaemonLost(f"{reason} ({error})") from None

    def _look_for_daemon(self) -> protocol.Status | None:
        """While the request's endpoint is dead, no other default endpoint is tried."""
        with suppress(NoDaemon, DaemonLost):
            if not _endpoint.is_absent(self._endpoint):
                return self._status(_STATUS_PATIENCE)
        return None

    def _await_next_daemon(self, stays_down: bool = False) -> None:
        """The time that the old one spends on its drain does not count."""
        route, pause, self._waited = self._route, 0.005, True
        while not stays_down and not _endpoint.is_stopped(self._endpoint):
            time.sleep(pause)
            pause = min(2 * pause, 0.2)
            status, now = self._look_for_daemon(), time.monotonic()
            if now >= self._deadline:
                raise DeadlineExceeded("the request's time ran out while it waited for the daemon to restart")
            if status and status.stopping:
                continue
            if status and status.HasField("model") and self._model not in (None, _identity(status.model)):
                raise DaemonLost("the daemon came back with another model; send the request again")
            if status and _takes_requests(status):
                return
            route.expected_at = self._endpoint
            route.gone_since = gone_since = route.gone_since or now
            if now - gone_since >= route.restart_wait:
                raise DaemonLost(f"the daemon was not back within {route.restart_wait:g} s")
        route.expected_at = None
        raise DaemonLost("the daemon has been stopped")

    def collect(self, request: protocol.Request, body: type[Body], read: Callable[[Call[Body]], _Result]) -> _Result:
        """For a request that simply starts again."""
        while True:
            with closing(self.call(request, body)) as call:
                try:
                    return read(call)
                except Error as error:
                    self.outlast(error, call.loss)
