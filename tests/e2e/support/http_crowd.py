"""HTTP clients that trickle, stall, leave and send too much, beside some that behave. Each checks what it is told."""

import asyncio
import collections
import contextlib
import json
import random
import resource
import socket

from gateway import CHAT, post_bytes

KEYS = ("alice", "bob", "carol")  # the last one's clients all behave
BUSY = (408, 429, 503)
CONTEXT, TOKENS = 512, 8
PATIENCE = 600
DESCRIPTORS = ("prlimit", "--nofile=1024:1024")


def chat(content="It was", **more):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": TOKENS, "ignore_eos": True, **more}


def parse(received):
    """The status and the body of a whole answer. A refusal must say why, and one for load when to come again."""
    head, mark, body = received.partition(b"\r\n\r\n")
    assert mark and head.startswith(b"HTTP/1.1 "), f"neither an answer nor a refusal: {received[:200]!r}"
    status = int(head[9:12])
    if status != 200:
        assert json.loads(body)["error"]["message"]
        assert status not in BUSY or b"Retry-After: " in head
    return status, body


class HttpCrowd:
    """The gateway has KEYS, and its daemon a context of CONTEXT. `size` is the bytes in a large body."""

    def __init__(self, gateway, size):
        self.gateway = gateway
        trees = [b'{"messages":[],"x":[' + b"{}," * (size // share) + b"{}]}" for share in (8, 100, 400)]
        texts = [json.dumps(chat(word * (size // len(word)))).encode() for word in ("the", "It was ", "\ufdfa     ")]
        self.large = {key: [post_bytes(CHAT, body, key) for body in trees + texts] for key in KEYS}

    async def talk(self, sent, trickled=b"", half_close=False, pause=0):
        """Sends, then trickles until it is answered, and reads the answer to its end."""
        loop, received = asyncio.get_running_loop(), bytearray()

        async def send():
            with contextlib.suppress(ConnectionError):
                line, mark, _ = sent[:100].partition(b"\r\n")
                await loop.sock_sendall(raw, line + mark + b"Connection: close\r\n" * bool(mark))
                await loop.sock_sendall(raw, memoryview(sent)[len(line + mark) :])
                for at in range(len(trickled)):
                    await asyncio.sleep(0.4)
                    await loop.sock_sendall(raw, trickled[at : at + 1])
            if half_close:
                with contextlib.suppress(OSError):
                    raw.shutdown(socket.SHUT_WR)

        with socket.socket() as raw:
            raw.setblocking(False)
            await loop.sock_connect(raw, self.gateway.address)
            sending = asyncio.create_task(send())
            await asyncio.sleep(pause)
            with contextlib.suppress(ConnectionError):
                while data := await loop.sock_recv(raw, 1 << 16):
                    received += data
            sending.cancel()
            await asyncio.wait([sending])
        return parse(bytes(received))

    async def ask(self, rng, key, **keywords):
        stream = rng.random() < 0.5
        sent = post_bytes(CHAT, chat(stream=stream, stream_options={"include_usage": True}), key)
        status, body = await self.talk(sent, **keywords)
        assert status in BUSY or (status == 200 and b'"completion_tokens":%d,' % TOKENS in body), body
        return status

    async def behave(self, rng, _):
        """As the APIs' packages do, it tries again when it is told to."""
        while await self.ask(rng, KEYS[-1]) != 200:
            await asyncio.sleep(1 + rng.random())
        return 200

    async def half_close(self, rng, key):
        return await self.ask(rng, key, half_close=True)

    async def read_late(self, rng, key):
        sent = post_bytes(CHAT, chat(n=48, top_logprobs=64, max_tokens=2, stream=rng.random() < 0.5), key)
        return await self.expect(sent, 200, 413, pause=rng.random() * 3)

    async def expect(self, sent, *statuses, **keywords):
        status, body = await self.talk(sent, **keywords)
        assert status in (*statuses, *BUSY), body
        return status

    async def say_nothing(self, *_):
        return await self.expect(b"")

    async def trickle_headers(self, *_):
        return await self.expect(b"GET /health HTTP/1.1\r\nX: ", trickled=b"a" * 9999)

    async def trickle_body(self, _, key):
        return await self.expect(post_bytes(CHAT, b" " * 9999, key)[:-9999], trickled=b" " * 9999)

    async def send_much(self, rng, key):
        return await self.expect(rng.choice(self.large[key]), 400, 413)

    async def send_garbage(self, rng, key):
        return await self.expect(post_bytes(CHAT, rng.randbytes(rng.randrange(2000)), key), 400)

    async def lack_a_key(self, *_):
        return await self.expect(post_bytes(CHAT, chat()), 401)

    async def leave(self, rng, key):
        sent = post_bytes(CHAT, chat(max_tokens=CONTEXT // 2, stream=rng.random() < 0.5), key)
        _, writer = await asyncio.open_connection(*self.gateway.address)
        writer.write(sent[: rng.choice([None, rng.randrange(len(sent))])])
        await asyncio.sleep(rng.random())
        writer.transport.abort()
        return "left"

    def run(self, clients, seconds, seed=0):
        """They come within so many seconds. Returns how often each kind of client got each status."""
        acts = [self.behave, self.half_close, self.say_nothing, self.trickle_headers, self.trickle_body] * 4
        acts += [self.send_garbage, self.lack_a_key, self.leave] * 2 + [self.send_much, self.send_much, self.read_late]

        async def come(number):
            rng, act = random.Random(f"{seed} {number}"), acts[number % len(acts)]
            await asyncio.sleep(rng.random() * seconds)
            return act.__name__, await asyncio.wait_for(act(rng, rng.choice(KEYS[:-1])), PATIENCE)

        async def everyone():
            return await asyncio.gather(*map(come, range(clients)))

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        return collections.Counter(asyncio.run(everyone()))
