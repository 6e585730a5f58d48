"""The Muon optimizer, and the learning rate schedule."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from support.device import create_autocast

NAMES = ("muon", "adamw")
MUON_MOMENTUM = 0.95
ADAMW_BETAS = (0.9, 0.95)


def orthogonalize(x: Tensor) -> Tensor:
    """Move the singular values of x (batch, rows, columns) toward 1 by Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):  # each singular value s becomes 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(Optimizer):
    """Muon (Jordan et al.) for the parameter groups with use_muon=True, and AdamW for the others.

    Muon equalizes the singular values of each update, so weak directions of the gradient are
    learned as fast as strong ones. Unlike torch.optim.Muon, this batches matrices of equal shape
    and does not require bfloat16.
    """

    # Remove the decorators, which import torch._dynamo and so add a second to start-up.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    def __init__(self, groups: Any, **defaults: Any) -> None:
        # With fused=True, load_state_dict moves the step counts to the parameters' device.
        defaults = (
            dict(lr=1e-3, weight_decay=0, amp=False, betas=ADAMW_BETAS, fused=True) | defaults
        )
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            for param in params:
                state = self.state[param]
                if not state:
                    state["exp_avg"] = torch.zeros_like(param)
                    if not group["use_muon"]:
                        state |= dict(exp_avg_sq=torch.zeros_like(param), step=param.new_zeros(()))
            apply_update = self.apply_muon if group["use_muon"] else self.apply_adamw
            apply_update(params, torch.tensor(group["lr"], dtype=torch.float32), group)
        return loss

    def apply_muon(self, params: list[Any], lr: Tensor, group: Any) -> None:
        params_by_shape = defaultdict(list)
        for param in params:
            params_by_shape[param.shape].append(param)
        for shape, matrices in params_by_shape.items():
            grads = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["exp_avg"] for matrix in matrices]
            torch._foreach_lerp_(momenta, grads, 1 - MUON_MOMENTUM)
            nesterov = torch.stack(grads).lerp_(torch.stack(momenta), MUON_MOMENTUM)
            with create_autocast(nesterov.device, group["amp"]):
                updates = orthogonalize(nesterov).float()  # (n_matrices, rows, columns)
            updates *= lr * 0.2 * max(shape) ** 0.5  # AdamW's update RMS, so both can share lr
            torch._foreach_mul_(matrices, (1 - lr * group["weight_decay"]).item())
            torch._foreach_sub_(matrices, updates.contiguous().unbind())

    def apply_adamw(self, params: list[Any], lr: Tensor, group: Any) -> None:
        adamw(
            params,
            grads=[param.grad for param in params],
            exp_avgs=[self.state[param]["exp_avg"] for param in params],
            exp_avg_sqs=[self.state[param]["exp_avg_sq"] for param in params],
            max_exp_avg_sqs=[],
            state_steps=[self.state[param]["step"] for param in params],
            lr=lr.item(),
            weight_decay=group["weight_decay"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )


def create_optimizer(name: str, model: nn.Module, weight_decay: float, amp: bool) -> Optimizer:
    """Muon updates the matrices inside the model's ModuleLists, and so no embedding or head."""
    params = list(model.parameters())
    if name == "adamw":
        return torch.optim.AdamW(params, betas=ADAMW_BETAS, weight_decay=weight_decay, fused=True)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    hidden = {param for stack in stacks for param in stack.parameters() if param.ndim == 2}
    matrices = [param for param in params if param in hidden]
    others = [param for param in params if param not in hidden]
    groups = [dict(params=matrices, use_muon=True), dict(params=others, use_muon=False)]
    return Muon(groups, weight_decay=weight_decay, amp=amp)


def make_lr_schedule(
    peak_lr: float,
    warmup_steps: int,
    total_steps: int | None = None,
    cosine: bool = False,
    decay_fraction: float = 0.3,
) -> Callable[[int], float]:
    """Return a linear warmup to peak_lr. With total_steps, add a linear decay to 0 over the last
    decay_fraction of the steps or, with cosine, a cosine decay to 0.1 * peak_lr."""

    def get_lr(step: int) -> float:
        decay = 1.0
        if total_steps and cosine:
            progress = max(0, step - warmup_steps) / max(1, total_steps - warmup_steps)
            decay = 0.55 + 0.45 * math.cos(math.pi * progress)
        elif total_steps:
            decay = (total_steps + 1 - step) / (decay_fraction * total_steps)
        return peak_lr * min(1, step / max(1, warmup_steps), decay)

    return get_lr
