"""Save and load a model and its optimizer. docs/folders.md lists a checkpoint's keys."""

import io
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from support import files, migrations
from support.cli import UserError
from support.device import Batch

type Checkpoint = dict[str, Any]


class ModelChangedError(Exception):
    """The checkpoint is intact, but does not match the model's current source code."""


def create_model[Model](model_class: Callable[..., Model], **model_args: Any) -> Model:
    """Return model_class(**model_args), with the attribute `model_args` for save_checkpoint."""
    model = model_class(**model_args)
    vars(model)["model_args"] = model_args
    return model


@torch.no_grad()
def evaluate_loss(model: Any, batch: Batch) -> float:
    device = next(model.parameters()).device
    was_training = model.training
    loss = model.eval().loss(tuple(tensor.to(device) for tensor in batch))
    model.train(was_training)
    return loss.item()


def save_checkpoint(path: Path, model: Any, sample: Batch, **state: Any) -> None:
    """Save a model from create_model, and any other state. The loss on the batch `sample` is
    saved too, so that load_weights can detect a change to the model's source code."""
    state |= dict(
        format=migrations.FORMAT,
        model_type=type(model).__name__,
        model_args=model.model_args,
        model=model.state_dict(),
        sample=[tensor.clone() for tensor in sample],
        loss=evaluate_loss(model, sample),
        rng=torch.get_rng_state(),
    )
    if next(model.parameters()).is_cuda:
        state["cuda_rng"] = torch.cuda.get_rng_state()
    buffer = io.BytesIO()
    torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, state), buffer)
    files.write_result(path, buffer.getvalue())


def verify_archive(path: Path) -> None:
    with files.report_corruption(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load does not verify the archive's CRCs
            raise ValueError("CRC mismatch")


@contextmanager
def open_checkpoint(path: Path, checksums: Sequence[int] = ()) -> Iterator[Checkpoint]:
    """Yield a checkpoint in the current format, on the CPU. If checksums are given, that of its
    training data must be among them. An exception in the body becomes a UserError."""
    verify_archive(path)
    with files.report_corruption(path):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checksums and checkpoint["checksum"] not in checksums:
            raise UserError(
                f"{path.parent} was trained on other data: "
                "data.py, config.json or the data files have changed"
            )
        try:
            yield migrations.migrate_checkpoint(checkpoint)
        except ModelChangedError as error:
            raise UserError(
                f"the model has changed since {path} was saved ({error}); "
                "revert the change, or train again"
            ) from error


def load_weights(model: Any, checkpoint: Checkpoint) -> None:
    shapes = {(name, tensor.shape) for name, tensor in model.state_dict().items()}
    saved_shapes = {(name, tensor.shape) for name, tensor in checkpoint["model"].items()}
    if shapes != saved_shapes:
        raise ModelChangedError(f"parameter {min(shapes ^ saved_shapes)[0]} differs")
    for name, saved_value in checkpoint["model_args"].items():
        if model.model_args.get(name, saved_value) != saved_value:
            raise ModelChangedError(f"{name} was {saved_value}, which config.json does not match")
    model.load_state_dict(checkpoint["model"])
    if "sample" in checkpoint:  # format 1 has none
        loss = evaluate_loss(model, checkpoint["sample"])
        saved_loss = checkpoint["loss"]
        if not math.isclose(loss, saved_loss, rel_tol=2e-3, abs_tol=1e-5):  # rounding varies
            raise ModelChangedError(f"the loss was {saved_loss:.4g}, and is now {loss:.4g}")


def load_model(checkpoint: Checkpoint, namespace: Mapping[str, Any]) -> Any:
    """Return the checkpoint's model in eval mode. Its class is namespace[model_type]."""
    model_type = checkpoint["model_type"]
    model_class = namespace.get(model_type)
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise UserError(
            f"cannot load model_type {model_type}: define it in model.py, or use its own script"
        )
    try:
        model = create_model(model_class, **checkpoint["model_args"])
    except TypeError as error:
        raise ModelChangedError(error) from error
    load_weights(model, checkpoint)
    return model.eval()


def load_rng_state(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Let a fork with dropout resume exactly."""
    torch.set_rng_state(checkpoint["rng"])
    if next(model.parameters()).is_cuda and "cuda_rng" in checkpoint:
        torch.cuda.set_rng_state(checkpoint["cuda_rng"])


def get_optimizer_state(optimizer: Optimizer, model: nn.Module) -> Checkpoint:
    """Return the optimizer's state by parameter name. Its hyperparameters are in config.json."""
    states = {name: optimizer.state.get(tensor, {}) for name, tensor in model.named_parameters()}
    return dict(optimizer=states, optimizer_type=type(optimizer).__name__)


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, checkpoint: Checkpoint) -> None:
    if checkpoint["optimizer_type"] not in (None, type(optimizer).__name__):
        raise ModelChangedError(f"the optimizer was {checkpoint['optimizer_type']}")
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = [checkpoint["optimizer"][names[parameter]] for parameter in parameters]
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(enumerate(states))})
