"""A checkpoint as a PyTorch model: from its hashed safetensors files alone, and with no remote code."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import safetensors
import torch
import transformers
from torch import nn

from lensport.errors import LensportError, first_line
from lensport_exporter import overrides
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.experts import is_experts
from lensport_exporter.layers.linear import as_linear
from lensport_exporter.layers.widening import Widened
from lensport_exporter.model.placement import place
from lensport_exporter.model.source import ADAPTER_WEIGHTS, Source
from lensport_exporter.model.support import auto_class, quantization_of
from lensport_schemas.recipe import FitPrecision, Precision

# A checkpoint's parts for images, sound and speculative decoding, which no lens reads.
_NOT_TEXT = re.compile(r"(^|\.)(visual|vision\w*|audio\w*|multi_modal_projector|mtp)\.")


def load_model(source: Source, compute: FitPrecision, stored: Precision, device: torch.device) -> tuple[Any, list[str]]:
    """In evaluation mode, frozen and with plain attention, and a note on any tensors that were left out.

    Large matrices stay in the checkpoint's own memory map. Those that must be worked out, from FP8 or an adapter, are
    held in 16 bits unless the bundle is `stored` in float32.
    """
    model, unused = _load_checkpoint(
        source.base or source, getattr(torch, compute), stored == "float32", source.base is not None
    )
    if source.base is not None:
        model = _merged(model, source)
    for name, weight in model.named_parameters():
        if weight.numel() and not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
            raise UnsupportedModel(f"its tensor {name} holds a NaN or an infinity")
    model = place(model.eval().requires_grad_(False), device)
    if compute == "float32":
        _widen(model)
    notes = (
        [f"The model's config leaves {len(unused)} of its tensors unused, {unused[0]} among them."] if unused else []
    )
    return model, notes


def _load_checkpoint(source: Source, dtype: torch.dtype, exact: bool, adapted: bool) -> tuple[Any, list[str]]:
    try:
        with source.hashed_files() as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if quantization := quantization_of(config):
                quantization["dequantize"] = True
            worked_out = adapted or (quantization or {}).get("quant_method") == "fp8"
            with nullcontext() if dtype != torch.float32 or (exact and worked_out) else _keeping_16_bits(source):
                model, report = auto_class(config).from_pretrained(
                    folder,
                    config=config,
                    dtype=dtype,
                    attn_implementation="eager",
                    experts_implementation="eager",
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
    except Exception as error:  # transformers has no common type for a checkpoint that it can't read.
        raise UnsupportedModel(f"transformers can't load it as a causal language model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedModel(f"its checkpoint lacks {len(missing)} tensors, {missing[0]} among them")
    return model, sorted(name for name in report["unexpected_keys"] if not _NOT_TEXT.search(name))


@contextmanager
def _keeping_16_bits(source: Source) -> Iterator[None]:
    """transformers loads a tensor at the dtype of its empty parameter, so the large matrices get the checkpoint's.

    A matrix is left in float32 if the checkpoint has any of its size in float32, as some have their routers.
    """
    sizes: dict[str, list[int]] = defaultdict(list)
    for name in (name for name in source.files if name.endswith(".safetensors")):
        with safetensors.safe_open(source.folder / name, "pt") as file:
            for tensor in (file.get_slice(key) for key in file.keys() if "scale" not in key):  # noqa: SIM118
                if len(tensor.get_shape()) > 1:
                    sizes[tensor.get_dtype()].append(math.prod(tensor.get_shape()))
    mostly_wide = sum(sizes["F32"]) > 0.05 * sum(map(sum, sizes.values()))
    narrow = torch.float16 if sizes["F16"] else torch.bfloat16
    post_init = transformers.PreTrainedModel.post_init

    def narrowing(model: Any) -> None:
        post_init(model)
        for weight in (weight for weight in _matrices(model) if weight.numel() not in sizes["F32"]):
            weight.data = weight.data.to(narrow)

    mixed = mostly_wide or (sizes["F16"] and sizes["BF16"])
    with nullcontext() if mixed else overrides.attribute(transformers.PreTrainedModel, "post_init", narrowing):
        yield


def _matrices(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        if isinstance(module, nn.Embedding) or as_linear(module):
            yield module.get_parameter("weight")
        elif is_experts(module):
            yield from (weight for weight in module.parameters(recurse=False) if weight.ndim == 3)


def _widen(model: nn.Module) -> None:
    """Tied weights stay tied."""
    large, wide = set(_matrices(model)), {}
    for weight in (weight for weight in model.parameters() if weight.element_size() == 2):
        wide[weight] = nn.Parameter(Widened(weight.data) if weight in large else weight.float(), requires_grad=False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, wide.get(weight, weight))


def _merged(model: Any, adapter: Source) -> Any:
    """peft passes over tensors that fit no layer, and fills in those that are missing. Here either is refused."""
    import peft

    try:
        with adapter.hashed_files() as folder, warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_pretrained(str(folder))
            if config.is_prompt_learning:
                raise ValueError("it adds tokens to the prompt, and changes no weight")
            adapted = peft.get_peft_model(model, config)
            report = peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(str(folder), device="cpu"))
            missing = [name for name in report.missing_keys if ".default" in name and "modules_to_save" not in name]
            if strays := [*report.unexpected_keys, *missing]:
                raise ValueError(
                    f"{ADAPTER_WEIGHTS} and the base's layers differ in {len(strays)} tensors: {strays[0]}"
                )
            return adapted.merge_and_unload(safe_merge=True)
    except Exception as error:  # Nor has peft.
        raise LensportError(f"the adapter {adapter.name} can't be merged into its base: {first_line(error)}") from error
