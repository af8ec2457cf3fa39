"""A program's completions for bash, zsh and fish."""

import re
import shlex

from programs import Command, Option

HEADER = "# Completions for {}, generated from its --help.\n"

# describe_PROGRAM sets variables for a command, or for the program itself. bash-completion is not needed.
BASH = r"""
_PROGRAM() {
    local command='' commands flags valued operand word=$2 option=$3 i
    local -A values
    _describe_PROGRAM ''
    for ((i = 1; i < COMP_CWORD; i++)); do
        if [[ " $commands " == *" ${COMP_WORDS[i]} "* && " $valued = " != *" ${COMP_WORDS[i - 1]} "* ]]; then
            command=${COMP_WORDS[i]}
            _describe_PROGRAM "$command"
            break
        fi
    done
    # The shell splits --name=value into three words.
    [[ $option != = ]] || option=${COMP_WORDS[COMP_CWORD - 2]}
    local offer=$operand
    if [[ -n $option && " $valued " == *" $option "* ]]; then
        offer=${values[$option]-}
    elif [[ $word == -* || -z $offer ]]; then
        offer=$flags
    fi
    COMPREPLY=()
    case $offer in
    /file) compopt -o default ;;
    /folder) compopt -o dirnames ;;
    *) mapfile -t COMPREPLY < <(compgen -W "$offer" -- "$word") ;;
    esac
}
complete -F _PROGRAM PROGRAM
"""


def bash_case(command: Command) -> str:
    valued = [(flag, option) for option in command.options if option.value for flag in option.flags]
    offers = {
        flag: " ".join(option.choices) if option.takes == "choice" else f"/{option.takes}"
        for flag, option in valued
        if option.takes != "text"
    }
    commands = " ".join(each.name for each in command.commands)
    variables = {
        "commands": commands,
        "flags": " ".join(f"--{option.name}" for option in command.options),
        "valued": " ".join(flag for flag, _ in valued),
        "operand": "/file" if command.takes_files else commands,
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    lines.append(f"values=({' '.join(f'[{flag}]={shlex.quote(offer)}' for flag, offer in offers.items())})")
    return "".join(f"        {line}\n" for line in lines) + "        ;;\n"


def bash(program: Command) -> str:
    cases = "".join(f"    {each.name})\n{bash_case(each)}" for each in program.commands)
    describe = f"_describe_{program.name}() {{\n    case $1 in\n{cases}    *)\n{bash_case(program)}    esac\n}}\n"
    # A function's name with a hyphen is an error in POSIX mode.
    text = (describe + BASH.replace("PROGRAM", program.name)).replace(f"_{program.name}", f"_{identifier(program)}")
    return HEADER.format(program.name) + text


def identifier(program: Command) -> str:
    return program.name.replace("-", "_")


def zsh_escape(text: str) -> str:
    return re.sub(r"([\[\]:\\$`])", r"\\\1", text)


def zsh_specs(option: Option) -> list[str]:
    actions = {"file": "_files", "folder": "_files -/", "choice": f"({' '.join(option.choices)})", "text": " "}
    value = f":{zsh_escape(option.value)}:{actions[option.takes]}" if option.value else ""
    # The star lets an option be given again, as the programs do.
    flags = [flag + "=" * (bool(option.value) and flag.startswith("--")) for flag in option.flags]
    return [f"*{flag}[{zsh_escape(option.brief)}]{value}" for flag in flags]


def zsh_arguments(command: Command, indent: str) -> str:
    specs = [spec for option in command.options for spec in zsh_specs(option)]
    if command.commands:
        specs += ["(-): :->command", "(-)*:: :->arguments"]
    elif command.takes_files:
        specs.append("*:file:_files")
    elif re.search(r"(?<!\[)\bTEXT|\[(TEXT|IDS)|^[A-Z]", command.synopsis):
        specs.append("*: :")
    return f"{indent}_arguments -S" + "".join(f" \\\n{indent}    {shlex.quote(spec)}" for spec in specs)


def zsh(program: Command) -> str:
    text = f"#compdef {program.name}\n{HEADER.format(program.name)}"
    if not program.commands:
        return f"{text}{zsh_arguments(program, '')}\n"
    names = "".join(f"        {shlex.quote(f'{each.name}:{each.summary}')}\n" for each in program.commands)
    cases = "".join(f"    {each.name})\n{zsh_arguments(each, ' ' * 8)}\n        ;;\n" for each in program.commands)
    return (
        f"{text}local context state state_descr line\nlocal -A opt_args\n{zsh_arguments(program, '')} && return\n"
        f"case $state in\ncommand)\n    local -a names=(\n{names}    )\n    _describe command names\n    ;;\n"
        f"arguments)\n    case $words[1] in\n{cases}    esac\n    ;;\nesac\n"
    )


FISH = """
# Whether the command on the line is the argument, or with none, whether there is none yet.
function __{function}_in
    set -l skip 1
    for word in (commandline -opc)
        if test $skip = 1
            set skip 0
        else if contains -- $word {valued}
            set skip 1
        else if not string match -q -- '-*' $word
            test "$word" = "$argv[1]"
            return
        end
    end
    test -z "$argv[1]"
end
"""


def fish_quote(text: str) -> str:
    return "'" + re.sub(r"(['\\])", r"\\\1", text) + "'"


def fish_lines(start: str, command: Command) -> list[str]:
    lines = [f"{start} -F"] if command.takes_files else []
    lines += [f"{start} -a {each.name} -d {fish_quote(each.summary)}" for each in command.commands]
    for option in command.options:
        values = {
            "": "",
            "file": " -rF",
            "folder": ' -xa \'(__fish_complete_directories (commandline -ct | string replace -r -- "^--[^=]*=" ""))\'',
            "choice": f" -xa '{' '.join(option.choices)}'",
            "text": " -x",
        }
        letter = f" -s {option.letter}" if option.letter else ""
        lines.append(f"{start}{letter} -l {option.name}{values[option.takes]} -d {fish_quote(option.brief)}")
    return lines


def fish(program: Command) -> str:
    start, function = f"complete -c {program.name}", identifier(program)
    lines = [f"{HEADER.format(program.name)}{start} -f"]
    if program.commands:
        valued = " ".join(flag for option in program.options if option.value for flag in option.flags)
        lines.append(FISH.format(function=function, valued=valued))
    lines += fish_lines(f"{start} -n __{function}_in" if program.commands else start, program)
    for command in program.commands:
        lines += fish_lines(f"{start} -n '__{function}_in {command.name}'", command)
    return "\n".join(lines) + "\n"
