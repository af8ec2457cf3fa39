"""CI's check of skipped tests, on what pytest and cmocka really print."""

import subprocess
import sys

import pytest
from harness import ROOT

pytestmark = pytest.mark.plain_only


def check(output):
    return subprocess.run([ROOT / ".ci/check-skips"], input=output, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "skip", "listed"),
    [
        ("test_hosts.py", "def test(): pytest.skip('this CPU has no AMX')", True),
        ("test_hosts.py", "def test(): pytest.skip('it needs qemu-user')", False),
        ("test_other.py", "def test(): pytest.skip('this CPU has no AMX')", False),
        ("test_other.py", "pytest.importorskip('absent')", False),
        ("test_other.py", "pytestmark = pytest.mark.skip(reason='no browser')\ndef test(): pass", False),
    ],
)
def test_only_a_listed_skip_of_pytest_passes(tmp_path, file, skip, listed):
    (tmp_path / "tests/e2e/subject").mkdir(parents=True)
    (tmp_path / "tests/e2e/subject" / file).write_text(f"import pytest\n{skip}\n")
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", f"tests/e2e/subject/{file}"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={}).stdout
    assert "1 skipped" in output
    result = check(output)
    assert (result.returncode, file in result.stderr) == (not listed, not listed)


def test_a_skip_of_cmocka_fails():
    result = check("[ RUN      ] a_test\n[  SKIPPED ] a_test\n[  SKIPPED ] 1 test(s), listed below:\n")
    assert result.returncode == 1 and result.stderr.endswith("\na_test\n")
