"""The attribution graph in the real runtime: its terms must add up to its residuals, and its sources to its heads.

A bundle is whole without that graph. So a graph that fails is left out, and the export goes on.
"""

import math

import msgspec
import numpy as np
import torch

from lensport.backend.attribution import AttributionDecoder, Cancellation
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError
from lensport.service.splits import split_by_layers
from lensport.terminal import note
from lensport_exporter import atomic
from lensport_exporter.validation.check import check
from lensport_schemas.attribution import AttributionGraph
from lensport_schemas.manifest import Manifest
from lensport_schemas.reports import Check, Validation

# Both sides are float32 sums of the same numbers, whatever the bundle stores.
_TOLERANCE = 1e-3


def checked_attribution(
    bundle: Bundle, report: Validation, graph: AttributionGraph | None, token_ids: list[int]
) -> tuple[Manifest, Validation]:
    """Check the graph, and give the manifest and the report that say whether the bundle has it.

    Args:
        bundle: The bundle that is being exported. Its `validation.json` is written again.
        report: The report of the bundle's other checks.
        graph: The description of the graph in the bundle's folder, or None if none was written.
        token_ids: The text to check it on.
    """
    manifest = bundle.manifest
    if graph is not None and (passed := _passed_check(bundle, graph, token_ids)):
        build = msgspec.structs.replace(manifest.lensport, attribution=graph)
        manifest = msgspec.structs.replace(manifest, lensport=build)
        report = msgspec.structs.replace(report, tests=[*report.tests, passed])
    else:
        (bundle.folder / layout.ATTRIBUTION).unlink(missing_ok=True)
        limitation = "Attribution splits only by blocks, since lensport can't tell how this model's residual adds up."
        note(f"Warning: {limitation}")
        report = msgspec.structs.replace(report, known_limitations=[*report.known_limitations, limitation])
    atomic.write_json(bundle.folder / layout.VALIDATION, report)
    return manifest, report


def _passed_check(bundle: Bundle, graph: AttributionGraph, token_ids: list[int]) -> Check | None:
    try:
        return check("attribution_sums", _TOLERANCE, _errors(bundle, graph, token_ids))
    except LensportError:
        return None


def _errors(bundle: Bundle, graph: AttributionGraph, token_ids: list[int]) -> dict[str, float]:
    direction = np.random.default_rng(0).standard_normal(bundle.width, np.float32)
    found = AttributionDecoder(bundle, torch.get_num_threads()).run(token_ids, direction, Cancellation())
    terms = list(split_by_layers(graph, found, len(graph.carries) - 1))
    total, residual_errors = np.zeros(bundle.width), []
    for block, residual in enumerate(found.residuals):
        total += sum(term.vectors.sum(0) for term in terms if (term.block or 0) == block)
        carried = math.prod(graph.carries[block + 1 :]) * residual.astype(np.float64)
        residual_errors.append(_relative(total - carried, carried))
    # A vector's product with a direction of standard normal numbers is about as large as the vector's length.
    source_errors = [
        _relative(term.sources.sum(1) - term.vectors @ direction, term.vectors)
        for term in terms
        if term.sources is not None
    ]
    return {"residual_error": float(np.max(residual_errors)), "source_error": float(np.max(source_errors, initial=0))}


def _relative(error: np.ndarray, whole: np.ndarray) -> float:
    return float(np.linalg.norm(error) / (np.linalg.norm(whole) + 1e-300))
