"""Check a stored lens against a model, and turn it into a lens for that model."""

from dataclasses import dataclass
from typing import Literal, Self

import msgspec
import torch
from torch import Tensor

from lensport.bundle import fingerprints
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError
from lensport.terminal import note
from lensport.text.prompts import Prompter
from lensport_exporter.lenses.published import Located, same_model
from lensport_exporter.lenses.stored import StoredLens
from lensport_exporter.lenses.transports import METHOD_NAMES, Centering, JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_schemas.manifest import LensOrigin

Match = Literal["fingerprint", "name", "unchecked", "other"]
# This allows for an identity that was computed or stored in 16 bits.
_IDENTITY_TOLERANCE = 1e-2


@dataclass(frozen=True, slots=True)
class Host:
    """The model that a lens is to be used with. A bundle can say all this without loading the PyTorch model."""

    name: str
    depth: int
    width: int
    weights_fingerprint: str
    files: dict[str, str]
    prompter: Prompter

    @classmethod
    def of_model(cls, loaded: LoadedModel) -> Self:
        source = loaded.source
        structure = loaded.structure
        return cls(
            name=source.name,
            depth=structure.depth,
            width=structure.width,
            weights_fingerprint=source.weights_fingerprint,
            files=source.all_files,
            prompter=loaded.text.prompter,
        )

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Self:
        model = bundle.manifest.model
        return cls(
            name=model.repo_id,
            depth=bundle.manifest.sites[-1].order + 1,
            width=bundle.width,
            weights_fingerprint=model.weights_fingerprint,
            files=model.hf_files,
            prompter=bundle.prompter,
        )


def adopt_lens(
    located: Located, stored: StoredLens, host: Host, sites: list[int] | None = None, *, allow_other_model: bool = False
) -> JacobianLens:
    """Check a stored lens's shapes, depth and model against `host`, and print a warning for anything unproved.

    `sites` keeps only some of its blocks. The result always includes the last block, whose J is the identity.
    """
    last = host.depth - 1
    _check_tensors(stored, host.width)
    _check_depth(stored, last)
    target = _target_block(stored, last)
    match, notes = _model_match(stored, located, host, allow_other_model)
    if match == "unchecked" and sites is None and _may_be_shallower(stored, last):
        end = max(stored.transports)
        raise LensportError(
            f"{stored.path} has blocks 0 to {end}, like the lens of a model of depth {end + 2}, and this model's "
            f"depth is {last + 1}; if it is a partial lens of this model, confirm that with --sites 0-{end}"
        )
    if absent := sorted(set(sites or []) - {*stored.transports, last}):
        raise LensportError(f"--sites names block {absent[0]}, which {stored.path} does not have")
    blocks = sorted(set(stored.transports if sites is None else sites) - {last})
    transports = {block: stored.transports[block].numpy() for block in blocks} | {last: torch.eye(host.width).numpy()}
    centering = None
    if stored.target_mean is not None:
        means = {block: stored.source_means[block].numpy() for block in blocks} | {last: stored.target_mean.numpy()}
        centering = Centering(means, means[last])
    notes = [*stored.notes, *notes, *_bos_notes(stored, host.prompter)]
    if target < last and stored.description.target_block is None:
        notes.append(f"J of block {target} is the identity, so the lens is taken to carry residuals to that block.")
    for text in notes:
        note(f"Warning: {text}")
    report = msgspec.structs.replace(
        stored.report,
        method=METHOD_NAMES[stored.description.method],
        fitting=stored.report.fitting and msgspec.structs.replace(stored.report.fitting, sites=list(transports)),
    )
    origin = LensOrigin(
        source=located.source,
        fingerprint=fingerprints.of_file(stored.path),
        model_match=match,
        notes=notes,
        stated=stored.stated,
    )
    description = msgspec.structs.replace(stored.description, target_block=target)
    return JacobianLens(transports, centering, description, report, stored.prompts, origin)


def is_identity(matrix: Tensor) -> bool:
    return torch.allclose(matrix, torch.eye(len(matrix)), atol=_IDENTITY_TOLERANCE)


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
    """Refuse a lens whose blocks show that it was fitted on a model of another depth."""
    blocks = sorted(stored.transports)
    depth = f"this model's depth is {last + 1}"
    if stored.depth not in (None, last + 1):
        raise LensportError(f"{stored.path} is for a model of depth {stored.depth}, but {depth}")
    if blocks[0] < 0 or blocks[-1] > last:
        raise LensportError(f"{stored.path} has blocks {blocks[0]} to {blocks[-1]}, but {depth}")
    ends_in_identity = is_identity(stored.transports[blocks[-1]])
    if blocks[-1] == last and not ends_in_identity:
        raise LensportError(
            f"{stored.path}: J of block {last} is not the identity, so it is a deeper model's, and {depth}"
        )
    if stored.ends_at_last_block and blocks[-1] < last and (ends_in_identity or stored.numbered_by_site):
        if stored.numbered_by_site and blocks == list(range(last)) and not ends_in_identity:
            return
        raise LensportError(f"{stored.path} ends at block {blocks[-1]}, but {depth}")


def _target_block(stored: StoredLens, last: int) -> int:
    """Return the block to whose output the lens carries residuals.

    If the file names a target, its matrices must agree. If it names none, an identity before the last block reveals it.
    """
    said = stored.description.target_block
    highest = max(set(stored.transports) - {last}, default=last)
    if said is None:
        shown = stored.description.method != "tuned" and highest < last and is_identity(stored.transports[highest])
        return highest if shown else last
    target = said if said >= 0 else last + 1 + said
    if not 0 <= target <= last:
        raise LensportError(f"{stored.path} targets block {said}, but this model's depth is {last + 1}")
    if target < highest < last:
        raise LensportError(f"{stored.path} targets block {target}, yet has a J for the later block {highest}")
    if target in stored.transports and not is_identity(stored.transports[target]):
        raise LensportError(f"{stored.path} targets block {target}, yet that block's J is not the identity")
    return target


def _may_be_shallower(stored: StoredLens, last: int) -> bool:
    """Say whether the blocks run from 0 and stop early, as those of a whole lens for a shallower model would."""
    count = len(stored.transports)
    said = stored.description.target_block
    return sorted(stored.transports) == list(range(count)) and count < last and (said is None or said < 0)


def _model_match(stored: StoredLens, located: Located, host: Host, allow_other: bool) -> tuple[Match, list[str]]:
    """Decide how surely the lens was fitted on this model. Returns that, with the warnings to give.

    Fingerprints decide if there are any. Otherwise names are compared, but only a Hub id can contradict the name in a
    file, since a local folder may have any name.
    """
    name = stored.description.model_name
    theirs = stored.description.weights_fingerprint
    shared = [file for file in stored.model_files if file.endswith(".safetensors") and file in host.files]
    agreements = [stored.model_files[file] == host.files[file] for file in shared]
    agreements += [theirs == host.weights_fingerprint] if theirs else []
    if agreements and all(agreements):
        return "fingerprint", []
    named = located.listed_for_model or same_model(name or "", host.name)
    if agreements or (name and not named and (allow_other or "/" in host.name)):
        cause = f"was fitted on another model: {name}'s weights are not {host.name}'s"
        if not allow_other:
            raise LensportError(f"{stored.path} {cause}; for a fine-tune of it, pass --allow-other-model")
        return "other", [f"The lens {cause}."]
    if named:
        says = "is listed for this model"
    elif name:
        says = f"names {name}, not {host.name},"
    else:
        says = "names no model"
    unproved = f"The lens {says} and has no fingerprint, so nothing proves that it was fitted on these weights."
    return "name" if named else "unchecked", [unproved]


def _bos_notes(stored: StoredLens, prompter: Prompter) -> list[str]:
    """Warn if the lens was fitted with a BOS and the bundle adds none, or the reverse."""
    bos = prompter.rules.template_tokens.get("bos_token")
    fitted = stored.description.add_bos
    vocabulary = prompter.vocabulary
    if bos is None or vocabulary.encode("", special_tokens=True)[:1] == [vocabulary.id_of(bos.encode())]:
        return []
    if fitted is None or fitted == (prompter.rules.added_bos_id is not None):
        return []
    how = "after a BOS, and this bundle adds none" if fitted else "with no BOS, and this bundle adds one"
    flag = "" if fitted else "no-"
    return [f"{stored.path.name} was fitted {how}, so its readouts may be off; `export --{flag}add-bos` matches it."]
