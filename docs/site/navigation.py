"""The site's sidebar, which follows the lists of pages in `index.md`."""

import re

_LISTED_PAGE = re.compile(r"^- \[[^]]+\]\(([\w/-]+)\.md\)", re.MULTILINE)


def toctrees(index: str) -> str:
    """One hidden table of contents for each section of the index, with the pages that start its list's items."""
    trees = []
    for section in index.split("\n## ")[1:]:
        caption, _, body = section.partition("\n")
        if pages := _LISTED_PAGE.findall(body):
            trees += ["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```"]
    return "\n".join(trees)
