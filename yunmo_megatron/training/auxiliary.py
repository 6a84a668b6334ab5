"""A step's auxiliary losses and the load on its experts, summed on the device so that the host need not wait."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor

_ROUTER_LOSSES = "load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss"


class AuxiliaryFigures:
    """Each figure is a ratio of two sums over all ranks, so ranks that see the same tokens do not change it."""

    def __init__(self, config: TransformerConfig, device: str) -> None:
        depths, experts = config.mtp_num_layers or 0, config.num_moe_experts or 0
        self.router_losses = _ROUTER_LOSSES if experts else ()
        self.names = [*self.router_losses, *(f"mtp_{depth + 1}_loss" for depth in range(depths))]
        self.routed = torch.zeros(config.num_layers + depths, experts, dtype=torch.int64, device=device)
        """`[layers, experts]`: the tokens that this rank's routers have sent to each expert in this step."""

    def count(self, layer: int, routes: Tensor) -> None:
        """`layer` counts from 1. `routes` is bool `[tokens, experts]`, or indices `[tokens, k]` with -1 for none."""
        row = self.routed[layer - 1]
        if routes.dtype == torch.bool:
            row += routes.sum(0)
        else:
            chosen = routes.flatten().long()
            row.index_add_(0, chosen.clamp(min=0), (chosen >= 0).long())

    def sums(self) -> Tensor:
        """The step's sums over all ranks, for `figures`. Call it before Megatron logs the step and clears its own."""
        losses = self.routed.new_zeros(2, len(self.names), dtype=torch.float64)
        if not self.names:
            return losses.flatten()
        tracked, heads = get_moe_metrics_tracker().metrics, MTPLossLoggingHelper.tracker
        for index, name in enumerate(self.router_losses):
            if entry := tracked.get(name):  # each rank of its `reduce_group` holds a part of a layer's loss
                losses[0, index] = entry.values.sum() * (entry.reduce_group.size() if entry.reduce_group else 1)
                losses[1, index] = entry.values.count_nonzero() * get_num_microbatches()
        of_heads = losses[:, len(self.router_losses) :]
        if heads.get("per_token"):
            of_heads[0], of_heads[1] = heads["loss_sums"], heads["loss_token_counts"]
        elif "loss_values" in heads:
            of_heads[0].copy_(heads["loss_values"])
            of_heads[1].fill_(get_num_microbatches())
        sums = torch.cat([losses.flatten(), self.routed.flatten().double()])
        self.routed.zero_()
        dist.all_reduce(sums)
        return sums

    def figures(self, sums: Sequence[float]) -> dict[str, dict[str, float]]:
        """The keys `aux_losses` and `expert_load` of a step's record, where the model has them."""
        count, figures = len(self.names), {}
        pairs = zip(self.names, sums[:count], sums[count : 2 * count], strict=True)
        if losses := {name: total / parts for name, total, parts in pairs if parts}:
            figures["aux_losses"] = losses
        routed = np.array(sums[2 * count :]).reshape(self.routed.shape)
        if len(routed := routed[routed.any(1)]):
            load = routed / routed.mean(1, keepdims=True)
            figures["expert_load"] = {
                "max": float(load.max()),
                "min": float(load.min()),
                "idle": int((load == 0).sum()),
            }
        return figures
