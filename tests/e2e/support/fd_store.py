"""A stand-in for systemd's fd store."""

import os
import socket
import threading

from harness import wait_until


class FdStore:
    """Takes notices, keeps the descriptors that they hand over, and passes them to the next daemon."""

    def __init__(self, path, start_daemon):
        self.path, self.start_daemon = path, start_daemon
        self.files, self.events = {}, []
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.thread = threading.Thread(target=self.listen, daemon=True)
        self.thread.start()

    @property
    def kept(self):
        return self.files.get("weights")

    def listen(self):
        while (notice := socket.recv_fds(self.socket, 8192, 1))[0]:
            lines, descriptors = notice[0].decode().splitlines(), notice[1]
            name = next((line.removeprefix("FDNAME=") for line in lines if line.startswith("FDNAME=")), None)
            if "FDSTORE=1" in lines and name not in self.files:
                self.files[name] = descriptors.pop()
            if "FDSTOREREMOVE=1" in lines:
                descriptors = [self.files.pop(name)]
            for descriptor in descriptors:
                os.close(descriptor)
            if name in (None, "weights"):
                self.events += [line[:-2] for line in lines if line in ("FDSTORE=1", "FDSTOREREMOVE=1", "READY=1")]

    def start(self, model, *flags, env=None, **keywords):
        """Afterwards, `events` has what this daemon told of its weights and its state."""
        self.events = []
        files = " ".join(f"{3 + i}<>/proc/{os.getpid()}/fd/{kept}" for i, kept in enumerate(self.files.values()))
        passing = f'LISTEN_PID=$$ LISTEN_FDS={len(self.files)} LISTEN_FDNAMES={":".join(self.files)} exec "$@" {files}'
        prefix = ("sh", "-c", passing, "sh") if self.files else ()
        env = {"NOTIFY_SOCKET": str(self.path), **(env or {})}
        daemon = self.start_daemon(model, *flags, env=env, prefix=prefix, **keywords)
        wait_until(lambda: "READY" in self.events or not keywords.get("wait", True))
        return daemon

    def close(self):
        self.socket.shutdown(socket.SHUT_RD)
        self.thread.join()
        self.socket.close()
        self.path.unlink()
        for descriptor in self.files.values():
            os.close(descriptor)
