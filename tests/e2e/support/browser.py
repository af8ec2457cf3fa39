"""Drives one tab of headless Chromium, through the DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import PATIENCE, wait_until

CHROMIUM = shutil.which("chromium")
# The sandbox cannot start as root or in most containers, and the browser is shown only the tests' own pages.
FLAGS = (
    "--headless", "--remote-debugging-pipe", "--no-sandbox", "--no-first-run", "--no-proxy-server", "--disable-gpu",
    "--disable-background-networking", "--disable-component-update", "--disable-extensions", "--disable-sync",
    "--disable-component-extensions-with-background-pages", "--disable-crash-reporter", "--password-store=basic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)  # fmt: skip
KEY_CODES = {"Enter": 13, "Escape": 27, "ArrowRight": 39, "ArrowDown": 40}
HELPERS = """
const $ = (selector) => document.querySelector(selector), $$ = (selector) => [...document.querySelectorAll(selector)];
"""


class Browser:
    """`requests` has each address that the tab has asked for, and `faults` its exceptions and breaches of policy."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory(prefix="kmoe-", ignore_cleanup_errors=True)
        # Chromium reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", CHROMIUM, *FLAGS]
        self.log = Path(self.folder.name) / "log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, f"--user-data-dir={self.folder.name}", "--no-startup-window"],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0,
                env={**os.environ, "HOME": self.folder.name},
            )  # fmt: skip
        self.ids, self.unread, self.session = itertools.count(1), b"", {}
        self.requests, self.faults = [], []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in "Network", "Runtime", "Log":
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1280, 800)

    def close(self):
        """Chromium leaves when its pipe closes."""
        self.process.stdin.close()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process.stdout.close()
            self.folder.cleanup()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            data = self.process.stdout.read(1 << 20)
            assert data, f"Chromium ended:\n{self.log.read_text()}"
            self.unread += data
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **parameters):
        number = next(self.ids)
        request = {"id": number, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self.receive()).get("id") != number:
            self.note(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    def note(self, event, params):
        if event == "Network.requestWillBeSent":
            self.requests.append(params["request"]["url"])
        elif event == "Runtime.exceptionThrown":
            self.faults.append(params["exceptionDetails"])
        elif (
            event == "Log.entryAdded" and params["entry"]["level"] == "error" and params["entry"]["source"] != "network"
        ):
            self.faults.append(params["entry"])

    def js(self, code, **values):
        """The value of the code's last statement. It may use $, $$, await and the names in `values`."""
        names = "".join(f"const {name} = {json.dumps(value)};" for name, value in values.items())
        result = self.call(
            "Runtime.evaluate", expression=f"{{{HELPERS}{names}\n{code}}}", replMode=True, returnByValue=True
        )
        assert "exceptionDetails" not in result, result["result"].get("description")
        return result["result"].get("value")

    def wait(self, code, **values):
        """Returns the first true value of an expression. A fault of the page ends the wait."""
        loop = f"for (let i = 0; i < 100 && !({code}); i++) await new Promise((resolve) => setTimeout(resolve, 10));"

        def attempt():
            assert not self.faults
            return self.js(f"{loop} const value = {code}; value instanceof Node || value", **values)

        return wait_until(attempt)

    def open(self, url=None):
        """Goes to another document, or loads this one again, and waits for its scripts."""
        self.js("window.stale = true")
        self.call("Page.navigate", url=url) if url else self.call("Page.reload")
        wait_until(self.is_loaded)

    def is_loaded(self):
        try:
            return self.js("!window.stale && document.readyState === 'complete'")
        except AssertionError as error:  # the old document went away under the question
            assert self.process.poll() is None, error
            return False

    def resize(self, width, height, phone=False, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", mobile=phone, **size)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)

    def click(self, selector):
        """Clicks with the mouse on the last such element, once it is in sight and nothing covers it."""
        aim = """(() => {
            const node = $$(selector).at(-1);
            node?.scrollIntoView({block: "nearest"});
            const box = node?.getBoundingClientRect();
            const [x, y] = box ? [box.x + box.width / 2, box.y + box.height / 2] : [];
            return box && node.contains(document.elementFromPoint(x, y)) && {x, y};
        })()"""
        point = self.wait(aim, selector=selector)
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    def type(self, selector, text):
        """Types over what the field has."""
        self.js("$(selector).focus(); $(selector).select()", selector=selector)
        self.call("Input.insertText", text=text)

    def press(self, key, shift=False):
        params = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": 8 * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **params)
        self.call("Input.dispatchKeyEvent", type="keyUp", **params)

    def text(self, selector):
        """What the last such element shows."""
        return self.js("$$(selector).at(-1).innerText", selector=selector)

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
