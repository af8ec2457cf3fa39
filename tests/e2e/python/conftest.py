"""Fixtures for tests of the Python package."""

import importlib
import os
import shutil
import subprocess

import pytest
from harness import ONE_CORE, ROOT
from noise_model import ENDLESS_CONTEXT, write_noise_model


@pytest.fixture(scope="module")
def kmoe(tmp_path_factory):
    """A copy of the package, built with the system's protoc. With KMOE_INSTALLED=1, the one that is installed."""
    if os.environ.get("KMOE_INSTALLED"):
        return importlib.import_module("kmoe")
    package = shutil.copytree(ROOT / "client/python/kmoe", tmp_path_factory.mktemp("python") / "kmoe")
    subprocess.run(["protoc", f"-I{ROOT}/proto", f"-o{package}/kmoe.binpb", "kmoe.proto"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(package.parent)
        return importlib.import_module("kmoe")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in "KMOE_CONNECT", "KMOE_KEY", "KMOE_DAEMON_KEY", "KMOE_SALT":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Sixty of its rows of logits take two replies."""
    return write_noise_model(tmp_path_factory.mktemp("noise"), vocabulary=8192, layers=2)


@pytest.fixture(scope="module")
def endless(start_module_daemon, noise):
    return start_module_daemon(noise, *ONE_CORE, "--ctx", ENDLESS_CONTEXT, "--chunk", 16, "--drain", 0, listen=False)
