"""make install and uninstall, the service's files, and the script that installs missing packages."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from harness import BIN, ROOT, run


def make(*arguments, check=True):
    """Takes the build as it is, and none of the settings of a make that runs these tests."""
    command = ["make", "-C", ROOT, "--old-file=all", f"BUILD={BIN.parent}", "LDCONFIG=true", *arguments]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def service_of(root):
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(root / "lib/systemd/system/kmoed.service")
    return unit["Service"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix") / "with space"
    make("install", f"PREFIX={folder}")
    return folder


def test_the_units_command_serves_the_installed_model_to_its_group(prefix, start_daemon):
    program, *flags = shlex.split(service_of(prefix)["ExecStart"])
    assert program == str(prefix / "bin/kmoed")
    daemon = start_daemon(None, *flags, "--gpus", 0, bin_dir=prefix / "bin")
    reply = json.loads(daemon.kmoe("generate", "It was", "--max-tokens", 4, "--json", check=True).stdout)
    assert len(reply["tokens"]) == 4 and reply["text"].strip()
    assert (daemon.folder / "kmoed.sock").stat().st_mode & 0o777 == 0o660


@pytest.mark.parametrize("unit", ["kmoed", "kmoed@", "kmoed-hosts"])
def test_the_system_units_prepare_the_gpus_outside_their_sandbox(prefix, unit):
    script = prefix / "share/kmoe/nvidia-devices"
    assert f'ExecStartPre=-+"{script}"' in (prefix / f"lib/systemd/system/{unit}.service").read_text()
    assert os.access(script, os.X_OK)


def test_each_example_in_the_configuration_is_valid(prefix, tmp_path):
    text, count = re.subn(r"(?m)^#(\S+ = )", r"\1", (prefix / "etc/kmoe/kmoed.conf").read_text())
    assert count >= 5
    (tmp_path / "kmoed.conf").write_text(text)
    done = run("kmoed", "--config", tmp_path / "kmoed.conf", "--plan", "--ctx", 1024)
    assert done.returncode == 0, done.stderr


def test_a_program_builds_against_the_installed_library(prefix, tmp_path):
    source = """#include <kmoe.h>
        int main(void) {
            struct kmoe *client = kmoe_open("ipc://absent.sock");
            const struct kmoe_status *status;
            enum kmoe_result result = kmoe_status(client, &status);
            kmoe_close(client);
            return result != KMOE_NO_DAEMON;
        }"""
    env = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"), "LD_LIBRARY_PATH": str(prefix / "lib")}
    flags = shlex.split(subprocess.check_output(["pkg-config", "--cflags", "--libs", "kmoe"], env=env, text=True))
    flags += [f"-fsanitize={os.environ['SANITIZE']}"] if os.environ.get("SANITIZE") else []
    subprocess.run(["cc", "-x", "c", "-", *flags, "-o", tmp_path / "program"], input=source, text=True, check=True)
    assert subprocess.run(["./program"], cwd=tmp_path, env=env).returncode == 0


def test_destdir_stages_a_package_and_uninstall_empties_it(tmp_path):
    make("install", "PREFIX=/usr", f"DESTDIR={tmp_path}")
    assert service_of(tmp_path / "usr")["ExecStart"] == '"/usr/bin/kmoed" --config "/etc/kmoe/kmoed.conf"'
    assert {"etc/kmoe/kmoed.conf", "usr/lib/sysusers.d/kmoe.conf", "usr/bin/kmoe", "usr/bin/kmoe-convert"} <= set(
        files_under(tmp_path)
    )
    for name in ("etc/kmoe/kmoed.conf", "usr/lib/pkgconfig/kmoe.pc"):
        assert str(tmp_path) not in (tmp_path / name).read_text()
    make("uninstall", "PREFIX=/usr", f"DESTDIR={tmp_path}")
    assert files_under(tmp_path) == []


def test_an_edited_configuration_and_the_users_own_files_are_kept(tmp_path):
    make("install", f"PREFIX={tmp_path}")
    (tmp_path / "etc/kmoe/kmoed.conf").write_text("model = /srv/mine\n")
    (tmp_path / "share/kmoe/mine.gguf").touch()
    make("install", f"PREFIX={tmp_path}")
    make("uninstall", f"PREFIX={tmp_path}")
    assert files_under(tmp_path) == ["etc/kmoe/kmoed.conf", "share/kmoe/mine.gguf"]
    assert (tmp_path / "etc/kmoe/kmoed.conf").read_text() == "model = /srv/mine\n"


@pytest.mark.parametrize("path", ["~/.local", "relative"])
def test_a_prefix_that_is_not_absolute_is_refused(path, tmp_path):
    done = make("install", f"PREFIX={path}", f"DESTDIR={tmp_path}/", check=False)
    assert done.returncode != 0 and "give an absolute path" in done.stderr
    assert files_under(tmp_path) == []


def dependencies(folder, missing):
    """Runs the script among stand-ins for the package tools; returns the commands that apt-get was given."""
    tools = {
        "dpkg-query": f'for last; do :; done; [ "$last" = "{missing}" ] && echo config-files || echo installed',
        "apt-get": f'echo "$@" >> {folder}/calls',
        "sudo": 'exec "$@"',
    }
    for name, body in tools.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "env").symlink_to(shutil.which("env"))
    (folder / "calls").touch()
    subprocess.run([ROOT / "systemd/dependencies", "build", "test"], env={"PATH": str(folder)}, check=True)
    return (folder / "calls").read_text().splitlines()


def test_only_missing_packages_are_installed(tmp_path):
    update, install = dependencies(tmp_path, "libonig-dev")
    assert update.endswith(" update") and install.endswith(" install --yes --no-install-recommends libonig-dev")


def test_apt_is_left_alone_when_nothing_is_missing(tmp_path):
    assert dependencies(tmp_path, "none") == []
