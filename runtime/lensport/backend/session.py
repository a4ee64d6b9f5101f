"""One ONNX graph, run over buffers that stay where they are, and on CUDA replayed as a CUDA graph."""

import itertools
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer
from lensport.bundle.tensors import BFLOAT16
from lensport.errors import first_line

Inputs = Mapping[str, Buffer | NDArray[Any]]
# ONNX's numbers for them.
ELEMENT_TYPES = {
    np.dtype(np.float32): 1,
    np.dtype(np.uint8): 2,
    np.dtype(np.int8): 3,
    np.dtype(np.int32): 6,
    np.dtype(np.int64): 7,
    np.dtype(np.bool_): 9,
    np.dtype(np.float16): 10,
    np.dtype(np.float64): 11,
    BFLOAT16: 16,
}
# ONNX Runtime never frees a captured graph, so shapes past this many run as ordinary calls.
_MOST_CAPTURES = 128

log = logging.getLogger("lensport")


class Call:
    """A graph with its inputs and outputs bound. An array is an input on the host."""

    def __init__(self, session: Any, place: tuple[str, int], options: Any) -> None:
        self._session, self._place, self._options = session, place, options
        self._binding = session.io_binding()
        self._kept: dict[str, object] = {}

    def bind(self, inputs: Inputs, outputs: Mapping[str, Buffer] = {}) -> Self:
        for name, value in inputs.items():
            if isinstance(value, Buffer):
                self._binding.bind_input(name, *self._place, ELEMENT_TYPES[value.dtype], value.shape, value.address)
            else:
                self._binding.bind_cpu_input(name, value)
        for name, buffer in outputs.items():
            self._binding.bind_output(name, *self._place, ELEMENT_TYPES[buffer.dtype], buffer.shape, buffer.address)
        self._kept |= {**inputs, **outputs}
        return self

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)

    def fetch(self, names: Sequence[str], buffers: Mapping[str, Buffer] = {}) -> list[NDArray[Any]]:
        """Run, and give the outputs `names` on the host. Other outputs go to `buffers`."""
        for name in names:
            self._binding.bind_output(name)
        self.bind({}, buffers).run()
        return [value.numpy() for value in self._binding.get_outputs()[: len(names)]]


class Session:
    """With `captures`, the session was made for CUDA graphs. Use it from one thread, to which they belong."""

    def __init__(self, ort: Any, session: Any, place: tuple[str, int], *, captures: bool, kept: object) -> None:
        self._ort, self._session, self._place, self._captures, self._kept = ort, session, place, captures, kept
        self._ordinary = ort.RunOptions()
        if captures:
            self._ordinary.add_run_config_entry("gpu_graph_id", "-1")
        self._graph_ids = itertools.count(1)
        self._replays: dict[Hashable, Call] = {}

    def call(self) -> Call:
        return Call(self._session, self._place, self._ordinary)

    def capture(self, inputs: Inputs, outputs: Mapping[str, Buffer]) -> Call:
        """A call that replays a CUDA graph, and returns without waiting for it.

        Capturing runs the graph several times over what the buffers now hold. Host inputs become constants.
        """
        options = self._ordinary
        if self._captures:
            options = self._ort.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        call = Call(self._session, self._place, options).bind(inputs, outputs)
        call.run()
        return call

    def run(self, inputs: Inputs, outputs: Mapping[str, Buffer], *, replay: bool) -> None:
        """For a graph with no state. With `replay`, each new set of shapes and addresses is captured."""
        if replay:
            values = (*inputs.values(), *outputs.values())
            key = tuple(value if isinstance(value, Buffer) else value.tobytes() for value in values)
            if key in self._replays:
                self._replays[key].run()
                return
            if len(self._replays) < _MOST_CAPTURES:
                try:
                    self._replays[key] = self.capture(inputs, outputs)
                    return
                except Exception as error:  # ONNX Runtime's exceptions share no base class.
                    log.warning("a CUDA graph was not captured, so its shape runs slower: %s", first_line(error))
                    self._replays[key] = self.call().bind(inputs, outputs)
        self.call().bind(inputs, outputs).run()
