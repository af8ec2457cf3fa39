"""The layout of tests/e2e: tests in folders by subject, and what they share in support/."""

import ast
import re

import pytest
from harness import ROOT

pytestmark = pytest.mark.plain_only


E2E = ROOT / "tests/e2e"
TESTS = sorted(E2E.rglob("test_*.py"))


def imported_names(path):
    """Each part of each module's name that the file imports."""
    modules = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    return {part for module in modules for part in module.split(".")}


def test_nothing_imports_a_test():
    tests = {path.stem for path in E2E.glob("*/*.py") if path.parent.name != "support"} | {"conftest"}
    found = {path.name: imported_names(path) & tests for path in (ROOT / "tests").rglob("*.py")}
    assert not {name: imported for name, imported in found.items() if imported}


def test_make_finds_each_test_by_its_name():
    assert [path for path in TESTS if path.parent.parent != E2E or path.parent.name == "support"] == []
    assert len({path.name for path in TESTS}) == len(TESTS)


def test_make_reads_markers_as_pytest_does():
    """Make greps a file for them, so they may be nowhere but in its pytestmark."""
    for path in TESTS:
        statements = map(ast.unparse, ast.parse(path.read_text()).body)
        declared = "".join(each for each in statements if each.startswith("pytestmark = "))
        marker = re.compile(r"\bmark\.(?:slow|plain_only|threads|sdk)\b")
        assert marker.findall(path.read_text()) == marker.findall(declared), path
