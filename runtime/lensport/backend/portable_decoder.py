"""Run `decoder.onnx` over a cache, leaving its results on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.device import Buffer, Device
from lensport.backend.growing_cache import Cache
from lensport.bundle.folder import Bundle
from lensport.engine.edits import Edit, edit_inputs

_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, slots=True)
class States:
    """`[lenses, batch, tokens, width]`: each site's residuals, then, if asked for, each site's projections.

    They last until the decoder's next run.
    """

    buffer: Buffer

    @property
    def flat(self) -> Buffer:
        lenses, batch, tokens, width = self.buffer.shape
        return self.buffer.reshaped(lenses * batch * tokens, width)

    def index(self, lenses: NDArray[np.int64], row: int, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """Rows of `flat`, by token and then by lens."""
        _, batch, length, _ = self.buffer.shape
        return ((lenses * batch + row) * length + tokens[:, None]).reshape(-1)


class Decoder:
    def __init__(self, device: Device, session: Any, bundle: Bundle) -> None:
        self._device, self._session = device, session
        self._states, self._sites, self._width = (
            bundle.manifest.lensport.states,
            len(bundle.sites),
            bundle.width,
        )
        self._binding = session.io_binding()
        self._bound_serial = -1
        self._unedited_shape: tuple[int, ...] | None = None
        self._output = device.empty([1], _FLOAT)

    def run(
        self,
        cache: Cache,
        token_ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        edits: Sequence[Sequence[Edit]],
        *,
        project: bool,
    ) -> States:
        """`token_ids` and `positions` are `[cache.rows, tokens]`, and each row's positions are consecutive."""
        binding = self._binding
        binding.bind_cpu_input("token_ids", token_ids)
        binding.bind_cpu_input("positions", positions)
        binding.bind_cpu_input("project", np.array(project))
        self._bind_edits(edits, positions)
        self._bind_cache(cache)
        shape = (self._sites * (1 + project), *token_ids.shape, self._width)
        if self._output.shape[0] < np.prod(shape):
            self._output = self._device.empty([int(np.prod(shape))], _FLOAT)
        output = self._output.reshaped(*shape)
        binding.bind_output("residuals", *output.rows(0, self._sites).binding())
        binding.bind_output("projections", *output.rows(self._sites * project, self._sites * project).binding())
        self._session.run_with_iobinding(binding)
        return States(output)

    def _bind_edits(self, edits: Sequence[Sequence[Edit]], positions: NDArray[np.int64]) -> None:
        """Binding copies to the device, so unedited steps of one shape keep what is bound."""
        unedited_shape = None if any(edits) else positions.shape
        if unedited_shape is None or unedited_shape != self._unedited_shape:
            inputs = edit_inputs(edits, positions, self._sites, self._width)
            self._binding.bind_cpu_input("edit_vectors", inputs.vectors)
            self._binding.bind_cpu_input("edit_index", inputs.index)
            self._binding.bind_cpu_input("edit_twins", inputs.twins)
        self._unedited_shape = unedited_shape

    def _bind_cache(self, cache: Cache) -> None:
        """Each buffer is both input and output, so the graph updates it in place."""
        if self._bound_serial == cache.serial:
            return
        for state in self._states:
            place = cache.buffers[state.input].binding()
            self._binding.bind_input(state.input, *place)
            self._binding.bind_output(state.output, *place)
        self._bound_serial = cache.serial
