"""Load a checkpoint as a PyTorch model, from its hashed safetensors files alone and with no remote code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lensport.errors import LensportError, first_line
from lensport_exporter import overrides
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.experts import is_experts
from lensport_exporter.layers.linear import as_linear
from lensport_exporter.layers.widening import Widened
from lensport_exporter.model import fp8
from lensport_exporter.model.adapter import adapter_parity, merge_adapter, was_trained_on_wrapper
from lensport_exporter.model.placement import place
from lensport_exporter.model.source import Source, read_json
from lensport_exporter.model.support import auto_class, quantization_of
from lensport_exporter.model.tensors import read_tensors, require_accounted
from lensport_schemas.recipe import FitPrecision, Precision
from lensport_schemas.reports import Check

_GENERATION_CONFIG = "generation_config.json"
# A checkpoint with more than this share of its matrices' weights in float32 is loaded wholly in float32.
_MOST_IN_FLOAT32 = 0.05


def load_model(
    source: Source, compute: FitPrecision, stored: Precision, device: torch.device
) -> tuple[Any, list[Check]]:
    """Return the model, frozen and with plain attention, and the checks that its loading passed.

    Large matrices stay in the checkpoint's own memory map. Those that must be computed, from FP8 or an adapter, are
    held in 16 bits unless the bundle is `stored` in float32.
    """
    dtype = getattr(torch, compute)
    exact = stored == "float32"
    checkpoint = source.base or source
    checks: list[Check] = []
    if source.base is None:
        model = _load_checkpoint(source, dtype, exact=exact)
    else:
        model, checks = _load_adapted(source.base, source, dtype, exact=exact)
    if _GENERATION_CONFIG in checkpoint.files:
        model.generation_config.eos_token_id = read_json(checkpoint.folder / _GENERATION_CONFIG).get("eos_token_id")
    for name, weight in model.named_parameters():
        if weight.numel() and not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
            raise UnsupportedModel(f"its tensor {name} holds a NaN or an infinity")
    model = place(model.eval().requires_grad_(False), device)
    if compute == "float32":
        _widen(model)
    return model, checks


def _load_adapted(base: Source, adapter: Source, dtype: torch.dtype, *, exact: bool) -> tuple[Any, list[Check]]:
    """Merge an adapter into the class that it was trained on, and then drop any multimodal wrapper that this needed."""
    wrapper = was_trained_on_wrapper(adapter)
    model, probe = merge_adapter(_load_checkpoint(base, dtype, exact=exact, adapted=True, wrapper=wrapper), adapter)
    if type(model) is not _model_class(model.config, wrapper=False):
        tensors = model.state_dict()
        with _keeping_16_bits(tensors):
            model, report = _build(model.config, tensors, dtype, wrapper=False)
        require_accounted(model, tensors, report, fp8=False)
    return model, [adapter_parity(model, probe, adapter)]


def _load_checkpoint(
    source: Source, dtype: torch.dtype, *, exact: bool, adapted: bool = False, wrapper: bool = False
) -> Any:
    """Load one checkpoint. With `exact`, weights that come from FP8, or that will be `adapted`, are held in float32."""
    try:
        with source.hashed_files() as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            quantization = quantization_of(folder, config)
        tensors = read_tensors(source)
        weights = _dequantized(tensors, config, quantization)
        scaled = any(isinstance(weight, fp8.ScaledWeight) for weight in weights.values())
        with nullcontext() if dtype != torch.float32 or (exact and (adapted or scaled)) else _keeping_16_bits(tensors):
            model, report = _build(config, weights, dtype, wrapper=wrapper)
    except LensportError:
        raise
    except Exception as error:  # transformers has no common type for a checkpoint that it can't read.
        raise UnsupportedModel(f"transformers can't load it as a causal language model: {first_line(error)}") from error
    require_accounted(model, tensors, report, fp8=scaled or quantization is not None)
    return model


def _dequantized(tensors: dict[str, Tensor], config: Any, quantization: dict[str, Any] | None) -> Mapping[str, Any]:
    """Return the tensors to give transformers. It widens MXFP4 itself, but `config` is changed to hide FP8 from it."""
    if quantization and quantization.get("quant_method") == "mxfp4":
        config.quantization_config = quantization | {"dequantize": True}
        return tensors
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return fp8.with_scales_applied(tensors, quantization)


def _model_class(config: Any, *, wrapper: bool) -> Any:
    """Return the class to load. With `wrapper`, it is the whole multimodal one even if the text model has its own."""
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if auto_class(config) is transformers.AutoModelForImageTextToText or (wrapper and type(config) in multimodal):
        return multimodal[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _build(config: Any, weights: Mapping[str, Any], dtype: torch.dtype, *, wrapper: bool) -> tuple[Any, dict[str, Any]]:
    """Return the model, and transformers' report of the tensors that it lacked or passed over."""
    model_class = _model_class(config, wrapper=wrapper)
    text = config.get_text_config()
    if text is not config and model_class.config_class is type(text):
        if hasattr(config, "quantization_config"):
            text.quantization_config = config.quantization_config
        config = text
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(weights),
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        # `require_accounted` refuses these afterwards, and names them.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return model, report


@contextmanager
def _keeping_16_bits(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Make a float32 model load its large matrices in the checkpoint's 16 bits, inside the `with` block.

    transformers loads each tensor at the dtype of its empty parameter, so those parameters are narrowed first. A matrix
    is left in float32 if the checkpoint has any of its size in float32, as some have for their routers.
    """
    matrices = [tensor for name, tensor in tensors.items() if tensor.ndim > 1 and "scale" not in name]
    dtypes = {matrix.dtype for matrix in matrices}
    wide_sizes = [matrix.numel() for matrix in matrices if matrix.dtype == torch.float32]
    mostly_wide = sum(wide_sizes) > _MOST_IN_FLOAT32 * sum(matrix.numel() for matrix in matrices)
    narrow = torch.float16 if torch.float16 in dtypes else torch.bfloat16
    post_init = transformers.PreTrainedModel.post_init

    def narrowing(model: Any) -> None:
        post_init(model)
        for weight in (weight for weight in _matrices(model) if weight.numel() not in wide_sizes):
            weight.data = weight.data.to(narrow)

    mixed = mostly_wide or {torch.float16, torch.bfloat16} <= dtypes
    with nullcontext() if mixed else overrides.attribute(transformers.PreTrainedModel, "post_init", narrowing):
        yield


def _matrices(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        if isinstance(module, nn.Embedding) or as_linear(module):
            yield module.get_parameter("weight")
        elif is_experts(module):
            yield from (weight for weight in module.parameters(recurse=False) if weight.ndim == 3)


def _widen(model: nn.Module) -> None:
    """Make every 16-bit weight compute in float32: large ones through `Widened`, and small ones by a copy."""
    large = set(_matrices(model))
    wide = {}
    for weight in (weight for weight in model.parameters() if weight.element_size() == 2):
        wide[weight] = nn.Parameter(Widened(weight.data) if weight in large else weight.float(), requires_grad=False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, wide.get(weight, weight))
