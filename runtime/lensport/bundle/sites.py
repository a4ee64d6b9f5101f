"""Sites as people type them on a command line."""

import re

from lensport.errors import LensportError, brief


def parse_blocks(text: str) -> list[int]:
    """`0,4-6,block.009.post` as block indices."""
    blocks: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(?:block\.)?(\d{1,4})(?:\.post)?(?:-(\d{1,4}))?", part.strip(), re.ASCII)
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise LensportError(f"sites are written like 0,4-6 or block.004.post, not {brief(part)}")
        blocks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(blocks)
