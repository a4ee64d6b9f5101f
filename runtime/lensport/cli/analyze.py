"""`lensport analyze`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import lensport
from lensport.bundle.sites import parse_blocks
from lensport.cli.options import DeviceIdOption, ProviderOption
from lensport.cli.table import print_grid
from lensport.errors import InvalidRequest, LensportError
from lensport.outputs.ndjson import encode, error_line
from lensport.terminal import note
from lensport_schemas.manifest import site_id


def _edit_option(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Interventions", **options)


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
    steer: Annotated[str | None, _edit_option("Push towards this token.")] = None,
    strength: Annotated[float, _edit_option("Of --steer, as a share of the residual's norm.")] = 0.1,
    ablate: Annotated[str | None, _edit_option("Remove this token's direction.")] = None,
    swap: Annotated[tuple[str, str] | None, _edit_option("Exchange two tokens.", metavar="TOKEN TOKEN")] = None,
    edit_sites: Annotated[str | None, _edit_option("Blocks to edit, such as 12-20.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the stream instead of a grid.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the viewer, with the result, to this file.")] = None,
    provider: ProviderOption = "auto",
    device_id: DeviceIdOption = 0,
) -> None:
    """Show what each layer holds at each token of a prompt."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    messages = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
    ]
    edits: list[dict[str, Any]] = [{"kind": "steer", "token_id": steer, "strength": strength}] if steer else []
    edits += [{"kind": "ablate", "token_id": ablate}] if ablate else []
    edits += [{"kind": "swap", "token_id": swap[0], "with_token_id": swap[1]}] if swap else []
    if bool(edits) != bool(edit_sites):
        raise InvalidRequest("--edit-sites goes together with --steer, --ablate or --swap")
    with lensport.open(source, provider=provider, device_id=device_id) as lens:
        pins = [lens.token_id(text) for text in pin or []]
        for edit in edits:
            edit |= {key: lens.token_id(edit[key]) for key in edit if key.endswith("token_id")}
            edit["sites"] = _sites(edit_sites)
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
        html.write_text(grid.html(dict(zip(pins, pin or [], strict=True))), encoding="utf-8")
        note(f"Wrote {html}")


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
