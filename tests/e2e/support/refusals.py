"""Starts kmoed on a model that it must refuse."""

from harness import run

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4301234567\n"


def refusal(model, *words):
    done = run("kmoed", "--model", model, "--gpus", 0)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert "loading" not in done.stderr
    for word in words:
        assert word in done.stderr
    return done.stderr
