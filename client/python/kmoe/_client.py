"""The client: its settings, and a method for each request."""

import functools
import math
import os
import reprlib
import time
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import protocol
from ._call import Call
from ._errors import INCOMPLETE, DaemonLost, Error, InvalidArgument, NoDaemon, NotReady
from ._keys import read_keys
from ._restart import Attempts, Route
from ._results import Generation, Scores

_Message = TypeVar("_Message")
Ids = Iterable[SupportsIndex]


def _ids(name: str, ids: Ids) -> list[int]:
    if not isinstance(ids, str | bytes):
        try:
            return [each.__index__() for each in ids]
        except (AttributeError, TypeError):
            pass
    raise InvalidArgument(
        f"{name} is {reprlib.repr(ids)}; give a flat list of token ids, as in tokenizer(text).input_ids"
    )


def _message(kind: type[_Message], **fields: object) -> _Message:
    """Leaves out a field that is None, and names one that protobuf refuses."""
    message: Any = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{name} cannot be {reprlib.repr(value)}: {error}") from None
    whole: _Message = message
    return whole


def _positive(name: str, value: float | None) -> None:
    """The protocol would read 0 as "no limit"."""
    if value is not None and not value > 0:
        raise InvalidArgument(f"{name} is {value}; give a number above 0, or None for no limit")


def _read_rows(count: int, call: Call[protocol.Logits]) -> NDArray[np.float32]:
    rows, done = np.empty((0, 0), np.float32), 0
    for part in call:
        if not done:
            rows = np.empty((count, part.vocabulary), np.float32)
        rows[done : done + part.rows] = np.frombuffer(part.values, "<f4").reshape(part.rows, part.vocabulary)
        done += part.rows
    if done != count:
        raise Error(INCOMPLETE)
    return rows


class Client:
    """The way to one daemon. It holds no connection, so threads and processes may share it, and it needs no closing.

    endpoint       The daemon's --listen. Default: $KMOE_CONNECT, or else your own daemon, or else the system's
    key            The file of your secret key, for a daemon on TCP with keys. Default: $KMOE_KEY
    daemon_key     The file of that daemon's public key. Default: $KMOE_DAEMON_KEY
    salt           Requests share cached prefixes only if their salts are equal. Default: $KMOE_SALT
    deadline       Seconds after which the daemon ends a request, its time in the queue included
    silence_limit  Seconds after which a silent daemon counts as lost. A busy one speaks every second
    restart_wait   Seconds that a request waits for a daemon that has crashed or restarts, to go on where it was
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        key: str | os.PathLike[str] | None = None,
        daemon_key: str | os.PathLike[str] | None = None,
        salt: str | bytes | None = None,
        deadline: float | None = None,
        silence_limit: float | None = 60,
        restart_wait: float = 0,
    ) -> None:
        key, daemon_key = key or os.environ.get("KMOE_KEY"), daemon_key or os.environ.get("KMOE_DAEMON_KEY")
        if bool(key) != bool(daemon_key):
            raise InvalidArgument("key and daemon_key go together; give both")
        _positive("deadline", deadline)
        _positive("silence_limit", silence_limit)
        if not restart_wait >= 0:
            raise InvalidArgument(f"restart_wait is {restart_wait}; give a number of seconds, or 0 to fail at once")
        salt = os.fsencode(os.environ.get("KMOE_SALT", "") if salt is None else salt)
        if len(salt) > 64:
            raise InvalidArgument(f"the salt has {len(salt)} bytes, and the most is 64")
        keys = read_keys(key, daemon_key) if key and daemon_key else None
        endpoint = endpoint or os.environ.get("KMOE_CONNECT")
        self._route = Route(endpoint, keys, salt, deadline, silence_limit or math.inf, restart_wait)

    def _status(self, expert_counts: bool, patience: float) -> protocol.Status:
        request = _message(protocol.StatusRequest, expert_counts=expert_counts)
        return self._route.status(self._route.find(), request, patience)

    def status(self, *, expert_counts: bool = False) -> protocol.Status:
        """The model, its placement, the queue, the KV cache and the rates. It is answered during a load too."""
        return self._status(expert_counts, math.inf)

    def wait(self, timeout: float | None = None) -> protocol.Status:
        """Returns the status once the model is ready. It may be called before the daemon starts."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        pause, seen_loading = 0.002, False
        while True:
            failure: Error
            try:
                # Even a wait of no time gives the daemon a moment to answer.
                status = self._status(False, max(1, deadline - time.monotonic()))
            except (NoDaemon, DaemonLost) as absence:
                if seen_loading and isinstance(absence, NoDaemon):
                    raise DaemonLost("the daemon stopped before it was ready; see its log") from None
                failure = absence
            else:
                if status.fault:
                    raise Error(f"the daemon cannot compute: {status.fault}")
                if status.state == protocol.Status.READY:
                    return status
                share = status.load.done_bytes / max(1, status.load.total_bytes)
                failure, seen_loading = NotReady(f"the model is still loading ({share:.0%})"), True
            if time.monotonic() >= deadline:
                raise type(failure)(f"not ready after {timeout:g} s: {failure}")
            time.sleep(pause)
            pause = min(2 * pause, 0.1)

    def generate(
        self,
        tokens: Ids,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1,
        min_p: float = 0,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop_ids: Ids = (),
        ignore_eos: bool = False,
        logprobs: bool = False,
        top_logprobs: int = 0,
    ) -> Generation:
        """Starts the continuation of a prompt, to which no token is added. Iterate over the result, or call finish().

        It is greedy unless `temperature` is above 0, which is 1 by default with `seed`, `top_k`, `top_p` or `min_p`.
        Without `max_tokens`, it may go on until the context is full. kmoe.proto comments each field.
        """
        _positive("max_tokens", max_tokens)
        if temperature is None:
            temperature = float(seed is not None or top_k != 0 or top_p != 1 or min_p != 0)
        sampling = _message(
            protocol.Sampling,
            temperature=temperature,
            # The protocol reads a top-p of 0 as "off"; to a user it means the likeliest token.
            top_k=1 if top_p == 0 else top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=[{"id": token, "bias": bias} for token, bias in (logit_bias or {}).items()],
            seed=seed,
        )
        request = _message(
            protocol.GenerateRequest,
            tokens=_ids("tokens", tokens),
            max_tokens=max_tokens,
            sampling=sampling,
            stop_ids=_ids("stop_ids", stop_ids),
            ignore_eos=ignore_eos,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
        )
        return Generation(Attempts(self._route), protocol.Request(generate=request))

    def logits(self, tokens: Ids, *, last_only: bool = False) -> NDArray[np.float32]:
        """[tokens, vocabulary], or [1, vocabulary] with `last_only`. Row p is for the token that follows tokens[p]."""
        request = _message(protocol.LogitsRequest, tokens=_ids("tokens", tokens), last_only=last_only)
        read = functools.partial(_read_rows, 1 if last_only else len(request.tokens))
        return Attempts(self._route).collect(protocol.Request(logits=request), protocol.Logits, read)

    def score(self, tokens: Ids, *, first: int = 1, top_logprobs: int = 0) -> Scores:
        """The log-probability of each of tokens[first:]. Those before are only context, and no logits are sent."""
        ids = _ids("tokens", tokens)
        if not 1 <= first < len(ids):
            raise InvalidArgument(
                f"cannot score {len(ids)} tokens from position {first}: one must come before it, and one at it"
            )
        request = _message(protocol.ScoreRequest, tokens=ids, first=first, top_logprobs=top_logprobs)
        parts = Attempts(self._route).collect(protocol.Request(score=request), protocol.Scores, list)
        scored = [token for part in parts for token in part.tokens]
        if len(scored) != len(ids) - first:
            raise Error(INCOMPLETE)
        return Scores(
            np.array([token.logprob for token in scored], np.float32),
            np.array([[top.id for top in token.top] for token in scored], np.int32),
            np.array([[top.logprob for top in token.top] for token in scored], np.float32),
            parts[-1].usage,
        )
