"""The portable decoder runs `decoder.onnx`, which has only standard operators and takes rows of one length."""

from collections.abc import Hashable, Sequence

import numpy as np

from lensport.backend.activations import StepActivations, activation_buffer
from lensport.backend.decoders.decoder import DecoderShape, SequenceInput, edit_inputs, is_recurrent
from lensport.backend.decoders.growing_cache import GrowingCache
from lensport.backend.memory import Memory
from lensport.backend.session import Session
from lensport.bundle.folder import Bundle

# Sequences shorter than this always share a step, since padding them costs little.
_SHORT = 128


class PortableDecoder:
    """The `Decoder` that serves wherever the fast path can't."""

    def __init__(self, memory: Memory, session: Session, cache: GrowingCache, bundle: Bundle, max_tokens: int) -> None:
        self.cache = cache
        self._session = session
        self._states = bundle.manifest.lensport.states
        self.recurrent = is_recurrent(self._states)
        self._shape = DecoderShape.of(bundle)
        self._vectors = activation_buffer(memory, len(bundle.sites), max_tokens, bundle.width)

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        """Run each prompt's chunk alone, and group single tokens by the length of their sequence.

        Every row pays for the batch's longest sequence, so the groups end at lengths of 128, 512, 2,048 and so on.
        """
        return ("chunk", slot) if length > 1 else ("step", (1 + (start // _SHORT).bit_length()) // 2)

    def run(self, seqs: Sequence[SequenceInput], *, project: bool) -> StepActivations:
        batch = len(seqs)
        length = len(seqs[0].token_ids)
        sites = self._shape.sites
        ends = [seq.end for seq in seqs]
        max_lengths = [seq.max_length for seq in seqs]
        cache = self.cache.gather([seq.slot for seq in seqs], max(ends), max(max_lengths))
        edits = edit_inputs(seqs, self._shape)
        inputs = {
            "token_ids": np.array([seq.token_ids for seq in seqs], np.int64),
            "positions": np.array([[seq.start] for seq in seqs], np.int64) + np.arange(length),
            "project": np.array(project),
            "edit_vectors": edits["edit_vectors"],
            "edit_index": edits["edit_index"].reshape(len(edits["edit_index"]), sites, batch, length),
            # This graph numbers twins by row, not by token.
            "edit_twins": edits["edit_twins"][::length] // length,
        }
        tokens = batch * length
        axes = (batch, length, self._shape.width)
        activations = StepActivations(self._vectors, sites, tokens, list(range(0, tokens, length)))
        projections = activations.place_projections(np.arange(sites if project else 0), np.arange(tokens))
        outputs = {
            "residuals": activations.residuals.reshaped(sites, *axes),
            "projections": projections.reshaped(projections.shape[0], *axes),
        }
        # Each buffer is both input and output, so the graph updates it in place.
        outputs |= {state.output: cache.buffers[state.input] for state in self._states}
        self._session.call().bind({**inputs, **cache.buffers}, outputs).run()
        self.cache.lengths |= {seq.slot: seq.end for seq in seqs}
        return activations

    def release(self, slot: int) -> None:
        self.cache.release(slot)

    def checkpoint(self, slot: int) -> None:
        self.cache.checkpoint(slot)

    def reuse(self, source: int, target: int, length: int) -> None:
        self.cache.reuse(source, target, length)
