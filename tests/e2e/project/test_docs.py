"""The Markdown manual: its links, anchors and paths lead somewhere, and it answers the searches that users bring."""

import re

import pytest
from harness import ROOT

pytestmark = pytest.mark.plain_only
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = MANUAL + sorted(ROOT.glob("tests/*/README.md"))
SOURCE_PATH = re.compile(r"(?<![\w/.-])(?:client|daemon|docs|kernels|proto|systemd|tests)/[\w./*-]*")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the tree."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = target.partition("#")
        if "://" not in name:
            yield (page.parent / name).resolve() if name else page, anchor


@each_page
def test_links_and_anchors_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or anchor and anchor not in anchors(file)
    ]
    assert broken == []


@each_page
def test_paths_in_the_tree_exist(page):
    paths = {path.rstrip("./") for path in SOURCE_PATH.findall(page.read_text()) if "NAME" not in path}
    assert sorted(path for path in paths if not any(ROOT.glob(path))) == []


def test_functions_are_in_the_files_named():
    named = re.findall(r"`(\w+\()\)`(?= (?:and `\w+\(\)` )?in `([^`]+)`)", prose(ROOT / "docs/architecture.md"))
    assert named and [(function, path) for function, path in named if function not in (ROOT / path).read_text()] == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL[1:]) - {file for file, _ in links(MANUAL[0])} == set()


@pytest.mark.parametrize(
    "words",
    ["KV cache", "context length", "flash attention", "speculative decoding", "n-gpu-layers", "out of memory"],
)
def test_a_search_finds(words):
    assert any(words.lower() in page.read_text().lower() for page in MANUAL[1:])
