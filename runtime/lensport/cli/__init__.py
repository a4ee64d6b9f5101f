"""The `lensport` command. Other packages add subcommands through the `lensport.commands` entry points."""

import atexit
import gc
import io
import os
import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from lensport.cli.analyze import AnalyzeCommand, analyze
from lensport.cli.audit import audit
from lensport.cli.bundles import inspect, push
from lensport.cli.checks import check, verify
from lensport.cli.compare import compare
from lensport.cli.decompose import decompose
from lensport.cli.evaluate import evaluate
from lensport.cli.explain import explain
from lensport.cli.scan import ScanCommand, scan
from lensport.cli.serve import serve
from lensport.cli.trace import trace
from lensport.cli.workspace import workspace
from lensport.errors import LensportError
from lensport.terminal import note


def create_cli() -> typer.Typer:
    # Rich's help gives a flag a type, as if it took a value, and cuts long names short.
    cli = typer.Typer(
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
        callback=_root,
        invoke_without_command=True,
    )
    for entry in metadata.entry_points(group="lensport.commands"):
        cli.command(entry.name)(entry.load())
    cli.command()(serve)
    cli.command(cls=AnalyzeCommand)(analyze)
    cli.command()(trace)
    cli.command(cls=ScanCommand)(scan)
    cli.command("eval")(evaluate)
    for command in (audit, workspace, compare, decompose, explain, inspect, push, verify, check):
        cli.command()(command)
    return cli


def main() -> None:
    """A user's mistake is one line on stderr and a non-zero exit."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # At exit, Python would spend a second or two searching PyTorch's modules for garbage.
    atexit.register(gc.freeze)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            sys.exit(create_cli()(prog_name="lensport", standalone_mode=False))
    except (LensportError, OSError, MemoryError) as error:
        note(f"lensport: {str(error) or 'out of memory'}")
        sys.exit(1)
    except typer.TyperException as error:
        note(f"lensport: {getattr(error, 'format_message', error.__str__)()} (see --help)")
        sys.exit(2)


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Export a language model with its Jacobian lens to ONNX, and stream what every layer holds."""
    if version or context.invoked_subcommand is None:
        print(metadata.version("lensport") if version else context.get_help())
        raise typer.Exit
