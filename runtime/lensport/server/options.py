"""The settings as Typer's options, which also read them from `LENSPORT_*` variables."""

import inspect
import os
from dataclasses import fields
from typing import Annotated, Any

import typer

from lensport.errors import LensportError
from lensport.server.settings import Settings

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
    "max_activation_bytes": "Size of the activations in one answer.",
    "stall_timeout": "Seconds before a stalled reader is dropped.",
    "heartbeat": "Seconds of silence before a blank line.",
    "drain_timeout": "Seconds that open answers get after SIGTERM.",
    "token_file": "Require the bearer token in this file, or set LENSPORT_TOKEN.",
    "cors_origin": "An origin that browsers may call from; repeatable.",
    "public_url": "This server's address, for the manifest.",
    "errors_as_200": "Send error lines with status 200.",
}


def setting_parameters(*, leave_out: frozenset[str] = frozenset()) -> list[inspect.Parameter]:
    """For a command's signature."""
    settings, parameters = {setting.name: setting for setting in fields(Settings)}, []
    for name in (name for name in _HELP if name not in leave_out):
        kind, default = (list[str], []) if name == "cors_origin" else (settings[name].type, settings[name].default)
        annotation = Annotated[kind, typer.Option(help=_HELP[name], envvar=f"LENSPORT_{name.upper()}")]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return parameters


def read_settings(**given: Any) -> Settings:
    """What is given and not None, then the environment, then the defaults."""
    given = {name: value for name, value in given.items() if value is not None}

    def collect(**values: Any) -> Settings:
        # The token has no flag, which every user of the machine could read.
        values["token"] = os.environ.get("LENSPORT_TOKEN")
        return Settings(**values | given)

    collect.__signature__ = inspect.Signature(setting_parameters(leave_out=frozenset(given)))  # type: ignore[attr-defined]
    collect.__annotations__ = {name: p.annotation for name, p in inspect.signature(collect).parameters.items()}
    command = typer.Typer(add_completion=False)
    command.command()(collect)
    try:
        settings: Settings = typer.main.get_command(command).main([], "lensport", standalone_mode=False)
    except typer.BadParameter as error:
        raise LensportError(error.format_message()) from error
    return settings
