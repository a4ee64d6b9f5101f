"""Find a model's blocks, layers and head by running it once and looking at what each module does.

No family is named here, so a new one that is made of known layers needs no code.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lensport.errors import LensportError, first_line
from lensport_exporter import overrides
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.activation import as_activation
from lensport_exporter.layers.attention import Attention, read_attention
from lensport_exporter.layers.experts import Experts, as_experts, is_experts
from lensport_exporter.layers.linear import Linear, as_linear, without_products
from lensport_exporter.layers.norm import Norm, as_norm
from lensport_exporter.layers.recurrent import Recurrent, read_recurrent
from lensport_exporter.model.head import Head, read_head
from lensport_exporter.model.support import check_layers

_PROBE_LENGTH = 6
_LONGEST_CONTEXT = 2**20
# This is assumed for a model whose config gives no context length.
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True, slots=True, eq=False)
class ModelStructure:
    """A model, with each of its layers described in lensport's own terms.

    The dictionaries and lists are in the order in which the layers run. `context` is the longest sequence, and
    `limitations` are sentences for the bundle's reports.
    """

    model: Any
    blocks: list[nn.Module]
    linears: dict[nn.Module, Linear]
    norms: dict[nn.Module, Norm]
    activations: dict[nn.Module, str]
    attention: list[Attention]
    recurrent: list[Recurrent]
    experts: dict[nn.Module, Experts]
    head: Head
    context: int
    limitations: list[str]

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def width(self) -> int:
        return self.head.weight.shape[1]

    def residuals(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        edit: Callable[[int, Tensor], Tensor] = lambda _, residual: residual,
    ) -> list[Tensor]:
        """Run the model without its head, and return each block's output `[batch, length, width]`.

        `edit(block, residual)` may replace a block's output before the next block reads it.
        """
        skip_head = {self.model.get_output_embeddings(): lambda x: x[..., :1]}
        with overrides.forwards(skip_head), overrides.taps(self.blocks, edit) as residuals:
            _logits(self.model, ids, positions)
        return residuals

    @contextmanager
    def attending(self, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]) -> Iterator[None]:
        """Inside the `with` block, compute attention as `attend(layer, query, key, value)`.

        Its operands and result have the shapes of `Attention`'s.
        """
        layers = itertools.cycle(range(len(self.attention)))

        def call(_module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
            return attend(next(layers), query, key, value).contiguous(), None

        with overrides.attention(self.model, call):
            yield


def inspect_model(model: Any, rows: int) -> ModelStructure:
    """Take apart a model whose real tokens have ids below `rows`, or say why it can't be done."""
    try:
        with torch.no_grad():
            return _inspect(model, rows)
    except LensportError:
        raise
    except Exception as error:  # Whatever an unknown family does wrong, the user gets one line.
        raise UnsupportedModel(
            f"{type(model).__name__} does not run as a plain decoder: {first_line(error)}"
        ) from error


def _inspect(model: Any, rows: int) -> ModelStructure:
    ids = torch.randint(rows, (1, _PROBE_LENGTH), generator=torch.Generator().manual_seed(0)).to(model.device)
    context, limitations = _fix_context(model)

    def run() -> Tensor:
        return _logits(model, ids, None)

    calls: dict[nn.Module, tuple[Any, Any]] = {}
    with overrides.hooks(model.modules(), lambda module, args, output: calls.update({module: (args, output)})):
        run()
    blocks = _find_blocks(model, calls)
    check_layers(blocks)
    in_blocks = {module: layer for block in blocks for module in block.modules() if (layer := as_linear(module))}
    with without_products(in_blocks):
        attention = read_attention(model, run, context)
        recurrent = read_recurrent(blocks, run)
    if not attention and not recurrent:
        raise UnsupportedModel("its blocks do not use transformers' attention interface")
    experts = {module: as_experts(module) for module in calls if is_experts(module)}
    leaves = {
        module: args[0]
        for module, (args, output) in calls.items()
        if not list(module.children()) and len(args) == 1 and _is_float(args[0]) and _is_float(output)
    }
    linears = {module: linear for module in leaves if (linear := as_linear(module))}
    norms = {module: norm for module, example in leaves.items() if (norm := as_norm(module, example))}
    activations = {module: name for module, example in leaves.items() if (name := as_activation(module, example))}
    with without_products(in_blocks):
        head = read_head(model, blocks[-1], list(norms.values())[-1:], run, rows)
    del linears[model.get_output_embeddings()]
    linears |= {module: replace(linears[module], routes=True) for module in _routing_layers(model, linears, experts)}
    return ModelStructure(
        model=model,
        blocks=blocks,
        linears=linears,
        norms=norms,
        activations=activations,
        attention=attention,
        recurrent=recurrent,
        experts=experts,
        head=head,
        context=context,
        limitations=limitations,
    )


def _routing_layers(
    model: nn.Module, linears: dict[nn.Module, Linear], experts: dict[nn.Module, Experts]
) -> Iterator[nn.Module]:
    """Yield the linear layers beside a set of experts that route: the first with an output for each, and any gates."""
    for parent in model.modules():
        for sibling in filter(experts.__contains__, parent.children()):
            count = len(experts[sibling].down)
            yield from [m for m in parent.modules() if m in linears and len(linears[m].weight) == count][:1]
            yield from (m for m in parent.children() if m in linears and len(linears[m].weight) == 1)


def _logits(model: Any, ids: Tensor, positions: Tensor | None) -> Tensor:
    # The mask of ones stops transformers from looking for packed sequences in the positions.
    given = {} if positions is None else {"position_ids": positions}
    logits: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **given).logits
    return logits


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1


def _find_blocks(model: nn.Module, calls: dict[nn.Module, tuple[Any, Any]]) -> list[nn.Module]:
    """Find the blocks, which are the list of modules with the most weights in which every module ran."""

    def gives_residual(module: nn.Module) -> bool:
        output = overrides.residual_of(calls[module][1])
        return isinstance(output, Tensor) and output.shape[:-1] == (1, _PROBE_LENGTH)

    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) and all(b in calls for b in m)]
    blocks = max(
        stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList()
    )
    if not blocks:
        raise UnsupportedModel("it has no stack of blocks")
    if not all(map(gives_residual, blocks)):
        raise UnsupportedModel(f"its {len(blocks)} blocks do not pass on one residual vector for each token")
    return list(blocks)


def _fix_context(model: Any) -> tuple[int, list[str]]:
    """Return the longest sequence and its limitations, and switch off rotary scaling that depends on the length."""
    config = model.config.get_text_config()
    context = min(getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT, _LONGEST_CONTEXT)
    limitations = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
        moving = {layer: kind for layer, kind in by_layer.items() if kind in ("dynamic", "longrope")}
        for layer, kind in moving.items():
            parameters = config.rope_parameters if layer is None else config.rope_parameters[layer]
            if kind == "longrope":
                context = min(context, parameters["original_max_position_embeddings"])
            limitations.append(f"The context is capped at {context} tokens, past which {kind} rotary scaling changes.")
        if moving:
            module.rope_type = kinds | dict.fromkeys(moving, "default") if isinstance(kinds, dict) else "default"
    return context, limitations
