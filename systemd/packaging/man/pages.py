"""The parts of the man pages that come from the programs, in roff."""

import itertools
import re

from programs import Command, Option

ESCAPES = {"\\": r"\e", "-": r"\-", '"': r"\(dq", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti", "^": r"\(ha"}


def escape(text: str) -> str:
    text = "".join(ESCAPES.get(c, c if c.isascii() else f"\\[u{ord(c):04X}]") for c in text)
    return rf"\&{text}" if text.startswith(".") else text


def styled(synopsis: str) -> str:
    """Flags in bold, and the names of values in italics."""
    bold = re.sub(r"(?<![\w\\])(\\-\\-\w(?:\w|\\-)*)", r"\\fB\1\\fR", escape(synopsis))
    return re.sub(r"(?<![\w\\])([A-Z][A-Z_]*)\b", r"\\fI\1\\fR", bold)


def sentence(text: str) -> str:
    return re.sub(r"(?<![\w\\-])(\\-\\-\w(?:\w|\\-)*)", r"\\fB\1\\fR", escape(text.removesuffix(".") + "."))


def synopsis(name: str, command: Command) -> str:
    return rf"\fB{escape(name)}\fR {styled(command.synopsis)}".strip()


def prose(lines: list[str]) -> list[str]:
    """Indented lines keep their layout."""
    out = []
    for kind, run in itertools.groupby(lines, lambda line: line and ("table" if line[0] == " " else "text")):
        text = [escape(line) for line in run]
        if kind:
            out += [".PP", *text] if kind == "text" else [".PP", ".nf", *text, ".fi"]
    return out


def options(rows: list[Option]) -> str:
    out = []
    for row in rows:
        flags = ", ".join(rf"\fB{escape(flag)}\fR" for flag in row.flags)
        out += [".TP", flags + (rf" \fI{escape(row.value)}\fR" if row.value else ""), sentence(row.help)]
    return "\n".join(out)


def keys(rows: list[Option]) -> str:
    out = []
    for row in rows:
        value = rf"\fI{escape(row.value)}\fR" if row.value else r"\fByes\fR|\fBno\fR"
        out += [".TP", rf"\fB{escape(row.name)}\fR = {value}", sentence(row.help)]
    return "\n".join(out)


def commands(program: Command) -> str:
    out = []
    for command in program.commands:
        own = [option for option in command.options if option not in program.shared_options]
        out += [f".SS {escape(command.name)}", synopsis(f"{program.name} {command.name}", command)]
        out += [*prose(command.prose), options(own)]
    return "\n".join(filter(None, out))


def parts(program: Command) -> dict[str, str]:
    """What takes the place of each @NAME@ in the program's page."""
    summaries = (f".TP 13\n.B {escape(each.name)}\n{sentence(each.summary)}" for each in program.commands)
    return {
        "SYNOPSIS": synopsis(program.name, program),
        "OPTIONS": options(program.options or program.shared_options),
        "SUMMARIES": "\n".join(summaries),
        "COMMANDS": commands(program),
    }
