"""Refuse a model from its config alone where that is possible, before gigabytes of weights are fetched."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from lensport.errors import first_line
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.experts import as_experts, is_experts
from lensport_exporter.layers.recurrent import CONVOLVE, DELTA_RULE
from lensport_exporter.model.fp8 import declared_blocks

_MODELOPT_CONFIG = "hf_quant_config.json"


def check_config(folder: Path, settings: dict[str, Any]) -> None:
    """Build the model with no weights, and check its layers. `settings` are the content of its `config.json`."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        cause = "needs remote code, which is never run" if "auto_map" in settings else "is unknown to transformers"
        raise UnsupportedModel(f"its type {kind!r} {cause}")
    if settings.get("is_encoder_decoder"):
        raise UnsupportedModel(f"{kind} is an encoder-decoder, and a lens reads a decoder-only model")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        quantization = quantization_of(folder, config)
        if quantization and quantization.get("quant_method") != "mxfp4":
            declared_blocks(quantization)
        with torch.device("meta"):
            model = auto_class(config).from_config(config, trust_remote_code=False)
    except UnsupportedModel:
        raise
    except Exception as error:  # transformers has no common type for a config that it can't use.
        raise UnsupportedModel(
            f"transformers can't build it as a causal language model: {first_line(error)}"
        ) from error
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    check_layers(list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[])))


def check_layers(blocks: list[nn.Module]) -> None:
    """Refuse blocks that have experts or recurrent layers of a kind that is not implemented."""
    for module in (module for block in blocks for module in block.modules()):
        source = sys.modules[type(module).__module__]
        name = type(module).__name__
        if is_experts(module):
            as_experts(module)
        elif hasattr(module, "A_log") and not hasattr(source, DELTA_RULE):
            raise UnsupportedModel(
                f"its {name} layers are recurrent, and of those only the gated delta rule is implemented"
            )
        elif any(isinstance(child, nn.Conv1d) for child in module.children()) and not hasattr(source, CONVOLVE):
            raise UnsupportedModel(f"its {name} layers keep a recurrent state of their own kind")
        elif any(weight.squeeze().ndim > 2 for weight in module.parameters(recurse=False)):
            raise UnsupportedModel(f"its {name} layers are outside transformers' experts interface")


def auto_class(config: Any) -> Any:
    """Return transformers' class for loading this model.

    A multimodal wrapper runs its text model if given only text.
    """
    wrapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wrapped and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def quantization_of(folder: Path, config: Any) -> dict[str, Any] | None:
    """Return the model's `quantization_config`, or None. ModelOpt may write it only to a file beside the config."""
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    settings: dict[str, Any] | None = next(filter(None, found), None)
    if (settings is None or "quant_method" not in settings) and (folder / _MODELOPT_CONFIG).is_file():
        beside = json.loads((folder / _MODELOPT_CONFIG).read_bytes())
        return {**beside.get("quantization", beside), "quant_method": "modelopt"}
    return settings
