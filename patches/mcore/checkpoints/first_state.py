"""The state of an optimizer that has not stepped yet, which a load writes into and an early save has to store."""

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from torch.optim import Adam, Optimizer


def create_sgd_state(optimizer: Optimizer, config: OptimizerConfig | None = None) -> None:
    """Megatron's `init_state_fn`. From a momentum of zeros, SGD takes the same first step as from none."""
    for group in optimizer.param_groups:
        for param in group["params"] if group["momentum"] else ():
            if optimizer.state[param].get("momentum_buffer") is None:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def create_missing_state(optimizer: MegatronOptimizer) -> None:
    """Give each optimizer in a chain that has no state yet the one that its first step would start from."""
    if hasattr(optimizer, "chained_optimizers"):
        for link in optimizer.chained_optimizers:
            create_missing_state(link)
        return
    inner = optimizer.optimizer
    if inner is None or inner.state or optimizer.init_state_fn is None:
        return
    optimizer.init_state_fn(inner, optimizer.config)
    for group in inner.param_groups if isinstance(inner, Adam) else ():
        for param in group["params"]:
            device = param.device if group["fused"] or group["capturable"] else "cpu"
            inner.state[param]["step"] = torch.zeros((), dtype=torch.float32, device=device)
