"""Run an ONNX graph over buffers that stay on their device, and capture the runs that repeat."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer
from lensport.bundle.tensors import BFLOAT16

Inputs = Mapping[str, Buffer | NDArray[Any]]
Outputs = Mapping[str, Buffer]
# Calling this runs again what was captured, over the same buffers.
CapturedRun = Callable[[], None]
# These are the numbers of ONNX's `TensorProto.DataType`.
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


class Call:
    """A graph together with its bound inputs and outputs."""

    def __init__(self, session: Any, place: tuple[str, int]) -> None:
        self._session = session
        self._place = place
        self._binding = session.io_binding()
        self._kept: dict[str, object] = {}

    def bind(self, inputs: Inputs, outputs: Mapping[str, Buffer] = {}) -> Self:
        """Bind tensors by name, and keep them alive. An input that is an array is on the host."""
        for name, value in inputs.items():
            if isinstance(value, Buffer):
                self._binding.bind_input(name, *self._place, ELEMENT_TYPES[value.dtype], value.shape, value.address)
            else:
                self._binding.bind_cpu_input(name, value)
        for name, buffer in outputs.items():
            self._binding.bind_output(name, *self._place, ELEMENT_TYPES[buffer.dtype], buffer.shape, buffer.address)
        self._kept |= {**inputs, **outputs}
        return self

    def run(self, options: Any = None) -> None:
        """Run the graph, with ONNX Runtime's `RunOptions` if they are given."""
        self._session.run_with_iobinding(self._binding, options)

    def fetch(
        self, names: Sequence[str], buffers: Mapping[str, Buffer] = {}, options: Any = None
    ) -> list[NDArray[Any]]:
        """Run the graph, and return the outputs in `names` as arrays. Other outputs are written to `buffers`."""
        for name in names:
            self._binding.bind_output(name)
        self.bind({}, buffers).run(options)
        return [value.numpy() for value in self._binding.get_outputs()[: len(names)]]


class Session:
    """An ONNX Runtime session whose buffers are on one device. `place` is that device's type and number.

    `record` turns a bound call into a run that can be repeated. On CUDA it captures a CUDA graph, and elsewhere it only
    keeps the binding. `kept` is whatever must live as long as the session, such as the weights that it shares.
    """

    def __init__(
        self,
        session: Any,
        place: tuple[str, int] = ("cpu", 0),
        *,
        record: Callable[[Call], CapturedRun] = lambda call: call.run,
        kept: object = None,
    ) -> None:
        self._session = session
        self._place = place
        self._record = record
        self._kept = kept
        self._captured: dict[Hashable, CapturedRun] = {}

    def call(self) -> Call:
        """Start a call with nothing bound yet."""
        return Call(self._session, self._place)

    def capture(self, inputs: Inputs, outputs: Outputs) -> CapturedRun:
        """Capture a run with exactly these shapes and addresses. Inputs on the host become its constants.

        Capturing may run the graph several times, over whatever the buffers hold now.
        """
        key = _key_of(inputs, outputs)
        if key not in self._captured:
            self._captured[key] = self._record(self.call().bind(inputs, outputs))
        return self._captured[key]

    def run(self, inputs: Inputs, outputs: Outputs) -> None:
        """Run the graph, by launching the captured run for these buffers if there is one. This never captures."""
        if captured := self._captured.get(_key_of(inputs, outputs)):
            captured()
        else:
            self.call().bind(inputs, outputs).run()


def _key_of(inputs: Inputs, outputs: Outputs) -> Hashable:
    values = (*inputs.values(), *outputs.values())
    return tuple(value if isinstance(value, Buffer) else value.tobytes() for value in values)
