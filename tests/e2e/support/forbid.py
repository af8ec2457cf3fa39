"""Runs a command on which the kernel refuses some calls, as a container's seccomp profile or a file system may.

python3 forbid.py io_uring_setup,mbind COMMAND...
"""

import ctypes
import errno
import os
import struct
import sys

# x86-64's numbers.
CALLS = {"io_uring_setup": 425, "io_uring_enter": 426, "mbind": 237, "mlock": 149}
# The call, the index of an argument, the value that is refused, and the error.
USES = {
    "O_DIRECT": (72, 2, os.O_DIRECT, errno.EINVAL),
    "MADV_COLLAPSE": (28, 2, 25, errno.EINVAL),
    "AMX": (158, 0, 0x1023, errno.EINVAL),
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2


def instructions(name):
    if name in CALLS:
        return [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, CALLS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
    call, argument, value, error = USES[name]
    return [
        (LOAD, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 3, call),
        (LOAD, 0, 0, 16 + 8 * argument),
        (JUMP_IF_EQUAL, 0, 1, value),
        (RETURN, 0, 0, FAIL | error),
    ]


def main():
    program = [step for name in sys.argv[1].split(",") for step in instructions(name)] + [(RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    if prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) or prctl(SET_SECCOMP, FILTER, header):
        sys.exit(f"cannot install the filter: {os.strerror(ctypes.get_errno())}")
    os.execv(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
