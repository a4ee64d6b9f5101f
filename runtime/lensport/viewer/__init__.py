"""The viewer as one page, with its style and scripts inside, so that it needs no other file or host."""

import base64
import hashlib
import json
from functools import cache
from importlib import resources
from typing import Any

_SCRIPTS = ("dom.js", "api.js", "run.js", "grid.js", "charts.js", "detail.js", "form.js", "app.js")


def page(saved: dict[str, Any] | None = None) -> str:
    """With `saved`, a request and its messages, the page shows them and needs no server."""
    # With no "<" left, no token can close the script element or open a comment in it.
    data = json.dumps(saved, separators=(",", ":")).replace("<", "\\u003c")
    before, _, after = _read("index.html").replace("/*STYLE*/", _read("style.css")).partition("<!--SCRIPTS-->")
    return f'{before}<script type="application/json" id="saved">{data}</script>\n<script>{_script()}</script>{after}'


def content_security_policy() -> str:
    script, style = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (_script(), _read("style.css"))
    )
    own = f"script-src 'sha256-{script}'; style-src 'sha256-{style}'"
    return f"default-src 'none'; {own}; connect-src 'self'; img-src data:"


def _script() -> str:
    return '"use strict";\n' + "\n".join(map(_read, _SCRIPTS))


@cache
def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
