"""`lensport compare`"""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

import lensport
from lensport.bundle.sites import parse_blocks
from lensport.cli import options
from lensport.datasets import comparison
from lensport.outputs.ndjson import encode
from lensport.terminal import printable
from lensport_schemas.manifest import site_id


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="A bundle or URL. Add #NAME to choose a lens, or #logit.")],
    second: Annotated[
        str, typer.Argument(metavar="B", help="The side to compare it with. '#NAME' alone is another lens of A.")
    ],
    prompt: options.PromptArgument = None,
    chat: options.ChatOption = False,
    system: options.SystemOption = None,
    transcript: options.TranscriptOption = None,
    sites: options.SitesOption = None,
    words: options.WordsOption = False,
    count: Annotated[int, typer.Option(min=0, max=32, help="How many rising and falling tokens to show.")] = 10,
    as_json: options.JsonOption = False,
    provider: options.ProviderOption = "auto",
    device_id: options.DeviceIdOption = 0,
    threads: options.ThreadsOption = None,
    decoder: options.DecoderOption = "auto",
    low_memory: options.LowMemoryOption = None,
) -> None:
    """Read one prompt with two lenses or two checkpoints, and show where they differ."""
    given, named = options.input_of(prompt, chat, system, transcript), [_split(first), _split(second)]
    chosen = None if sites is None else [site_id(block) for block in parse_blocks(sites)]
    with ExitStack() as stack:

        @cache
        def opened(source: str) -> lensport.Lens:
            # Two models may share a GPU, so neither takes all its memory for a long cache.
            return stack.enter_context(
                lensport.open(
                    source,
                    provider=provider,
                    device_id=device_id,
                    threads=threads,
                    decoder=decoder,
                    low_memory=low_memory,
                    max_running=2,
                )
            )

        sides = [comparison.Side(opened(source or named[0][0]), name) for source, name in named]
        found = comparison.compare(sides[0], sides[1], given, chosen, words_only=words, count=count)
    print(encode(found).decode().rstrip() if as_json else "\n".join(map(printable, _lines(found))))


def _split(argument: str) -> tuple[str, str | None]:
    source, mark, name = argument.rpartition("#")
    return (source, name) if mark and not Path(argument).exists() else (argument, None)


def _lines(found: comparison.Comparison) -> list[str]:
    lines = [f"{f'Overlap over {len(found.token_ids)} positions':<30}{'top 1':>8}{'top 10':>8}"]
    lines += [f"{each.site:<30}{each.top_1:>8.0%}{each.top_10:>8.0%}" for each in found.overlap]
    for title, movers in (("Rise", found.rising), ("Fall", found.falling)):
        lines += ["", f"{f'{title} in mean probability':<30}{'A':>8}{'B':>8}  most at"]
        lines += [
            f"{m.text!r:<30}{m.first:>8.2%}{m.second:>8.2%}  {m.site}, position {m.position}" for m in movers
        ] or ["none"]
    return lines
