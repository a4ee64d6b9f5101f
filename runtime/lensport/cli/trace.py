"""`lensport trace`"""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import lensport
from lensport.cli import options
from lensport.cli.arguments import json_text, positions_of, token_of, write_text
from lensport.client.patching_map import heat_map_of


def trace(
    source: options.SourceArgument,
    clean: Annotated[str, typer.Argument(help="The prompt from whose run the residuals are taken.")],
    corrupted: Annotated[str, typer.Argument(help="The prompt into whose run they are patched.")],
    target: Annotated[
        str | None,
        typer.Option(
            help="The next token whose log-probability is measured, such as ' French'.",
            show_default="the clean prompt's answer, versus the corrupted one's",
        ),
    ] = None,
    versus: Annotated[
        str | None, typer.Option(help="Measure the target's logit minus this token's, in its place.")
    ] = None,
    sites: options.SitesOption = None,
    positions: Annotated[
        str | None,
        typer.Option(help="The corrupted prompt's positions, such as 3,5-8,-1.", show_default="all"),
    ] = None,
    chat: options.ChatOption = False,
    system: options.SystemOption = None,
    as_json: options.JsonOption = False,
    svg: Annotated[Path | None, typer.Option(help="Also write the heat map to this file.")] = None,
    provider: options.ProviderOption = "auto",
    device_id: options.DeviceIdOption = 0,
    threads: options.ThreadsOption = None,
    decoder: options.DecoderOption = "auto",
    low_memory: options.LowMemoryOption = None,
) -> None:
    """Patch each block and position from one prompt into another, and map how much of the answer comes back."""
    clean_input, corrupted_input = (options.input_of(prompt, chat, system, None) for prompt in (clean, corrupted))
    chosen = None if positions is None else positions_of(positions)
    with lensport.open(
        source, provider=provider, device_id=device_id, threads=threads, decoder=decoder, low_memory=low_memory
    ) as lens:
        found = lens.trace(
            clean_input,
            corrupted_input,
            None if target is None else token_of(target),
            None if versus is None else token_of(versus),
            sites=sites,
            positions=chosen,
        )
    if as_json:
        print(json_text(found))
    else:
        console = Console()
        console.print(heat_map_of(found).text(console.width))
    if svg is not None:
        write_text(svg, found.svg())
