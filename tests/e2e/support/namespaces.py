"""Hosts that are network namespaces on one bridge, and mpirun among them. None reaches the real network."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import BIN, wait_until

SUBNET = "10.77.0"
# In place of ssh. Each host has a name and temporary files of its own, as Open MPI expects.
AGENT = """#!/bin/sh
host=$1
shift
mkdir -p {folder}/$host
TMPDIR={folder}/$host exec ip netns exec {prefix}$host unshare --uts sh -c "hostname $host; $*"
"""


def lacking():
    """Why there can be no such hosts here, or None."""
    if not (shutil.which("mpirun") and shutil.which("ip") and (BIN.parent / "lib/kmoe/kmoe-mpi.so").exists()):
        return "it needs Open MPI and iproute2"
    probe = f"kmoe{os.getpid()}-probe"
    if subprocess.run(["ip", "netns", "add", probe], capture_output=True).returncode:
        return "it needs to make network namespaces, as root"
    subprocess.run(["ip", "netns", "delete", probe], check=True)
    return None


class Network:
    def __init__(self, folder, count):
        self.prefix, self.names = f"kmoe{os.getpid()}-", ["alpha", "beta", "gamma", "delta"][:count]
        self.agent = Path(folder, "agent")
        self.agent.write_text(AGENT.format(folder=folder, prefix=self.prefix))
        self.agent.chmod(0o755)
        for name in "switch", *self.names:
            subprocess.run(["ip", "netns", "add", self.prefix + name], check=True)
        self.ip("switch", "link add name bridge0 up type bridge")
        for number, name in enumerate(self.names, 1):
            self.ip("switch", f"link add name {name} master bridge0 up type veth peer eth0 netns {self.prefix}{name}")
            for command in f"address add {SUBNET}.{number}/24 dev eth0", "link set eth0 up", "link set lo up":
                self.ip(name, command)

    def ip(self, name, command):
        subprocess.run(["ip", "-n", self.prefix + name, *command.split()], check=True)

    def plug(self, rank, state):
        """At the switch, so that nothing tells the other hosts."""
        self.ip("switch", f"link set {self.names[rank]} {'master bridge0' if state else 'nomaster'}")

    def wire_bytes(self, rank):
        """Of whole frames, both ways."""
        files = [f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx")]
        return sum(
            map(
                int,
                subprocess.check_output(["ip", "netns", "exec", self.prefix + self.names[rank], "cat", *files]).split(),
            )
        )

    def mpirun(self, count, *own_flags, options=()):
        """A prefix for kmoed's command line. A rank adds its entry of `own_flags` to that."""
        cases = "".join(f'{rank}) exec "$@" {flags};; ' for rank, flags in enumerate(own_flags))
        script = f'case $OMPI_COMM_WORLD_RANK in {cases}*) exec "$@";; esac'
        first = f'hostname {self.names[0]}; TMPDIR={self.agent.parent} exec "$@"'
        settings = {"plm_rsh_agent": self.agent, "btl": "tcp,self", "pml": "ob1", "plm_rsh_no_tree_spawn": 1}
        return [
            *("ip", "netns", "exec", self.prefix + self.names[0], "unshare", "--uts", "sh", "-c", first, "sh"),
            *("mpirun", "--allow-run-as-root", "-H", ",".join(self.names[:count]), *options),
            *(word for name, value in settings.items() for word in ("--mca", name, value)),
            *("sh", "-c", script, "sh"),
        ]

    def processes(self, rank):
        return list(map(int, subprocess.check_output(["ip", "netns", "pids", self.prefix + self.names[rank]]).split()))

    def daemon(self, rank):
        """The process of that host's kmoed, or None."""
        for pid in self.processes(rank):
            try:
                if Path(f"/proc/{pid}/comm").read_text() == "kmoed\n":
                    return pid
            except OSError:
                continue
        return None

    def clear(self):
        for rank in range(len(self.names)):
            self.plug(rank, True)
            if pids := self.processes(rank):
                subprocess.run(["sh", "-c", 'kill -9 "$@"', "sh", *map(str, pids)], capture_output=True)
            wait_until(lambda rank=rank: not self.processes(rank))

    def close(self):
        self.clear()
        for name in "switch", *self.names:
            subprocess.run(["ip", "netns", "delete", self.prefix + name], check=True)
