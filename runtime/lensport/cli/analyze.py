"""`lensport analyze`"""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

import lensport
from lensport.bundle.sites import parse_blocks
from lensport.cli.options import DeviceIdOption, ProviderOption
from lensport.cli.table import print_grid
from lensport.errors import InvalidRequest, LensportError, writing_to
from lensport.outputs.ndjson import encode, error_line
from lensport.terminal import note
from lensport_schemas.manifest import site_id


class AnalyzeCommand(TyperCommand):
    """Typer can't repeat an option of two values, and would let a second `--swap` replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        if [parameter.name for parameter in given].count("swap") > 1:
            raise InvalidRequest("give --swap once; for several swaps, use Python or HTTP")
        return super().parse_args(ctx, args)


def analyze(
    source: Annotated[str, typer.Argument(metavar="BUNDLE|URL", help="A bundle, or a server's address.")],
    prompt: Annotated[str, typer.Argument(help="The text to read, or - for standard input.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's chat message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", help="Tokens to generate.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeat.")] = None,
    top_k: Annotated[int, typer.Option(help="Tokens in each readout.")] = 8,
    modes: Annotated[str, typer.Option("--modes", "--mode", help="jacobian, logit or both.")] = "jacobian,logit",
    sites: Annotated[str | None, typer.Option(help="Blocks, such as 4,8-11.", show_default="all")] = None,
    words: Annotated[bool, typer.Option("--filter-non-word-tokens", "--words", help="Show only word tokens.")] = False,
    pin: Annotated[
        list[str] | None, typer.Option(help="A token's text, such as ' Paris', to rank; repeatable.")
    ] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add log-probabilities to --json.")] = False,
    steer: Annotated[list[str] | None, typer.Option(help="Push towards this token; repeatable.")] = None,
    strength: Annotated[
        list[float] | None,
        typer.Option(help="A share of the residual's norm, for all or for each --steer.", show_default="0.1"),
    ] = None,
    ablate: Annotated[list[str] | None, typer.Option(help="Remove this token's direction; repeatable.")] = None,
    swap: Annotated[tuple[str, str] | None, typer.Option(help="Exchange two tokens.", metavar="TOKEN TOKEN")] = None,
    edit_sites: Annotated[list[str] | None, typer.Option(help="Blocks for all the edits, such as 12-20.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the stream instead of a grid.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the viewer, with the result, to this file.")] = None,
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
) -> None:
    """Show what each layer holds at each token of a prompt."""
    prompt = _standard_input() if prompt == "-" else prompt
    messages = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
    ]
    edits = _edits(steer or [], strength or [0.1], ablate or [], [swap] if swap else [])
    if edit_sites and len(edit_sites) > 1:
        raise InvalidRequest("give --edit-sites once, such as 4,8-11; it is for all the edits")
    if bool(edits) != bool(edit_sites):
        raise InvalidRequest("--edit-sites goes together with --steer, --ablate or --swap")
    with lensport.open(source, provider=provider, device_id=device_id) as lens:
        pins = [_token_id(lens, text) for text in pin or []]
        for edit in edits:
            edit |= {key: _token_id(lens, edit[key]) for key in edit if key.endswith("token_id")}
            edit["sites"] = _sites(",".join(edit_sites or []))
        request: dict[str, Any] = {"chat": messages} if chat or system is not None else {"prompt": prompt}
        request |= {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "seed": seed,
            "top_k": top_k,
        }
        request |= {"modes": modes.replace("both", "jacobian,logit").split(","), "sites": _sites(sites)}
        request |= {
            "filter_non_word_tokens": words,
            "pinned_token_ids": pins or None,
            "interventions": edits or None,
        }
        grid = _run(lens, request | {"logprobs": logprobs or not as_json or html is not None}, echo=as_json)
    if not as_json:
        print_grid(Console(), grid, pin or [])
    if html is not None:
        html.parent.mkdir(parents=True, exist_ok=True)
        with writing_to(html):
            html.write_text(grid.html(dict(zip(pins, pin or [], strict=True))), encoding="utf-8")
        note(f"Wrote {html}")


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8, at byte {error.start}") from error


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


def _token_id(lens: lensport.Lens, argument: str) -> int:
    """A shell can pass a piece of a character, such as $'\\xe6', which is no text."""
    is_text = not any("\udc80" <= character <= "\udcff" for character in argument)
    return lens.token_id(argument if is_text else os.fsencode(argument))


def _sites(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [site_id(block) for block in parse_blocks(text)] if text else []


def _run(lens: lensport.Lens, request: dict[str, Any], *, echo: bool) -> lensport.Grid:
    try:
        with lens.analyze(**request) as analysis:
            for message in analysis if echo else ():
                print(encode(message).decode(), end="", flush=True)
            return analysis.collect()
    except LensportError as error:
        if echo:
            print(error_line(error).decode(), end="", flush=True)
        raise
