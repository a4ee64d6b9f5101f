"""Arguments that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lensport.backend.backend import DecoderName, ProviderName
from lensport.datasets.transcript_file import read_transcript
from lensport.errors import InvalidRequest
from lensport.terminal import note

BundleArgument = Annotated[str, typer.Argument(help="A bundle's folder, or owner/repo@revision on the Hub.")]
SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="BUNDLE|URL", help="A bundle, or a server's address. Put a server's token in LENSPORT_TOKEN."
    ),
]
PromptArgument = Annotated[str | None, typer.Argument(help="The text to read, or - for standard input.")]
ChatOption = Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's chat message.")]
SystemOption = Annotated[str | None, typer.Option(help="A system message; implies --chat.")]
TranscriptOption = Annotated[
    Path | None,
    typer.Option(help="A saved chat to read, which the prompt then continues.", exists=True, dir_okay=False),
]
SitesOption = Annotated[str | None, typer.Option(help="The blocks to read, such as 4,8-11.", show_default="all")]
ConceptsOption = Annotated[Path | None, typer.Option("--concepts", help="A TOML file of concepts to score.")]
ModesOption = Annotated[
    str, typer.Option("--modes", "--mode", help="Which readings to give: jacobian, logit, or both with a comma.")
]
LensOption = Annotated[
    str | None, typer.Option("--lens", help="Which of the bundle's lenses to use, by name.", show_default="its first")
]
WordsOption = Annotated[
    bool, typer.Option("--filter-non-word-tokens", "--words", help="Rank only tokens with a letter or digit.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ProviderOption = Annotated[
    ProviderName,
    typer.Option(envvar="LENSPORT_PROVIDER", help="What to compute on; auto tries CUDA, WebGPU and then the CPU."),
]
DecoderOption = Annotated[
    DecoderName,
    typer.Option(envvar="LENSPORT_DECODER", help="Which decoder to run; auto prefers the quicker, fused one."),
]
LowMemoryOption = Annotated[
    bool | None,
    typer.Option(
        envvar="LENSPORT_LOW_MEMORY",
        help="On a CPU, keep 16-bit weights in 16 bits. It saves memory, and is slower.",
        show_default="if memory is short",
    ),
]
DeviceIdOption = Annotated[int, typer.Option(envvar="LENSPORT_DEVICE_ID", min=0, help="Which GPU to use, from 0.")]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        envvar="LENSPORT_THREADS", min=1, max=10**6, help="How many CPU threads to use.", show_default="all cores"
    ),
]


def input_of(prompt: str | None, chat: bool, system: str | None, transcript: Path | None) -> dict[str, Any]:
    """A request's fields for what is to be read."""
    prompt = _standard_input() if prompt == "-" else prompt
    if prompt is None and transcript is None:
        raise InvalidRequest("give a PROMPT, or a --transcript")
    if prompt is not None and not chat and system is None and transcript is None:
        if prompt.endswith(" "):
            note("Hint: the prompt ends in a space. Most tokens start with theirs, so the model may answer oddly.")
        return {"prompt": prompt}
    given = read_transcript(transcript).fields() if transcript else {"chat": []}
    first, last = (
        [{"role": role, "content": text}] * (text is not None) for role, text in (("system", system), ("user", prompt))
    )
    return given | {"chat": [*first, *given["chat"], *last]}


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8, at byte {error.start}") from error
