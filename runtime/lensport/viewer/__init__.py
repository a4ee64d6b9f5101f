"""The viewer: one page and its modules. A saved result has them all inside, so that it needs no other file or host."""

import base64
import hashlib
import json
from functools import cache
from importlib import resources
from typing import Any

# The page may be mounted anywhere, with or without a final slash.
_START = 'import(location.pathname.replace(/\\/?$/, "/") + "viewer/app.js");'


def page(saved: dict[str, Any] | None = None) -> str:
    """Return the viewer's HTML. With `saved`, a request and its messages, the page shows them and needs no server."""
    # With no "<" left, no token can close the script element or open a comment in it.
    data = json.dumps(saved, separators=(",", ":")).replace("<", "\\u003c")
    before, _, after = _read("index.html").replace("/*STYLE*/", _read("style.css")).partition("<!--SCRIPTS-->")
    scripts = f"<script>{_START}</script>" if saved is None else _inline_modules()
    return f'{before}<script type="application/json" id="saved">{data}</script>\n{scripts}{after}'


@cache
def modules() -> dict[str, str]:
    """Return the source of each of the viewer's scripts, by file name."""
    return {file.name: _read(file.name) for file in resources.files(__name__).iterdir() if file.name.endswith(".js")}


def content_security_policy() -> str:
    """Return the policy that lets the served page use only its own scripts, its style and its server."""
    script, style = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (_START, _read("style.css"))
    )
    own = f"script-src 'self' 'sha256-{script}'; style-src 'sha256-{style}'"
    return f"default-src 'none'; {own}; connect-src 'self'; img-src data:"


def _inline_modules() -> str:
    """Embed the scripts as data URLs. Those can't import by relative path, so an import map names them all."""
    imports = {}
    for name, source in sorted(modules().items()):
        encoded = base64.b64encode(source.replace('from "./', 'from "viewer/').encode()).decode()
        imports[f"viewer/{name}"] = f"data:text/javascript;base64,{encoded}"
    names = f'<script type="importmap">{json.dumps({"imports": imports})}</script>'
    return f'{names}\n<script type="module">import "viewer/app.js";</script>'


@cache
def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
