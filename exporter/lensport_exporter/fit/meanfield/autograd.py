"""Ask autograd what a tensor depends on, and for its gradients. A *cotangent* is the gradient given for an output."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


class Ancestors:
    """The set of all that `tensor` was computed from, including itself. The search does not go past the `stops`."""

    def __init__(self, tensor: Tensor, stops: Iterable[Tensor] = ()) -> None:
        ends = {stop.grad_fn for stop in stops}
        self._nodes: set[object] = set()
        waiting = [tensor.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                if node not in ends:
                    waiting += [parent for parent, _ in node.next_functions]

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.grad_fn in self._nodes


@contextmanager
def held_constant(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside the `with` block, let gradients reach these tensors but go no further."""
    with ExitStack() as stack:
        for node in (tensor.grad_fn for tensor in tensors if tensor.grad_fn):
            stack.callback(node.register_prehook(lambda found: (None,) * len(found)).remove)
        yield


def gradients(output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """Return each input's gradient. The cotangent may have any shape with the output's order of elements."""
    cotangent = cotangent.reshape(output.shape)
    return list(torch.autograd.grad(output, inputs, cotangent, retain_graph=True, materialize_grads=True))


def many_gradients(output: Tensor, inputs: Sequence[Tensor], cotangents: Tensor) -> list[Tensor]:
    """Return the `gradients` for many cotangents at once, all with a first axis over the cotangents."""
    with torch.autograd.set_multithreading_enabled(False):
        found: list[Tensor] = torch.vmap(lambda cotangent: gradients(output, inputs, cotangent))(cotangents)
    return found


def effects(output: Tensor, numbers: Tensor) -> Iterator[Tensor]:
    """Yield how the output moves with each column of `numbers` `[positions, columns]`.

    Each number must act only on its own position. A gradient is linear in its cotangent, so differentiating it by the
    cotangent gives this forward derivative.
    """
    cotangent = torch.zeros_like(output, requires_grad=True)
    (found,) = torch.autograd.grad(output, numbers, cotangent, create_graph=True)
    for column in found.unbind(-1):
        yield gradients(column, [cotangent], torch.ones_like(column))[0]


def noise_like(tensor: Tensor) -> Tensor:
    """Return Gaussian noise that is the same on every run and device."""
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
