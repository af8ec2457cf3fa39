"""A stand-in for systemd's fd store."""

import os
import socket
import threading

from harness import wait_until


class FdStore:
    """Takes notices, keeps the descriptor that one hands over, and passes it to the next daemon."""

    def __init__(self, path, start_daemon):
        self.path, self.start_daemon = path, start_daemon
        self.kept, self.events = None, []
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.thread = threading.Thread(target=self.listen, daemon=True)
        self.thread.start()

    def listen(self):
        while (notice := socket.recv_fds(self.socket, 8192, 1))[0]:
            lines, descriptors = notice[0].decode().splitlines(), notice[1]
            if "FDSTORE=1" in lines and self.kept is None:
                self.kept = descriptors.pop()
            if "FDSTOREREMOVE=1" in lines:
                descriptors, self.kept = [self.kept], None
            for descriptor in descriptors:
                os.close(descriptor)
            self.events += [line[:-2] for line in lines if line in ("FDSTORE=1", "FDSTOREREMOVE=1", "READY=1")]

    def start(self, model, *flags, **keywords):
        """Afterwards, `events` has what this daemon told."""
        self.events = []
        passing = f'LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=weights exec "$@" 3<>/proc/{os.getpid()}/fd/{self.kept}'
        prefix = () if self.kept is None else ("sh", "-c", passing, "sh")
        daemon = self.start_daemon(model, *flags, env={"NOTIFY_SOCKET": str(self.path)}, prefix=prefix, **keywords)
        wait_until(lambda: "READY" in self.events or not keywords.get("wait", True))
        return daemon

    def close(self):
        self.socket.shutdown(socket.SHUT_RD)
        self.thread.join()
        self.socket.close()
        self.path.unlink()
        if self.kept is not None:
            os.close(self.kept)
