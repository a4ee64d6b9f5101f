"""Extend a bundle with more lenses, stored or newly fitted, without tracing its model again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lensport.backend.providers.provider import onnx_runtime
from lensport.bundle import layout
from lensport.bundle.folder import Bundle, open_bundle
from lensport.errors import LensportError, writing_to
from lensport_exporter import atomic
from lensport_exporter.assembly import finish_bundle, require_replaceable
from lensport_exporter.atomic import Destination
from lensport_exporter.bundle.lenses import write_further
from lensport_exporter.fit.job import fit_lens, prepare_fit
from lensport_exporter.fit.processes import join_group, set_threads
from lensport_exporter.fit.workspace import FitWorkspace
from lensport_exporter.graphs.projection import write_projection
from lensport_exporter.lenses.adopt import Host
from lensport_exporter.lenses.named import LensArgument, parse_lens, require_distinct, require_valid
from lensport_exporter.model.loaded import load_pinned
from lensport_exporter.model.source import Source, license_in, pin
from lensport_schemas.recipe import Recipe
from lensport_schemas.reports import Validation


@dataclass(frozen=True, slots=True)
class FittedLens:
    """A lens to fit for an existing bundle. A recipe with an empty `model` stands for the bundle's own, on the Hub."""

    name: str
    recipe: Recipe


def add_lenses(
    source: str,
    lenses: Sequence[str],
    out: Path,
    *,
    fitted: FittedLens | None,
    allow_other_model: bool,
    threads: int | None,
) -> str:
    """Write a bundle with more lenses, and return its digest. The model is loaded only to fit one, and never traced."""
    onnx_runtime()
    set_threads(threads)
    arguments = [parse_lens(text) for text in lenses]
    out = out.resolve()
    require_replaceable(out)
    bundle = open_bundle(source)
    destination = Destination.of(out)
    if bundle.folder.resolve() in out.parents:
        raise LensportError(f"{out} lies inside the bundle; choose another --out")
    sites = [site.order for site in bundle.manifest.sites]
    names = [lens.name for lens in bundle.lenses]
    with writing_to(out), destination.exclusive(), destination.staged() as folder:
        workspace = FitWorkspace(destination)
        if fitted is not None:
            require_valid(fitted.name)
            require_distinct([*names, *(argument.name for argument in arguments), fitted.name])
            arguments.append(LensArgument(fitted.name, str(workspace.folder)))
            _fit_for_bundle(bundle, fitted.recipe, workspace)
        further = write_further(
            folder, arguments, Host.of_bundle(bundle), sites, names, allow_other_model=allow_other_model
        )
        for name in bundle.manifest.lensport.files:
            atomic.link_or_copy(bundle.folder / name, folder / name)
        bundle.held.require_in_place()
        if not bundle.has(layout.PROJECTION):
            write_projection(folder, bundle.width)
        build = msgspec.structs.replace(bundle.manifest.lensport, lenses=[lens.listed for lens in bundle.lenses])
        report = msgspec.json.decode((folder / layout.VALIDATION).read_bytes(), type=Validation)
        manifest = msgspec.structs.replace(bundle.manifest, lensport=build)
        digest = finish_bundle(folder, manifest, report, further, license_in(folder))
        require_replaceable(out)
    if fitted is not None:
        workspace.remove()
    return digest


def _fit_for_bundle(bundle: Bundle, recipe: Recipe, workspace: FitWorkspace) -> None:
    """Fit a lens of the bundle's own model, sites and BOS convention into the workspace."""
    recorded, target = bundle.manifest.lensport.recipe, recipe.fit.target_block
    sites = [site.order for site in bundle.manifest.sites if target is None or site.order <= target]
    job = prepare_fit(msgspec.structs.replace(recipe.fit, sites=sites), workspace.folder)
    source = _model_of(bundle, recipe)
    with join_group(recipe.fit.device) as group:
        device = job.model_device(group.device)
        loaded = load_pinned(source, add_bos=bool(recorded.add_bos), device=device, compute=job.settings.dtype)
        workspace.begin(loaded, job)
        fit_lens(loaded, job, workspace.folder, group)


def _model_of(bundle: Bundle, recipe: Recipe) -> Source:
    """Find the weights that the bundle was exported from: where the user says, or else on the Hub."""
    recorded = bundle.manifest.lensport.recipe
    if recipe.model:
        source = pin(recipe.model, None if Path(recipe.model).is_dir() else recorded.revision, recipe.base, None)
    elif "/" in recorded.model:
        source = pin(recorded.model, recorded.revision, recipe.base or recorded.base, recorded.base_revision)
    else:
        raise LensportError(f"this bundle was exported from a folder called {recorded.model}; give that with --model")
    if source.weights_fingerprint != bundle.manifest.model.weights_fingerprint:
        raise LensportError(f"{source.name} does not have the weights that this bundle was exported from")
    return source
