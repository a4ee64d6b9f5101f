"""Save an unfinished sweep beside the checkpoint, since one sweep can take many minutes on a CPU."""

from pathlib import Path

import msgspec
import safetensors
import torch

from lensport.bundle import fingerprints
from lensport.bundle.tensors import write_tensors
from lensport_exporter import atomic
from lensport_exporter.fit.checkpoint import Progress
from lensport_exporter.fit.jacobian import Sweep

NAME = "checkpoint-sweep.safetensors"


def save_sweep(folder: Path, progress: Progress, prompt: int, sweep: Sweep) -> None:
    tensors = {str(block): gradient.float().cpu().numpy() for block, gradient in sweep.gradients.items()}
    tensors |= {"sums": sweep.sums.cpu().numpy(), "block": torch.tensor([sweep.block]).numpy()}
    with atomic.replacing(folder / NAME) as file:
        write_tensors(file, tensors, _key(progress, prompt, sweep))


def restore_sweep(folder: Path, progress: Progress, prompt: int, sweep: Sweep) -> None:
    """Move a new sweep on to where the saved one was. If none is saved, or it is another sweep, nothing changes."""
    try:
        with safetensors.safe_open(folder / NAME, "pt") as file:
            if file.metadata()["lensport"] != _key(progress, prompt, sweep):
                return
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (FileNotFoundError, safetensors.SafetensorError):
        return
    like = sweep.gradients[sweep.block]
    sweep.sums.copy_(tensors.pop("sums"))
    sweep.block = int(tensors.pop("block"))
    sweep.gradients = {int(block): gradient.to(like, copy=True) for block, gradient in tensors.items()}


def _key(progress: Progress, prompt: int, sweep: Sweep) -> str:
    """Fingerprint everything that decides a sweep's values."""
    own = [progress.identity, progress.prompts[: prompt + 1], sweep.first, list(sweep.sums.shape)]
    return fingerprints.of_bytes(msgspec.json.encode(own))
