"""A client of kmoed, the daemon that holds a model. It speaks token ids.

client = kmoe.Client()
client.wait()
for token in client.generate([5, 6, 7], max_tokens=20):
    print(token.id)
"""

from ._client import Client
from ._errors import (
    AccessDenied,
    Busy,
    ContextExceeded,
    Crashed,
    DaemonLost,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    NoDaemon,
    NotReady,
    Unsupported,
)
from ._results import Generation, Scores, Token
from .protocol import Status, Usage

__all__ = [
    "AccessDenied",
    "Busy",
    "Client",
    "ContextExceeded",
    "Crashed",
    "DaemonLost",
    "DeadlineExceeded",
    "Error",
    "Generation",
    "InvalidArgument",
    "NoDaemon",
    "NotReady",
    "Scores",
    "Status",
    "Token",
    "Unsupported",
    "Usage",
]

# Tracebacks and help() then show the names that users write.
for _name in set(__all__) - {"Status", "Usage"}:
    globals()[_name].__module__ = __name__
