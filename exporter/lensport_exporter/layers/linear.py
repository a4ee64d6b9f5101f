"""Linear maps."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None


def as_linear(module: nn.Module) -> Linear | None:
    """A subclass with a forward of its own may compute anything, so it doesn't count."""
    forward = type(module).forward
    if isinstance(module, nn.Linear) and forward is nn.Linear.forward:
        return Linear(module.weight, module.bias)
    if forward is Conv1D.forward:
        return Linear(module.get_parameter("weight").T, module.get_parameter("bias"))
    return None
