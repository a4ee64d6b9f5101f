"""The `lensport` command. Other packages add subcommands through the `lensport.commands` entry points."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from lensport.errors import LensportError
from lensport.terminal import note


def create_cli() -> typer.Typer:
    cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True, callback=_root)
    for entry in metadata.entry_points(group="lensport.commands"):
        cli.command(entry.name)(entry.load())
    return cli


def main() -> None:
    try:
        sys.exit(create_cli()(standalone_mode=False))
    except (LensportError, OSError) as error:
        note(f"lensport: {error}")
        sys.exit(1)


def _root() -> None:
    pass
