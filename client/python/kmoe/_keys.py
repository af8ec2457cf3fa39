"""Reads the key files that "kmoe keygen" writes. No message quotes a line, which may be a secret."""

import os
import re
import stat
from dataclasses import dataclass, field

import zmq

from ._errors import InvalidArgument

_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class Keys:
    """Each is 40 characters of Z85."""

    secret: bytes = field(repr=False)
    public: bytes
    daemon: bytes


def _read_text(path: str, kind: str) -> str:
    try:
        with open(path, "rb") as file:
            data, mode = file.read(_MAX_BYTES + 1), os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise InvalidArgument(f"cannot read the key file {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InvalidArgument(f"{path} is over the limit of 4 MiB for a file of keys")
    if b"\0" in data:
        raise InvalidArgument(f"{path} is UTF-16, or no text at all; save it as UTF-8")
    text = data.decode("utf-8-sig", "replace")
    if kind == "secret" and mode & stat.S_IROTH and re.search(r"(?im)^\s*secret\s", text):
        raise InvalidArgument(f'every user can read the secret key in {path}; run "chmod o-r" on it')
    return text


def _read_key(file: str | os.PathLike[str], kind: str) -> bytes:
    path, keys = os.path.expanduser(file), []
    other = "public" if kind == "secret" else "secret"
    for number, line in enumerate(_read_text(path, kind).splitlines(), 1):
        word, key, *_ = *line.split(), "", ""
        if not word or word.startswith("#"):
            continue
        if word.lower() == other:
            raise InvalidArgument(
                f'{path}: line {number}: this is a {other} key, where a {kind} one belongs; "kmoe keygen NAME" writes '
                "the secret one to NAME, and the public one to NAME.pub"
            )
        if word.lower() != kind or not _KEY.fullmatch(key):
            raise InvalidArgument(
                f'{path}: line {number}: this is not "{kind}" and a key of 40 characters, as "kmoe keygen" writes it'
            )
        keys.append(key.encode())
    if len(keys) != 1:
        raise InvalidArgument(f"{path} has {len(keys)} keys, and must have one")
    return keys[0]


def read_keys(secret_file: str | os.PathLike[str], daemon_file: str | os.PathLike[str]) -> Keys:
    secret, daemon = _read_key(secret_file, "secret"), _read_key(daemon_file, "public")
    try:
        return Keys(secret, zmq.curve_public(secret), daemon)
    except zmq.ZMQError:
        raise InvalidArgument(f'the key in {secret_file} is damaged; make another with "kmoe keygen"') from None
