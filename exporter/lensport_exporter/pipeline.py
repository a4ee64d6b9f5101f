"""The stages of the commands that fit a lens, export a bundle and merge lenses, in order."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch

from lensport.backend.providers.provider import onnx_runtime
from lensport.errors import LensportError, writing_to
from lensport.terminal import note
from lensport_exporter import atomic
from lensport_exporter.assembly import BundleWriter, finish_bundle, require_replaceable
from lensport_exporter.atomic import Destination
from lensport_exporter.fit.job import FitJob, fit_lens, open_checkpoint, prepare_fit
from lensport_exporter.fit.processes import ProcessGroup, join_group, set_threads, world_size
from lensport_exporter.fit.workspace import MARK, FitWorkspace
from lensport_exporter.lenses import convergence
from lensport_exporter.lenses.adopt import Host, adopt_lens
from lensport_exporter.lenses.formats import read_stored
from lensport_exporter.lenses.merge import merged
from lensport_exporter.lenses.named import LensArgument, parse_lens, require_distinct
from lensport_exporter.lenses.published import locate_lens
from lensport_exporter.lenses.transports import JacobianLens, last_site_only, write_lens
from lensport_exporter.model.loaded import LoadedModel, load_pinned
from lensport_exporter.model.source import Source, pin
from lensport_schemas.recipe import MEAN_FIELD_METHODS, FitSettings, Recipe


def fit(recipe: Recipe, out: Path) -> bool:
    """Fit a lens into `out`, and return whether this process wrote it. Under `torchrun`, only one process does."""
    set_threads(recipe.fit.threads)
    with join_group(recipe.fit.device) as group, ExitStack() as held, writing_to(out):
        group.from_leader(lambda: held.enter_context(Destination.of(out).exclusive()))
        job = group.from_leader(lambda: prepare_fit(recipe.fit, out))
        (out / MARK).unlink(missing_ok=True)
        device = job.model_device(group.device)
        loaded = load_pinned(_pin(recipe), add_bos=bool(recipe.add_bos), device=device, compute=job.settings.dtype)
        _require_bos(recipe, loaded)
        return fit_lens(loaded, job, out, group) is not None


def export(recipe: Recipe, out: Path) -> str:
    """Export a bundle, and return its digest. Until the new one has passed validation, `out` is not touched."""
    if world_size() > 1:
        raise LensportError("under torchrun, run `lensport fit`; then export once, with --lens")
    onnx_runtime()
    require_distinct([parse_lens(text).name for text in (recipe.lens or "", *recipe.other_lenses)])
    set_threads(recipe.fit.threads)
    out = out.resolve()
    require_replaceable(out)
    destination = Destination.of(out)
    with writing_to(out), destination.exclusive():
        workspace = FitWorkspace(destination)
        with destination.staged() as folder:
            if recipe.lens is None:
                build, lens = _with_fitted_lens(recipe, folder, workspace)
            else:
                build, lens = _with_stored_lens(recipe, recipe.lens, folder)
            note("Validating the bundle against PyTorch")
            manifest, report = build.with_attribution(*build.with_lens(lens, announce=True))
            digest = finish_bundle(folder, manifest, report, build.further, build.loaded.source.license)
            require_replaceable(out)
        if recipe.lens is None:
            workspace.remove()
    return digest


def merge(sources: Sequence[Path], out: Path) -> None:
    """Write the mean of several lenses, weighted by their numbers of prompts, as a lens folder."""
    if len(sources) < 2:
        raise LensportError("give at least two lenses to merge")
    atomic.finish_interrupted_move(out)
    if out.exists() and (out.is_file() or atomic.file_names(out)):
        raise LensportError(f"{out} exists and is not empty; choose another --out")
    lens, destination = merged([read_stored(path) for path in sources]), Destination.of(out)
    with writing_to(out), destination.exclusive(), destination.staged() as folder:
        write_lens(folder, lens)
    note(convergence.advice(lens.report.split_half_convergence, lens.description.n_prompts or 0))


def _with_stored_lens(recipe: Recipe, lens_source: str, folder: Path) -> tuple[BundleWriter, JacobianLens]:
    """Read a lens that was fitted before, check it against the model, and start the bundle."""
    source = _pin(recipe)
    argument = parse_lens(lens_source)
    located = locate_lens(argument.source, source.name)
    stored = read_stored(located.path)
    add_bos = stored.description.add_bos if recipe.add_bos is None else recipe.add_bos
    loaded = load_pinned(source, add_bos=bool(add_bos), stored=recipe.dtype)
    _require_bos(recipe, loaded)
    lens = adopt_lens(
        located, stored, Host.of_model(loaded), recipe.fit.sites, allow_other_model=recipe.allow_other_model
    )
    used = FitSettings(sites=recipe.fit.sites, threads=torch.get_num_threads())
    if msgspec.structs.replace(recipe.fit, sites=used.sites, threads=used.threads) != used:
        note("Warning: with --lens nothing is fitted, so fit options other than --sites have no effect")
    build = BundleWriter(folder, loaded, recipe, lens.blocks)
    build.recipe = _recorded(recipe, loaded, str(LensArgument(argument.name, located.source)), used)
    return build, lens


def _with_fitted_lens(recipe: Recipe, folder: Path, workspace: FitWorkspace) -> tuple[BundleWriter, JacobianLens]:
    """Start the bundle and then fit its lens, so that a model that can't be exported is refused before the fit."""
    job = prepare_fit(recipe.fit, workspace.folder)
    with join_group(recipe.fit.device) as group:
        loaded = load_pinned(_pin(recipe), add_bos=bool(recipe.add_bos), stored=recipe.dtype)
        _require_bos(recipe, loaded)
        sites = open_checkpoint(loaded, job, workspace.folder).progress.identity.sites
        build = BundleWriter(folder, loaded, recipe, sorted({*sites, loaded.structure.depth - 1}))
        # The same checks follow the fit. Only a fit that takes longer than they do is worth guarding with them.
        if job.settings.method not in MEAN_FIELD_METHODS:
            note("Checking the graphs against PyTorch before the fit")
            build.with_lens(last_site_only(loaded.structure.depth, loaded.structure.width))
        workspace.begin(loaded, job)
        lens = _fit_on_device(loaded, job, workspace.folder, group, add_bos=bool(recipe.add_bos))
    fitting = lens.report.fitting
    assert fitting is not None
    used = msgspec.structs.replace(
        recipe.fit, device=fitting.device, batch_size=fitting.batch_size, threads=fitting.threads
    )
    build.recipe = _recorded(recipe, loaded, None, used)
    return build, lens


def _fit_on_device(
    loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup, *, add_bos: bool
) -> JacobianLens:
    """Fit on the job's device, with a second copy of the model unless that means the CPU and float32."""
    device = job.model_device(group.device)
    if device.type != "cpu" or job.settings.dtype != "float32":
        loaded = load_pinned(loaded.source, add_bos=add_bos, device=device, compute=job.settings.dtype)
    lens = fit_lens(loaded, job, folder, group)
    assert lens is not None
    return lens


def _pin(recipe: Recipe) -> Source:
    return pin(recipe.model, recipe.revision, recipe.base, recipe.base_revision)


def _require_bos(recipe: Recipe, loaded: LoadedModel) -> None:
    if recipe.add_bos and loaded.text.prompter.rules.added_bos_id is None:
        raise LensportError("--add-bos was given, but this model's tokenizer has no BOS token")


def _recorded(recipe: Recipe, loaded: LoadedModel, lens: str | None, fit: FitSettings) -> Recipe:
    """Return the recipe for the manifest. It is pinned, and names local files without the folders that they are in."""
    source = loaded.source
    return msgspec.structs.replace(
        recipe,
        model=source.name,
        revision=source.revision,
        base=source.base.name if source.base and recipe.base else None,
        base_revision=source.base and source.base.revision,
        add_bos=loaded.text.prompter.rules.added_bos_id is not None,
        lens=lens,
        other_lenses=[],
        fit=msgspec.structs.replace(
            fit, corpus=fit.corpus and Path(fit.corpus).name, tune_on=[Path(name).name for name in fit.tune_on]
        ),
    )
