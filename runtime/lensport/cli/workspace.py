"""`lensport workspace`"""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import typer

import lensport
from lensport.audit.workspace import SHORTEST_PROMPT, Workspace, measure_workspace
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.cli import options
from lensport.client.lens import connection_of
from lensport.client.local import Local
from lensport.datasets.corpus import read_corpus
from lensport.errors import InvalidRequest, writing_to
from lensport.progress import progress_bar
from lensport.service.names import lens_index
from lensport.terminal import note, printable
from lensport.text.chat import Chat
from lensport.transcripts.record import Transcript
from lensport_schemas.recipe import CorpusFormat


def workspace(
    source: options.BundleArgument,
    corpus: Annotated[
        Path | None, typer.Option(help="A file of ordinary text to read.", show_default="the prompts of the lens's fit")
    ] = None,
    out: Annotated[Path, typer.Option(help="The SVG file to write the plot to.", dir_okay=False)] = Path(
        "workspace.svg"
    ),
    prompts: Annotated[int, typer.Option(min=1, help="The most prompts to read.")] = 8,
    max_seq_len: Annotated[
        int, typer.Option(min=SHORTEST_PROMPT, max=512, help="Cut each prompt to this many tokens.")
    ] = 64,
    lens_name: options.LensOption = None,
    corpus_format: Annotated[CorpusFormat, typer.Option(help="The corpus's format; auto goes by its suffix.")] = "auto",
    column: Annotated[str | None, typer.Option(help="The corpus's column or field.", show_default="text")] = None,
    as_json: options.JsonOption = False,
    provider: options.ProviderOption = "auto",
    device_id: options.DeviceIdOption = 0,
    threads: options.ThreadsOption = None,
    decoder: options.DecoderOption = "auto",
    low_memory: options.LowMemoryOption = None,
) -> None:
    """Plot the statistics that mark the workspace, and suggest the band of sites worth reading."""
    if not out.parent.is_dir():
        raise InvalidRequest(f"{out.parent} is no folder, so the plot can't be written to {out}")
    texts = None if corpus is None else read_corpus(corpus, prompts, corpus_format, column)
    with lensport.open(
        source, provider=provider, device_id=device_id, threads=threads, decoder=decoder, low_memory=low_memory
    ) as lens:
        if not isinstance(connection := connection_of(lens), Local):
            raise InvalidRequest("this needs every token's logit, which a server does not send; give the bundle itself")
        bundle, context = connection.service.bundle, connection.service.checker.context
        sites = len(bundle.lenses[lens_index(bundle, lens_name)].sites)
        whole = (
            _fit_prompts(bundle)[:prompts] if texts is None else [_token_ids(bundle, text, context) for text in texts]
        )
        usable = [ids[: min(max_seq_len, context)] for ids in whole if len(ids) >= SHORTEST_PROMPT]
        if not usable:
            raise InvalidRequest(f"no prompt has {SHORTEST_PROMPT} tokens or more; give longer ones with --corpus")
        if len(usable) < len(whole):
            note(f"Left out {len(whole) - len(usable)} of the prompts, for having fewer than {SHORTEST_PROMPT} tokens")
        with progress_bar("Measuring", (len(usable) + 1) * sites) as show:
            found = measure_workspace(lens, bundle, lens_name, usable, show)
    with writing_to(out):
        out.write_text(found.svg(), encoding="utf-8")
    print(msgspec.json.encode(found).decode() if as_json else "\n".join(map(printable, _lines(found, out))))


def _token_ids(bundle: Bundle, text: str | Transcript, limit: int) -> list[int]:
    if isinstance(text, str):
        return bundle.prompter.prompt_ids(text, limit)
    return bundle.prompter.chat_ids(Chat(text.chat, text.tools, text.chat_template_kwargs or {}).closed(), limit)


def _fit_prompts(bundle: Bundle) -> list[list[int]]:
    lines = (bundle.folder / layout.FIT_PROMPTS).read_bytes().splitlines() if bundle.has(layout.FIT_PROMPTS) else []
    if not lines:
        raise InvalidRequest("this bundle does not hold the prompts of its fit; give some ordinary text with --corpus")
    return [json.loads(line)["token_ids"] for line in lines]


def _lines(found: Workspace, out: Path) -> list[str]:
    lines = [f"{found.model}, lens {found.lens}: {found.positions} positions of {found.prompts} prompts"]
    lines.append(f"{'block':>5}{'kurtosis':>12}{'top 1':>8}{'top 10':>8}{'persistence':>13}{'dimensions':>12}")
    for each in found.sites:
        inside = found.band is not None and found.band[0] <= each.block <= found.band[1]
        numbers = f"{each.kurtosis:>12.2f}{each.top_1:>8.0%}{each.top_10:>8.0%}{each.persistence:>13.2f}"
        lines.append(f"{each.block:>5}{numbers}{each.dimensions:>12.0%}" + "  *" * inside)
    if found.band is None:
        advice = "The statistics mark no band, so read all the sites."
    else:
        advice = f"Suggested band: --sites {found.band[0]}-{found.band[1]}"
    return [*lines, f"The plot is in {out}", advice]
