"""A record's cells, reduced as they arrive: the words that they show, and each site's mean residual.

A bundle in this process is read straight from the engine's arrays, and a server through its routes.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lensport.backend.buffers import Floats, equal_parts
from lensport.client.lens import Lens, connection_of
from lensport.client.local import Local
from lensport.client.remote import Remote
from lensport.service.limits import Limits
from lensport_schemas.messages import Meta, Token
from lensport_schemas.requests import Mode

# A token's text, and the sites that show it: bit i stands for the request's site i.
Shown = dict[str, int]


class CellReader:
    """`digests` are those of the bundles that have answered it."""

    def __init__(self, lens: Lens) -> None:
        self._lens, self._connection = lens, connection_of(lens)
        self.digests: set[str | None] = (
            {self._connection.service.bundle.digest} if isinstance(self._connection, Local) else set()
        )

    def top_words(self, request: dict[str, Any]) -> dict[Mode, Shown]:
        """By mode, every word among any cell's top tokens. `request` names its `sites`, `modes` and `top_k`."""
        request = request | {"max_new_tokens": 0, "filter_non_word_tokens": True}
        connection = self._connection
        found = (
            _from_engine(connection, request)
            if isinstance(connection, Local)
            else self._from_server(connection, request)
        )
        bits = {site: 1 << number for number, site in enumerate(request["sites"])}
        shown: dict[Mode, Shown] = {mode: defaultdict(int) for mode in request["modes"]}
        for mode, site, texts in found:
            own, bit = shown[mode], bits[site]
            for text in texts:
                own[text] |= bit
        return shown

    def mean_residuals(self, request: dict[str, Any]) -> Floats:
        """`[sites, width]`, over the request's `read_positions`."""
        total = sum(part.sum(0, dtype=np.float64) for part in self._residuals(request))
        return np.asarray(total / len(request["read_positions"]), np.float32)

    def _from_server(self, connection: Remote, request: dict[str, Any]) -> Iterator[tuple[Mode, str, list[str]]]:
        for message in connection.messages(json.dumps(request).encode()):
            if isinstance(message, Meta):
                self.digests.add(message.bundle_digest)
            elif isinstance(message, Token):
                yield from ((cell.mode, cell.site, [entry.text for entry in cell.top]) for cell in message.results)

    def _residuals(self, request: dict[str, Any]) -> Iterator[Floats]:
        """`[positions, sites, width]`, some positions at a time."""
        if isinstance(self._connection, Local):
            service = self._connection.service
            asked = service.prepare(request | {"modes": ["logit"], "max_new_tokens": 0}).request
            chunks = service.engine.run(replace(asked, keep_activations=True))
            yield from (chunk.activations for chunk in chunks if chunk.activations is not None)
            return
        # The route sends the projections too, all in one answer of a limited size.
        manifest, positions = self._lens.manifest, request["read_positions"]
        usual = Limits().max_activation_bytes
        limits = (manifest.get("lensport", {}).get("serving") or {}).get("limits", {})
        bytes_a_position = 2 * 4 * len(request["sites"]) * manifest["target_site"]["width"]
        most = max(1, min(usual, limits.get("max_activation_bytes", usual)) // bytes_a_position)
        for part in (positions[part] for part in equal_parts(len(positions), most)):
            # Each request ends where the next one starts reading, so the server's prefix cache serves the next.
            own = {"input_token_ids": request["input_token_ids"][: part[-1] + 1], "read_positions": part}
            answer = self._connection.activations(json.dumps(request | own).encode())
            self.digests.add(answer.meta.bundle_digest)
            yield answer.residuals


def _from_engine(connection: Local, request: dict[str, Any]) -> Iterator[tuple[Mode, str, list[str]]]:
    prepared = connection.service.prepare(request)
    columns, ids = len(prepared.request.columns), defaultdict[int, set[int]](set)
    for reading in (chunk.reading for chunk in connection.service.engine.run(prepared.request) if chunk.reading):
        for column in range(columns):
            ids[column].update(reading.ids[column::columns][reading.logits[column::columns] > -np.inf].tolist())
    vocabulary = connection.service.bundle.prompter.vocabulary
    texts = {token_id: vocabulary.text_of(token_id) for token_id in set().union(*ids.values())}
    return ((cell.mode, cell.site, [texts[token_id] for token_id in ids[cell.column]]) for cell in prepared.cells)
