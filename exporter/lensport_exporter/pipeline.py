"""The two builds, stage by stage: a lens folder, and a bundle."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch

from lensport import layout
from lensport.bundle import Bundle, read_manifest
from lensport.engine.device import onnx_runtime
from lensport.errors import BadBundle, LensportError
from lensport.terminal import note
from lensport_exporter import atomic
from lensport_exporter.bundle.card import model_card
from lensport_exporter.bundle.manifest import describe, seal
from lensport_exporter.graphs.decoder import write_decoder
from lensport_exporter.graphs.head import write_embeddings
from lensport_exporter.graphs.readout import write_readout
from lensport_exporter.graphs.resize import write_resize
from lensport_exporter.graphs.screen import write_screen
from lensport_exporter.graphs.trace import trace
from lensport_exporter.lens.adopt import adopt_lens
from lensport_exporter.lens.fit import Order, fit_lens, open_checkpoint, order_fit
from lensport_exporter.lens.lens import Lens, last_site_only, write_lens
from lensport_exporter.lens.published import locate_lens
from lensport_exporter.lens.team import Team, join_team, team_size
from lensport_exporter.model.source import pin
from lensport_exporter.model.subject import Subject, load_subject
from lensport_exporter.recipes import recorded
from lensport_exporter.validation.validator import Validator
from lensport_schemas.manifest import Manifest
from lensport_schemas.recipe import FitSettings, Recipe


def fit(recipe: Recipe, out: Path) -> bool:
    """Whether this process wrote the lens: under `torchrun`, only one does."""
    _set_threads(recipe.fit)
    with join_team(recipe.fit.device) as team, ExitStack() as held:
        team.from_leader(lambda: held.enter_context(atomic.exclusive(out)))
        order = team.from_leader(lambda: order_fit(recipe.fit, out))
        source = pin(recipe.model, recipe.revision)
        subject = load_subject(source, add_bos=recipe.add_bos, device=team.device, dtype=recipe.fit.dtype)
        return fit_lens(subject, order, out, team) is not None


def export(recipe: Recipe, out: Path) -> str:
    """Gives the bundle's digest. Until the new bundle has passed validation, `out` is not touched."""
    if team_size() > 1:
        raise LensportError("under torchrun, run `lensport fit`; then export once, with --lens")
    onnx_runtime()
    _set_threads(recipe.fit)
    out = out.resolve()
    _require_replaceable(out)
    fit_folder = out.with_name(f"{out.name}.fit")
    with atomic.exclusive(out), atomic.staged(out) as folder:
        if recipe.lens is None:
            build, lens = _with_fitted_lens(recipe, folder, fit_folder)
        else:
            build, lens = _with_stored_lens(recipe, recipe.lens, folder)
        note("Validating the bundle against PyTorch")
        digest = seal(folder, build.with_lens(lens, announce=True))
        _require_replaceable(out)
    if recipe.lens is None:
        shutil.rmtree(fit_folder)
    return digest


class _Build:
    """A bundle in the making. All that does not depend on the lens is written at once."""

    def __init__(self, folder: Path, subject: Subject, recipe: Recipe) -> None:
        self.recipe, self._folder, self._subject = recipe, folder, subject
        note(f"Tracing {subject.source.name} at {subject.source.revision}")
        self._trace = trace(subject.anatomy)
        self._validator = Validator(subject, recipe.dtype)
        self._head = write_embeddings(folder, subject, recipe.dtype)
        write_readout(folder, self._head)
        write_screen(folder, self._head, self._validator.reference.residuals[:, :64].flatten(0, 1))
        write_resize(folder, recipe.dtype)
        (folder / layout.TOKENIZER).write_bytes(subject.text.tokenizer_json.encode())
        if subject.text.chat_template:
            (folder / layout.CHAT_TEMPLATE).write_bytes(subject.text.chat_template.encode())

    def with_lens(self, lens: Lens, *, announce: bool = False) -> Manifest:
        """Write the rest, in place of any earlier lens's files, and validate the whole."""
        folder, subject = self._folder, self._subject
        write_lens(folder, lens)
        states = write_decoder(folder, self._trace, subject.anatomy, lens, self.recipe.dtype)
        manifest = describe(folder, subject, self.recipe, lens, states, self._head.key)
        report = self._validator.validate(Bundle(folder, manifest, digest=""), lens)
        (folder / layout.MODEL_CARD).write_bytes(model_card(manifest, report, subject.source).encode())
        for limitation in report.known_limitations:
            if announce and limitation not in lens.origin.notes:
                note(f"Warning: {limitation}")
        return manifest


def _with_stored_lens(recipe: Recipe, lens_source: str, folder: Path) -> tuple[_Build, Lens]:
    source = pin(recipe.model, recipe.revision)
    located = locate_lens(lens_source, source.name)
    subject = load_subject(source, add_bos=recipe.add_bos)
    lens = adopt_lens(located, subject, recipe.fit.sites)
    used = FitSettings(sites=recipe.fit.sites, threads=torch.get_num_threads())
    if msgspec.structs.replace(recipe.fit, sites=used.sites, threads=used.threads) != used:
        note("Warning: with --lens nothing is fitted, so fit options other than --sites have no effect")
    return _Build(folder, subject, recorded(recipe, source.name, source.revision, located.source, used)), lens


def _with_fitted_lens(recipe: Recipe, folder: Path, fit_folder: Path) -> tuple[_Build, Lens]:
    order = order_fit(recipe.fit, fit_folder)
    with join_team(recipe.fit.device) as team:
        subject = load_subject(pin(recipe.model, recipe.revision), add_bos=recipe.add_bos)
        open_checkpoint(subject, order, fit_folder)
        build = _Build(folder, subject, recipe)
        note("Checking the graphs against PyTorch before the fit")
        build.with_lens(last_site_only(subject.anatomy.depth, subject.anatomy.width))
        lens = _fit_on_device(subject, order, fit_folder, team, add_bos=recipe.add_bos)
    fitting, source = lens.report.fitting, subject.source
    assert fitting is not None
    used = msgspec.structs.replace(
        recipe.fit, device=fitting.device, batch_size=fitting.batch_size, threads=fitting.threads
    )
    build.recipe = recorded(recipe, source.name, source.revision, None, used)
    return build, lens


def _fit_on_device(subject: Subject, order: Order, folder: Path, team: Team, *, add_bos: bool) -> Lens:
    """The export's own copy of the model stays on the CPU, in float32."""
    if team.device.type != "cpu" or order.settings.dtype != "float32":
        subject = load_subject(subject.source, add_bos=add_bos, device=team.device, dtype=order.settings.dtype)
    lens = fit_lens(subject, order, folder, team)
    assert lens is not None
    return lens


def _require_replaceable(out: Path) -> None:
    """Only an empty folder or a bundle may be replaced, and only if it holds nothing else."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    try:
        listed = {*read_manifest(out)[0].lensport.files, layout.MANIFEST, layout.DIGEST}
    except BadBundle as error:
        raise LensportError(
            f"{out} exists and is not a bundle that this lensport can replace; choose another --out"
        ) from error
    found = {path.relative_to(out).as_posix() for path in out.rglob("*") if not path.is_dir()}
    if others := sorted(found - listed):
        raise LensportError(
            f"{out} holds {others[0]}, which is not part of its bundle and would be lost; move it first"
        )


def _set_threads(settings: FitSettings) -> None:
    if settings.threads:
        torch.set_num_threads(settings.threads)
