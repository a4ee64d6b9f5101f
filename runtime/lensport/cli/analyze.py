"""`lensport analyze`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

import lensport
from lensport.bundle.sites import blocks_of
from lensport.cli.arguments import json_text, positions_of, token_of, write_text
from lensport.cli.edits import EditOptions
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
from lensport.client.controls import MOST_CONTROLS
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
    seed: Annotated[int | None, typer.Option(help="A seed for sampling, and for --controls.")] = None,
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
    add: Annotated[
        list[Path] | None,
        typer.Option(help="Add the vector in this .npy file; repeatable.", exists=True, dir_okay=False),
    ] = None,
    patch_from: Annotated[
        str | None, typer.Option(help="Replace the residuals with those of this other prompt.", metavar="PROMPT")
    ] = None,
    edit_sites: Annotated[list[str] | None, typer.Option(help="The blocks to edit, such as 12-20.")] = None,
    edit_positions: Annotated[
        str | None, typer.Option(help="The positions to edit, such as 3,5-8,-1.", show_default="all but 0")
    ] = None,
    controls: Annotated[
        int,
        typer.Option(help="Repeat the edits in this many random directions, and compare.", min=0, max=MOST_CONTROLS),
    ] = 0,
    target: Annotated[
        str | None,
        typer.Option(help="The next token whose log-probability --controls compares.", show_default="the unedited one"),
    ] = None,
    versus: Annotated[
        str | None, typer.Option(help="Compare the target's logit minus this token's, in its place.")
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
    given = _with_thinking(input_of(prompt, chat, system, transcript), thinking)
    donor = None if patch_from is None else _with_thinking(input_of(patch_from, chat, system, transcript), thinking)
    edit_options = EditOptions(
        donor=donor,
        steer=steer or [],
        strengths=strength or [],
        add=add or [],
        ablate=ablate or [],
        swap=swap,
        sites=edit_sites or [],
        positions=edit_positions,
    )
    if controls and not edit_sites:
        raise InvalidRequest("--controls needs an edit to repeat, such as --ablate with --edit-sites")
    if not controls and (target, versus) != (None, None):
        raise InvalidRequest("--target and --versus go together with --controls")
    entries = read_concepts(concept_file) if concept_file else []
    concepts = [*dict.fromkeys(concept or []), *(entry.concept for entry in entries)]
    with lensport.open(
        source, provider=provider, device_id=device_id, threads=threads, decoder=decoder, low_memory=low_memory
    ) as lens:
        pins = [lens.token_id(token_of(text)) for text in pin or []]
        edits = edit_options.interventions(lens, given)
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
        if controls:
            found = lens.controls(
                interventions=edits,
                count=controls,
                seed=seed or 0,
                target=None if target is None else token_of(target),
                versus=None if versus is None else token_of(versus),
                lens=lens_name,
                **given,
            )
            print(json_text(found) if as_json else found)
    if html is not None:
        write_text(html, grid.html(dict(zip(pins, pin or [], strict=True))))
    if svg is not None:
        write_text(svg, grid.svg(pin=0, title=f"{grid.meta.model_repo}: {pin[0]!r}") if pin else grid.svg())


def _with_thinking(given: dict[str, Any], thinking: bool | None) -> dict[str, Any]:
    if thinking is None:
        return given
    return given | {"chat_template_kwargs": {**(given.get("chat_template_kwargs") or {}), "enable_thinking": thinking}}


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
