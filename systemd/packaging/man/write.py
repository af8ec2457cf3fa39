"""Writes the man pages and the shells' completions, as they lie under share/: write.py BIN_FOLDER SHARE_FOLDER"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pages
import shells
from programs import read_help, read_keys

PROGRAMS = ["kmoe", "kmoed", "kmoe-convert"]
CONFIGURATIONS = {"kmoed.conf": ["kmoed"], "kmoe-gateway.conf": ["kmoe", "serve"]}


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_page(share: Path, name: str, section: int, version: str, parts: dict[str, str]) -> None:
    """@PREFIX@ and @SYSCONFDIR@ are left for make install."""
    date = time.strftime("%Y-%m-%d", time.gmtime(int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())))
    text = Path(__file__).with_name(f"{name}.{section}.in").read_text(encoding="utf-8")
    text = re.sub(r"(?m)^@(\w+)@$", lambda match: parts[match[1]], text)
    head = f'.TH {pages.escape(name.upper())} {section} {date} "{version}" "kmoe manual"\n.nh\n.ad l\n'
    write(share / f"man/man{section}/{name}.{section}", head + text)


def main(programs: Path, share: Path) -> None:
    version = subprocess.check_output([programs / "kmoe", "--version"], text=True).strip()
    for name in PROGRAMS:
        program = read_help(programs / name)
        write_page(share, name, 1, version, pages.parts(program))
        write(share / f"bash-completion/completions/{name}", shells.bash(program))
        write(share / f"zsh/site-functions/_{name}", shells.zsh(program))
        write(share / f"fish/vendor_completions.d/{name}.fish", shells.fish(program))
    for name, (reader, *command) in CONFIGURATIONS.items():
        syntax = Path(__file__).with_name("syntax.in").read_text(encoding="utf-8").strip()
        keys = pages.keys(read_keys(programs / reader, *command))
        write_page(share, name, 5, version, {"SYNTAX": syntax, "KEYS": keys})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"cannot write the manuals: {error}")
