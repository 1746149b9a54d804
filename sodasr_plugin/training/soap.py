"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient covariance.

Layers of the same shape are stacked and updated together. Updating them one at a time would add a third to a small
network's iteration time.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_EIGENBASIS_UPDATE_INTERVAL = 10
_MAX_PRECONDITIONED_SIZE = 1024
"""A larger dimension is not preconditioned."""

MatricesByDimension = dict[int, Tensor]
"""A stack of square matrices for each preconditioned dimension of a stack of tensors."""


class SOAP(torch.optim.Optimizer):
    """The first step only initializes the eigenbases. A stack's state is stored under its first parameter."""

    def __init__(
        self, parameters: Iterable[Any], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        stacks: dict[torch.Size, list[Tensor]] = {}
        for parameter in self.param_groups[0]["params"]:
            stacks.setdefault(parameter.shape, []).append(parameter)
        self._stacks = list(stacks.values())

    def matches_state(self, moments: dict[int, dict[str, Any]]) -> bool:
        """Return whether a stored state has the sizes of these stacks."""
        positions = {id(parameter): position for position, parameter in enumerate(self.param_groups[0]["params"])}
        sizes = {positions[id(stack[0])]: len(stack) * stack[0].numel() for stack in self._stacks}
        return all(sizes.get(position) == entry["exp_avg"].numel() for position, entry in moments.items())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        options = self.param_groups[0]
        for stack in self._stacks:
            if all(parameter.grad is None for parameter in stack):
                continue
            gradients = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in stack])
            # A kernel's taps count as one dimension.
            gradients = gradients.flatten(3) if gradients.ndim > 3 else gradients
            update = _compute_update(gradients.contiguous(), self.state[stack[0]], options).view(-1, *stack[0].shape)
            if options["weight_decay"]:
                torch._foreach_mul_(stack, 1 - options["lr"] * options["weight_decay"])
            torch._foreach_sub_(stack, update.unbind(), alpha=options["lr"])


def _compute_update(gradients: Tensor, state: dict[Any, Any], options: dict[str, Any]) -> Tensor:
    beta1, beta2 = options["betas"]
    dims = [
        dim
        for dim in range(1, gradients.ndim)
        if gradients.ndim > 2 and 1 < gradients.shape[dim] <= _MAX_PRECONDITIONED_SIZE
    ]
    rows = {dim: gradients.movedim(dim, 1).flatten(2) for dim in dims}
    preconditioners = {dim: entry @ entry.mT for dim, entry in rows.items()}
    if not state:
        # Doubles, on the CPU: the spreads of one gradient are singular, and Apple's GPU has neither.
        eigenbases = {
            dim: torch.linalg.eigh(entry.cpu().double())[1].flip(2).to(entry) for dim, entry in preconditioners.items()
        }
        state |= {
            "step": 0,
            "eigenbases": eigenbases,
            "preconditioners": {dim: (1 - beta2) * entry for dim, entry in preconditioners.items()},
        }
        state |= {"exp_avg": torch.zeros_like(gradients), "exp_avg_sq": torch.zeros_like(gradients)}
        return torch.zeros_like(gradients)

    count = state["step"] = state["step"] + 1
    projected = _project_gradient(gradients, state["eigenbases"])
    mean, square = (
        state["exp_avg"].lerp_(projected, 1 - beta1),
        state["exp_avg_sq"].lerp_(projected.square(), 1 - beta2),
    )
    bias_correction = (1 - beta2**count) ** 0.5 / (1 - beta1**count)
    update = _project_back(mean * bias_correction / square.sqrt().add_(options["eps"]), state["eigenbases"])
    for dim, preconditioner in preconditioners.items():
        state["preconditioners"][dim].lerp_(preconditioner, 1 - beta2)
    if count % _EIGENBASIS_UPDATE_INTERVAL == 0:
        _update_eigenbases(state)
    return update


def _update_eigenbases(state: dict[Any, Any]) -> None:
    """Run one power iteration. Eigenvectors stay sorted by eigenvalue, and the moments are reordered with them."""
    mean = _project_back(state["exp_avg"], state["eigenbases"])
    for dim, eigenbases in state["eigenbases"].items():
        stretched = state["preconditioners"][dim] @ eigenbases
        order = (eigenbases * stretched).sum(1).argsort(dim=1, descending=True, stable=True)
        state["eigenbases"][dim] = torch.linalg.qr(stretched.take_along_dim(order[:, None], 2))[0].contiguous()
        along = [-1 if entry == dim else 1 for entry in range(1, mean.ndim)]
        state["exp_avg_sq"] = state["exp_avg_sq"].take_along_dim(order.view(len(order), *along), dim)
    state["exp_avg"] = _project_gradient(mean, state["eigenbases"])


def _project_gradient(stack: Tensor, eigenbases: MatricesByDimension) -> Tensor:
    """Multiply each dimension by its eigenbasis.

    Each product rotates that dimension to the end, avoiding transposes.
    """
    shape = stack.shape
    for dim in range(1, len(shape)) if eigenbases else ():
        stack = stack.reshape(shape[0], shape[dim], -1).mT
        stack = stack @ eigenbases[dim] if dim in eigenbases else stack
    return stack.reshape(shape)


def _project_back(stack: Tensor, eigenbases: MatricesByDimension) -> Tensor:
    return _project_gradient(stack, {dim: entry.mT for dim, entry in eigenbases.items()})
