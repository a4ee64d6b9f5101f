"""`Lens.decode`: read the user's own vectors through a lens.

No route takes vectors to read. But a `patch` replaces residuals before they are read, so each vector is patched into
one position of a prompt of filler tokens, and that prompt is analyzed. It costs one token of the model for each vector.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lensport.bundle.sites import Site
from lensport.client.fields import Array, warn_of_ignored
from lensport_schemas.messages import PromptToken, Result, TopToken
from lensport_schemas.requests import Mode

if TYPE_CHECKING:
    from lensport.client.lens import Lens

# At about 25 bytes of JSON for each number, such a request stays within a server's default limits.
_NUMBERS_AT_ONCE = 2**17
_VECTORS_AT_ONCE = 32
# These fields of `analyze` would disturb the patch, or give results that `decode` does not return.
_NOT_FOR_DECODING = ("probes", "concepts", "interventions", "read_positions", "read_from")


def read_vectors(lens: "Lens", vectors: Array, site: Site, mode: Mode, fields: dict[str, Any]) -> list[list[TopToken]]:
    """Give the top tokens, and then the pins, of each of `[count, width]` vectors."""
    warn_of_ignored([name for name in _NOT_FOR_DECODING if fields.pop(name, None) is not None], stacklevel=4)
    rows = np.atleast_2d(vectors.tolist() if hasattr(vectors, "tolist") else vectors)
    width = max(1, rows.shape[1])
    at_once = max(1, min(_VECTORS_AT_ONCE, _NUMBERS_AT_ONCE // width))
    filler = lens.tokenize("a")[-1].id

    def request(part: NDArray[Any]) -> dict[str, Any]:
        patch = {"kind": "patch", "sites": site, "positions": range(len(part)), "vectors": part}
        return {"input_token_ids": [filler] * len(part), "interventions": [patch]}

    requests = (request(rows[first : first + at_once]) for first in range(0, len(rows), at_once))
    decoded = []
    for grid in lens.analyze_many(requests, sites=site, modes=[mode], max_new_tokens=0, **fields):
        pinned_ids = grid.request.get("pinned_token_ids")
        pins = lens.tokenize(input_token_ids=pinned_ids) if pinned_ids else []
        decoded += [_top_and_pins(token.results[0], pins) for token in grid.tokens]
    return decoded


def _top_and_pins(result: Result, pins: list[PromptToken]) -> list[TopToken]:
    """Append a result's pins to its top tokens. A result has only their ids, so `pins` gives their texts."""
    pinned = [
        TopToken(pin.id, token.text, pin.logit, pin.rank, token.bytes_base64, pin.logprob)
        for pin, token in zip(result.pinned or [], pins, strict=True)
    ]
    return result.top + pinned
