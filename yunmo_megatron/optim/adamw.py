"""AdamW for the parameters that do not take Muon: on each rank's shards, and with compensation for 16-bit weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from yunmo_megatron.optim.compensated import in_fp32
from yunmo_megatron.optim.dtensors import local, local_gradient

_WIDENED_ELEMENTS = 1 << 24
"""About how many entries of a 16-bit weight are in fp32 at one time."""


def adamw_step(params: Sequence[Tensor], states: Sequence[dict[str, Tensor]], group: dict[str, Any]) -> None:
    """Update `params` by their gradients. `states` has each one's optimizer state, and `group` the hyperparameters."""
    batch = []
    for param, state in zip(params, states, strict=True):
        if "step" not in state:
            state.update({name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}, step=torch.zeros(()))
        state["step"] = state["step"].to(param.device)
        if "compensation" in state:  # fp16 would round small squares to zero, and bf16 would round their decay away
            state["exp_avg_sq"] = state["exp_avg_sq"].float()
        tensors = local(param), local_gradient(param), local(state["exp_avg"]), local(state["exp_avg_sq"])
        if tensors[0].numel() == 0:
            state["step"] += 1
        elif "compensation" in state:
            _compensated_step([*tensors, local(state["compensation"])], state["step"], group)
        else:
            batch.append((*tensors, state["step"]))
    if batch:
        _update(batch, group)


def _compensated_step(tensors: Sequence[Tensor], step: Tensor, group: dict[str, Any]) -> None:
    chunks = -(-tensors[0].numel() // _WIDENED_ELEMENTS)
    for weight, gradient, *moments, compensation in zip(
        *(torch.atleast_1d(tensor).chunk(chunks) for tensor in tensors), strict=True
    ):
        wide = [moment.float() for moment in moments]
        with in_fp32(weight, compensation) as exact:
            _update([(exact, gradient.float(), *wide, step.clone())], group)
        for moment, updated in zip(moments, wide, strict=True):
            moment.copy_(updated)
    step += 1


def _update(batch: Sequence[Sequence[Tensor]], group: dict[str, Any]) -> None:
    weights, gradients, means, squares, steps = map(list, zip(*batch, strict=True))
    adamw(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=all(weight.is_cuda for weight in weights) or None,
        amsgrad=False,
        beta1=group["adamw_betas"][0],
        beta2=group["adamw_betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["adamw_eps"],
        maximize=False,
    )
