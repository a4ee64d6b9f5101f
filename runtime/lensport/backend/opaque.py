"""Graphs over tensors that have no address, as WebGPU's have none. Such a tensor is only ever used whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One of ONNX Runtime's `OrtValue`s, on the device.
DeviceTensor = Any
Upload = Callable[[NDArray[Any]], DeviceTensor]


@dataclass(frozen=True, slots=True)
class OpaqueSession:
    """An ONNX Runtime session on `device`. Each run is given `weights`, the inputs that never change."""

    session: Any
    device: str
    weights: Mapping[str, DeviceTensor]

    def run(
        self,
        inputs: Mapping[str, NDArray[Any] | DeviceTensor],
        to_host: Sequence[str] = (),
        on_device: Mapping[str, DeviceTensor | None] = {},
    ) -> dict[str, Any]:
        """Gives the outputs `to_host` as arrays. Each of `on_device` goes into its tensor, or a new one for None."""
        binding = self.session.io_binding()
        for name, value in {**self.weights, **inputs}.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in to_host:
            binding.bind_output(name)
        for name, target in on_device.items():
            if target is None:
                binding.bind_output(name, self.device)
            else:
                binding.bind_ortvalue_output(name, target)
        self.session.run_with_iobinding(binding)
        outputs = dict(zip([*to_host, *on_device], binding.get_outputs(), strict=True))
        # A new tensor would keep the binding alive, and through it all the inputs, which are earlier states.
        binding.clear_binding_inputs()
        found = {name: outputs[name].numpy() for name in to_host}
        return found | {name: outputs[name] if target is None else target for name, target in on_device.items()}
