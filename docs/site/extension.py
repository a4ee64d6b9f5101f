"""Complete the pages as Sphinx reads them, so that in the repository they stay plain Markdown."""

import re
from typing import Any

from sphinx.application import Sphinx

from docs.site.commands import commands_reference
from docs.site.navigation import toctrees
from docs.site.python import python_reference
from docs.site.schemas import formats_reference, routes_reference

REFERENCES = {
    "commands": commands_reference,
    "formats": formats_reference,
    "python": python_reference,
    "routes": routes_reference,
}
_BEFORE_NAPOLEON = 400


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", _complete)
    app.connect("autodoc-process-docstring", _keep_colons, priority=_BEFORE_NAPOLEON)
    return {"parallel_read_safe": True}


def _complete(_app: Sphinx, page: str, source: list[str]) -> None:
    """Put a reference in place of each `<!-- generated: NAME -->`, and give the index its navigation."""
    source[0] = re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda found: REFERENCES[found[1]](), source[0])
    if page == "index":
        source[0] += toctrees(source[0])


def _keep_colons(_app: Sphinx, kind: str, _name: str, _value: Any, _options: Any, lines: list[str]) -> None:
    """Napoleon takes the text before a property's first colon for its type. Give it an empty type instead."""
    if kind == "property" and lines:
        lines[0] = f": {lines[0]}"
