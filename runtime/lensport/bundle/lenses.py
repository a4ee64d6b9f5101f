"""One of a bundle's lenses: a matrix J for each of its sites."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport.bundle.tensors import TensorFile
from lensport_schemas.manifest import Manifest, NamedLens


@dataclass(frozen=True, slots=True)
class BundleLens:
    """One lens of an open bundle, with its entry in the manifest and its file of matrices.

    `sites` are indices into the bundle's sites, and always end with the last. The first lens has all of them, and a
    further lens may lack some.
    """

    listed: NamedLens
    sites: list[int]
    tensors: TensorFile

    @property
    def name(self) -> str:
        return self.listed.name

    def matrix(self, site: int) -> NDArray[np.float32]:
        """Return J `[out, in]` for one of the bundle's sites."""
        return self.tensors[layout.transport_key(self.sites.index(site))]


def listed_lenses(manifest: Manifest) -> list[NamedLens]:
    """Return the manifest's list of lenses. Format 1 has one lens and no list, so its entry is made here."""
    build = manifest.lensport
    blocks = [site.order for site in manifest.sites]
    return build.lenses or [
        NamedLens(
            name="jacobian",
            method="jacobian",
            origin=build.lens_origin,
            artifact=layout.TRANSPORTS,
            fingerprint=build.files[layout.TRANSPORTS].fingerprint,
            blocks=blocks,
            target_block=blocks[-1],
            n_prompts=manifest.lens.n_prompts,
        )
    ]
