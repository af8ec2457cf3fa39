"""What generate and score give back."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from . import protocol
from ._call import Call
from ._errors import Error

INCOMPLETE = "the daemon's reply does not cover what was asked for"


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

    def __init__(self, call: Call[protocol.Generated], logprobs: bool) -> None:
        self._call, self._logprobs = call, logprobs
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

    def _receive(self) -> None:
        try:
            part = next(self._call, protocol.Generated())
        except KeyboardInterrupt:
            self.finish_reason = "cancelled"
            raise
        self._unread.extend(part.tokens)
        if part.finish_reason:
            self._call.close()
            self.finish_reason = "length" if part.finish_reason == protocol.Generated.LENGTH else "stop"
            self.stop_token = self._token(part.stop_token) if part.HasField("stop_token") else None
            self.usage = part.usage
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
