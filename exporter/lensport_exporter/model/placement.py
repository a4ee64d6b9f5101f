"""Put a model on its device, or spread it block by block over several GPUs if one can't hold it."""

import os
from typing import Any

import accelerate
import torch

from lensport.errors import LensportError
from lensport.terminal import note

# Weights may take this share of a GPU's free memory. The rest is for the fit's activations and gradients.
_SHARE_FOR_WEIGHTS = 0.7


def place(model: Any, device: torch.device) -> Any:
    """Move the model to the device. It is spread only if this is the one process and it named no particular GPU."""
    if device.type != "cuda" or device.index is not None or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return model.to(device)
    room = {gpu: int(_SHARE_FOR_WEIGHTS * torch.cuda.mem_get_info(gpu)[0]) for gpu in range(torch.cuda.device_count())}
    if len(room) == 1 or model.get_memory_footprint() <= room[0]:
        return model.to(device)
    note(f"Spreading the model over {len(room)} GPUs")
    return accelerate.dispatch_model(model, device_map(model, room))


def device_map(model: Any, room: dict[int, int]) -> dict[str, Any]:
    """Assign each module to a GPU, given the bytes that each GPU has for weights."""
    whole = {"no_split_module_classes": list(model._no_split_modules or [])}
    found = dict(
        accelerate.infer_auto_device_map(model, accelerate.utils.get_balanced_memory(model, room, **whole), **whole)
    )
    if not set(found.values()) <= set(room):
        needed = model.get_memory_footprint() / 1e9
        free = sum(room.values()) / 1e9
        raise LensportError(f"the model's {needed:.1f} GB do not fit the {free:.1f} GB that the GPUs have for weights")
    return found
