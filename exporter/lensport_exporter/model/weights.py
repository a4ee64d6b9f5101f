"""A checkpoint as a PyTorch model: from its hashed safetensors files alone, and with no remote code."""

import re
import warnings
from typing import Any

import torch
import transformers

from lensport.errors import LensportError, first_line
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.model.source import ADAPTER_WEIGHTS, Source

# A checkpoint's parts for images, sound and speculative decoding, which no lens reads.
_NOT_TEXT = re.compile(r"(^|\.)(visual|vision\w*|audio\w*|multi_modal_projector|mtp)\.")


def load_model(source: Source, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """In evaluation mode, frozen and with plain attention, and a note on any tensors that were left out."""
    model, unused = _load_checkpoint(source.base or source, dtype)
    if source.base is not None:
        model = _merged(model, source)
    for name, weight in model.named_parameters():
        if weight.numel() and not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
            raise UnsupportedModel(f"its tensor {name} holds a NaN or an infinity")
    notes = (
        [f"The model's config leaves {len(unused)} of its tensors unused, {unused[0]} among them."] if unused else []
    )
    return model.eval().requires_grad_(False), notes


def _load_checkpoint(source: Source, dtype: torch.dtype) -> tuple[Any, list[str]]:
    try:
        with source.hashed_files() as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model, report = _auto_class(config).from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except Exception as error:  # transformers has no common type for a checkpoint that it can't read.
        raise UnsupportedModel(f"transformers can't load it as a causal language model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedModel(f"its checkpoint lacks {len(missing)} tensors, {missing[0]} among them")
    return model, sorted(name for name in report["unexpected_keys"] if not _NOT_TEXT.search(name))


def _auto_class(config: Any) -> Any:
    """A multimodal wrapper that is given only text runs its text model."""
    wrapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wrapped and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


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
