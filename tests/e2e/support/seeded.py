"""Makes the files that tests/fixtures does not store whole: weights from a seed, and others from a patch on those.

Usage: seeded.py FIXTURE FOLDER, for a test that is not in Python.
"""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from model_files import Tensor, encode, random_bytes, write_safetensors

SEEDED = Path(__file__).resolve().parents[2] / "fixtures/seeded"
INTEGERS = {"I64": "i8", "I32": "i4"}


def draw(name, kind, shape, distribution, *parameters):
    """One line of tensors.json: "normal" with a mean and a spread, "bytes" from low to below high, or the "values".

    "signed bytes" also have a random top bit, for FP8. "blocks" are the bytes of a quantised tensor with that spread.
    """
    rng = np.random.RandomState(zlib.crc32(name.encode()))  # unlike default_rng, the same in every version of numpy
    if distribution == "normal":
        return encode(rng.normal(*parameters, shape), kind)
    if distribution == "bytes":
        return Tensor(tuple(shape), kind, rng.randint(*parameters, shape, "u1").tobytes())
    if distribution == "signed bytes":
        levels = rng.randint(*parameters, shape, "u1") | rng.randint(0, 2, shape, "u1") << 7
        return Tensor(tuple(shape), kind, levels.tobytes())
    if distribution == "blocks":
        data = random_bytes(rng, shape, kind, *parameters)
        return Tensor((len(data),), "U8", data)
    if kind in INTEGERS:
        return Tensor(tuple(shape), kind, np.array(parameters, INTEGERS[kind]).tobytes())
    return encode(np.reshape(parameters, shape), kind)


def write_weights(fixture, folder):
    lines = json.loads((fixture / "tensors.json").read_text())
    return write_safetensors(folder / "model.safetensors", {name: draw(name, *line) for name, line in lines.items()})


def write_patch(weights, file, patch):
    """Stores `file` as its difference from `weights`."""
    patch.parent.mkdir(exist_ok=True)
    subprocess.run(["zstd", "-qq", "-19", "--force", f"--patch-from={weights}", file, "-o", patch], check=True)
    patch.chmod(0o644)


def unpack(fixture, folder):
    """Copies the fixture. A tensors.json gives model.safetensors, and each FILE.zst, a patch on that, gives FILE."""
    shutil.copytree(fixture, folder, dirs_exist_ok=True)
    if (folder / "tensors.json").exists():
        write_weights(folder, folder)
    source = f"--patch-from={folder / 'model.safetensors'}"
    for patch in list(folder.rglob("*.zst")):
        subprocess.run(["zstd", "--quiet", "--decompress", "--force", "--rm", source, patch], check=True)
    return folder


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="kmoe-")


@functools.cache
def unpacked(fixture):
    """A folder with all of the fixture's files, until the process ends. `fixture` is a path, or a name in seeded/."""
    fixture = SEEDED / fixture
    if not (fixture / "tensors.json").exists() and not any(fixture.glob("*.zst")):
        return fixture
    return unpack(fixture, Path(scratch().name, fixture.parent.name, fixture.name))


if __name__ == "__main__":
    unpack(*map(Path, sys.argv[1:]))
