"""`lensport serve`"""

import json
import logging
import sys
from typing import Annotated, Any

import typer

from lensport.backend.device import Provider
from lensport.server import listen
from lensport.server.app import App
from lensport.server.settings import Settings, read_settings
from lensport.terminal import note

_EXAMPLE = {
    "prompt": "The new policy was announced last week by the federal goverment",
    "max_new_tokens": 4,
    "top_k": 1,
}


def _option(name: str, text: str, *flags: str) -> Any:
    default = getattr(Settings, name)
    return typer.Option(*flags, help=text, show_default=bool(default) and str(default))


def serve(
    context: typer.Context,
    bundle: Annotated[
        str, typer.Argument(envvar="LENSPORT_BUNDLE", help="A folder, or owner/repo@revision on the Hub.")
    ],
    host: Annotated[str, typer.Option(envvar="LENSPORT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="LENSPORT_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    provider: Annotated[
        Provider | None, _option("provider", "auto takes CUDA where it works; cuda never falls back.")
    ] = None,
    device_id: Annotated[int | None, _option("device_id", "Which GPU, numbered from 0.")] = None,
    revision: Annotated[str | None, _option("revision", "Refuse a bundle of any other model commit.")] = None,
    digest: Annotated[str | None, _option("digest", "Refuse any other bundle.")] = None,
    threads: Annotated[
        int | None, _option("threads", "CPU threads; by default the cores that the container may use.")
    ] = None,
    screening: Annotated[
        bool | None,
        _option("screening", "On the CPU, find top tokens in int8 first.", "--screening/--no-screening"),
    ] = None,
    max_running: Annotated[int | None, _option("max_running", "Requests that run together.")] = None,
    max_waiting: Annotated[int | None, _option("max_waiting", "Requests that wait; more get 503.")] = None,
    max_context: Annotated[
        int | None, _option("max_context", "Tokens in a sequence, if the model allows as many.")
    ] = None,
    max_body_bytes: Annotated[int | None, _option("max_body_bytes", "Size of a request.")] = None,
    max_json_depth: Annotated[int | None, _option("max_json_depth", "Nesting of a request.")] = None,
    max_chat_messages: Annotated[int | None, _option("max_chat_messages", "Messages in a chat.")] = None,
    max_top_k: Annotated[int | None, _option("max_top_k", "Largest top_k.")] = None,
    max_pins: Annotated[int | None, _option("max_pins", "Pinned tokens in a request.")] = None,
    max_interventions: Annotated[int | None, _option("max_interventions", "Interventions in a request.")] = None,
    stall_timeout: Annotated[
        float | None, _option("stall_timeout", "Seconds before a stalled reader is dropped.")
    ] = None,
    heartbeat: Annotated[float | None, _option("heartbeat", "Seconds of silence before a blank line.")] = None,
    drain_timeout: Annotated[float | None, _option("drain_timeout", "Seconds that streams get after SIGTERM.")] = None,
    token_file: Annotated[
        str | None, _option("token_file", "Require the bearer token in this file, or set LENSPORT_TOKEN.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, _option("cors_origin", "An origin that browsers may call from; repeatable.")
    ] = None,
    public_url: Annotated[str | None, _option("public_url", "This server's address, for the manifest.")] = None,
    errors_as_200: Annotated[
        bool | None, _option("errors_as_200", "Send error lines with status 200.", "--errors-as-200")
    ] = None,
) -> None:
    """Serve a bundle over HTTP. Each option is also a variable: --max-running is LENSPORT_MAX_RUNNING."""
    options = {name: value for name, value in context.params.items() if name in Settings.__dataclass_fields__}
    settings = read_settings(**options | {"cors_origin": tuple(cors_origin or ()) or None})
    listener = listen.bind(host, port)
    app = App(bundle, settings)
    server = listen.create_server(app, listener)
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("lensport").setLevel(logging.INFO)
    if not listen.is_loopback(listener) and not app.access.required:
        note(f"Warning: listening on {host} with no token, so anyone who can reach it may use it; set LENSPORT_TOKEN")
    listen.run_until_signalled(app, server, lambda: _announce(app, listen.url_of(listener)))


def _announce(app: App, url: str) -> None:
    bundle, backend, proven = app.service.bundle, app.service.backend, app.service.proven
    model, device = bundle.manifest.model, backend.device
    if device.fallback_reason:
        note(f"Warning: not using CUDA: {device.fallback_reason}")
    note(f"Model {model.repo_id} at {model.revision}, bundle {bundle.digest}")
    details = (
        f", {device.threads} threads, screening {'on' if backend.screening else 'off'}" if device.name == "cpu" else ""
    )
    note(f"Provider {device.provider}{details}; golden values replayed within {proven.replay_error:.1g}")
    note(f"Fast path: {backend.path}" if backend.fused else f"Portable decoder, since {proven.fallback}")
    header = ' -H "Authorization: Bearer $LENSPORT_TOKEN"' if app.access.required else ""
    print(f"Serving on {url} (open it for the viewer). Try:")
    print(f"  curl -N{header} {url}/v1/lens/analyze -d '{json.dumps(_EXAMPLE)}'", flush=True)
