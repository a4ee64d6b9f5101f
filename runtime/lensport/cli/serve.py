"""`lensport serve`"""

import faulthandler
import json
import logging
import signal
import sys
from typing import Annotated, Any

import typer

from lensport.backend import heap
from lensport.server import listen
from lensport.server.app import App
from lensport.server.options import settings_of, with_setting_options
from lensport.terminal import note

_SWITCH_SECONDS = 0.0005
_EXAMPLE = {
    "prompt": "The new policy was announced last week by the federal goverment",
    "max_new_tokens": 4,
    "top_k": 1,
}


@with_setting_options
def serve(
    bundle: Annotated[
        str, typer.Argument(envvar="LENSPORT_BUNDLE", help="A bundle's folder, or owner/repo@revision on the Hub.")
    ],
    host: Annotated[str, typer.Option(envvar="LENSPORT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="LENSPORT_PORT", min=0, max=65535, help="The port to listen on; 0 takes a free one.")
    ] = 8000,
    **options: Any,
) -> None:
    """Serve a bundle over HTTP."""
    signal.signal(signal.SIGTERM, listen.exit_at_once)
    # A weights file that is cut short during a step raises SIGBUS, which would otherwise leave no word.
    faulthandler.enable(sys.__stderr__ or 2)
    # The thread that reads every socket gives up the interpreter's lock for each, and waits this long to get it back.
    sys.setswitchinterval(_SWITCH_SECONDS)
    heap.share_arenas()
    settings = settings_of(options)
    listener = listen.bind(host, port)
    if settings.monitor is not None:
        note("Preparing the monitor. A bundle's first concept, and each phrase, can take a while.")
    app = App(bundle, settings)
    server = listen.create_server(app, listener)
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("lensport").setLevel(logging.INFO)
    if not listen.is_loopback(listener) and not app.access.required:
        note(f"Warning: listening on {host} with no token, so anyone who can reach it may use it; set LENSPORT_TOKEN")
    listen.run_until_signalled(app, server, lambda: _announce(app, listen.url_of(listener)))


def _announce(app: App, url: str) -> None:
    bundle, backend, verified = app.service.bundle, app.service.backend, app.service.verified
    model, provider = bundle.manifest.model, verified.provider
    for reason in verified.passed_over:
        note(f"Warning: {reason}")
    note(f"Model {model.repo_id} at {model.revision}, bundle {bundle.digest}")
    replayed = f"golden values replayed within {verified.replay_error:.1g}"
    note(f"Provider {provider.execution_provider}, {provider.details}; {replayed}")
    note(f"Fast path: {backend.path}" if backend.fused else f"Portable decoder, since {verified.fallback}")
    if app.monitor is not None:
        note(f"Monitor {app.settings.monitor}: {len(app.monitor.rules)} concepts, on OpenAI's routes")
    header = ' -H "Authorization: Bearer $LENSPORT_TOKEN"' if app.access.required else ""
    print(f"Serving on {url} (open it for the viewer, or give {url}/v1 to an OpenAI client). Try:")
    print(f"  curl -N{header} {url}/v1/lens/analyze -d '{json.dumps(_EXAMPLE)}'", flush=True)
