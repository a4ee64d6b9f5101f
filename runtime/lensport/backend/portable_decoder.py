"""Run `decoder.onnx`, which has only standard operators and takes rows of one length."""

from collections.abc import Hashable, Sequence

import numpy as np

from lensport.backend.buffers import FLOAT
from lensport.backend.decoder import Activations, Feed, edit_inputs
from lensport.backend.growing_cache import GrowingCache
from lensport.backend.memory import Memory
from lensport.backend.session import Session
from lensport.bundle.folder import Bundle

_SHORT = 128


class PortableDecoder:
    def __init__(self, memory: Memory, session: Session, cache: GrowingCache, bundle: Bundle, max_tokens: int) -> None:
        self.cache = cache
        self._session, self._states = session, bundle.manifest.lensport.states
        self._sites, self._width = len(bundle.sites), bundle.width
        self._vectors = memory.zeros((2 * self._sites * max_tokens, self._width), FLOAT)

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        """A prompt's chunk runs alone. Steps are padded to their longest, so those share a run that are within 4x."""
        return ("chunk", slot) if length > 1 else ("step", (1 + (start // _SHORT).bit_length()) // 2)

    def run(self, feeds: Sequence[Feed], *, project: bool) -> Activations:
        batch, length, sites = len(feeds), len(feeds[0].token_ids), self._sites
        ends, max_lengths = [feed.end for feed in feeds], [feed.max_length for feed in feeds]
        cache = self.cache.gather([feed.slot for feed in feeds], max(ends), max(max_lengths))
        edits = edit_inputs(feeds, sites, self._width)
        inputs = {
            "token_ids": np.array([feed.token_ids for feed in feeds], np.int64),
            "positions": np.array([[feed.start] for feed in feeds], np.int64) + np.arange(length),
            "project": np.array(project),
            "edit_vectors": edits["edit_vectors"],
            "edit_index": edits["edit_index"].reshape(len(edits["edit_index"]), sites, batch, length),
            "edit_twins": edits["edit_twins"][::length] // length,
        }
        vectors = self._vectors.reshaped(2 * sites, batch, length, self._width)
        outputs = {"residuals": vectors.rows(0, sites), "projections": vectors.rows(sites, sites * project)}
        # Each buffer is both input and output, so the graph updates it in place.
        outputs |= {state.output: cache.buffers[state.input] for state in self._states}
        self._session.call().bind({**inputs, **cache.buffers}, outputs).run()
        return Activations(self._vectors, batch * length, list(range(0, batch * length, length)))

    def release(self, slot: int) -> None:
        self.cache.release(slot)
