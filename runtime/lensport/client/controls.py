"""Controls for an edit: the same edit in random directions, to tell a real effect from mere disturbance.

Any large change to the residuals moves the model's answer, so an edit's effect means little until it is compared with
that of other changes of the same size. Removing or swapping random directions would not do. A residual has almost no
component along a random direction, so such an edit would change almost nothing, and any real edit would beat it.

Each control instead draws one random rotation R. Where the real edit moves a residual away from the unedited run by
the vector d, the control moves it by R d. So the sizes match at each site and position, and changes that point the
same way at several sites still add up. The service does this for an edit that has a `control` seed. A patch is turned
here, since that needs the unedited residuals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Floats
from lensport.client.fields import TokenLike, on_the_wire
from lensport.client.grid import Grid
from lensport.client.target import NEXT_TOKEN, Target
from lensport.engine.rotation import rotated
from lensport.errors import InvalidRequest, LensportError, brief
from lensport.outputs.figure import quoted
from lensport.progress import progress_bar
from lensport_schemas.messages import TopToken
from lensport_schemas.requests import Intervention, Pass

if TYPE_CHECKING:
    from lensport.client.lens import Lens

MOST_CONTROLS = 10_000
# Effects that are closer than this count as equal, so that rounding never makes an idle edit beat its controls.
_TIE = 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class Controls:
    """An edit's effect on the next token, beside the effects of random edits of the same size, from `Lens.controls`.

    Printing it gives a summary.

    Args:
        target: What was measured, in words.
        unedited_value: The target's value with no edit.
        effect: How much the real edit changed that value.
        control_effects: `[controls]`. How much each control changed it.
        p_value: The share of all these edits, the real one included, whose effect is at least as large as the real
            one's, in either direction. With N controls it is never below 1 / (N + 1).
        unedited_token: The likeliest next token with no edit.
        edited_token: The likeliest next token under the real edit.
        control_tokens: The likeliest next token under each control.
        control_seeds: Each control's seed. An intervention with one as its `control` repeats that control.
    """

    target: str
    unedited_value: float
    effect: float
    control_effects: NDArray[np.float64]
    p_value: float
    unedited_token: TopToken
    edited_token: TopToken
    control_tokens: list[TopToken]
    control_seeds: list[int]

    def __str__(self) -> str:
        effects, count = self.control_effects, len(self.control_effects)
        moved = sum(token.id != self.unedited_token.id for token in self.control_tokens)
        spread = f"{effects.min():+.2f} to {effects.max():+.2f}, with a median of {np.median(effects):+.2f}"
        as_large = _count_as_large(effects, self.effect)
        return "\n".join(
            [
                f"Target: {self.target}",
                f"With no edit it is {self.unedited_value:.2f}, and the next token is {quoted(self.unedited_token)}.",
                f"The edit changes it by {self.effect:+.2f}, and the next token is {quoted(self.edited_token)}.",
                f"The controls change it by {spread}. The next token changes in {moved} of them.",
                f"Controls with an effect as large as the edit's: {as_large} of {count} (p = {self.p_value:.2g})",
            ]
        )


def controls(
    lens: "Lens",
    fields: dict[str, Any],
    interventions: Sequence[Intervention | Mapping[str, Any]],
    *,
    count: int,
    seed: int,
    target: TokenLike | None,
    versus: TokenLike | None,
    progress: bool,
) -> Controls:
    """Run an edit and its controls. `Lens.controls` describes the arguments."""
    _check(fields, interventions, count, seed)
    if target is None:
        if versus is not None:
            raise InvalidRequest("versus needs a target to be compared with")
        # The unedited answer is fixed before the edit is seen. The edited answer would favour the real edit.
        target = _next_token(lens.analyze(**fields, **NEXT_TOKEN).collect()).id
    measure = Target.of(lens, target, versus)
    unedited, edited = lens.analyze_many([{}, {"interventions": interventions}], **fields, **measure.fields)
    edits = on_the_wire({"interventions": interventions}, lambda: lens.sites, lens.token_id)["interventions"]
    if any(edit.get("control") is not None for edit in edits):
        raise InvalidRequest("an intervention is already a control; give the real edit")
    replaced = [_replaced_residuals(lens, fields, edit, edited.meta.prompt_length) for edit in edits]
    seeds = np.random.SeedSequence(seed).generate_state(count).tolist()
    requests = (
        {"interventions": [_control_of(edit, own, each) for edit, own in zip(edits, replaced, strict=True)]}
        for each in seeds
    )
    values, tokens = [], []
    with progress_bar("Controls", count, shown=progress) as report:
        for grid in lens.analyze_many(requests, **fields, **measure.fields):
            if any(path.endswith("].control") for path in grid.meta.ignored or []):
                raise LensportError("this server is too old to run controls; upgrade it, or open the bundle itself")
            values.append(measure.value(grid))
            tokens.append(_next_token(grid))
            report(len(values))
    baseline = measure.value(unedited)
    effect, effects = measure.value(edited) - baseline, np.array(values) - baseline
    return Controls(
        target=str(measure),
        unedited_value=baseline,
        effect=effect,
        control_effects=effects,
        p_value=(1 + _count_as_large(effects, effect)) / (1 + count),
        unedited_token=_next_token(unedited),
        edited_token=_next_token(edited),
        control_tokens=tokens,
        control_seeds=seeds,
    )


def _check(fields: dict[str, Any], interventions: Sequence[object], count: int, seed: int) -> None:
    if others := [name for name in fields if name not in Pass.__struct_fields__]:
        raise InvalidRequest(f"controls read only the next token, and take no {brief(others[0])}")
    if not interventions:
        raise InvalidRequest("controls need at least one intervention")
    if not isinstance(count, int | np.integer) or not 1 <= count <= MOST_CONTROLS:
        raise InvalidRequest(f"the number of controls must be from 1 to {MOST_CONTROLS}, not {brief(count)}")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InvalidRequest(f"a seed is a whole number from 0 up, not {brief(seed)}")


def _replaced_residuals(lens: "Lens", fields: dict[str, Any], edit: dict[str, Any], length: int) -> Floats | None:
    """For a patch, the unedited residuals at its positions, `[positions, width]`. Past the prompt they are zeros."""
    if edit["kind"] != "patch":
        return None
    positions = [int(position) + (length if position < 0 else 0) for position in edit["positions"]]
    within = [position for position in positions if position < length]
    found = lens.activations(sites=edit["sites"], read_positions=within, **fields | {"lens": None})
    by_position = dict(zip(found.positions.tolist(), found.residuals[:, 0], strict=True))
    nothing = np.zeros(found.residuals.shape[-1], np.float32)
    return np.stack([by_position.get(position, nothing) for position in positions])


def _control_of(edit: dict[str, Any], replaced: Floats | None, seed: int) -> dict[str, Any]:
    if replaced is None:
        return edit | {"control": seed}
    vectors = np.array([each.tolist() if hasattr(each, "tolist") else each for each in edit["vectors"]])
    return edit | {"vectors": replaced + rotated(vectors - replaced, seed)}


def _next_token(grid: Grid) -> TopToken:
    return grid.tokens[-1].results[0].top[0]


def _count_as_large(effects: NDArray[np.float64], effect: float) -> int:
    return int((np.abs(effects) >= abs(effect) - _TIE).sum())
