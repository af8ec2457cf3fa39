"""Ends a daemon at a chosen point of a request, and starts the next on its endpoint, as systemd would."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from signal import SIGKILL, SIGTERM

from harness import DEMO_MODEL, ONE_CORE, PATIENCE, preloading, wait_until

ROUNDS = int(os.environ.get("KMOE_ROUNDS", 3))


def seeded_fates(seed, replies):
    """Kills and shutdowns by turns, within the engine's first so many replies."""
    points = random.Random(seed).choices(range(replies), k=ROUNDS)
    return [(point, SIGTERM if number % 3 == 2 else SIGKILL) for number, point in enumerate(points)]


class Restarts:
    """Passes of 4 rows round as those of one do, so a reply that is computed again as a prompt gives the same bits."""

    def __init__(self, start_daemon, *flags, drain=0):
        self.start_daemon, self.flags = start_daemon, (*ONE_CORE, "--ctx", 256, "--chunk", 4, "--drain", drain, *flags)
        self.daemon, self.endpoint = None, None

    def start(self, model=DEMO_MODEL, *flags, wait=True):
        env = {**preloading("dying_sends"), "KMOE_FATE": self.fate_file}
        self.daemon = self.start_daemon(model, *self.flags, *flags, env=env, listen=self.endpoint or True, wait=wait)
        self.endpoint = self.daemon.endpoint
        return self

    @property
    def fate_file(self):
        return f"{os.environ['XDG_RUNTIME_DIR']}/fate-{id(self)}"

    def arm(self, replies, signal):
        """The daemon gets the signal after so many replies of its engine, such as tokens."""
        with open(self.fate_file, "w") as file:
            file.write(f"{replies} {int(signal)}")

    def await_end(self):
        assert self.daemon.wait() in (0, -SIGKILL), self.daemon.log

    def through(self, work, *fates, then=None):
        """What work() gives while daemons meet these fates in turn. `then` takes the place of the last start."""
        self.arm(*fates[0])
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            for fate in fates[1:]:
                self.await_end()
                self.arm(*fate)
                self.start(wait=False)
            self.await_end()
            (then or self.start)()
            return result.result(PATIENCE)


@contextmanager
def away(scripted):
    """The scripted daemon has crashed, and comes back afterwards."""
    scripted.stop()
    try:
        yield
    finally:
        scripted.start()


def through_a_crash(scripted, work, text, sent, between=lambda: None):
    """What work() gives if a scripted daemon goes after so many tokens of the text, and comes back."""
    ids = scripted.encode(text)
    scripted.say(ids[:sent], hold=True)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        wait_until(lambda: any(call.script.hold and call.sent == sent for call in list(scripted.calls.values())))
        with away(scripted):
            between()
            scripted.say(ids)
        return result.result(PATIENCE)
