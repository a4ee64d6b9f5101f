"""The edits that `lensport analyze`'s options ask for, as a request's interventions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lensport
from lensport.bundle.sites import parse_blocks
from lensport.cli.arguments import positions_of, token_of
from lensport.client.alignment import NO_PARTNER, partners_of
from lensport.errors import InvalidRequest, first_line

_DEFAULT_STRENGTH = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class EditOptions:
    """The options as they were given. `donor` has the input fields of the prompt to patch from."""

    donor: dict[str, Any] | None
    steer: list[str]
    strengths: list[float]
    add: list[Path]
    ablate: list[str]
    swap: tuple[str, str] | None
    sites: list[str]
    positions: str | None

    def __post_init__(self) -> None:
        """Refuse what is wrong before a model is loaded."""
        if len(self.strengths) not in (0, 1, len(self.steer)):
            counts = f"{len(self.strengths)} for {len(self.steer)}"
            raise InvalidRequest(f"give one --strength, or one for each --steer, not {counts}")
        if len(self.sites) > 1:
            raise InvalidRequest("give --edit-sites once, such as 4,8-11; it is for all the edits")
        has_edits = bool(self.donor or self.steer or self.add or self.ablate or self.swap)
        if has_edits != bool(self.sites) or (self.positions and not has_edits):
            edits = "--steer, --ablate, --swap, --add or --patch-from"
            raise InvalidRequest(f"--edit-sites goes together with {edits}, as --edit-positions does")

    def interventions(self, lens: lensport.Lens, given: dict[str, Any]) -> list[dict[str, Any]]:
        """The edits of the input `given`, in the order in which they apply."""
        if not self.sites:
            return []
        where: dict[str, Any] = {"sites": parse_blocks(self.sites[0])}
        if self.positions is not None:
            where["positions"] = _absolute(positions_of(self.positions), len(lens.tokenize(**given)))
        strengths = (self.strengths or [_DEFAULT_STRENGTH]) * len(self.steer)
        edits: list[dict[str, Any]] = [
            {"kind": "steer", "token_id": token_of(token), "strength": strength}
            for token, strength in zip(self.steer, strengths, strict=False)
        ]
        edits += [{"kind": "add", "vector": _read_vector(path)} for path in self.add]
        edits += [{"kind": "ablate", "token_id": token_of(token)} for token in self.ablate]
        if self.swap:
            edits.append({"kind": "swap", "token_id": token_of(self.swap[0]), "with_token_id": token_of(self.swap[1])})
        patches = _patches(lens, given, self.donor, where["sites"], where.get("positions")) if self.donor else []
        return [*patches, *(edit | where for edit in edits)]


def _absolute(positions: list[int], length: int) -> list[int]:
    if min(positions) < -length:
        raise InvalidRequest(f"position {min(positions)} is before the start of this prompt of {length} tokens")
    return [position if position >= 0 else length + position for position in positions]


def _read_vector(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            vector = np.lib.format.read_array(file, allow_pickle=False).squeeze()
    except ValueError as error:
        raise InvalidRequest(f"{path} is no array from numpy.save: {first_line(error)}") from error
    if vector.ndim != 1 or vector.dtype.kind not in "fiu":
        raise InvalidRequest(f"{path} must hold one vector of numbers, not {vector.dtype} of shape {vector.shape}")
    return vector


def _patches(
    lens: lensport.Lens, given: dict[str, Any], donor: dict[str, Any], blocks: list[int], positions: list[int] | None
) -> list[dict[str, Any]]:
    """One patch for each block. With no `positions`, it covers all that have a partner in the donor, except 0."""
    partners = partners_of(lens.tokenize(**given), lens.tokenize(**donor))
    paired = np.flatnonzero(partners != NO_PARTNER).tolist()
    chosen = [position for position in paired if position > 0] if positions is None else sorted(set(positions))
    if unpaired := [position for position in chosen if position not in paired]:
        raise InvalidRequest(f"position {unpaired[0]} has no partner in the prompt of --patch-from")
    residuals = lens.activations(sites=blocks, read_positions=partners[chosen].tolist(), **donor).residuals
    return [
        {"kind": "patch", "sites": block, "positions": chosen, "vectors": residuals[:, index]}
        for index, block in enumerate(blocks)
    ]
