"""CUDA's fast path: the fused decoder and the readout in the bundle's 16 bits, with their steps captured.

It needs only a `Memory` and sessions, so an export can validate this very path on a CPU.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lensport.backend.activations import StepActivations
from lensport.backend.backend import Backend, BackendOptions, StepSizes
from lensport.backend.buffers import power_of_two
from lensport.backend.decoders.decoder import DecoderShape, Edit, SequenceInput
from lensport.backend.decoders.fused import FusedDecoder
from lensport.backend.decoders.slot_cache import CacheSize, SlotCache
from lensport.backend.memory import Memory
from lensport.backend.projection import GraphProjector, ProjectionRequest
from lensport.backend.providers.cpu import CpuProvider
from lensport.backend.providers.provider import Provider
from lensport.backend.readouts.check import require_agreement
from lensport.backend.readouts.half import HalfReadout, HalfSessions
from lensport.backend.readouts.readout import JointQuery, Query
from lensport.backend.sampling import SamplingParams
from lensport.backend.session import Session
from lensport.bundle import layout

# Steps are captured with these numbers of edits at one site. A step with more is an ordinary run.
_CAPTURED_ROUNDS = (0, 1, 2, 4)
# A rehearsal asks for as much as a server's default limits allow.
_LARGEST_K = _MOST_PINS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class StepBudget:
    """The limits on a step, together with the most logits that one product of its readout may give."""

    sizes: StepSizes
    logits: int

    @classmethod
    def of_scale(cls, scale: int) -> "StepBudget":
        """Return the budget for steps that are `scale` times the smallest.

        At scale 1, a product over a large vocabulary has about 100 rows. With fewer, reading the weights would take
        longer than the arithmetic.
        """
        sizes = StepSizes(tokens=256 * scale, chunk=min(512, 128 * scale), first_chunk=32, readout_rows=16384)
        return cls(sizes=sizes, logits=2**24 * scale)


class HalfGraphs:
    """The sessions and the lenses on the device, from which a backend of any size can be made.

    One session runs every step of the decoder. CUDA's kernel for quantized experts reorders their weights, so a second
    session would hold a second copy of them, as well as a second pool of working memory.
    """

    def __init__(self, provider: Provider, memory: Memory, session_of: Callable[[str], Session]) -> None:
        self.bundle = provider.bundle
        self.memory = memory
        self.dtype = provider.build.dtype
        self.states = provider.fused_states(self.dtype)
        self.decoder = session_of(layout.fused_decoder(self.dtype))
        self.readout = HalfSessions(*map(session_of, layout.HALF_READOUT))
        self.projector = GraphProjector(memory, session_of(layout.PROJECTION), self.bundle.lenses)


class HalfPath:
    """The graphs together with a cache and step buffers of one size. Several may be tried before one fits."""

    def __init__(self, graphs: HalfGraphs, size: CacheSize, budget: StepBudget) -> None:
        self.size = size
        self.budget = budget
        self._graphs = graphs
        self._shape = DecoderShape.of(graphs.bundle)
        self._max_tokens = budget.sizes.tokens + size.slots
        memory = graphs.memory
        cache = SlotCache(graphs.memory, graphs.states, size)
        self._decoder = FusedDecoder(memory, graphs.decoder, cache, self._shape, self._max_tokens)
        self.readout = HalfReadout(
            memory, graphs.readout, graphs.bundle, max_logits=budget.logits, max_draws=size.slots
        )

    def rehearse(self) -> None:
        """Run the largest step through every session, so that their pools grow to all that they will need.

        Then run a step at each smaller power of two of tokens, for which the experts' kernel tunes itself anew.
        """
        largest = self._rehearse_decoder(self._max_tokens)
        every_site = np.array(self._graphs.bundle.lenses[0].sites[:-1], np.int64)
        self._graphs.projector.project(largest, [ProjectionRequest(0, every_site, np.arange(largest.tokens))])
        rows = np.zeros(self.readout.max_rows, np.int64)
        draws = [Query(rows[:1], 1, sampling=SamplingParams(temperature=1.0, seed=0, index=0))] * self.size.slots
        self.readout.read(largest.vectors, draws)
        for pins, top_k in itertools.product((_MOST_PINS, 8, 4, 0), (_LARGEST_K, 8)):
            query = Query(rows, top_k, pinned_ids=(0,) * pins)
            part = rows[: self.readout.rows_at_once(JointQuery.of([query]))]
            self.readout.read(largest.vectors, [replace(query, rows=part)])
        tokens = power_of_two(largest.tokens)
        while tokens := tokens // 2:
            self._rehearse_decoder(tokens)

    def backend(self) -> Backend:
        """Capture every size of generation step, check the captured readout against float32, and return the backend."""
        graphs = self._graphs
        size = self.size
        bundle = self._graphs.bundle
        # Before format 3, a round of edits copies its number from the host, which a CUDA graph can't hold.
        steps = self._decoder.capture(_CAPTURED_ROUNDS if bundle.manifest.lensport.format_version >= 3 else [0])
        for step in steps:
            graphs.projector.capture(step)
        vectors = steps[0].vectors
        # Each sequence reads at most every column but one, and its next token.
        self.readout.capture(vectors, max_rows=size.slots * 2 * self._shape.sites)
        # On the CPU, since a float32 copy of the unembedding would take gigabytes of the card.
        exact = CpuProvider(bundle, BackendOptions(screening=False, low_memory=True)).dense_readout()
        require_agreement(self.readout, graphs.memory, vectors, exact, bundle)
        cache = f"{size.slots} cache slots of {size.context} tokens ({size.nbytes(graphs.states) / 1e9:.1f} GB)"
        return Backend(
            memory=graphs.memory,
            decoder=self._decoder,
            projector=graphs.projector,
            readout=self.readout,
            cache_size=size,
            step_sizes=self.budget.sizes,
            max_cached_tokens=size.slots * size.context,
            path=f"fused decoder in {graphs.dtype}, {cache}, steps of {self.budget.sizes.tokens} tokens, CUDA graphs",
            fused=True,
            captured=True,
        )

    def _rehearse_decoder(self, tokens: int) -> StepActivations:
        """Run the most demanding step of up to `tokens` tokens: edited, at the context's end, and using every slot."""
        size = self.size
        shape = self._shape
        counts = [1] * min(size.slots, tokens)
        for slot in range(len(counts)):
            counts[slot] = min(size.chunk, size.context, tokens - sum(counts) + 1)
        zeros = np.zeros((shape.edit_rows, shape.width), np.float32)
        nothing = Edit(site=0, vectors=zeros, positions=None, needs_twin=False)
        edits = tuple(replace(nothing, site=site) for site in range(shape.sites)) * 2
        seqs = [
            SequenceInput(
                slot=slot,
                start=size.context - count,
                token_ids=[0] * count,
                max_length=size.context,
                edits=edits if slot == 0 else (),
            )
            for slot, count in enumerate(counts)
        ]
        activations = self._decoder.run(seqs, project=True)
        for seq in seqs:
            self._decoder.release(seq.slot)
        return activations
