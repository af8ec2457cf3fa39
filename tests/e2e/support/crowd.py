"""Clients that send garbage, stall, cancel and die, beside some that behave and check their replies."""

import collections
import contextlib
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from harness import Client, Refused, pb

CONTEXT, NEAR_TIE = 512, 0.05
REPLY = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}


class Crowd:
    """`daemon` has a context of CONTEXT. The replies to expect are taken from it while it is idle."""

    def __init__(self, daemon, prompts=12):
        self.daemon, self.rounds = daemon, 0
        self.vocabulary = daemon.client.status().model.vocabulary
        rng = random.Random(0)
        opening = self.tokens(rng, 140)
        self.prompts = [opening[: rng.randrange(140)] + self.tokens(rng, 3) for _ in range(prompts)]
        self.expected = [daemon.client.generate(prompt, **REPLY).tokens for prompt in self.prompts]

    def tokens(self, rng, count):
        return [rng.randrange(self.vocabulary) for _ in range(count)]

    def endless(self, rng):
        return {"tokens": rng.choice(self.prompts) + self.tokens(rng, rng.randrange(40)), "ignore_eos": True}

    def behave(self, rng, client):
        which = rng.randrange(len(self.prompts))
        for got, right in zip(client.generate(self.prompts[which], **REPLY).tokens, self.expected[which], strict=True):
            assert abs(got.logprob - right.logprob) < NEAR_TIE
            if got.id != right.id:
                assert right.logprob - right.top[1].logprob < NEAR_TIE
                return

    def garble(self, rng, client):
        sound = pb.Request(version=pb.VERSION_CURRENT, id=1, generate=self.endless(rng)).SerializeToString()
        for _ in range(20):
            at = rng.randrange(len(sound))
            changed = sound[:at] + rng.randbytes(1) + sound[at + 1 :]
            client.socket.send_multipart(rng.choice([[rng.randbytes(at)], [sound[:at]], [changed], [sound, sound]]))
        if rng.random() < 0.02:
            client.socket.send(bytes(17 << 20))
        with socket.socket(socket.AF_UNIX) as raw, contextlib.suppress(ConnectionError):
            raw.connect(self.daemon.endpoint.removeprefix("ipc://"))
            raw.sendall(rng.randbytes(rng.randrange(1, 200)))
        client.socket.poll(1000)

    def stall(self, rng, client):
        client.send(logits={"tokens": self.tokens(rng, rng.randrange(1, CONTEXT))})
        client.send(generate=self.endless(rng))
        time.sleep(rng.random() * self.longest_stall)

    def cancel(self, rng, client):
        request = client.send(generate=self.endless(rng), timeout_seconds=rng.choice([0, 0.05]))
        time.sleep(rng.random() / 5)
        client.call(cancel={"id": request})
        with contextlib.suppress(Refused):
            client.collect(request)

    def die(self, rng, _):
        prompt = ",".join(map(str, self.endless(rng)["tokens"]))
        command = self.daemon.command("generate", "--tokens", prompt, "--max-tokens", CONTEXT, "--ignore-eos", "--ids")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            time.sleep(rng.random() / 2)
            process.kill()

    def run(self, clients, seconds):
        """Returns how often each thing was done. One client in five behaves."""
        acts, end = (self.behave, self.garble, self.stall, self.cancel, self.die), time.monotonic() + seconds
        self.rounds, self.longest_stall = self.rounds + 1, seconds / 4

        def keep_on(number):
            rng, act, done = random.Random(f"{self.rounds} {number}"), acts[number % len(acts)], []
            while not done or time.monotonic() < end:
                with contextlib.closing(Client(self.daemon.endpoint, rcvhwm=1)) as client:
                    act(rng, client)
                done.append(act.__name__)
                time.sleep(rng.random() / 5)
            return done

        with ThreadPoolExecutor(clients) as pool:
            return collections.Counter(name for done in pool.map(keep_on, range(clients)) for name in done)
