"""Complete the pages as Sphinx reads them, so that in the repository they stay plain Markdown."""

import re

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


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", _complete)
    return {"parallel_read_safe": True}


def _complete(_app: Sphinx, page: str, source: list[str]) -> None:
    """Put a reference in place of each `<!-- generated: NAME -->`, and give the index its navigation."""
    source[0] = re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda found: REFERENCES[found[1]](), source[0])
    if page == "index":
        source[0] += toctrees(source[0])
