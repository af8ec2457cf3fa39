#!/usr/bin/env python3
"""A whole client of kmoed, with nothing but pyzmq and the code that protoc generates:

protoc -Iproto --python_out=. kmoe.proto
PYTHONPATH=. python3 client/examples/example_client.py ipc://$XDG_RUNTIME_DIR/kmoe/kmoed.sock 5 6 7

It is a model for clients in other languages. Python programs have the package that docs/python.md describes.
"""

import itertools
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any

import kmoe_pb2 as kmoe  # type: ignore
import zmq  # type: ignore

request_ids = itertools.count(1)


def call(socket: zmq.Socket, **body: object) -> Iterator[Any]:
    """Sends one request, and yields its replies."""
    request = kmoe.Request(version=kmoe.VERSION_CURRENT, id=next(request_ids), **body)
    socket.send(request.SerializeToString())
    while True:
        # A busy daemon sends Progress every second, so silence means that there is none.
        if not socket.poll(10_000):
            sys.exit("kmoed does not answer")
        reply = kmoe.Reply.FromString(socket.recv())
        if reply.HasField("error"):
            sys.exit(f"{kmoe.Error.Code.Name(reply.error.code)}: {reply.error.message}")
        if not reply.HasField("progress"):
            yield reply
        if reply.last:
            return


def main(endpoint: str, prompt: list[int]) -> None:
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.linger = 0
    socket.connect(endpoint)

    while next(call(socket, status={})).status.state != kmoe.Status.READY:
        time.sleep(0.2)

    for reply in call(socket, generate={"tokens": prompt, "max_tokens": 8, "logprobs": True}):
        for token in reply.generated.tokens:
            print("token", token.id, token.logprob, flush=True)

    for reply in call(socket, logits={"tokens": prompt, "last_only": True}):
        print("logits", *struct.unpack(f"<{reply.logits.vocabulary}f", reply.logits.values))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(f"usage: {sys.argv[0]} ENDPOINT TOKEN_ID...")
    main(sys.argv[1], [int(word) for word in sys.argv[2:]])
