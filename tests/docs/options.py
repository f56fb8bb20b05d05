"""Write the tables of options in docs/command.md from the help texts: `python -m tests.docs.options`."""

import inspect
import re
from collections import Counter
from pathlib import Path

from unbraid.cli.app import COMMANDS, create_app
from unbraid.cli.options import InputOptions

PAGE = Path(__file__).parents[2] / "docs" / "command.md"
MARKER = "<!-- The rest of this page is written by `python -m tests.docs.options`. -->\n"


def format_cell(text):
    """Help text as Markdown, with options and patterns as code."""
    text = " ".join(text.split()).replace("|", r"\|")
    return re.sub(r"'[^' ]*[*%][^']*'|<\*>|(?<![\w'-])--[a-z][a-z-]*|(?<!\S)-o?(?![\w-])", r"`\g<0>`", text)


def format_row(argument):
    names = [name for name in argument.names if not name.startswith(("--no-", "--empty-"))] or argument.names[:1]
    choices, default = argument.get_choices(), argument.field_info.default
    value = "|".join(choices) if choices else argument.parameter.metavar or "N"
    usage = ", ".join(names) + ("" if argument.is_flag() or not names[-1].startswith("-") else f" {value}")
    has_default = default is not inspect.Parameter.empty and default is not False and default not in (None, ())
    meaning = format_cell((argument.parameter.help or "") + (f" Default: {default}" if has_default else ""))
    return "| `{}` | {} |".format(usage.replace("|", r"\|"), meaning)


def list_arguments(command):
    return [
        argument
        for argument in create_app()[command].assemble_argument_collection(parse_docstring=True)
        if argument.show
    ]


def format_table(rows):
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def render_reference():
    """Describe an argument once if several commands share it, and only name it under each."""
    arguments = {command: list_arguments(command) for command in COMMANDS}
    row_counts = Counter(format_row(argument) for command_rows in arguments.values() for argument in command_rows)
    reading = [
        format_row(each) for each in arguments["inspect"] if each.field_info.name in InputOptions.__annotations__
    ]
    shared = [row for row, count in row_counts.items() if count > 1 and row not in reading]
    parts = ["## Reading options", "Each is detected when omitted.", format_table(reading)]
    parts += ["## Shared arguments", format_table(shared), "## Verbs"]
    for command, (_, purpose) in COMMANDS.items():
        names = {format_row(argument): argument.names[0] for argument in arguments[command]}
        usage = " ".join(["unbraid", command, *(name for name in names.values() if not name.startswith("-"))])
        shared_names = ["reading options"] * (reading[0] in names)
        shared_names += [f"`{name}`" for row, name in names.items() if row in shared and name.startswith("-")]
        command_rows = [row for row in names if row_counts[row] == 1]
        parts += [f"### {command}", f"`{usage}`. {purpose}"]
        parts += [format_table(command_rows)] * bool(command_rows)
        parts += [f"Shared: {', '.join(shared_names)}."] * bool(shared_names)
    return "\n\n".join(parts) + "\n"


def render_page():
    """Return the expected text of the page."""
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n" + render_reference()


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
