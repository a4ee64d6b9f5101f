"""What the decoder does at its sites: apply edits, and give out residuals and their projections."""

import numpy as np

from lensport.bundle import layout
from lensport_exporter.builder import BOOL, FLOAT, INT64, GraphBuilder, Shape
from lensport_exporter.lenses.transports import JacobianLens


class Sites:
    def __init__(self, graph: GraphBuilder, lens: JacobianLens, width: int) -> None:
        self._graph, self._lens = graph, lens
        self._shape: Shape = ["batch", "tokens", width]
        self._residuals: list[str] = []
        graph.input("project", BOOL, [])
        graph.input("edit_vectors", FLOAT, ["edits", 7, width])
        graph.input("edit_index", INT64, ["rounds", len(lens.blocks), "batch", "tokens"])
        graph.input("edit_twins", INT64, ["batch"])
        self._rounds = graph.Squeeze(graph.Shape("edit_index", end=1))

    def visit(self, block: int, residual: str) -> str:
        """The block's output as the next block reads it."""
        if block not in self._lens.transports:
            return residual
        # A loop of no rounds never enters its body, so a request with no edits pays next to nothing.
        edited = self._graph.Loop(self._rounds, "", residual, body=self._edit_round(len(self._residuals)).proto)
        self._residuals.append(edited)
        return edited

    def finish(self) -> None:
        graph, shape = self._graph, self._shape
        projecting, skipping = graph.subgraph("project"), graph.subgraph("skip")
        projected = [self._project(projecting, site) for site in range(len(self._residuals) - 1)]
        projecting.output(None, _stack(projecting, [*projected, self._residuals[-1]]), FLOAT, [None, *shape])
        nothing = skipping.Slice(skipping.Unsqueeze(self._residuals[-1], [0]), [0], [0], [0])
        skipping.output(None, nothing, FLOAT, [None, *shape])
        projections = graph.If("project", then_branch=projecting.proto, else_branch=skipping.proto)
        graph.output("residuals", _stack(graph, self._residuals), FLOAT, [len(self._residuals), *shape])
        graph.output("projections", projections, FLOAT, ["projected_sites", *shape])

    def _project(self, graph: GraphBuilder, site: int) -> str:
        residual, centered = self._residuals[site], self._lens.centering is not None
        rows = graph.Flatten(residual, axis=2)
        if centered:
            rows = graph.Sub(rows, graph.external(layout.TRANSPORTS, layout.source_mean_key(site)))
        mean = [graph.external(layout.TRANSPORTS, layout.TARGET_MEAN_KEY)] if centered else []
        product = graph.Gemm(rows, graph.external(layout.TRANSPORTS, layout.transport_key(site)), *mean, transB=1)
        return graph.Reshape(product, graph.Shape(residual))

    def _edit_round(self, site: int) -> GraphBuilder:
        """`h + (A h + B twin)^T W + norm(h) u`, with `[A; B; W; u]` the edit chosen for each token."""
        body, shape = self._graph.subgraph("edit"), self._shape
        number, going, h = (
            body.input(None, INT64, []),
            body.input(None, BOOL, []),
            body.input(None, FLOAT, shape),
        )
        chosen = body.Gather("edit_vectors", body.Gather(body.Gather("edit_index", number), site))
        own, twin, write, push = body.node("Split", chosen, np.array([2, 2, 2, 1]), outputs=4, axis=2)
        column, twin_column = body.Unsqueeze(h, [3]), body.Unsqueeze(body.Gather(h, "edit_twins"), [3])
        amounts = body.Add(body.MatMul(own, column), body.MatMul(twin, twin_column))
        size = body.Sqrt(body.MatMul(body.Unsqueeze(h, [2]), column))
        change = body.Add(body.MatMul(body.Reshape(amounts, [0, 0, 1, 2]), write), body.Mul(size, push))
        body.output(None, going, BOOL, [])
        body.output(None, body.Add(h, body.Squeeze(change, [2])), FLOAT, shape)
        return body


def _stack(graph: GraphBuilder, values: list[str]) -> str:
    """`[len(values), batch, tokens, width]`"""
    shape = graph.Concat([len(values)], graph.Shape(values[-1]), axis=0)
    return graph.Reshape(graph.Concat(*values, axis=0), shape)
