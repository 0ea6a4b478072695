"""The processes that share one training under `torchrun`."""

import atexit
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor


@dataclass(frozen=True)
class Processes:
    rank: int
    count: int
    device: Any

    @classmethod
    def join(cls, device: Any) -> "Processes":
        """Use the caller's process group, or start one if `torchrun` launched this process."""
        if not distributed.is_available():
            return cls(0, 1, device)
        is_launched = "TORCHELASTIC_RUN_ID" in os.environ
        if is_launched and str(device) == "cuda" and torch.cuda.is_available():
            device = f"cuda:{os.environ['LOCAL_RANK']}"
            torch.cuda.set_device(device)  # for NCCL, and for a loss that says "cuda"
        if is_launched and not distributed.is_initialized():
            on_cuda = str(device).startswith("cuda") and distributed.is_nccl_available()
            distributed.init_process_group("nccl" if on_cuda else "gloo")
            atexit.register(_leave)
        if not distributed.is_initialized():
            return cls(0, 1, device)
        return cls(distributed.get_rank(), distributed.get_world_size(), device)

    def share(self, trials: int) -> range:
        return range(trials * self.rank // self.count, trials * (self.rank + 1) // self.count)

    def whole(self, own: Tensor, share: range, trials: int) -> Tensor:
        """All processes' trials. Gradients flow back into this one's own.

        DistributedDataParallel averages. That suits a readout, whose gradient every process has
        whole. What flows back from here is one part of a sum, so it is scaled up to match.
        """
        if own.requires_grad:
            own.register_hook(lambda gradient: gradient * self.count)
        others = own.new_zeros(trials, *own.shape[1:])
        others[share.start : share.stop] = own.detach()
        distributed.all_reduce(others)
        return torch.cat([others[: share.start], own, others[share.stop :]])

    def agree(self, number: int) -> bool:
        if self.count == 1:
            return True
        extremes = torch.tensor([number, -number], device=self.device)
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        return bool(extremes[0] == -extremes[1])

    def copy_leaders(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            distributed.broadcast(tensor, 0)

    def leaders(self, text: str) -> str:
        """The text that the first process has."""
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).to(self.device)
        size = torch.tensor(len(data), device=self.device)
        distributed.broadcast(size, 0)
        data = data if self.rank == 0 else data.new_empty(int(size))
        distributed.broadcast(data, 0)
        return data.cpu().numpy().tobytes().decode()


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
