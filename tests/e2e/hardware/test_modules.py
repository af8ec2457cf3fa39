"""A module from another build is refused, and mpirun's own binding is undone."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from gpus import PROGRAMS
from harness import BIN, PATIENCE, ROOT, load_case, run

MODEL = load_case("llama").model


def digests(header):
    return {name: int(value, 16) for name, value in re.findall(r"#define (\w+)_INTERFACE (\w+)", header.read_text())}


def test_each_digest_follows_the_headers_of_its_interface(tmp_path):
    for name in "daemon", "kernels", "proto":
        shutil.copytree(ROOT / name, tmp_path / name)

    def after_changing(name):
        with open(tmp_path / name, "a") as file:
            file.write("struct another;\n")
        make = ["make", "-B", "-f", "daemon/rules.mk", "BUILD=out", "out/gen/daemon/interfaces.h"]
        subprocess.run(make, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True)
        return digests(tmp_path / make[-1])

    before = digests(BIN.parent / "gen/daemon/interfaces.h")
    for name, expected in [
        ("daemon/server/server.h", set()),
        ("daemon/backend/gpu.h", {"GPU"}),
        ("daemon/cluster/handshake.h", {"RANKS"}),
        ("daemon/checkpoint/description.h", {"GPU", "RANKS"}),
        ("proto/support/error.h", {"GPU", "MPI", "RANKS"}),
    ]:
        after = after_changing(name)
        assert {key for key in after if after[key] != before[key]} == expected, name
        before = after


@pytest.mark.parametrize(("kind", "interface", "ranks"), [("cuda", "GPU", "1"), ("mpi", "MPI", "2")])
def test_a_module_with_another_digest_is_refused(tmp_path, kind, interface, ranks):
    if kind == "mpi" and not (PROGRAMS.parent / "lib/kmoe/kmoe-mpi.so").exists():
        pytest.skip("it needs Open MPI")
    for name in "bin/kmoed", f"lib/kmoe/kmoe-{kind}.so":
        (tmp_path / name).parent.mkdir(parents=True)
        module = shutil.copy(PROGRAMS.parent / name, tmp_path / name)
    own = digests(BIN.parent / "gen/daemon/interfaces.h")[interface].to_bytes(8, "little")
    module.write_bytes(module.read_bytes().replace(own, bytes(8)))
    done = run("kmoed", "--model", MODEL, "--gpus", 1, bin_dir=tmp_path / "bin", env={"OMPI_COMM_WORLD_SIZE": ranks})
    assert done.returncode == 1 and f"{module} is from another build" in done.stderr


# As Open MPI 5's, it binds its child to the first core, and says only that it has launched it.
LAUNCHER = """
import os, subprocess, sys
open("/proc/self/comm", "w").write("prterun")
command = sys.argv[sys.argv.index("--") + 1 :]
bind = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.exit(subprocess.call(command, env=os.environ | {"PRTE_LAUNCHED": "1"}, preexec_fn=bind))
"""


@pytest.mark.parametrize(
    ("given", "options", "takes_all"),
    [
        ([], "-n 1 --map-by node", True),
        ([], "--bind-to core", False),
        ([], "--map-by node:PE=1", False),
        (["taskset", "-c", max(os.sched_getaffinity(0))], "", False),
    ],
)
def test_under_open_mpi_5_a_rank_takes_the_cores_that_mpirun_was_given(given, options, takes_all):
    def threads(*prefix):
        command = [*prefix, BIN / "kmoed", "--model", MODEL, "--plan", "--json", "--gpus", 0]
        return json.loads(subprocess.check_output(list(map(str, command)), timeout=PATIENCE))["threads"]

    assert threads(*given, sys.executable, "-c", LAUNCHER, *options.split(), "--") == (threads() if takes_all else 1)
