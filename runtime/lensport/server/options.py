"""The settings as Typer options. Typer reads each one from its flag, or else from its `LENSPORT_*` variable."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from lensport.errors import LensportError
from lensport.server.settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])

_HELP = {
    "provider": "auto takes the first that works of CUDA, WebGPU and the CPU. A named one never falls back.",
    "decoder": "auto takes the fused decoder if it passes its proof, and else the slower portable one.",
    "device_id": "Which GPU, numbered from 0.",
    "revision": "Refuse a bundle of any other model commit.",
    "digest": "Refuse any other bundle.",
    "threads": "CPU threads; by default the cores that the container may use.",
    "screening": "On the CPU, find top tokens and log-probabilities in int8 first.",
    "low_memory": "On the CPU, keep 16-bit weights as they are, which is slower. By default, if memory is short.",
    "prefix_cache": "Keep finished requests' tokens, so that a chat's next turn computes only what is new.",
    "max_running": "Requests that run together.",
    "max_waiting": "Requests that wait; more get 503.",
    "max_connections": "Open connections; the one that has been idle longest makes way for a new one.",
    "max_context": "Tokens in a sequence, if the model allows as many.",
    "max_body_bytes": "Size of a request.",
    "max_json_depth": "Nesting of a request.",
    "max_chat_messages": "Messages in a chat.",
    "max_top_k": "Largest top_k.",
    "max_pins": "Pinned tokens in a request.",
    "max_interventions": "A request's interventions at any one site.",
    "max_vectors": "Vectors in a request's interventions, and in its concepts.",
    "max_probes": "Probes in a request.",
    "max_concepts": "Concepts in a request.",
    "max_terms": "Words and phrases in all of a request's concepts.",
    "max_term_length": "Characters in one of them.",
    "max_passage_tokens": "Tokens in all the passages of a request's concepts.",
    "max_atoms": "Largest k of a decomposition.",
    "max_head_readings": "Heads that one attribution reads through the lens.",
    "max_activation_bytes": "Size of the activations in one answer.",
    "max_choices": "Choices in one request to OpenAI's routes: n for each of its prompts.",
    "max_logprobs": "Log-probabilities that one answer of OpenAI's routes may hold, with the alternatives.",
    "stall_timeout": "Seconds before a stalled reader is dropped.",
    "heartbeat": "Seconds of silence before a blank line.",
    "drain_timeout": "Seconds that open answers get after SIGTERM.",
    "token_file": "Require the bearer token in this file, or set LENSPORT_TOKEN.",
    "cors_origin": "An origin that browsers may call from; repeatable.",
    "public_url": "This server's address, for the manifest.",
    "errors_as_200": "Send error lines with status 200.",
    "monitor": "A concept file to score on every request to OpenAI's routes, which then report its alerts.",
    "monitor_lens": "The lens that gives the monitor's words their directions. By default, the bundle's first.",
    "keep_alerts": "Keep this many of the last flagged conversations in memory, for the viewer.",
}


def with_setting_options(command: Command) -> Command:
    """Replace the `**options` in a command's signature with an option for each setting."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
    parameters = [*own, *map(_option_for, _HELP)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _option_for(name: str) -> inspect.Parameter:
    setting = Settings.__dataclass_fields__[name]
    # Typer takes a repeatable option as a list.
    kind, default = (list[str], []) if name == "cors_origin" else (setting.type, setting.default)
    annotation = Annotated[kind, typer.Option(help=_HELP[name], envvar=f"LENSPORT_{name.upper()}")]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def settings_of(options: dict[str, Any]) -> Settings:
    """The settings for options that Typer has read. The token has no flag, which every local user could see."""
    token: dict[str, Any] = {"token": os.environ.get("LENSPORT_TOKEN")}
    return Settings(**token | options)


def read_settings(**given: Any) -> Settings:
    """The settings for an app that has no command line. Those left out, or None, come from their variables."""
    given = {name: value for name, value in given.items() if value is not None}
    cli = typer.Typer(add_completion=False)
    cli.command("lensport")(with_setting_options(lambda **options: options))
    command = typer.main.get_command(cli)
    command.params = [option for option in command.params if option.name not in given]
    try:
        return settings_of(command.make_context("lensport", []).params | given)
    except typer.BadParameter as error:
        raise LensportError(error.format_message()) from error
