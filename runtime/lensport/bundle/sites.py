"""Parse sites as people write them, on a command line or in Python."""

import re
from collections.abc import Iterable
from numbers import Integral

from lensport.errors import InvalidRequest, UnsupportedSite, brief

Site = int | str
Sites = Site | Iterable[Site]


def blocks_of(sites: Sites) -> list[int]:
    """Return block numbers in the order given, from numbers, ranges, arrays, or texts like `0,4-6,block.009.post`."""
    if hasattr(sites, "tolist"):
        return blocks_of(sites.tolist())
    if isinstance(sites, str):
        return _written_blocks(sites) if sites else []
    if isinstance(sites, Iterable) and not isinstance(sites, bytes):
        return [block for each in sites for block in blocks_of(each)]
    if isinstance(sites, bool) or not isinstance(sites, Integral):
        raise InvalidRequest(f"a site is a block's number or name, not {brief(sites)}")
    return [int(sites)]


def parse_blocks(text: str) -> list[int]:
    """Parse a text like `0,4-6,block.009.post` into ascending block numbers, for uses where order means nothing."""
    return sorted(_written_blocks(text))


def _written_blocks(text: str) -> list[int]:
    """Parse a text into block numbers in the order written, with no repeats."""
    blocks: dict[int, None] = {}
    for part in text.split(","):
        found = re.fullmatch(r"(?:block\.)?(\d{1,4})(?:\.post)?(?:-(\d{1,4}))?", part.strip(), re.ASCII)
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise UnsupportedSite(f"sites are written like 0,4-6 or block.004.post, not {brief(part)}")
        blocks |= dict.fromkeys(range(int(found[1]), int(found[2] or found[1]) + 1))
    return list(blocks)
