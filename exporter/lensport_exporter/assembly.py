"""Assemble a bundle in a folder: write its graphs and its lens, validate them, and seal the manifest."""

from pathlib import Path
from typing import Any

import msgspec

from lensport.bundle import layout
from lensport.bundle.folder import Bundle, read_manifest
from lensport.bundle.held import HeldFiles
from lensport.errors import BadBundle, LensportError
from lensport.terminal import note
from lensport_exporter import atomic
from lensport_exporter.bundle.card import model_card
from lensport_exporter.bundle.lenses import with_further, write_further
from lensport_exporter.bundle.manifest import describe, seal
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
from lensport_exporter.lenses.adopt import Host
from lensport_exporter.lenses.named import FIRST_NAME, parse_lens
from lensport_exporter.lenses.transports import JacobianLens, write_lens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.attribution import checked_attribution
from lensport_exporter.validation.lenses import further_lens_checks
from lensport_exporter.validation.validator import Validator
from lensport_schemas.manifest import Manifest, NamedLens
from lensport_schemas.recipe import Recipe
from lensport_schemas.reports import Validation

# The screen is tuned on the residuals of this many of the probe's tokens.
_SCREEN_SAMPLE_TOKENS = 64


class BundleWriter:
    """Writes a bundle into a folder. Everything that does not depend on the lens is written when this is made."""

    def __init__(self, folder: Path, loaded: LoadedModel, recipe: Recipe, sites: list[int]) -> None:
        self.recipe = recipe
        self.loaded = loaded
        self._folder = folder
        arguments = [parse_lens(text) for text in recipe.other_lenses]
        names = [parse_lens(recipe.lens or "").name or FIRST_NAME]
        self.further = write_further(
            folder, arguments, Host.of_model(loaded), sites, names, allow_other_model=recipe.allow_other_model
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
        write_screen(folder, self._head, self._validator.reference.residuals[:, :_SCREEN_SAMPLE_TOKENS].flatten(0, 1))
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


def finish_bundle(folder: Path, manifest: Manifest, report: Validation, further: list[NamedLens], license: Any) -> str:
    """Validate the further lenses, write the model card, seal the manifest, and return the bundle's digest."""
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


def require_replaceable(out: Path) -> None:
    """Refuse to replace anything but an empty folder, or a bundle that holds no other files."""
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
