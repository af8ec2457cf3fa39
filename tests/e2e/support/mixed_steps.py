"""Runs passes with chosen mixes of sequences on emulated GPUs, through hardware/mixed_steps.c."""

import collections
import json
from dataclasses import dataclass

import numpy as np
from clocked import PROGRAMS
from drafters import Eagle, Target
from gpus import placed
from harness import run
from model_files import write_folder


@dataclass(frozen=True)
class Rows:
    """One sequence's part of a pass: so many more of the prompt's tokens, and then drafts that are wrong."""

    kept: int
    wrong: int = 0
    outputs: int | None = None  # of the last rows; all by default
    draft_outputs: int = 1


@dataclass
class Outcome:
    logits: np.ndarray
    positions: np.ndarray  # of each row of logits, in the prompt; -1 for a wrong draft's and a drafter's
    captures: int
    replays: int
    drops: int
    launches: list  # on each GPU, by kernel

    def beside(self, expected):
        """The rows that follow the prompt, and the same rows of its expected logits."""
        known = self.positions >= 0
        return self.logits[known], expected[self.positions[known]]


def eagle(folder):
    target = Target()
    drafter = write_folder(folder / "drafter", *Eagle(target, head_rows=0).folder("specforge"))
    return target.write(folder / "model.gguf"), ("--draft-model", drafter)


def small_model(folder):
    return Target().write(folder / "model.gguf"), ("--draft-model", Target(seed=1).write(folder / "drafter.gguf"))


def mix_flags(model, gpus, share, *flags, sequences=4):
    room = ("--ctx", 128, "--cache-tokens", 128 * sequences, "--sequences", sequences, "--states", 3 * sequences)
    return placed(model, gpus, share, *room, "--chunk", 63, *flags)


def run_mixes(folder, model, prompt, passes, *flags, drafter=False, **settings):
    """Each pass lists a `Rows`, a number of rows or 0 for each sequence. All of them follow the same prompt."""
    script, positions, reached = [], [], collections.Counter()
    for mix in passes:
        parts = {i: part if isinstance(part, Rows) else Rows(part) for i, part in enumerate(mix) if part}
        script.append(len(parts))
        for i, part in parts.items():
            own = range(reached[i], reached[i] + part.kept)
            rows = [*own, *[-1] * part.wrong]
            outputs = len(rows) if part.outputs is None else part.outputs
            script += [i, len(rows), part.kept, outputs, part.draft_outputs]
            script += [prompt[position] for position in own] + list(range(1, 1 + part.wrong))
            positions += rows[len(rows) - outputs :]
            reached[i] += part.kept
        positions += [-1] * sum(part.draft_outputs * drafter for part in parts.values())
    np.array(script, "i4").tofile(folder / "script")
    settings = {"unwritten": 1, "report": folder / "report.json"} | settings
    env = {f"KMOE_EMULATE_{name.upper()}": str(value) for name, value in settings.items()}
    flags = ("--model", model, "--speculation", "mtp" if drafter else "off", *flags)
    result = run("mixed_steps", folder / "script", folder / "logits", *flags, bin_dir=PROGRAMS, env=env)
    assert result.returncode == 0, result.stderr
    logits = np.fromfile(folder / "logits", "f4").reshape(len(positions), -1)
    launches = [gpu["launches"] for gpu in json.loads(settings["report"].read_text())["devices"]]
    return Outcome(logits, np.array(positions), **json.loads(result.stdout), launches=launches)
