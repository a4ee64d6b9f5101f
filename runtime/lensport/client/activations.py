"""The vectors that `Lens.activations` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lensport.client.named_axes import activations_dataset

if TYPE_CHECKING:
    import xarray

# A cell has a residual and a projection, each in float32.
BYTES_FOR_EACH_DIMENSION = 2 * 4


@dataclass(frozen=True, slots=True)
class Activations:
    """One input's residuals, and their projections by the lens, at the positions and sites that were read.

    Attributes:
        token_ids: The ids of all the input's tokens, `[tokens]`, whether or not they were read.
        sites: The names of the sites, in the order of the arrays' second axis.
        residuals: The blocks' outputs, `[positions, sites, width]`.
        projections: The residuals after the lens's J, which carries them to where the last block's output would be,
            `[positions, sites, width]`.
        positions: The positions that were read, `[positions]`, in the order of the arrays' first axis.
    """

    token_ids: NDArray[np.int64]
    sites: list[str]
    residuals: NDArray[np.float32]
    projections: NDArray[np.float32]
    positions: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))

    def to_xarray(self) -> "xarray.Dataset":
        """Give `residuals` and `projections` with the named axes `position`, `site` and `width`.

        A `site` is labelled with its block's number. This needs the `notebook` extra.

        Examples:
            >>> found = lens.activations("The capital of France is").to_xarray()
            >>> found.residuals.sel(position=3, site=24).shape
            (576,)
        """
        return activations_dataset(self)
