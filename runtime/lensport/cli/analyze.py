"""`lensport analyze`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

import lensport
from lensport.bundle.sites import blocks_of, parse_blocks
from lensport.cli.arguments import positions_of, token_of, write_text
from lensport.cli.options import (
    ChatOption,
    ConceptsOption,
    DecoderOption,
    DeviceIdOption,
    LensOption,
    LowMemoryOption,
    ModesOption,
    PromptArgument,
    ProviderOption,
    SitesOption,
    SourceArgument,
    SystemOption,
    ThreadsOption,
    TranscriptOption,
    WordsOption,
    input_of,
)
from lensport.client.table import print_grid
from lensport.concepts.file import read_concepts
from lensport.errors import InvalidRequest, LensportError
from lensport.outputs.ndjson import encode, error_line


class AnalyzeCommand(TyperCommand):
    """Typer can't repeat an option of two values, and would let a second `--swap` replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        if [parameter.name for parameter in given].count("swap") > 1:
            raise InvalidRequest("give --swap once; for several swaps, use Python or HTTP")
        return super().parse_args(ctx, args)


def analyze(
    source: SourceArgument,
    prompt: PromptArgument = None,
    chat: ChatOption = False,
    system: SystemOption = None,
    transcript: TranscriptOption = None,
    thinking: Annotated[bool | None, typer.Option(help="Turn the chat template's thinking mode on or off.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, typer.Option(help="The sampling temperature; 0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="A seed, to make sampling repeatable.")] = None,
    top_k: Annotated[int, typer.Option(help="How many tokens each readout lists.")] = 8,
    top_p: Annotated[
        float | None, typer.Option(help="Sample among the best tokens that hold this probability.")
    ] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the completion before this text; repeatable.")] = None,
    modes: ModesOption = "jacobian,logit",
    lens_name: LensOption = None,
    sites: SitesOption = None,
    read_positions: Annotated[str | None, typer.Option(help="Read only these positions, such as 3,5-8,-1.")] = None,
    read_from: Annotated[int | None, typer.Option(help="Read only from this position on.")] = None,
    words: WordsOption = False,
    pin: Annotated[
        list[str] | None, typer.Option(help="Show the rank of this token, such as ' Paris', everywhere; repeatable.")
    ] = None,
    concept: Annotated[list[str] | None, typer.Option(help="A word or phrase to score; repeatable.")] = None,
    concept_file: ConceptsOption = None,
    concept_sites: Annotated[
        str | None, typer.Option(help="The blocks at which concepts are scored.", show_default="--sites")
    ] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add log-probabilities to --json.")] = False,
    steer: Annotated[list[str] | None, typer.Option(help="Push towards this token; repeatable.")] = None,
    strength: Annotated[
        list[float] | None,
        typer.Option(
            help="How far to steer, as a share of the residual's norm. Give one, or one for each --steer.",
            show_default="0.1",
        ),
    ] = None,
    ablate: Annotated[list[str] | None, typer.Option(help="Remove this token's direction; repeatable.")] = None,
    swap: Annotated[
        tuple[str, str] | None, typer.Option(help="Exchange two tokens' directions.", metavar="TOKEN TOKEN")
    ] = None,
    edit_sites: Annotated[list[str] | None, typer.Option(help="The blocks to edit, such as 12-20.")] = None,
    edit_positions: Annotated[
        str | None, typer.Option(help="The positions to edit, such as 3,5-8,-1.", show_default="all but 0")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the stream instead of a grid.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the viewer, with the result, to this file.")] = None,
    svg: Annotated[
        Path | None,
        typer.Option(help="Also write a figure of the first pin's ranks, or of the top tokens, to this file."),
    ] = None,
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
    threads: ThreadsOption = None,
    decoder: DecoderOption = "auto",
    low_memory: LowMemoryOption = None,
) -> None:
    """Show what each layer holds at each token of a prompt."""
    given = input_of(prompt, chat, system, transcript)
    if thinking is not None:
        given["chat_template_kwargs"] = {**(given.get("chat_template_kwargs") or {}), "enable_thinking": thinking}
    edits = _edits(steer or [], strength or [0.1], ablate or [], [swap] if swap else [])
    if edit_sites and len(edit_sites) > 1:
        raise InvalidRequest("give --edit-sites once, such as 4,8-11; it is for all the edits")
    if bool(edits) != bool(edit_sites) or (edit_positions and not edits):
        raise InvalidRequest("--edit-sites goes together with --steer, --ablate or --swap, as --edit-positions does")
    entries = read_concepts(concept_file) if concept_file else []
    concepts = [*dict.fromkeys(concept or []), *(entry.concept for entry in entries)]
    with lensport.open(
        source, provider=provider, device_id=device_id, threads=threads, decoder=decoder, low_memory=low_memory
    ) as lens:
        pins = [lens.token_id(token_of(text)) for text in pin or []]
        for edit in edits:
            edit |= {key: lens.token_id(token_of(edit[key])) for key in edit if key.endswith("token_id")}
            edit["sites"] = parse_blocks(",".join(edit_sites or []))
            if edit_positions is not None:
                edit["positions"] = _absolute(positions_of(edit_positions), len(lens.tokenize(**given)))
        generation: dict[str, Any] = given | {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "stop": stop,
        }
        grid = _run(
            lens,
            echo=as_json,
            seed=seed,
            top_k=top_k,
            modes=modes,
            lens=lens_name,
            sites=None if sites is None else blocks_of(sites),
            read_positions=None if read_positions is None else positions_of(read_positions),
            read_from=read_from,
            filter_non_word_tokens=words,
            pinned_token_ids=pins or None,
            interventions=edits or None,
            concepts=concepts or None,
            concept_sites=None if concept_sites is None else blocks_of(concept_sites),
            logprobs=logprobs or not as_json or html is not None or svg is not None,
            **generation,
        )
        if not as_json:
            plain = (
                lens.analyze(sites=[], seed=grid.meta.seed, **generation).collect()
                if edits and max_new_tokens
                else None
            )
            print_grid(Console(), grid, pin or [], plain)
    if html is not None:
        write_text(html, grid.html(dict(zip(pins, pin or [], strict=True))))
    if svg is not None:
        write_text(svg, grid.svg(pin=0, title=f"{grid.meta.model_repo}: {pin[0]!r}") if pin else grid.svg())


def _absolute(positions: list[int], length: int) -> list[int]:
    if min(positions) < -length:
        raise InvalidRequest(f"position {min(positions)} is before the start of this prompt of {length} tokens")
    return [position if position >= 0 else length + position for position in positions]


def _edits(
    steer: list[str], strengths: list[float], ablate: list[str], swap: list[tuple[str, str]]
) -> list[dict[str, Any]]:
    """With tokens still as text."""
    if len(strengths) not in (1, len(steer)):
        raise InvalidRequest(f"give one --strength, or one for each --steer, not {len(strengths)} for {len(steer)}")
    pushes = zip(steer, strengths * len(steer), strict=False)
    return [
        *({"kind": "steer", "token_id": token, "strength": strength} for token, strength in pushes),
        *({"kind": "ablate", "token_id": token} for token in ablate),
        *({"kind": "swap", "token_id": first, "with_token_id": second} for first, second in swap),
    ]


def _run(opened: lensport.Lens, *, echo: bool, **request: Any) -> lensport.Grid:
    try:
        with opened.analyze(**request) as analysis:
            for message in analysis if echo else ():
                print(encode(message).decode(), end="", flush=True)
            return analysis.collect()
    except LensportError as error:
        if echo:
            print(error_line(error).decode(), end="", flush=True)
        raise
