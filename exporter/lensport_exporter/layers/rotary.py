"""Trace a family's rotary embedding as one ONNX node, where running it shows the usual half rotation."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lensport_exporter import overrides
from lensport_exporter.builder import OPSET

_FUNCTION = "apply_rotary_pos_emb"


@contextmanager
def fused_rotary(blocks: list[nn.Module], run: Callable[[], object]) -> Iterator[None]:
    """`run` is a forward pass over far-apart positions. Any other kind of rotation is traced as it is written."""
    sources = {type(module).__module__ for block in blocks for module in block.modules()}
    with ExitStack() as stack:
        for source in (sys.modules[name] for name in sorted(sources)):
            if hasattr(source, _FUNCTION) and _is_half_rotation(source, run):
                stack.enter_context(overrides.attribute(source, _FUNCTION, _symbolic))
        yield


def _is_half_rotation(source: Any, run: Callable[[], object]) -> bool:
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
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    ours = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    return bool((ours - theirs).abs().max() <= 1e-6 * theirs.abs().max())


def _symbolic(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = cos.shape[-1] // 2
    angles, attributes = [cos[..., :half], sin[..., :half]], {"rotary_embedding_dim": 2 * half}
    return tuple(
        torch.onnx.ops.symbolic(
            "RotaryEmbedding", [x, *angles], {**attributes}, dtype=x.dtype, shape=x.shape, version=OPSET
        )
        for x in (query, key)
    )
