"""Run `attribution.onnx`, which gives the terms of the residual at a prompt's last token.

It is run rarely, so it runs on the CPU whatever the provider, and takes nothing from a GPU's cache. Its weights are
inputs, bound to the bundle's mapped files. So the session holds no copy of them, and still loads after the bundle's
folder has been replaced.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensport.backend import heap
from lensport.backend.buffers import FLOAT, Floats, Ints, equal_parts
from lensport.backend.decoders.decoder import shape_of
from lensport.backend.host import available_memory
from lensport.backend.memory import HostMemory
from lensport.backend.providers.provider import onnx_runtime
from lensport.backend.session import Inputs, Session
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError, StepFailed, first_line

# Attention scores a chunk against the whole prompt, so with chunks of a fixed size its memory grows with the length.
_CHUNK = 256


@dataclass(frozen=True, slots=True)
class ResidualTerms:
    """What the graph gives at the last token. Rows follow the manifest's `attribution.terms`.

    A term has a row of `vectors` for each of its heads, or else one, scaled as it is in its own block's output. Each
    head of attention also has a row of `attention` and of `sources`. That one adds up to its vector's product with the
    direction.
    """

    residuals: Floats  # [blocks, width]
    vectors: Floats  # [rows, width]
    attention: Floats  # [heads of attention, length]
    sources: Floats  # [heads of attention, length]


class Cancellation:
    """Lets another thread stop a run at its next node."""

    def __init__(self) -> None:
        self.run_options = onnx_runtime().RunOptions()

    def cancel(self) -> None:
        self.run_options.terminate = True


class AttributionDecoder:
    """The session of `attribution.onnx`. It keeps nothing from one prompt to the next."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self._memory, self._states = HostMemory(), bundle.manifest.lensport.states
        session = _load(bundle.read(layout.ATTRIBUTION), threads)
        self._session = Session(session)
        names = {each.name for each in session.get_inputs()}
        files = [bundle.embeddings, *bundle.decoder_weights]
        self._weights = {name: self._memory.upload(file[name]) for file in files for name in names & set(file.extents)}

    def run(self, token_ids: Sequence[int], direction: Floats, cancellation: Cancellation) -> ResidualTerms:
        """Run the prompt from its start, and split its last token's residual.

        Args:
            token_ids: The prompt, up to the token that is read.
            direction: The `[width]` vector along which the heads of attention are split by source.
            cancellation: If it is cancelled, the run ends with an error.
        """
        shapes = [shape_of(state, 1, len(token_ids)) for state in self._states]
        needed = FLOAT.itemsize * sum(map(math.prod, shapes))
        if needed > available_memory():
            size = f"{len(token_ids)} tokens takes {needed / 2**30:.1f} GiB for the cache"
            raise StepFailed(f"explaining {size}, which is more than the free memory")
        try:
            return self._run(np.array([token_ids], np.int64), direction, shapes, cancellation)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise StepFailed(f"the model failed: {first_line(error)}") from error
        finally:
            heap.return_freed_memory()

    def _run(
        self, token_ids: Ints, direction: Floats, shapes: list[tuple[int, ...]], cancellation: Cancellation
    ) -> ResidualTerms:
        buffers = {
            state.input: self._memory.zeros(shape, FLOAT) for state, shape in zip(self._states, shapes, strict=True)
        }
        # Each buffer is both input and output, so the graph updates it in place.
        updated = {state.output: buffers[state.input] for state in self._states}
        positions = np.arange(token_ids.size, dtype=np.int64)[None]
        for chunk in equal_parts(token_ids.size, _CHUNK):
            inputs: Inputs = {
                "token_ids": token_ids[:, chunk],
                "positions": positions[:, chunk],
                "direction": direction,
            }
            call = self._session.call().bind({**inputs, **self._weights, **buffers})
            outputs = call.fetch(list(ResidualTerms.__dataclass_fields__), updated, cancellation.run_options)
        return ResidualTerms(*outputs)


def _load(graph: bytes, threads: int) -> Any:
    ort = onnx_runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # The file's order of nodes makes each 16-bit weight wait to be widened, and any rewrite would change that order.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A pool would keep the largest request's memory for good.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # Spinning threads would hold the cores that the engine needs for other clients.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise LensportError(f"ONNX Runtime can't load {layout.ATTRIBUTION}: {first_line(error)}") from error
