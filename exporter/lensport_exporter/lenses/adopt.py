"""Check a stored lens against a model, and make it that model's."""

from typing import Literal

import msgspec
import torch
from torch import Tensor

from lensport.bundle import fingerprints
from lensport.errors import LensportError
from lensport.terminal import note
from lensport_exporter.lenses.formats import StoredLens, read_stored
from lensport_exporter.lenses.published import Located, same_model
from lensport_exporter.lenses.transports import Centering, JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_schemas.manifest import LensOrigin


def adopt_lens(located: Located, loaded: LoadedModel, sites: list[int] | None) -> JacobianLens:
    """`sites` keeps only some of its blocks. The last block is always there, as the identity."""
    stored, last, width = read_stored(located.path), loaded.structure.depth - 1, loaded.structure.width
    _check_tensors(stored, width)
    _check_depth(stored, last)
    match = _model_match(stored, located, loaded)
    if match == "unchecked" and sites is None and _ends_early(stored, last):
        end = max(stored.transports)
        raise LensportError(
            f"{stored.path} has blocks 0 to {end}, like the lens of a model of depth {end + 2}, and this model's "
            f"depth is {last + 1}; if it is a partial lens of this model, confirm that with --sites 0-{end}"
        )
    if absent := sorted(set(sites or []) - {*stored.transports, last}):
        raise LensportError(f"--sites names block {absent[0]}, which {stored.path} does not have")
    blocks = sorted(set(stored.transports if sites is None else sites) - {last})
    transports = {block: stored.transports[block].numpy() for block in blocks} | {last: torch.eye(width).numpy()}
    centering = None
    if stored.target_mean is not None:
        means = {block: stored.source_means[block].numpy() for block in blocks} | {last: stored.target_mean.numpy()}
        centering = Centering(means, means[last])
    notes = list(stored.notes)
    if match != "fingerprint":
        named = f"names {stored.model_name}" if stored.model_name else "names no model"
        notes.append(
            f"The lens {'is listed for this model' if match == 'name' else named} and has no fingerprint, "
            "so nothing proves that it was fitted on these weights."
        )
    for text in notes:
        note(f"Warning: {text}")
    report = stored.report
    if report.fitting is not None:
        report = msgspec.structs.replace(
            report, fitting=msgspec.structs.replace(report.fitting, sites=list(transports))
        )
    origin = LensOrigin(
        source=located.source, fingerprint=fingerprints.of_file(stored.path), model_match=match, notes=notes
    )
    return JacobianLens(transports, centering, stored.n_prompts, report, stored.prompts, origin)


def _check_tensors(stored: StoredLens, width: int) -> None:
    if not stored.transports:
        raise LensportError(f"{stored.path} holds no J")
    named: list[tuple[str, Tensor, tuple[int, ...]]] = []
    named += [(f"J of block {block}", matrix, (width, width)) for block, matrix in stored.transports.items()]
    named += [(f"the mean of block {block}", mean, (width,)) for block, mean in stored.source_means.items()]
    named += [] if stored.target_mean is None else [("the target mean", stored.target_mean, (width,))]
    for name, tensor, shape in named:
        if tensor.shape != shape:
            raise LensportError(
                f"{stored.path}: {name} has shape {list(tensor.shape)}, but this model's width is {width}"
            )
        if not tensor.isfinite().all():
            raise LensportError(f"{stored.path}: {name} has a non-finite entry (float16 overflows past 65,504)")


def _check_depth(stored: StoredLens, last: int) -> None:
    blocks, depth = sorted(stored.transports), f"this model's depth is {last + 1}"
    if blocks[0] < 0 or blocks[-1] > last:
        raise LensportError(f"{stored.path} has blocks {blocks[0]} to {blocks[-1]}, but {depth}")
    final = stored.transports[blocks[-1]]
    ends_in_identity = torch.allclose(final, torch.eye(len(final)), atol=1e-2)
    if blocks[-1] == last and not ends_in_identity:
        raise LensportError(
            f"{stored.path}: J of block {last} is not the identity, so it is a deeper model's, and {depth}"
        )
    if stored.path.suffix == ".safetensors" and blocks[-1] < last and (ends_in_identity or stored.numbered_by_site):
        if stored.numbered_by_site and blocks == list(range(last)) and not ends_in_identity:
            return
        raise LensportError(f"{stored.path} ends at block {blocks[-1]}, but {depth}")


def _ends_early(stored: StoredLens, last: int) -> bool:
    return sorted(stored.transports) == list(range(len(stored.transports))) and len(stored.transports) < last


def _model_match(
    stored: StoredLens, located: Located, loaded: LoadedModel
) -> Literal["fingerprint", "name", "unchecked"]:
    source = loaded.source
    pairs = [
        (f, source.files[n]) for n, f in stored.model_files.items() if n.endswith(".safetensors") and n in source.files
    ]
    pairs += [(stored.weights_fingerprint, source.weights_fingerprint)] if stored.weights_fingerprint else []
    if any(theirs != ours for theirs, ours in pairs):
        raise LensportError(
            f"{stored.path} was fitted on another model: {stored.model_name}'s weights are not {source.name}'s"
        )
    if pairs:
        return "fingerprint"
    return "name" if located.listed_for_model or same_model(stored.model_name or "", source.name) else "unchecked"
