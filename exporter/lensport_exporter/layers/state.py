"""What a layer that mixes tokens sees of the decoder around it: how tokens are laid out, and where state is kept."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from lensport_exporter.builder import BOOL, INT32, INT64, KINDS, GraphBuilder, Value
from lensport_exporter.layers.quantization import Blocks
from lensport_schemas.manifest import State
from lensport_schemas.recipe import Precision

Batching = Literal["rows", "slots", "single"]


class Stream:
    """Products and attention are in `dtype`, and `batching` is how the decoder takes its sequences.

    The portable decoder takes `rows`, as `[batch, tokens]`. The others run on `[tokens, 1]`. With `slots` those are the
    tokens of several cache slots, one after another, and with `single`, which is for WebGPU, those of one sequence.
    """

    def __init__(self, graph: GraphBuilder, batching: Batching, dtype: Precision) -> None:
        self.graph, self.batching, self.dtype = graph, batching, dtype
        self.axes: list[int | str] = ["batch", "tokens"] if batching == "rows" else ["tokens", 1]
        self.token_ids = graph.input("token_ids", INT64, self.axes)
        self.positions = graph.input("positions", INT64, self.axes)
        self.states: list[State] = []
        self.updated: dict[str, Value] = {}
        self.masks: dict[int | None, Value] = {}

    def state(self, name: str, shape: Sequence[int | str], dtype: Precision) -> Value:
        self.states.append(State(name, f"{name}.next", list(shape), dtype))
        return self.graph.input(name, KINDS[dtype], shape)

    def update(self, name: str, value: Value) -> None:
        state = next(state for state in self.states if state.input == name)
        self.updated[name] = value
        self.graph.output(state.output, value, KINDS[state.dtype], state.shape)

    def accuracy_level(self, blocks: Blocks) -> int:
        """Level 4 lets a CPU round a quantized product's input too. The other decoders are exact instead."""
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
        """`[batch]`: each row's first position, in the portable decoder."""
        return self.graph.Gather(self.positions, 0, axis=1)

    @cached_property
    def ends(self) -> Value:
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
        """Packed tokens as `[slots, longest chunk, width]`."""
        if self.batching == "single":
            return self.graph.reshaped(x, [1, -1, width])
        return self.graph.Gather(self.graph.reshaped(x, [-1, width]), self._padding)

    def packed(self, x: Value, width: int) -> Value:
        """The way back, to `[tokens, width]`."""
        rows = self.graph.reshaped(x, [-1, width])
        return rows if self.batching == "single" else self.graph.Gather(rows, self._packing)

    def by_slot(self, x: Value, shape: list[int]) -> Value:
        """Tokens `[tokens, *shape]` in order of slot, with a filler for an idle slot: the operators allow no gap."""
        rows = self.graph.reshaped(x, [-1, *shape])
        return rows if self.batching != "slots" else self.graph.Gather(rows, self._slot_order)

    def by_token(self, x: Value) -> Value:
        """The way back."""
        return x if self.batching != "slots" else self.graph.Gather(x, self._token_order)

    def unflattened(self, x: Value, shape: list[int]) -> Value:
        """From `[tokens, *shape]` to the stream's own two leading axes."""
        if self.batching != "rows":
            return self.graph.reshaped(x, [-1, 1, *shape])
        return self.graph.Reshape(x, self.graph.Concat(self.graph.Shape(self.positions), shape, axis=0))

    @cached_property
    def slot_offsets(self) -> Value:
        """`[slots + 1]`: where each slot's tokens start in `by_slot`'s order, and where the last one's end."""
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
        """False for each of `by_slot`'s fillers."""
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
