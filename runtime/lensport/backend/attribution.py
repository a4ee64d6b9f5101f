"""Run `attribution.onnx`, which gives the terms of the residual at a prompt's last token.

It is run rarely, so it runs on the CPU whatever the provider, and takes nothing from a GPU's cache. Its weights are
inputs, bound to the bundle's mapped files. So the session holds no copy of them, and still loads after the bundle's
folder has been replaced.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensport.backend import heap
from lensport.backend.buffers import FLOAT, Buffer, Floats, Ints, equal_parts
from lensport.backend.decoders.decoder import shape_of
from lensport.backend.host import available_memory
from lensport.backend.memory import HostMemory, host_view
from lensport.backend.providers.provider import onnx_runtime
from lensport.backend.session import Inputs, Session
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError, StepFailed, first_line

# With chunks of a fixed size, attention's scores take memory in proportion to the length, and not to its square.
_CHUNK = 256


@dataclass(frozen=True, slots=True)
class ResidualTerms:
    """What the graph gives at the last token. The dictionaries go by the index in the manifest's `attribution.terms`.

    A term has a row of `vectors` for each of its heads, or else one, scaled as it is in its own block's output. Only
    heads of attention have `attention` and `sources`. A head's sources add up to its vector times the direction.
    """

    residuals: Floats  # [blocks, width]
    vectors: dict[int, Floats]  # [heads or 1, width]
    attention: dict[int, Floats]  # [heads, length]
    sources: dict[int, Floats]  # [heads, length]


def output_name(kind: str, number: int) -> str:
    """The graph's name for a block's `residual`, or for a term's `vectors`, `attention` or `sources`."""
    return f"{kind}.{number}"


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
        updated = {state.output for state in self._states}
        self._outputs = [each.name for each in session.get_outputs() if each.name not in updated]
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
        needed = FLOAT.itemsize * sum(math.prod(shape_of(state, 1, len(token_ids))) for state in self._states)
        if needed > available_memory():
            size = f"{len(token_ids)} tokens takes {needed / 2**30:.1f} GiB for the cache"
            raise StepFailed(f"explaining {size}, which is more than the free memory")
        try:
            return self._run(np.array([token_ids], np.int64), direction, cancellation)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise StepFailed(f"the model failed: {first_line(error)}") from error
        finally:
            heap.return_freed_memory()

    def _run(self, token_ids: Ints, direction: Floats, cancellation: Cancellation) -> ResidualTerms:
        positions = np.arange(token_ids.size, dtype=np.int64)[None]
        cache: dict[str, Buffer] = {}
        for chunk in equal_parts(token_ids.size, _CHUNK):
            # The graph takes the end of attention's cache for the last token.
            for state in self._states:
                cache[state.input] = self._grown(cache.get(state.input), shape_of(state, 1, chunk.stop))
            inputs: Inputs = {"token_ids": token_ids[:, chunk], "positions": positions[:, chunk]}
            found = self._step({**inputs, "direction": direction}, cache, cancellation)
        return found

    def _step(self, inputs: Inputs, cache: dict[str, Buffer], cancellation: Cancellation) -> ResidualTerms:
        # Each buffer is both input and output, so the graph updates it in place.
        updated = {state.output: cache[state.input] for state in self._states}
        call = self._session.call().bind({**inputs, **self._weights, **cache})
        found: dict[str, dict[int, Floats]] = defaultdict(dict)
        for name, array in zip(
            self._outputs, call.fetch(self._outputs, updated, cancellation.run_options), strict=True
        ):
            kind, number = name.split(".")
            found[kind][int(number)] = array
        residuals = np.concatenate([found["residual"][block] for block in sorted(found["residual"])])
        return ResidualTerms(residuals, found["vectors"], found["attention"], found["sources"])

    def _grown(self, buffer: Buffer | None, shape: tuple[int, ...]) -> Buffer:
        """A buffer of that shape, which starts with this one's values and goes on with zeros."""
        grown = self._memory.zeros(shape, FLOAT)
        if buffer is not None:
            host_view(grown)[tuple(map(slice, buffer.shape))] = host_view(buffer)
        return grown


def _load(graph: bytes, threads: int) -> Any:
    ort = onnx_runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # The file's order of nodes makes each 16-bit weight wait to be widened, and any rewrite would change that order.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A pool would keep the largest request's memory for good, and a tensor that waits to be reused is not freed.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    # Spinning threads would hold the cores that the engine needs for other clients.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise LensportError(f"ONNX Runtime can't load {layout.ATTRIBUTION}: {first_line(error)}") from error
