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
    "provider": "What to compute on. auto tries CUDA, WebGPU and then the CPU; a named one never falls back.",
    "decoder": "Which decoder to run. auto takes the quicker, fused one if it passes the check at start-up.",
    "device_id": "Which GPU to use, from 0.",
    "revision": "Refuse the bundle unless its model is at this commit.",
    "digest": "Refuse the bundle unless it has this digest.",
    "threads": "How many CPU threads to use. By default, the cores that the container may use.",
    "screening": "On a CPU, find the likely top tokens in int8 first. Without it, log-probabilities are exact.",
    "low_memory": "On a CPU, keep 16-bit weights in 16 bits, which is slower. By default, if memory is short.",
    "prefix_cache": "Keep finished requests' tokens, so that a chat's next turn computes only what is new.",
    "max_running": "The most requests that run together.",
    "max_waiting": "The most requests that wait for their turn. Any more get 503.",
    "max_connections": "The most open connections. At the limit, the one that has been idle longest is closed.",
    "max_context": "The most tokens in a sequence, if the model allows that many.",
    "max_body_bytes": "The largest size of a request, in bytes.",
    "max_json_depth": "The deepest nesting of a request's JSON.",
    "max_chat_messages": "The most messages in a chat.",
    "max_top_k": "The largest top_k that a request may ask for.",
    "max_pins": "The most pinned tokens in a request.",
    "max_interventions": "The most interventions that a request may have at any one site.",
    "max_vectors": "The most vectors in a request's interventions, and separately in its concepts.",
    "max_probes": "The most probes in a request.",
    "max_concepts": "The most concepts in a request.",
    "max_terms": "The most words and phrases in all of a request's concepts.",
    "max_term_length": "The most characters in a concept's word or phrase.",
    "max_passage_tokens": "The most tokens in all the passages of a request's concepts.",
    "max_atoms": "The most tokens in a decomposition.",
    "max_head_readings": "The most heads that one attribution may read through the lens.",
    "max_activation_bytes": "The largest size of the activations in one answer, in bytes.",
    "max_choices": "The most choices in one request to OpenAI's routes, counting n for each prompt.",
    "max_logprobs": "The most log-probabilities in one answer of OpenAI's routes, counting the alternatives.",
    "stall_timeout": "Drop a client that has read nothing for this many seconds.",
    "heartbeat": "Send a blank line after this many seconds of silence.",
    "drain_timeout": "After SIGTERM, give open requests this many seconds to finish.",
    "token_file": "Require the bearer token in this file, or set LENSPORT_TOKEN.",
    "cors_origin": "An origin that browsers may call from; repeatable.",
    "public_url": "The address that the manifest gives for this server.",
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
