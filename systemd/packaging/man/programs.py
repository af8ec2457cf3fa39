"""Asks the built programs for their commands, options and configuration keys."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

# As options_print_help writes it. The help starts after two spaces, or on the next line.
OPTION = re.compile(r"  (?:-(\w), |    )--([\w-]+)(?: (\S.*?))?(?:  +(.*))?")
CONTINUATION = " " * 30
COMMAND = re.compile(r"  ([a-z][\w-]*) +(\S.*)")

# Words to complete, which the option tables do not mark. One that the option's help no longer names is left out.
CHOICES = {
    "cache-type": "f16 q8_0",
    "hot-experts": "learn frozen off",
    "input-type": "fp8 bf16 fp16 fp32",
    "isa": "scalar avx2 avx512",
    "log-level": "error warning info debug",
    "quant": "int4 int8 Q5_K_M none",
    "quant-method": "int4 int8 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0 BF16",
    "rope-scaling": "yarn linear none",
    "speculation": "auto lookup mtp off",
}
FILE = re.compile(r"\b(FILE|PATH|MODEL)\b")
FOLDER = re.compile(r"\bDIR\b")


@dataclass
class Option:
    name: str
    letter: str
    value: str  # as in "N"; empty for a switch
    help: str

    @property
    def flags(self) -> list[str]:
        return [f"-{self.letter}"] * bool(self.letter) + [f"--{self.name}"]

    @property
    def choices(self) -> list[str]:
        if re.fullmatch(r"[a-z][\w|]*", self.value):
            return self.value.split("|")
        return [word for word in CHOICES.get(self.name, "").split() if re.search(rf"\b{word}\b", self.help)]

    @property
    def takes(self) -> str:
        """What its value is, to a shell: "file", "folder", "choice", "text", or "" for none."""
        if not self.value:
            return ""
        if FILE.search(self.value):
            return "file"
        return "folder" if self.value == "DIR" else "choice" if self.choices else "text"

    @property
    def brief(self) -> str:
        """The help without its default or a second sentence."""
        return re.split(r" \(default: |\. ", self.help)[0]


@dataclass
class Command:
    """A program, or one of its commands."""

    name: str
    synopsis: str
    prose: list[str] = field(default_factory=list)  # the other lines of its help, empty ones too
    options: list[Option] = field(default_factory=list)
    commands: list["Command"] = field(default_factory=list)
    summary: str = ""  # in the program's list of commands
    takes_files: bool = False  # as operands

    @property
    def shared_options(self) -> list[Option]:
        """Those that all of its commands have."""
        first = self.commands[0].options if self.commands else []
        return [option for option in first if all(option in command.options for command in self.commands)]


def read_help(program: Path, *command: str) -> Command:
    usage, *lines = subprocess.check_output([program, *command, "--help"], encoding="utf-8").splitlines()
    head = " ".join(["Usage:", program.name, *command])
    if not usage.startswith(head):
        raise ValueError(f'the help of {program} {" ".join(command)} starts with "{usage}"; make it "{head} ..."')
    result = Command(command[0] if command else program.name, usage.removeprefix(head).strip())
    for line in lines:
        if match := OPTION.fullmatch(line):
            result.options.append(Option(match[2], match[1] or "", match[3] or "", match[4] or ""))
        elif line.startswith(CONTINUATION) and result.options:
            result.options[-1].help = f"{result.options[-1].help} {line.strip()}".strip()
        elif not command and (match := COMMAND.fullmatch(line)):
            result.commands.append(read_help(program, match[1]))
            result.commands[-1].summary = match[2]
        else:
            result.prose.append(line)
    operands = re.sub(r"--[\w-]+ [A-Z]\S*", "", result.synopsis)
    # kmoe-convert takes the paths of its first options bare too.
    result.takes_files = bool(
        FILE.search(operands) or FOLDER.search(operands) or (command and program.name == "kmoe-convert")
    )
    return result


def read_keys(program: Path, *command: str) -> list[Option]:
    """The options that --config accepts. A key with no value is always refused, and the message says for what."""

    def is_key(option: Option) -> bool:
        arguments = [str(program), *command, "--config", "/dev/stdin"]
        done = subprocess.run(arguments, input=f"{option.name} =", capture_output=True, encoding="utf-8", timeout=60)
        return f"{option.name} has no value" in done.stderr

    keys = list(filter(is_key, read_help(program, *command).options))
    if not keys:
        raise ValueError(f'{program} {" ".join(command)} --config answers no "KEY =" with "KEY has no value"')
    return keys
