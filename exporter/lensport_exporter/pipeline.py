"""The two builds, stage by stage: a lens folder, and a bundle."""

from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch

from lensport.backend.device import onnx_runtime
from lensport.bundle import layout
from lensport.bundle.folder import Bundle, read_manifest
from lensport.bundle.held import HeldFiles
from lensport.errors import BadBundle, LensportError, writing_to
from lensport.terminal import note
from lensport_exporter import atomic
from lensport_exporter.atomic import Destination
from lensport_exporter.bundle.card import model_card
from lensport_exporter.bundle.manifest import describe, seal
from lensport_exporter.fit.job import FitJob, fit_lens, open_checkpoint, prepare_fit
from lensport_exporter.fit.processes import ProcessGroup, join_group, world_size
from lensport_exporter.fit.workspace import MARK, FitWorkspace
from lensport_exporter.graphs.decoder import portable_dtype, write_decoders
from lensport_exporter.graphs.half_readout import write_half_readout
from lensport_exporter.graphs.head import write_embeddings
from lensport_exporter.graphs.projection import write_projection
from lensport_exporter.graphs.readout import write_readouts
from lensport_exporter.graphs.resize import write_resize
from lensport_exporter.graphs.screen import write_screen
from lensport_exporter.graphs.trace import trace
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.lenses.adopt import adopt_lens
from lensport_exporter.lenses.published import locate_lens
from lensport_exporter.lenses.transports import JacobianLens, last_site_only, write_lens
from lensport_exporter.model.loaded import LoadedModel, load_pinned
from lensport_exporter.model.source import Source, pin
from lensport_exporter.validation.validator import Validator
from lensport_schemas.manifest import Manifest
from lensport_schemas.recipe import FitSettings, Recipe


def fit(recipe: Recipe, out: Path) -> bool:
    """Whether this process wrote the lens: under `torchrun`, only one does."""
    _set_threads(recipe.fit)
    with join_group(recipe.fit.device) as group, ExitStack() as held, writing_to(out):
        group.from_leader(lambda: held.enter_context(Destination.of(out).exclusive()))
        job = group.from_leader(lambda: prepare_fit(recipe.fit, out))
        (out / MARK).unlink(missing_ok=True)
        loaded = load_pinned(_pin(recipe), add_bos=recipe.add_bos, device=group.device, compute=recipe.fit.dtype)
        return fit_lens(loaded, job, out, group) is not None


def export(recipe: Recipe, out: Path) -> str:
    """Gives the bundle's digest. Until the new bundle has passed validation, `out` is not touched."""
    if world_size() > 1:
        raise LensportError("under torchrun, run `lensport fit`; then export once, with --lens")
    onnx_runtime()
    _set_threads(recipe.fit)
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
            digest = seal(folder, build.with_lens(lens, announce=True))
            _require_replaceable(out)
        if recipe.lens is None:
            workspace.remove()
    return digest


class _Build:
    """A bundle in the making. All that does not depend on the lens is written at once."""

    def __init__(self, folder: Path, loaded: LoadedModel, recipe: Recipe) -> None:
        self.recipe, self._folder, self._loaded = recipe, folder, loaded
        self._storage = Storage(recipe.dtype, recipe.quantize)
        note(f"Tracing {loaded.source.name} at {loaded.source.revision}")
        self._trace = trace(loaded.structure)
        self._validator = Validator(loaded, self._storage)
        self._head = write_embeddings(folder, loaded, recipe.dtype)
        write_readouts(folder, self._head)
        write_half_readout(folder, self._head)
        write_projection(folder, loaded.structure.width)
        write_screen(folder, self._head, self._validator.reference.residuals[:, :64].flatten(0, 1))
        write_resize(folder, portable_dtype(recipe.dtype))
        (folder / layout.TOKENIZER).write_bytes(loaded.text.tokenizer_json.encode())
        for kind, template in loaded.text.templates.items():
            (folder / layout.CHAT_TEMPLATES[kind]).write_bytes(template.encode())

    def with_lens(self, lens: JacobianLens, *, announce: bool = False) -> Manifest:
        """Write the rest, in place of any earlier lens's files, and validate the whole."""
        folder, loaded = self._folder, self._loaded
        write_lens(folder, lens)
        decoders = write_decoders(folder, self._trace, loaded.structure, lens, self._storage)
        manifest = describe(folder, loaded, self.recipe, lens, decoders, self._head.key)
        report = self._validator.validate(Bundle(folder, manifest, "", HeldFiles(folder, [])), lens)
        (folder / layout.MODEL_CARD).write_bytes(model_card(manifest, report, loaded.source).encode())
        for limitation in report.known_limitations:
            if announce and limitation not in (*lens.origin.notes, *loaded.notes):
                note(f"Warning: {limitation}")
        return manifest


def _with_stored_lens(recipe: Recipe, lens_source: str, folder: Path) -> tuple[_Build, JacobianLens]:
    source = _pin(recipe)
    located = locate_lens(lens_source, source.name)
    loaded = load_pinned(source, add_bos=recipe.add_bos, stored=recipe.dtype)
    lens = adopt_lens(located, loaded, recipe.fit.sites)
    used = FitSettings(sites=recipe.fit.sites, threads=torch.get_num_threads())
    if msgspec.structs.replace(recipe.fit, sites=used.sites, threads=used.threads) != used:
        note("Warning: with --lens nothing is fitted, so fit options other than --sites have no effect")
    return _Build(folder, loaded, _recorded(recipe, source, located.source, used)), lens


def _with_fitted_lens(recipe: Recipe, folder: Path, workspace: FitWorkspace) -> tuple[_Build, JacobianLens]:
    job = prepare_fit(recipe.fit, workspace.folder)
    with join_group(recipe.fit.device) as group:
        loaded = load_pinned(_pin(recipe), add_bos=recipe.add_bos, stored=recipe.dtype)
        open_checkpoint(loaded, job, workspace.folder)
        build = _Build(folder, loaded, recipe)
        note("Checking the graphs against PyTorch before the fit")
        build.with_lens(last_site_only(loaded.structure.depth, loaded.structure.width))
        workspace.begin(loaded, job)
        lens = _fit_on_device(loaded, job, workspace.folder, group, add_bos=recipe.add_bos)
    fitting, source = lens.report.fitting, loaded.source
    assert fitting is not None
    used = msgspec.structs.replace(
        recipe.fit, device=fitting.device, batch_size=fitting.batch_size, threads=fitting.threads
    )
    build.recipe = _recorded(recipe, source, None, used)
    return build, lens


def _fit_on_device(
    loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup, *, add_bos: bool
) -> JacobianLens:
    """The export's own copy of the model stays on the CPU, and computes in float32."""
    if group.device.type != "cpu" or job.settings.dtype != "float32":
        loaded = load_pinned(loaded.source, add_bos=add_bos, device=group.device, compute=job.settings.dtype)
    lens = fit_lens(loaded, job, folder, group)
    assert lens is not None
    return lens


def _require_replaceable(out: Path) -> None:
    """Only an empty folder or a bundle may be replaced, and only if it holds nothing else."""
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
    return pin(recipe.model, recipe.revision, recipe.base_revision)


def _set_threads(settings: FitSettings) -> None:
    if settings.threads:
        torch.set_num_threads(settings.threads)


def _recorded(recipe: Recipe, source: Source, lens: str | None, fit: FitSettings) -> Recipe:
    """Pinned, and with bare names for local files, so that a manifest tells nothing of the machine."""
    fit = msgspec.structs.replace(fit, corpus=fit.corpus and Path(fit.corpus).name)
    pins = {"revision": source.revision, "base_revision": source.base and source.base.revision}
    return msgspec.structs.replace(recipe, model=source.name, lens=lens, fit=fit, **pins)
