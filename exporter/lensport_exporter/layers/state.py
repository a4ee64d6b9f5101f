"""What a layer that mixes tokens needs from the decoder around it: the layout of the tokens, and a place for state."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from lensport_exporter.builder import BOOL, INT32, INT64, KINDS, GraphBuilder, Value
from lensport_exporter.layers.quantization import Blocks
from lensport_schemas.manifest import State
from lensport_schemas.recipe import Precision

Batching = Literal["rows", "slots", "single"]


class Stream:
    """The tokens that flow through one decoder, and its state tensors.

    Products and attention are in `dtype`. `batching` says how the decoder takes its sequences:

    - `rows` is the portable decoder's, with the axes `[batch, tokens]`.
    - `slots` is the fused decoder's. The tokens of several cache slots come one after another, as `[tokens, 1]`.
    - `single` is WebGPU's, with the tokens of one sequence as `[tokens, 1]`.

    An input is declared when it is first used. The runtime's `backend/decoders/fused.py` has an example of their
    values.
    """

    def __init__(self, graph: GraphBuilder, batching: Batching, dtype: Precision) -> None:
        self.graph = graph
        self.batching = batching
        self.dtype = dtype
        self.axes: list[int | str] = ["batch", "tokens"] if batching == "rows" else ["tokens", 1]
        self.token_ids = graph.input("token_ids", INT64, self.axes)
        self.positions = graph.input("positions", INT64, self.axes)
        self.states: list[State] = []
        self.updated: dict[str, Value] = {}
        self.masks: dict[int | None, Value] = {}

    def state(self, name: str, shape: Sequence[int | str], dtype: Precision) -> Value:
        """Declare a state tensor, and return its value before the step."""
        self.states.append(State(name, f"{name}.next", list(shape), dtype))
        return self.graph.input(name, KINDS[dtype], shape)

    def update(self, name: str, value: Value) -> None:
        """Output a state tensor's value after the step."""
        state = next(state for state in self.states if state.input == name)
        self.updated[name] = value
        self.graph.output(state.output, value, KINDS[state.dtype], state.shape)

    def accuracy_level(self, blocks: Blocks) -> int:
        """Return a quantized product's level.

        At 4 a CPU may round its input too, which only the fused decoder allows.
        """
        return 4 if blocks.rounds_input and self.batching == "slots" else 0

    def finish(self) -> None:
        """Declare every input that the runtime sends, whether or not this model's layers read it."""
        if self.batching != "rows":
            _ = self.last_positions, self.longest
        if self.batching == "slots":
            _ = self.counts, self._padding, self._packing
            if any("length" not in state.shape for state in self.states):
                _ = self.busy_slots, self.real_tokens

    @cached_property
    def starts(self) -> Value:
        """Each row's first position `[batch]`, in the portable decoder."""
        return self.graph.Gather(self.positions, 0, axis=1)

    @cached_property
    def ends(self) -> Value:
        """Each row's length after the step `[batch]`, in the portable decoder."""
        return self.graph.Add(self.graph.Gather(self.positions, -1, axis=1), 1)

    @cached_property
    def counts(self) -> Value:
        """How many of a fused step's tokens each slot has."""
        return self.graph.input("counts", INT32, ["batch"])

    @cached_property
    def last_positions(self) -> Value:
        return self.graph.input("last_positions", INT32, ["batch"])

    @cached_property
    def longest(self) -> Value:
        """A bound on every slot's length."""
        return self.graph.input("longest", INT32, [])

    def padded(self, x: Value, width: int) -> Value:
        """Spread packed tokens out as `[slots, longest chunk, width]`."""
        if self.batching == "single":
            return self.graph.reshaped(x, [1, -1, width])
        return self.graph.Gather(self.graph.reshaped(x, [-1, width]), self._padding)

    def packed(self, x: Value, width: int) -> Value:
        """Undo `padded`, giving `[tokens, width]`."""
        rows = self.graph.reshaped(x, [-1, width])
        return rows if self.batching == "single" else self.graph.Gather(rows, self._packing)

    def by_slot(self, x: Value, shape: list[int]) -> Value:
        """Order tokens `[tokens, *shape]` by slot, with a filler for each idle slot, as the operators allow no gap."""
        rows = self.graph.reshaped(x, [-1, *shape])
        return rows if self.batching != "slots" else self.graph.Gather(rows, self._slot_order)

    def by_token(self, x: Value) -> Value:
        """Undo `by_slot`."""
        return x if self.batching != "slots" else self.graph.Gather(x, self._token_order)

    def unflattened(self, x: Value, shape: list[int]) -> Value:
        """Give `[tokens, *shape]` the stream's own two leading axes."""
        if self.batching != "rows":
            return self.graph.reshaped(x, [-1, 1, *shape])
        return self.graph.Reshape(x, self.graph.Concat(self.graph.Shape(self.positions), shape, axis=0))

    @cached_property
    def slot_offsets(self) -> Value:
        """Where each slot's tokens start in the order of `by_slot`, and where the last slot's end: `[slots + 1]`."""
        graph = self.graph
        if self.batching == "slots":
            return graph.input("slot_offsets", INT32, ["slot_edges"])
        length = graph.Gather(graph.Shape(self.positions), 1)
        return graph.Cast(graph.Range(0, graph.Add(graph.Size(self.positions), 1), length), to=INT32)

    @cached_property
    def busy_slots(self) -> Value:
        return self.graph.input("busy_slots", BOOL, ["batch", 1, 1])

    @cached_property
    def real_tokens(self) -> Value:
        """A mask in the order of `by_slot` that is false for each filler."""
        return self.graph.input("real_tokens", BOOL, ["filled", 1, 1])

    @cached_property
    def _slot_order(self) -> Value:
        return self.graph.input("slot_order", INT64, ["filled"])

    @cached_property
    def _token_order(self) -> Value:
        return self.graph.input("token_order", INT64, ["tokens"])

    @cached_property
    def _padding(self) -> Value:
        return self.graph.input("padding", INT64, ["batch", "chunk"])

    @cached_property
    def _packing(self) -> Value:
        return self.graph.input("packing", INT64, ["tokens"])
