"""One of a bundle's lenses: a matrix J for each of its sites."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport.bundle.tensors import TensorFile
from lensport_schemas.manifest import Manifest, NamedLens


@dataclass(frozen=True, slots=True)
class BundleLens:
    """`sites` index the bundle's, and end with its last. A further lens may lack some."""

    listed: NamedLens
    sites: list[int]
    tensors: TensorFile

    @property
    def name(self) -> str:
        return self.listed.name

    def matrix(self, site: int) -> NDArray[np.float32]:
        """`[out, in]`"""
        return self.tensors[layout.transport_key(self.sites.index(site))]


def listed_lenses(manifest: Manifest) -> list[NamedLens]:
    """A bundle of format 1 lists none, and has one."""
    build, blocks = manifest.lensport, [site.order for site in manifest.sites]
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
