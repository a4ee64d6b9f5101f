"""Run graphs over *opaque* tensors, which have no address, as on WebGPU. Such a tensor can only be used whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# This is one of ONNX Runtime's `OrtValue`s, on the device.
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
        """Run the graph, and return the outputs that were asked for, by name.

        Those in `to_host` come back as arrays. Each one in `on_device` is written to the tensor given for it, or to a
        new tensor if that is None.
        """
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
        # A new tensor keeps the binding alive, which would keep all the inputs alive, including the previous step's
        # state.
        binding.clear_binding_inputs()
        found = {name: outputs[name].numpy() for name in to_host}
        return found | {name: outputs[name] if target is None else target for name, target in on_device.items()}
