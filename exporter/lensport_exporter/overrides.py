"""Change how a PyTorch model runs for the length of a `with` block, without changing its code."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from torch import Tensor, nn

_IMPLEMENTATION = "lensport"
_ABSENT = object()


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on one object, and restore or delete it afterwards."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace the `forward` of each of these modules."""
    with ExitStack() as stack:
        for module, forward in replacements.items():
            stack.enter_context(attribute(module, "forward", forward))
        yield


@contextmanager
def hooks(modules: Iterable[nn.Module], hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Call `hook(module, args, output)` after each of these modules. Any result but None replaces the output."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


@contextmanager
def attention(
    model: nn.Module, attend: Callable[..., Any], make_mask: Callable[..., Any] = lambda **_: None
) -> Iterator[None]:
    """Send all attention through `attend`, which gets `make_mask`'s result as its mask."""
    transformers.AttentionInterface.register(_IMPLEMENTATION, attend)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, make_mask)
    owners = (getattr(module, "config", None) for module in model.modules())
    configs = {id(config): config for config in owners if isinstance(config, transformers.PreTrainedConfig)}
    with ExitStack() as stack:
        for config in configs.values():
            stack.enter_context(attribute(config, "_attn_implementation_internal", _IMPLEMENTATION))
        yield


def residual_of(block_output: Any) -> Any:
    """Return the residual from a block's output. Older blocks return it as the first item of a tuple."""
    return block_output[0] if isinstance(block_output, tuple | list) else block_output


@contextmanager
def taps(
    blocks: Sequence[nn.Module], edit: Callable[[int, Tensor], Tensor] = lambda _, residual: residual
) -> Iterator[list[Tensor]]:
    """Pass each block's output through `edit`, and collect the results in order."""
    residuals: list[Tensor] = []

    def tap(_block: nn.Module, _args: Any, output: Any) -> Any:
        residuals.append(edit(len(residuals), residual_of(output)))
        return residuals[-1] if isinstance(output, Tensor) else (residuals[-1], *output[1:])

    with hooks(blocks, tap):
        yield residuals
