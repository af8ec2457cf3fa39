#!/usr/bin/python3
"""Checks the structure of the C, C++ and CUDA sources under a root folder (the current one by default).

- No struct, class, union or enum tag is defined twice, so that grep, ctags and gdb find it.
- A file includes only from its own folder and from those that come before it in one of ORDERS.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

DAEMON = ("checkpoint", "placement", "store", "backend", "cluster", "model", "engine", "server")
# "daemon" alone stands for the files directly in it: the top of kmoed. tests/ is in no order, so no product file may
# include from it.
ORDERS = (
    ("proto", "kernels", *(f"daemon/{name}" for name in DAEMON), "daemon"),
    ("proto", "kernels", *(f"daemon/{name}" for name in DAEMON), "daemon/convert"),
    ("proto", "client/lib", "client/text", "client/gateway", "client/cli"),
    ("client/examples",),
)
PRODUCT = ("proto", "kernels", "daemon", "client")
SUFFIXES = {".c", ".h", ".cpp", ".cu", ".cuh"}
GENERATED = {"daemon/interfaces.h"}  # digests only, which any folder of the daemon may read

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL)
DEFINITION = re.compile(
    r"\b(?:struct|class|union|enum)\s+(?:(?:__attribute__|alignas|__align__)\s*\([^{;]*?\)\s+)?(\w+)\s*(?::[^{;()]*)?\{"
)
INCLUDE = re.compile(r'^\s*#\s*include\s*(?:"([^"]+)"|<([^>]+)>)', re.MULTILINE)


def folder_of(path: str) -> str:
    parts = path.split("/")
    return "/".join(parts[:2]) if parts[0] in {"daemon", "client"} and len(parts) > 2 else parts[0]


def may_include(folder: str, other: str) -> bool:
    return any(folder in order and other in order[: order.index(folder) + 1] for order in ORDERS)


def line_of(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def repeated_tags(sources: dict[str, str]) -> Iterator[str]:
    definitions = defaultdict(list)
    for path, text in sources.items():
        code = COMMENT_OR_LITERAL.sub(lambda match: " " + "\n" * match[0].count("\n"), text)
        for match in DEFINITION.finditer(code):
            definitions[match[1]].append(f"{path}:{line_of(code, match.start())}")
    for tag, (first, *others) in definitions.items():
        for other in others:
            yield f'{other}: the tag "{tag}" is also defined at {first}; rename one of them'


def wrong_includes(sources: dict[str, str]) -> Iterator[str]:
    for path, text in sources.items():
        if path.split("/")[0] not in PRODUCT:
            continue
        folder = folder_of(path)
        if not may_include(folder, folder):
            yield f"{path}: {folder}/ has no place in the order of the folders; add it to ORDERS in structure.py"
            continue
        for match in INCLUDE.finditer(text):
            name = match[1] or match[2]
            where = f"{path}:{line_of(text, match.end())}"
            if (name in GENERATED and folder.startswith("daemon")) or (name, folder) == ("kmoe.h", "client/examples"):
                continue
            if ".." in name.split("/") or (match[1] and "/" not in name):
                yield f"{where}: includes {name}; give its path from the root of the tree"
            elif name.split("/")[0] in {*PRODUCT, "tests"} and not may_include(folder, folder_of(name)):
                yield f"{where}: {folder}/ may not include {name}; move what both need to an earlier folder"


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    sources = {
        path.relative_to(root).as_posix(): path.read_text(encoding="utf-8")
        for folder in (*PRODUCT, "tests")
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in SUFFIXES
    }
    findings = [*repeated_tags(sources), *wrong_includes(sources)] if sources else [f"{root} holds no sources"]
    for finding in findings:
        print(finding, file=sys.stderr)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
