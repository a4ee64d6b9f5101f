"""Add further lenses to a bundle. Each is a lens folder inside the bundle, and no graph depends on it."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from lensport.bundle import fingerprints, layout
from lensport.errors import LensportError
from lensport.terminal import note
from lensport_exporter.lenses.adopt import Host, adopt_lens
from lensport_exporter.lenses.formats import read_stored
from lensport_exporter.lenses.named import LensArgument, require_distinct
from lensport_exporter.lenses.published import locate_lens
from lensport_exporter.lenses.transports import JacobianLens, write_lens
from lensport_schemas.manifest import Manifest, NamedLens
from lensport_schemas.recipe import MEAN_FIELD_METHODS


def named_lens(folder: Path, artifact: str, name: str, lens: JacobianLens) -> NamedLens:
    """Build the manifest's entry for a lens whose matrices have been written to `artifact`."""
    description = lens.description
    return NamedLens(
        name=name,
        method=description.method,
        approximate=description.method in MEAN_FIELD_METHODS,
        origin=lens.origin,
        artifact=artifact,
        fingerprint=fingerprints.of_file(folder / artifact),
        blocks=lens.blocks,
        target_block=lens.blocks[-1] if description.target_block is None else description.target_block,
        n_prompts=description.n_prompts,
        add_bos=description.add_bos,
        tuned_on=description.tuned_on,
    )


def write_further(
    folder: Path,
    arguments: Sequence[LensArgument],
    host: Host,
    sites: list[int],
    taken: list[str],
    *,
    allow_other_model: bool,
) -> list[NamedLens]:
    """Find, check and write more lenses, after those whose names are `taken`. Returns their entries.

    Only the blocks that are among the bundle's `sites` are kept.
    """
    written: list[NamedLens] = []
    for number, argument in enumerate(arguments, len(taken)):
        located = locate_lens(argument.source, host.name)
        stored = read_stored(located.path)
        name = argument.name or stored.description.method
        require_distinct([*taken, *(lens.name for lens in written), name])
        kept = [block for block in sites if block in stored.transports]
        lens = adopt_lens(located, stored, host, kept, allow_other_model=allow_other_model)
        if len(lens.blocks) == 1:
            raise LensportError(f"{stored.path} has none of this bundle's sites, which are its first lens's blocks")
        if dropped := sorted(set(stored.transports) - set(sites)):
            note(f"Warning: {name} loses blocks {dropped}, since a bundle's sites are its first lens's blocks")
        own = folder / layout.lens_folder(number)
        own.mkdir(parents=True)
        write_lens(own, lens)
        written.append(named_lens(folder, f"{layout.lens_folder(number)}/{layout.TRANSPORTS}", name, lens))
    return written


def with_further(manifest: Manifest, lenses: Sequence[NamedLens]) -> Manifest:
    """Return the manifest with these lenses added, both to its list and to its recipe."""
    build = manifest.lensport
    sources = [str(LensArgument(lens.name, lens.origin.source)) for lens in lenses]
    recipe = replace(
        build.recipe,
        other_lenses=[*build.recipe.other_lenses, *sources],
        allow_other_model=build.recipe.allow_other_model or any(lens.origin.model_match == "other" for lens in lenses),
    )
    return replace(manifest, lensport=replace(build, recipe=recipe, lenses=[*build.lenses, *lenses]))
