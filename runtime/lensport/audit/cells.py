"""Reduce a record's cells, as they arrive, to the words that they show and to each site's mean residual.

A bundle in this process is read straight from the engine's arrays, and a server through its routes.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lensport.backend.buffers import Floats, equal_parts
from lensport.client.activations import BYTES_FOR_EACH_DIMENSION
from lensport.client.lens import Lens, connection_of
from lensport.client.local import Local
from lensport.client.remote import Remote
from lensport.service.limits import Limits
from lensport_schemas.messages import Meta, Token
from lensport_schemas.requests import Mode

# This maps a token's text to the sites that show it. Bit i stands for the request's site i.
Shown = dict[str, int]


class CellReader:
    """Reads one record's cells. `digests` collects the digests of the bundles that have answered it."""

    def __init__(self, lens: Lens) -> None:
        self._lens = lens
        self._connection = connection_of(lens)
        self.digests: set[str | None] = set()
        if isinstance(self._connection, Local):
            self.digests.add(self._connection.digest())

    def top_words(self, request: dict[str, Any]) -> dict[Mode, Shown]:
        """Find, for each mode, every word that is among any cell's top tokens, and the sites that show it.

        `request` must name its `sites`, `modes` and `top_k`.
        """
        request = request | {"max_new_tokens": 0, "filter_non_word_tokens": True}
        if isinstance(self._connection, Local):
            found = _from_engine(self._connection, request)
        else:
            found = self._from_server(self._connection, request)
        bits = {site: 1 << number for number, site in enumerate(request["sites"])}
        shown: dict[Mode, Shown] = {mode: defaultdict(int) for mode in request["modes"]}
        for mode, site, texts in found:
            own, bit = shown[mode], bits[site]
            for text in texts:
                own[text] |= bit
        return shown

    def mean_residuals(self, request: dict[str, Any]) -> Floats:
        """Average the residuals over the request's `read_positions`, to `[sites, width]`."""
        total = sum(part.sum(0, dtype=np.float64) for part in self._residuals(request))
        return np.asarray(total / len(request["read_positions"]), np.float32)

    def _from_server(self, connection: Remote, request: dict[str, Any]) -> Iterator[tuple[Mode, str, list[str]]]:
        """Yield the mode, the site and the top tokens' texts of each readout in a server's stream."""
        for message in connection.messages(json.dumps(request).encode()):
            if isinstance(message, Meta):
                self.digests.add(message.bundle_digest)
            elif isinstance(message, Token):
                yield from ((cell.mode, cell.site, [entry.text for entry in cell.top]) for cell in message.results)

    def _residuals(self, request: dict[str, Any]) -> Iterator[Floats]:
        """Yield the residuals `[positions, sites, width]`, a few positions at a time."""
        if isinstance(self._connection, Local):
            service = self._connection.service
            asked = service.prepare(request | {"modes": ["logit"], "max_new_tokens": 0}).request
            outputs = service.engine.run(replace(asked, keep_activations=True))
            yield from (output.activations for output in outputs if output.activations is not None)
            return
        # The route sends the projections too, all in one answer of a limited size.
        manifest = self._lens.manifest
        positions = request["read_positions"]
        usual = Limits().max_activation_bytes
        limits = (manifest.get("lensport", {}).get("serving") or {}).get("limits", {})
        bytes_a_position = BYTES_FOR_EACH_DIMENSION * len(request["sites"]) * manifest["target_site"]["width"]
        most = max(1, min(usual, limits.get("max_activation_bytes", usual)) // bytes_a_position)
        for part in (positions[part] for part in equal_parts(len(positions), most)):
            # Each request ends where the next one starts reading, so the server's prefix cache serves the next.
            own = {"input_token_ids": request["input_token_ids"][: part[-1] + 1], "read_positions": part}
            answer = self._connection.activations(json.dumps(request | own).encode())
            self.digests.add(answer.meta.bundle_digest)
            yield answer.residuals


def _from_engine(connection: Local, request: dict[str, Any]) -> Iterator[tuple[Mode, str, list[str]]]:
    """Give each mode and site with the texts of all the top tokens at any position. No messages are built."""
    prepared = connection.service.prepare(request)
    columns = len(prepared.request.columns)
    ids: dict[int, set[int]] = defaultdict(set)
    for reading in (output.reading for output in connection.service.run(prepared) if output.reading):
        # Rows go by position and then by column. A logit of minus infinity only pads a list that is too short.
        for column in range(columns):
            rows = slice(column, None, columns)
            ids[column].update(reading.ids[rows][reading.logits[rows] > -np.inf].tolist())
    vocabulary = connection.service.bundle.prompter.vocabulary
    texts = {token_id: vocabulary.text_of(token_id) for token_id in set().union(*ids.values())}
    return ((cell.mode, cell.site, [texts[token_id] for token_id in ids[cell.column]]) for cell in prepared.cells)
