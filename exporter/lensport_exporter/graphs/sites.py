"""The nodes at a decoder's sites. They apply edits and output residuals, and in the portable decoder projections."""

import itertools

import numpy as np

from lensport.backend.buffers import ceil_div
from lensport.backend.decoders.decoder import CONSTANT, DROP, EDIT_ROWS, OWN, PUSH, TWIN, WRITE
from lensport.bundle import layout
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder, Shape, Value
from lensport_exporter.layers.state import Stream
from lensport_exporter.lenses.transports import JacobianLens

# With more inputs, CUDA's Concat uploads a table of their addresses on every run, which a CUDA graph can't hold.
_MOST_CONCATENATED = 32


class SiteNodes:
    """Builds the sites of one decoder. Call `visit` after each block, and `finish` after the last."""

    def __init__(self, stream: Stream, lens: JacobianLens, width: int, *, editing: bool) -> None:
        self._graph = graph = stream.graph
        self._lens = lens
        self._editing = editing
        self._shape: Shape = [*stream.axes, width]
        self._residuals: list[Value] = []
        self._project = graph.input("project", BOOL, []) if stream.batching == "rows" else None
        if not editing:
            return
        self._vectors = graph.input("edit_vectors", FLOAT, ["edits", "edit_rows", width])
        if stream.batching == "rows":
            # A caller may leave out the last rows, which then are zeros.
            doubled = graph.Concat(self._vectors, graph.Mul(self._vectors, 0.0), axis=1)
            self._vectors = graph.Slice(doubled, [0], [EDIT_ROWS], [1])
        self._index = graph.input("edit_index", INT64, ["rounds", len(lens.blocks), *stream.axes])
        self._rounds = graph.Squeeze(graph.Shape(self._index, end=1))
        # A single sequence's twin has run before it, and is no row of the same run.
        self._twin_is_given = stream.batching == "single"
        if self._twin_is_given:
            self._twins = graph.input("twin_residuals", FLOAT, [len(lens.blocks), *self._shape])
        else:
            self._twins = graph.input("edit_twins", INT64, stream.axes[:1])

    def visit(self, block: int, residual: Value) -> Value:
        """Take a block's output, and return it as the next block is to read it, which is after any edits."""
        if block not in self._lens.transports:
            return residual
        if self._editing:
            # A loop of no rounds never enters its body, so a request with no edits pays next to nothing.
            body = self._edit_round(len(self._residuals)).body
            residual, _ = self._graph.node("Loop", self._rounds, None, residual, self._index, outputs=2, body=body)
        self._residuals.append(residual)
        return residual

    def finish(self) -> None:
        """Declare the outputs."""
        graph = self._graph
        shape = self._shape
        graph.output("residuals", _stack(graph, self._residuals), FLOAT, [len(self._residuals), *shape])
        if self._project is None:
            return
        projecting, skipping = graph.subgraph("project"), graph.subgraph("skip")
        projected = [self._projection(projecting, site) for site in range(len(self._residuals) - 1)]
        projecting.output(None, _stack(projecting, [*projected, self._residuals[-1]]), FLOAT, [None, *shape])
        nothing = skipping.Slice(skipping.Unsqueeze(self._residuals[-1], [0]), [0], [0], [0])
        skipping.output(None, nothing, FLOAT, [None, *shape])
        projections = graph.If(self._project, then_branch=projecting.body, else_branch=skipping.body)
        graph.output("projections", projections, FLOAT, ["projected_sites", *shape])

    def _projection(self, graph: GraphBuilder, site: int) -> Value:
        residual = self._residuals[site]
        centered = self._lens.centering is not None
        rows = graph.Flatten(residual, axis=2)
        if centered:
            rows = graph.Sub(rows, graph.external(layout.source_mean_key(site)))
        mean = [graph.external(layout.TARGET_MEAN_KEY)] if centered else []
        product = graph.Gemm(rows, graph.external(layout.transport_key(site)), *mean, transB=1)
        return graph.Reshape(product, graph.Shape(residual))

    def _edit_round(self, site: int) -> GraphBuilder:
        """Build the loop body that applies one edit to each token.

        The edit is `h - d * h + (A h + B twin)^T W + norm(h) u + c`, where `[A; B; W; u; c; d]` are the rows of the
        token's entry in the table of edits.

        The round's number and the loop's condition are on the host, and a CUDA graph can't hold a copy from there. So
        no node reads them. Each round takes the first of the indices that are left, and hands on the rest.
        """
        body = self._graph.subgraph("edit")
        shape = self._shape
        body.input(None, INT64, [])
        going = body.input(None, BOOL, [])
        h = body.input(None, FLOAT, shape)
        index = body.input(None, INT64, [None] * 4)
        chosen = body.Gather(self._vectors, body.Gather(body.Gather(index, 0), site))
        # These are slices, since CUDA's Split into this many parts uploads a table of their addresses.
        edges = itertools.pairwise((OWN, TWIN, WRITE, PUSH, CONSTANT, DROP, EDIT_ROWS))
        own, twin, write, push, constant, drop = (body.Slice(chosen, [first], [end], [2]) for first, end in edges)
        twin_residual = body.Gather(self._twins, site) if self._twin_is_given else body.Gather(h, self._twins)
        column, twin_column = body.Unsqueeze(h, [3]), body.Unsqueeze(twin_residual, [3])
        amounts = body.Add(body.MatMul(own, column), body.MatMul(twin, twin_column))
        size = body.Sqrt(body.MatMul(body.Unsqueeze(h, [2]), column))
        change = body.Add(body.MatMul(body.Reshape(amounts, [0, 0, 1, 2]), write), body.Mul(size, push))
        kept = body.Sub(h, body.Mul(h, body.Squeeze(drop, [2])))
        body.body.outputs.append(going)
        body.output(None, body.Add(kept, body.Squeeze(body.Add(change, constant), [2])), FLOAT, shape)
        body.output(None, body.Slice(index, [1], [np.iinfo(np.int64).max], [0]), INT64, [None] * 4)
        return body


def _stack(graph: GraphBuilder, values: list[Value]) -> Value:
    """Stack values as `[len(values), batch, tokens, width]`."""
    shape = graph.Concat([len(values)], graph.Shape(values[-1]), axis=0)
    if len(values) <= _MOST_CONCATENATED:
        return graph.Reshape(graph.Concat(*values, axis=0), shape)
    # The groups must have one size too, so the last is filled up and cut again: 35 values go as two groups of 18.
    groups = ceil_div(len(values), _MOST_CONCATENATED)
    size = ceil_div(len(values), groups)
    filled = [graph.Unsqueeze(value, [0]) for value in values + values[: groups * size - len(values)]]
    joined = graph.Concat(*(graph.Concat(*filled[i * size :][:size], axis=0) for i in range(groups)), axis=0)
    return graph.Slice(joined, [0], [len(values)], [0])
