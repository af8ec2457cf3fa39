"""What generate and score give back."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from . import protocol
from ._errors import INCOMPLETE, Error
from ._restart import Attempts


@dataclass(frozen=True)
class Token:
    """Log-probabilities are natural, and the model's own: before bias, penalties and temperature."""

    id: int
    logprob: float | None
    """None unless it was asked for."""
    top: dict[int, float]
    """The likeliest ids at this position and their log-probabilities, in falling order."""


class Generation:
    """A reply under way, which gives its tokens as they come.

    The request is cancelled when a for loop over it is left early, its with block ends, or nothing refers to it.
    """

    def __init__(self, attempts: Attempts, request: protocol.Request) -> None:
        self._attempts, self._request = attempts, request
        self._logprobs = request.generate.logprobs or request.generate.top_logprobs > 0
        self._began, self._first_token, self._resumed = time.monotonic(), math.inf, False
        self._cached_tokens = len(request.generate.tokens)  # those that no daemon has computed for this request
        self._call = attempts.call(request, protocol.Generated)
        self._unread: deque[protocol.Token] = deque()
        self.tokens: list[Token] = []
        """Those given so far. The token that stops the reply is not among them."""
        self.finish_reason: Literal["stop", "length", "cancelled"] | None = None
        """None while the reply goes on, and after an exception from the daemon."""
        self.stop_token: Token | None = None
        self.usage: protocol.Usage | None = None
        """The counts and times, once the daemon has finished the reply."""

    @property
    def ids(self) -> list[int]:
        """The ids of `tokens`."""
        return [token.id for token in self.tokens]

    def finish(self) -> "Generation":
        """Reads the rest of the reply."""
        deque(self, maxlen=0)
        return self

    def cancel(self) -> None:
        """Frees the daemon of the request. It does nothing to a reply that has ended."""
        if self._call.close.alive:
            self.finish_reason = "cancelled"
            self._unread.clear()
            self._call.close()

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Token]:
        # A loop drops this generator however it is left, even where the caller still holds the Generation.
        with self:
            while token := next(self, None):
                yield token

    def __next__(self) -> Token:
        while not self._unread:
            if not self._call.close.alive:
                raise StopIteration
            self._receive()
        self.tokens.append(self._token(self._unread.popleft()))
        return self.tokens[-1]

    def _token(self, token: protocol.Token) -> Token:
        return Token(token.id, token.logprob if self._logprobs else None, {top.id: top.logprob for top in token.top})

    def _next_part(self) -> protocol.Generated:
        """Every token that has come has been given, so `tokens` is what a new daemon goes on from."""
        while True:
            try:
                return next(self._call, protocol.Generated())
            except Error as error:
                self._attempts.outlast(error, self._call.loss)
            body = self._request.generate
            body.tokens.extend(self.ids[body.reply_tokens :])
            body.reply_tokens, self._resumed = len(self.tokens), True
            self._call = self._attempts.call(self._request, protocol.Generated)

    def _whole_usage(self, usage: protocol.Usage) -> protocol.Usage:
        """The last daemon knows only its own part of a resumed reply."""
        if self._resumed:
            usage.cached_tokens = min(usage.cached_tokens, self._cached_tokens)
            usage.queue_seconds, usage.prefill_seconds = 0, self._first_token - self._began
            usage.decode_seconds = time.monotonic() - self._first_token
        return usage

    def _receive(self) -> None:
        try:
            part = self._next_part()
        except KeyboardInterrupt:
            self.finish_reason = "cancelled"
            raise
        self._unread.extend(part.tokens)
        self._first_token = min(self._first_token, time.monotonic())
        self._cached_tokens = min(self._cached_tokens, part.cached_tokens)
        if part.finish_reason:
            self._call.close()
            self.finish_reason = "length" if part.finish_reason == protocol.Generated.LENGTH else "stop"
            self.stop_token = self._token(part.stop_token) if part.HasField("stop_token") else None
            self.usage = self._whole_usage(part.usage)
        elif not self._call.close.alive:
            raise Error(INCOMPLETE)


@dataclass(frozen=True, eq=False)
class Scores:
    """How likely each scored token is after those before it."""

    logprobs: NDArray[np.float32]
    """[scored]"""
    top_ids: NDArray[np.int32]
    """[scored, top_logprobs]: the likeliest tokens at each position, in falling order."""
    top_logprobs: NDArray[np.float32]
    """[scored, top_logprobs]"""
    usage: protocol.Usage

    @property
    def perplexity(self) -> float:
        return math.exp(-float(self.logprobs.mean(dtype=np.float64)))
