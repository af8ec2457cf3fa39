"""Times --plan on 200,000 tensors in 200 shards, in turns with Python's json reading the same headers."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from harness import BIN
from model_configs import MANY_TENSORS
from model_files import write_folder
from model_shapes import folder_tensors


def read_headers(folder: Path) -> None:
    json.loads((folder / "model.safetensors.index.json").read_text())
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file:
            json.loads(file.read(int.from_bytes(file.read(8), "little")))


if __name__ == "__main__":
    tensors = folder_tensors(MANY_TENSORS, seed=None)
    with tempfile.TemporaryDirectory() as top:
        model = write_folder(top, MANY_TENSORS, tensors, shards=200)
        command = ["prlimit", "--nofile=1024", BIN / "kmoed", "--model", model, "--gpus", "0", "--plan"]
        for _ in range(3):
            start = time.monotonic()
            subprocess.run(command, check=True, capture_output=True)
            middle = time.monotonic()
            read_headers(model)
            own, plain = middle - start, time.monotonic() - middle
            print(
                f"{len(tensors)} tensors planned in {own:.2f} s, {own / plain:.2f} times as long as parsing in Python"
            )
