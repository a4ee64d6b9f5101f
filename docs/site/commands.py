"""The command line's reference, as Markdown, from the same definitions as `--help`."""

import inspect
import re

import typer

from lensport.cli import create_cli


def commands_reference() -> str:
    program = typer.main.get_command(create_cli())
    root = typer.Context(program, info_name="lensport")
    sections = [
        _section(typer.Context(command, info_name=name, parent=root))
        for name, command in sorted(program.commands.items())
    ]
    return "\n\n".join([_section(root), *sections])


def _section(context: typer.Context) -> str:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    parts = [f"## {context.command_path}", _escaped(inspect.cleandoc(command.help)), f"```text\n{usage}\n```"]
    for parameter in command.params:
        if record := parameter.get_help_record(context):
            written, description = record
            parts.append(f"`{written}`\n: {_escaped(description)}")
    return "\n\n".join(parts)


def _escaped(text: str) -> str:
    """Help is plain text, so only its backticks may count as Markdown."""
    return re.sub(r"(`[^`]*`)|[\\*_<\[]", lambda found: found[1] or "\\" + found[0], text)
