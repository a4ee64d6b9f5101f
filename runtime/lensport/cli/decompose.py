"""`lensport decompose`"""

from typing import Annotated

import typer

import lensport
from lensport.cli import options
from lensport.outputs.figure import visible
from lensport.outputs.ndjson import encode


def decompose(
    source: options.SourceArgument,
    site: Annotated[str, typer.Option(help="The block whose output to decompose, such as 20.")],
    prompt: options.PromptArgument = None,
    position: Annotated[
        int, typer.Option(help="The position to decompose. A negative one counts from the prompt's end.")
    ] = -1,
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="The most tokens to use.")] = 25,
    lens_name: options.LensOption = None,
    chat: options.ChatOption = False,
    system: options.SystemOption = None,
    transcript: options.TranscriptOption = None,
    as_json: options.JsonOption = False,
    provider: options.ProviderOption = "auto",
    device_id: options.DeviceIdOption = 0,
    threads: options.ThreadsOption = None,
    decoder: options.DecoderOption = "auto",
    low_memory: options.LowMemoryOption = None,
) -> None:
    """Write one residual as a few tokens' directions, with weights."""
    given = options.input_of(prompt, chat, system, transcript)
    with lensport.open(
        source, provider=provider, device_id=device_id, threads=threads, decoder=decoder, low_memory=low_memory
    ) as lens:
        found = lens.decompose(site=site, position=position, k=k, lens=lens_name, **given)
    if as_json:
        print(encode(found).decode(), end="")
        return
    print(f"{found.site}, position {found.position}: {len(found.tokens)} tokens span {found.share:.1%} of |residual|^2")
    for atom in found.tokens:
        print(f"{atom.weight:>10.4g}  {visible(atom)}")
