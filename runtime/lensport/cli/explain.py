"""`lensport explain`: which layers, heads and source tokens put a token into a lens's readout."""

import re
from typing import Annotated, Any

import numpy as np
import typer

import lensport
from lensport.cli import options
from lensport.cli.arguments import token_of
from lensport.errors import InvalidRequest, brief
from lensport.outputs.figure import visible
from lensport.outputs.ndjson import encode
from lensport.terminal import note, printable
from lensport_schemas.attribution import Attribution, Head, HeadReading, Part
from lensport_schemas.requests import Mode

_TOKENS_OF_A_HEAD = 3


def explain(
    source: options.SourceArgument,
    site: Annotated[str, typer.Option(help="The block whose output is read, such as 23.")],
    prompt: options.PromptArgument = None,
    token: Annotated[
        str | None,
        typer.Option(help='The text of the token to explain, such as " France".', show_default="the lens's top token"),
    ] = None,
    position: Annotated[int, typer.Option(help="The position that is read. A negative one counts from the end.")] = -1,
    mode: Annotated[Mode, typer.Option(help="Read the site through J, or as it is.")] = "jacobian",
    top: Annotated[int, typer.Option(min=1, help="How many parts, heads and source tokens to list.")] = 5,
    head: Annotated[
        list[str] | None, typer.Option(help="A head to list whatever its size, such as 23.4; repeatable.")
    ] = None,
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
    """Split a lens's logit into what each layer, head and source token adds."""
    heads = [_head_of(text) for text in head or []]
    given: dict[str, Any] = options.input_of(prompt, chat, system, transcript) | {"lens": lens_name}
    with lensport.open(
        source, provider=provider, device_id=device_id, threads=threads, decoder=decoder, low_memory=low_memory
    ) as lens:
        token_id = _top_token(lens, site, position, mode, given) if token is None else token_of(token)
        has_graph = lens.manifest.get("lensport", {}).get("attribution") is not None
        found = lens.attribute(
            site=site,
            token_id=token_id,
            position=position,
            mode=mode,
            read_heads=heads,
            top_heads=top if has_graph else 0,
            **given,
        )
    if not has_graph:
        note("Hint: this bundle has no attribution graph, so the split is by blocks. Export it again to get heads.")
    if as_json:
        print(encode(found).decode(), end="")
        return
    sections = [_heading(found), _parts(found.parts, top), _heads(found), _sources(found, top)]
    print("\n\n".join("\n".join(lines) for lines in sections if lines))


def _head_of(text: str) -> Head:
    numbers = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", text)
    if numbers is None:
        raise InvalidRequest(f"--head takes a block and a head, such as 23.4, not {brief(text)}")
    return Head(int(numbers[1]), int(numbers[2]))


def _top_token(lens: lensport.Lens, site: str, position: int, mode: Mode, given: dict[str, Any]) -> int:
    analysis = lens.analyze(sites=site, modes=[mode], read_positions=[position], top_k=1, max_new_tokens=0, **given)
    for token in analysis.collect().tokens:
        if token.results:
            return token.results[0].top[0].id
    raise InvalidRequest(f"position {position} is outside this input of {analysis.meta.prompt_length} tokens")


def _heading(found: Attribution) -> list[str]:
    lens = "logit lens" if found.mode == "logit" else f"lens {found.lens}"
    place = f"{found.site}, position {found.position} ({visible(found.tokens[-1])}), {lens}"
    capped = "" if found.logit == found.uncapped_logit else f", which is {found.uncapped_logit:.2f} before the soft cap"
    return [f"{printable(place)}: {visible(found.token)} has a logit of {found.logit:.2f}{capped}"]


def _parts(parts: list[Part], top: int) -> list[str]:
    names = [part.kind if part.block is None else f"{part.kind} {part.block}" for part in parts]
    return ["Parts", *_largest([part.value for part in parts], names, top)]


def _heads(found: Attribution) -> list[str]:
    return ["Heads", *(_head(found, reading) for reading in found.head_readings)] if found.head_readings else []


def _head(found: Attribution, reading: HeadReading) -> str:
    """The source that it names is the one that adds most, since attention's own favourite is often the first token."""
    name = f"{reading.block}.{reading.head}"
    line = f"{reading.value:+8.2f}  {name:<6} says {' '.join(map(visible, reading.top[:_TOKENS_OF_A_HEAD]))}"
    if reading.sources is None or reading.attention is None:
        return line
    main = int(np.abs(reading.sources).argmax())
    return f"{line}; reads {visible(found.tokens[main])} at {main} with attention {reading.attention[main]:.2f}"


def _sources(found: Attribution, top: int) -> list[str]:
    by_layer = [part.sources for part in found.parts if part.sources is not None]
    if not by_layer:
        return []
    names = [f"{visible(token)} at {token.position}" for token in found.tokens]
    return ["Source tokens, over all of attention", *_largest(np.sum(by_layer, 0).tolist(), names, top)]


def _largest(values: list[float], names: list[str], top: int) -> list[str]:
    """A line for each of the values that are largest in size, and one for the sum of the others."""
    order = sorted(range(len(values)), key=lambda index: -abs(values[index]))
    lines = [f"{values[index]:+8.2f}  {names[index]}" for index in order[:top]]
    if others := order[top:]:
        lines.append(f"{sum(values[index] for index in others):+8.2f}  the other {len(others)}")
    return lines
