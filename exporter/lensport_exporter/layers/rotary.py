"""Trace a family's rotary embedding as one ONNX node, where running it shows the usual half rotation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lensport_exporter import overrides
from lensport_exporter.builder import OPSET
from lensport_exporter.layers.recurrent import sources_of

_FUNCTION = "apply_rotary_pos_emb"


@contextmanager
def fused_rotary(blocks: list[nn.Module], run: Callable[[], object]) -> Iterator[None]:
    """Make the usual rotary embedding trace as one node, inside the `with` block.

    `run` is a forward pass over far-apart positions, which shows what the family computes. Any other kind of rotation
    is traced as it is written.
    """
    with ExitStack() as stack:
        for source in sources_of(blocks):
            if hasattr(source, _FUNCTION) and _is_half_rotation(source, run):
                stack.enter_context(overrides.attribute(source, _FUNCTION, _symbolic))
        yield


def text_rotary_tables(model: nn.Module, run: Callable[[], object]) -> dict[nn.Module, Callable[..., Any]]:
    """Return plainer forwards for multimodal rotary tables.

    Those mix three axes of position, which are equal in text.
    """
    plain: dict[nn.Module, Callable[..., Any]] = {}

    def compare(module: nn.Module, args: Any, output: Any) -> None:
        if len(args) == 2 and args[1].ndim == 3:
            pairs = zip(_tables(module, *args), output, strict=False)
            if all(ours.shape == theirs.shape and torch.equal(ours, theirs) for ours, theirs in pairs):
                plain[module] = partial(_tables, module)

    tables = [
        module for module in model.modules() if hasattr(module, "inv_freq") and hasattr(module, "attention_scaling")
    ]
    with torch.no_grad(), overrides.hooks(tables, compare):
        run()
    return plain


def _tables(module: Any, _x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[0, ..., None].float() * torch.cat([module.inv_freq] * 2)
    return angles.cos() * module.attention_scaling, angles.sin() * module.attention_scaling


def _is_half_rotation(source: Any, run: Callable[[], object]) -> bool:
    """Say whether every call of the family's function turns dimension i with dimension i + half, as ONNX's does."""
    original: Callable[..., Any] = getattr(source, _FUNCTION)
    verdicts = []

    def compare(*args: Any, **options: Any) -> Any:
        result = original(*args, **options)
        usual = len(args) == 4 and not options and [getattr(a, "ndim", 0) for a in args] == [4, 4, 3, 3]
        usual = usual and all(x.shape[2] == args[2].shape[1] for x in args[:2])
        verdicts.append(usual and all(_agrees(args[i], args[2], args[3], result[i]) for i in (0, 1)))
        return result

    with torch.no_grad(), overrides.attribute(source, _FUNCTION, compare):
        run()
    return bool(verdicts) and all(verdicts)


def _agrees(x: Tensor, cos: Tensor, sin: Tensor, theirs: Tensor) -> bool:
    half = cos.shape[-1] // 2
    if 2 * half > x.shape[-1] or theirs.shape != x.shape:
        return False
    cos = cos[:, None, :, :half]
    sin = sin[:, None, :, :half]
    first = x[..., :half]
    second = x[..., half : 2 * half]
    rest = x[..., 2 * half :]
    ours = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    return bool((ours - theirs).abs().max() <= 1e-6 * theirs.abs().max())


def _symbolic(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = cos.shape[-1] // 2
    angles = [cos[..., :half], sin[..., :half]]
    attributes = {"rotary_embedding_dim": 2 * half}
    return tuple(
        torch.onnx.ops.symbolic(
            "RotaryEmbedding", [x, *angles], {**attributes}, dtype=x.dtype, shape=x.shape, version=OPSET
        )
        for x in (query, key)
    )
