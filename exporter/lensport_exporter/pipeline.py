"""The builds, stage by stage: a lens folder, a merged one, a bundle, and a bundle with more lenses."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from lensport.backend.providers.provider import onnx_runtime
from lensport.bundle import layout
from lensport.bundle.folder import Bundle, open_bundle, read_manifest
from lensport.bundle.held import HeldFiles
from lensport.errors import BadBundle, LensportError, writing_to
from lensport.terminal import note
from lensport_exporter import atomic
from lensport_exporter.atomic import Destination
from lensport_exporter.bundle.card import model_card
from lensport_exporter.bundle.lenses import with_further, write_further
from lensport_exporter.bundle.manifest import describe, seal
from lensport_exporter.fit.job import FitJob, fit_lens, open_checkpoint, prepare_fit
from lensport_exporter.fit.processes import ProcessGroup, join_group, world_size
from lensport_exporter.fit.workspace import MARK, FitWorkspace
from lensport_exporter.graphs.attribution import write_attribution
from lensport_exporter.graphs.decoder import portable_dtype, write_decoders
from lensport_exporter.graphs.half_readout import write_half_readout
from lensport_exporter.graphs.head import write_embeddings
from lensport_exporter.graphs.projection import write_projection
from lensport_exporter.graphs.readout import write_readouts
from lensport_exporter.graphs.resize import write_resize
from lensport_exporter.graphs.screen import write_screen
from lensport_exporter.graphs.trace import trace
from lensport_exporter.graphs.webgpu_readout import write_webgpu_readout
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.lenses import convergence
from lensport_exporter.lenses.adopt import Host, adopt_lens
from lensport_exporter.lenses.formats import read_stored
from lensport_exporter.lenses.merge import merged
from lensport_exporter.lenses.named import FIRST_NAME, LensArgument, parse_lens, require_distinct, require_valid
from lensport_exporter.lenses.published import locate_lens
from lensport_exporter.lenses.transports import JacobianLens, last_site_only, write_lens
from lensport_exporter.model.loaded import LoadedModel, load_pinned
from lensport_exporter.model.source import Source, license_in, pin
from lensport_exporter.validation.attribution import checked_attribution
from lensport_exporter.validation.lenses import further_lens_checks
from lensport_exporter.validation.validator import Validator
from lensport_schemas.manifest import Manifest, NamedLens
from lensport_schemas.recipe import MEAN_FIELD_METHODS, FitSettings, Recipe
from lensport_schemas.reports import Validation


def fit(recipe: Recipe, out: Path) -> bool:
    """Whether this process wrote the lens: under `torchrun`, only one does."""
    _set_threads(recipe.fit.threads)
    with join_group(recipe.fit.device) as group, ExitStack() as held, writing_to(out):
        group.from_leader(lambda: held.enter_context(Destination.of(out).exclusive()))
        job = group.from_leader(lambda: prepare_fit(recipe.fit, out))
        (out / MARK).unlink(missing_ok=True)
        device = job.model_device(group.device)
        loaded = load_pinned(_pin(recipe), add_bos=bool(recipe.add_bos), device=device, compute=job.settings.dtype)
        _require_bos(recipe, loaded)
        return fit_lens(loaded, job, out, group) is not None


def export(recipe: Recipe, out: Path) -> str:
    """Gives the bundle's digest. Until the new bundle has passed validation, `out` is not touched."""
    if world_size() > 1:
        raise LensportError("under torchrun, run `lensport fit`; then export once, with --lens")
    onnx_runtime()
    require_distinct([parse_lens(text).name for text in (recipe.lens or "", *recipe.other_lenses)])
    _set_threads(recipe.fit.threads)
    out = out.resolve()
    _require_replaceable(out)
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
            digest = _finish(folder, manifest, report, build.further, build.loaded.source.license)
            _require_replaceable(out)
        if recipe.lens is None:
            workspace.remove()
    return digest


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
    _set_threads(threads)
    arguments, out = [parse_lens(text) for text in lenses], out.resolve()
    _require_replaceable(out)
    bundle, destination = open_bundle(source), Destination.of(out)
    if bundle.folder.resolve() in out.parents:
        raise LensportError(f"{out} lies inside the bundle; choose another --out")
    sites, names = [site.order for site in bundle.manifest.sites], [lens.name for lens in bundle.lenses]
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
        digest = _finish(folder, manifest, report, further, license_in(folder))
        _require_replaceable(out)
    if fitted is not None:
        workspace.remove()
    return digest


def merge(sources: Sequence[Path], out: Path) -> None:
    if len(sources) < 2:
        raise LensportError("give at least two lenses to merge")
    atomic.finish_interrupted_move(out)
    if out.exists() and (out.is_file() or atomic.file_names(out)):
        raise LensportError(f"{out} exists and is not empty; choose another --out")
    lens, destination = merged([read_stored(path) for path in sources]), Destination.of(out)
    with writing_to(out), destination.exclusive(), destination.staged() as folder:
        write_lens(folder, lens)
    note(convergence.advice(lens.report.split_half_convergence, lens.description.n_prompts or 0))


def _finish(folder: Path, manifest: Manifest, report: Validation, further: list[NamedLens], license: Any) -> str:
    """Validate the further lenses, whose files are in the folder, and seal it."""
    if further:
        first, manifest = len(manifest.lensport.lenses), with_further(manifest, further)
        checks = further_lens_checks(Bundle(folder, manifest, "", HeldFiles(folder, [])), first)
        notes = [f"Lens {lens.name}: {text}" for lens in further for text in lens.origin.notes]
        report = msgspec.structs.replace(
            report, tests=[*report.tests, *checks], known_limitations=[*report.known_limitations, *notes]
        )
        atomic.write_json(folder / layout.VALIDATION, report)
    with atomic.replacing(folder / layout.MODEL_CARD) as file:
        file.write(model_card(manifest, report, license).encode())
    return seal(folder, manifest)


class _Build:
    """A bundle in the making. All that does not depend on the lens is written at once."""

    def __init__(self, folder: Path, loaded: LoadedModel, recipe: Recipe, sites: list[int]) -> None:
        self.recipe, self._folder, self.loaded = recipe, folder, loaded
        arguments, names = map(parse_lens, recipe.other_lenses), [parse_lens(recipe.lens or "").name or FIRST_NAME]
        self.further = write_further(
            folder, list(arguments), Host.of_model(loaded), sites, names, allow_other_model=recipe.allow_other_model
        )
        self._storage = Storage(recipe.dtype, recipe.quantize)
        note(f"Tracing {loaded.source.name} at {loaded.source.revision}")
        self._trace = trace(loaded.structure)
        self._validator = Validator(loaded, self._storage)
        self._head = write_embeddings(folder, loaded, recipe.dtype)
        write_readouts(folder, self._head)
        write_half_readout(folder, self._head)
        write_webgpu_readout(folder, self._head)
        write_projection(folder, loaded.structure.width)
        write_screen(folder, self._head, self._validator.reference.residuals[:, :64].flatten(0, 1))
        write_resize(folder, portable_dtype(recipe.dtype))
        (folder / layout.TOKENIZER).write_bytes(loaded.text.tokenizer_json.encode())
        for kind, template in loaded.text.templates.items():
            (folder / layout.CHAT_TEMPLATES[kind]).write_bytes(template.encode())

    def with_lens(self, lens: JacobianLens, *, announce: bool = False) -> tuple[Manifest, Validation]:
        """Write the rest, in place of any earlier lens's files, and validate the whole."""
        folder, loaded = self._folder, self.loaded
        write_lens(folder, lens)
        decoders = write_decoders(folder, self._trace, loaded.structure, lens, self._storage)
        manifest = describe(folder, loaded, self.recipe, lens, decoders, self._head.key)
        report = self._validator.validate(Bundle(folder, manifest, "", HeldFiles(folder, [])), lens)
        for limitation in report.known_limitations:
            if announce and limitation not in (*lens.origin.notes, *loaded.notes):
                note(f"Warning: {limitation}")
        return manifest, report

    def with_attribution(self, manifest: Manifest, report: Validation) -> tuple[Manifest, Validation]:
        """Add the attribution graph to a bundle that has passed validation."""
        graph = write_attribution(self._folder, self._trace, self.loaded.structure, self._storage)
        bundle = Bundle(self._folder, manifest, "", HeldFiles(self._folder, []))
        return checked_attribution(bundle, report, graph, self._validator.reference.token_ids)


def _with_stored_lens(recipe: Recipe, lens_source: str, folder: Path) -> tuple[_Build, JacobianLens]:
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
    build = _Build(folder, loaded, recipe, lens.blocks)
    build.recipe = _recorded(recipe, loaded, str(LensArgument(argument.name, located.source)), used)
    return build, lens


def _with_fitted_lens(recipe: Recipe, folder: Path, workspace: FitWorkspace) -> tuple[_Build, JacobianLens]:
    job = prepare_fit(recipe.fit, workspace.folder)
    with join_group(recipe.fit.device) as group:
        loaded = load_pinned(_pin(recipe), add_bos=bool(recipe.add_bos), stored=recipe.dtype)
        _require_bos(recipe, loaded)
        sites = open_checkpoint(loaded, job, workspace.folder).progress.identity.sites
        build = _Build(folder, loaded, recipe, sorted({*sites, loaded.structure.depth - 1}))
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


def _fit_on_device(
    loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup, *, add_bos: bool
) -> JacobianLens:
    """The export's own copy of the model stays on the CPU, and computes in float32."""
    device = job.model_device(group.device)
    if device.type != "cpu" or job.settings.dtype != "float32":
        loaded = load_pinned(loaded.source, add_bos=add_bos, device=device, compute=job.settings.dtype)
    lens = fit_lens(loaded, job, folder, group)
    assert lens is not None
    return lens


def _require_replaceable(out: Path) -> None:
    """Only an empty folder or a bundle may be replaced, and only if it holds nothing else."""
    atomic.finish_interrupted_move(out)
    if not out.exists() or (out.is_dir() and not atomic.file_names(out)):
        return
    try:
        listed = {*read_manifest(out)[0].lensport.files, layout.MANIFEST, layout.DIGEST}
    except BadBundle as error:
        raise LensportError(
            f"{out} exists and is not a bundle that this lensport can replace; choose another --out"
        ) from error
    if others := sorted(atomic.file_names(out) - listed):
        raise LensportError(
            f"{out} holds {others[0]}, which is not part of its bundle and would be lost; move it first"
        )


def _pin(recipe: Recipe) -> Source:
    return pin(recipe.model, recipe.revision, recipe.base, recipe.base_revision)


def _set_threads(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)


def _require_bos(recipe: Recipe, loaded: LoadedModel) -> None:
    if recipe.add_bos and loaded.text.prompter.rules.added_bos_id is None:
        raise LensportError("--add-bos was given, but this model's tokenizer has no BOS token")


def _recorded(recipe: Recipe, loaded: LoadedModel, lens: str | None, fit: FitSettings) -> Recipe:
    """Pinned, and with bare names for local files, so that a manifest tells nothing of the machine."""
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
