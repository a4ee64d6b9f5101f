"""Account for a checkpoint's tensors: each is used, or is known to be of no use, or the model is refused.

Validation compares the graphs with the model as it was loaded. So a tensor that the load passed over, such as a
weight's scale, would give another model that passes every check.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors
import torch
from torch import Tensor

from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.model.source import Source

# These parts never run on text: encoders of images and sound, heads for speculative decoding, and value heads.
_OTHER_PARTS = re.compile(
    r"(^|\.)(visual|vision\w*|audio\w*|embed_(vision|audio)|(multi_modal|mm)_projector|mtp\w*|v_head)\."
)
# Older versions of transformers saved masks and rotary tables, which are now computed from the config.
_OLD_BUFFERS = re.compile(
    r"\.((attn|attention)\.(masked_)?bias|causal_mask|position_ids|(original_)?inv_freq|(cos|sin)_cached)$"
)
# An FP8 kernel rounds its inputs and its cache with these. lensport rounds neither to 8 bits.
_ACTIVATION_SCALES = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub|qscale_act)$"
)


def read_tensors(source: Source) -> dict[str, Tensor]:
    """Return every tensor of the checkpoint's files, as views of their memory maps."""
    tensors: dict[str, Tensor] = {}
    for file_name in (name for name in source.files if name.endswith(".safetensors")):
        with safetensors.safe_open(source.folder / file_name, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                if name in tensors and not torch.equal(tensors[name].float(), tensor.float()):
                    raise UnsupportedModel(f"its tensor {name} is in two files, with different values")
                tensors[name] = tensor
    return tensors


def is_other_part(name: str) -> bool:
    """Say whether a tensor belongs to a part of the model that never runs on text."""
    return bool(_OTHER_PARTS.search(name))


def require_accounted(model: Any, tensors: Mapping[str, Tensor], report: Mapping[str, Any], *, fp8: bool) -> None:
    """Refuse a checkpoint with a tensor that is missing, misshapen, or unused for no known reason.

    `report` is transformers' account of loading `tensors`. It already leaves out what the family declares to be unused.
    """
    for name, found, wanted in sorted(report["mismatched_keys"]):
        if not is_other_part(name):
            raise UnsupportedModel(f"its tensor {name} has shape {list(found)}, but its config asks for {list(wanted)}")
    if missing := sorted(name for name in report["missing_keys"] if not is_other_part(name)):
        raise UnsupportedModel(f"its checkpoint lacks {_counted(missing)}")
    unused = [name for name in report["unexpected_keys"] if not _is_of_no_use(name, model.config, fp8)]
    # transformers takes a name with or without the model's prefix, and of two such names it silently drops one.
    unused += [name for name in tensors if f"{model.base_model_prefix}.{name}" in tensors]
    if unused:
        raise UnsupportedModel(
            f"its config has no place for {_counted(unused)}, and without them the export might be another model; "
            "mend the config, or remove them if they are of no use"
        )
    for name, tensor in tensors.items():
        if name.endswith(".weight") and not tensor.is_floating_point() and not is_other_part(name):
            raise UnsupportedModel(f"its tensor {name} holds integers; export the original checkpoint")


def _is_of_no_use(name: str, config: Any, fp8: bool) -> bool:
    if is_other_part(name) or _OLD_BUFFERS.search(name) or (fp8 and _ACTIVATION_SCALES.search(name)):
        return True
    # DeepSeek and GLM keep their blocks for speculative decoding after the model's own.
    text = config.get_text_config()
    block = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    extra = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None) or 0
    return block is not None and 0 <= int(block[1]) - text.num_hidden_layers < extra


def _counted(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{len(others) + 1} tensors, {first} among them" if others else f"the tensor {first}"
