"""Lint's checks of tags and of the order of the folders, on small trees that break each rule."""

import subprocess

import pytest
from harness import ROOT

pytestmark = pytest.mark.plain_only


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([ROOT / "tests/lint/structure.py", root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("client/lib/b.c", "static struct job {\n    int id;\n} jobs[2];"),
        ("tests/unit/b.c", "enum job { ONE };"),
        ("daemon/model/b.h", "union job\n{ int id; };"),
        ("kernels/cuda/b.cu", "template <int N>\nstruct alignas(16) job : Base<N> {};"),
        ("tests/emulator/b.cpp", "enum class job : int { ONE };"),
    ],
)
def test_a_second_definition_of_a_tag_is_found(tmp_path, path, text):
    result = check(tmp_path, {"proto/a.h": "\nstruct job { int id; };", path: text})
    assert result.returncode == 1
    assert f"{path}:" in result.stderr
    assert 'the tag "job" is also defined at proto/a.h:2' in result.stderr


def test_other_uses_of_a_tag_pass(tmp_path):
    uses = 'struct job;\n/* struct job { */\nchar *s = "struct job {";\nstruct job f() { return (struct job){}; }'
    result = check(tmp_path, {"proto/a.h": "struct job { int id; };", "proto/b.c": uses})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("path", "included", "allowed"),
    [
        ("daemon/engine/kv_cache/a.c", '"daemon/engine/job.h"', True),
        ("daemon/engine/a.c", '"daemon/model/model.h"', True),
        ("daemon/main.c", '"daemon/server/server.h"', True),
        ("client/cli/a.c", '"proto/support/log.h"', True),
        ("tests/unit/a.c", '"client/cli/command.h"', True),
        ("daemon/model/a.c", '"daemon/engine/job.h"', False),
        ("daemon/model/a.c", "<daemon/engine/job.h>", False),
        ("daemon/model/a.c", '"../engine/job.h"', False),
        ("daemon/cluster/a.c", '"daemon/instance.h"', False),
        ("daemon/convert/a.c", '"daemon/instance.h"', False),
        ("daemon/server/a.c", '"client/lib/kmoe.h"', False),
        ("client/lib/a.c", '"daemon/options.h"', False),
        ("client/lib/a.c", '"kernels/arithmetic.h"', False),
        ("client/text/a.c", '"client/gateway/fault.h"', False),
        ("proto/support/a.c", '"kernels/arithmetic.h"', False),
        ("kernels/cpu/a.h", '"tests/unit/close.h"', False),
        ("daemon/unknown/a.c", "<stdio.h>", False),
    ],
)
def test_includes_follow_the_order_of_the_folders(tmp_path, path, included, allowed):
    result = check(tmp_path, {path: f"#include {included}\n"})
    assert result.returncode == (0 if allowed else 1)
    assert result.stderr.startswith(path) != allowed


def test_a_folder_without_sources_fails(tmp_path):
    assert check(tmp_path, {}).returncode == 1
