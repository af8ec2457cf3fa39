"""Runs kmoe in a pseudo-terminal, and types at it."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
from pathlib import Path

from harness import BIN, PATIENCE, wait_until

PROMPT = ">>> "


class Terminal:
    def __init__(self, *arguments, env=None, stdout=None):
        self.keyboard, side = os.openpty()
        fcntl.ioctl(side, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BIN / "kmoe", *map(str, arguments)], stdin=side, stdout=stdout or side, stderr=side,
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "", "EDITRC": "/dev/null", **(env or {})},
        )  # fmt: skip
        os.close(side)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)

    def read(self):
        """False once the program has gone."""
        assert select.select([self.keyboard], [], [], PATIENCE)[0], self.unread
        try:
            self.unread += os.read(self.keyboard, 1 << 16)
        except OSError:
            return False
        return True

    def until(self, text):
        """What has come since the last call, as far as the text."""
        while text.encode() not in self.unread:
            assert self.read(), self.unread.decode()
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def prompt(self, text=PROMPT):
        """Likewise for a prompt. The editor prints it just before it takes over the keys."""
        before = self.until(text)
        while termios.tcgetattr(self.keyboard)[3] & termios.ICANON:
            assert self.process.poll() is None
            select.select([], [], [], 0.001)
        return before

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def interrupt(self):
        """Types Ctrl-C where that is a signal, and waits until the program has taken it."""
        self.type("\x03")
        self.until("^C")
        status = Path(f"/proc/{self.process.pid}/status")
        wait_until(lambda: not re.search(r"ShdPnd:\s0*[1-9a-f]", status.read_text()))

    def ask(self, keys):
        """Types, presses Enter, and returns what comes before the next prompt."""
        self.type(keys + "\r")
        self.until("\x1b[?2004l")
        return self.prompt().removesuffix("\x1b[?2004h").replace("\r\n", "\n")

    def leave(self, keys="\x04"):
        """Returns the exit status."""
        self.type(keys)
        while self.read():
            pass
        return self.process.wait(PATIENCE)


def plain(text):
    return re.sub(r"\x1b\[[\d;?]*\w", "", text)
