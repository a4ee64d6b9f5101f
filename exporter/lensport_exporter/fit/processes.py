"""The processes that share one fit: only this one, or all that `torchrun` started. Only the leader writes files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from lensport.errors import LensportError, brief

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    """This process's device and place in the group. With a size of 1, nothing is communicated."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the leader alone, and give every process its result, or raise its error in all of them."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None, None]
        if self.leads:
            try:
                box[0] = compute()
            except LensportError as error:
                box[1] = str(error)
        distributed.broadcast_object_list(box, src=0)
        if box[1] is not None:
            raise LensportError(box[1])
        result: T = box[0]
        return result

    def everyone(self, value: T) -> list[T]:
        """Gather each process's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def sum_to_leader(self, tensor: Tensor) -> None:
        """Add every process's tensor into the leader's, in place."""
        if self.size > 1:
            distributed.reduce(tensor, dst=0)


def set_threads(threads: int | None) -> None:
    """Set the number of this process's CPU threads. None leaves the choice to PyTorch."""
    if threads:
        torch.set_num_threads(threads)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def join_group(device_name: str) -> Iterator[ProcessGroup]:
    """Join the other processes that `torchrun` started, if there are any. `device_name` is the value of `--device`."""
    device = _device_of(device_name)
    if world_size() == 1:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The others wait while the leader samples a corpus, which can take long.
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def _device_of(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index.isdecimal() or name == "cuda"):
        raise LensportError(f"--device takes auto, cpu, cuda or cuda:N, not {brief(name)}")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise LensportError(f"--device {name}: PyTorch finds {torch.cuda.device_count()} CUDA devices")
    return torch.device(f"cuda:{number}" if index or world_size() > 1 else "cuda")
