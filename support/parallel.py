"""Gradient accumulation, DDP under torchrun, torch.compile and CUDA graphs, as wrappers of a loss.

Under torchrun every process draws the same batches and computes its own micro-batches of them, so
the updates equal those of a single process. Only rank 0 writes files.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from support.device import Batch, create_autocast, disable_malloc_trim

type LossFunction = Callable[[Batch], Tensor]


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def init_distributed() -> None:
    """Initialize the process group, if torchrun started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or dist.is_initialized():
        return
    has_cuda = torch.cuda.is_available()
    if has_cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_cuda else "gloo")
    atexit.register(dist.destroy_process_group)
    if get_rank():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def broadcast_object(value: Any) -> Any:
    """Return rank 0's value in every process."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


class LossModule(nn.Module):
    """A model with its loss as `forward`, the only method that PyTorch's wrappers call."""

    def __init__(self, model: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.model = model
        self.forward = compute_loss


def accumulate_gradients(module: LossModule, accumulate: int) -> LossFunction:
    """Split each batch into `accumulate` micro-batches per process. The backward pass of all but
    the last runs here, so memory holds the activations of one at a time."""
    world_size = get_world_size()
    micro_batch_count = world_size * accumulate
    wrapped: Any = DistributedDataParallel(module) if world_size > 1 else module

    def compute_loss(batch: Batch) -> Tensor:
        splits = [tensor.tensor_split(micro_batch_count) for tensor in batch]
        micro_batches = list(zip(*splits, strict=True))
        if len(batch[0]) < micro_batch_count:  # too few rows to split, as at the end of an epoch
            micro_batches = [batch] * micro_batch_count
        row_count = sum(len(micro_batch[0]) for micro_batch in micro_batches)

        def compute_weighted_loss(micro_batch: Batch) -> Tensor:
            weight = len(micro_batch[0]) * world_size / row_count  # DDP divides by world_size
            return wrapped(micro_batch) * weight

        *earlier, last = micro_batches[get_rank() :: world_size]
        total = torch.zeros(())
        with wrapped.no_sync() if world_size > 1 else nullcontext():
            for loss in map(compute_weighted_loss, earlier):
                with create_autocast(loss.device, enabled=False):
                    loss.backward()
                total = total + loss.detach()
        return compute_weighted_loss(last) + total

    return compute_loss


def wrap_loss(model: Any, compile: bool, cuda_graph: bool, accumulate: int) -> LossFunction:
    """Return a function with the value and the gradients of model.loss."""
    disable_malloc_trim()  # here because every training loop starts with this call
    compute_loss = torch.compile(model.loss) if compile else model.loss
    if accumulate * get_world_size() > 1:
        return accumulate_gradients(LossModule(model, compute_loss), accumulate)
    if cuda_graph and next(model.parameters()).is_cuda:
        return torch.compile(model.loss, mode="reduce-overhead")  # this mode uses CUDA graphs
    return compute_loss
