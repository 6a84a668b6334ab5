"""The rows that QK-Clip would scale in one attention module of a transformers model, by the table of families."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yunmo_megatron.optim.decisions import Decision
from yunmo_megatron.optim.dtensors import local, local_indices
from yunmo_megatron.optim.matrices import Matrices, as_tensor
from yunmo_megatron.optim.qk_clip import ClipRows


class Target(NamedTuple):
    """A weight or bias. It is looked up each time, since FSDP2 swaps a module's parameters."""

    linear: nn.Module
    attribute: str
    dim: int
    """The dimension of its outputs."""
    rows: ClipRows

    @property
    def param(self) -> Tensor:
        return getattr(self.linear, self.attribute)

    def factors(self, gamma: Tensor) -> Tensor:
        """What multiplies this rank's shard, given each head's `gamma`. It broadcasts to the shard's shape."""
        shard, held = local(self.param), as_tensor(local_indices(self.param, self.dim))
        rows = ClipRows(self.rows.heads[held].to(shard.device), self.rows.powers[held].to(shard.device))
        return rows.factors(gamma.to(shard.device)).view(len(held), *[1] * (shard.dim() - 1 - self.dim))


def scale(targets: Iterable[tuple[Target, Tensor]]) -> list[Tensor]:
    """Scale each target's shard in place by its heads' gamma, and return the weights that are not frozen.

    A weight that several layers share is scaled once, by the smallest of their factors.
    """
    factors: dict[Tensor, Tensor] = {}
    for target, gamma in targets:
        if target.param.requires_grad:
            own = target.factors(gamma)
            factors[target.param] = own.minimum(factors.get(target.param, own))
    for param, factor in factors.items():
        local(param).data.mul_(factor)
    return list(factors)


class ClipTargets:
    """The ways to shrink each head's logits in an attention module.

    Attributes:
        heads: The number of heads, or 0 if the table does not show where the queries are made.
        ways: Lists of targets, the preferred first: queries and keys alike where heads have their own keys, and then
            the queries alone.
    """

    def __init__(self, module: nn.Module, decisions: Mapping[Tensor, Decision]) -> None:
        self._linears: dict[nn.Module, Matrices] = {}
        for child in module.children():
            decision = decisions.get(dict(child.named_parameters(recurse=False)).get("weight"))  # type: ignore[arg-type]
            if decision and decision.matrices and len(decision.shape) == 2:
                self._linears[child] = decision.matrices
        self.heads, key_heads = self._count("query"), self._count("key")
        # In MLA only the first channels of a query meet the head's own key.
        own = getattr(module, "qk_nope_head_dim", None) if hasattr(module, "kv_b_proj") else None
        self.ways = [self._targets(True, own)] * (key_heads == self.heads) + [self._targets(False, own)]
        self.ways *= bool(self.heads)

    def first_head(self, local_heads: int) -> int:
        """During a forward pass that sees `local_heads` heads, the first one's index: 0 without tensor parallelism."""
        weight = self.ways[-1][0].param
        if local_heads == self.heads or not isinstance(weight, DTensor):
            return 0
        return local_heads * weight.device_mesh.get_local_rank(weight.device_mesh.ndim - 1)

    def _count(self, name: str) -> int:
        return sum(
            len(rows) // section.head_size
            for linear, matrices in self._linears.items()
            for section, rows in zip(matrices.sections, matrices.rows_of(_outputs(linear, matrices)), strict=False)
            if section.name == name and section.head_size
        )

    def _targets(self, with_keys: bool, own_channels: int | None) -> list[Target]:
        targets = []
        for linear, matrices in self._linears.items():
            outputs = _outputs(linear, matrices)
            heads, powers = torch.zeros(outputs, dtype=torch.long, device="cpu"), torch.zeros(outputs, device="cpu")
            for section, rows in zip(matrices.sections, matrices.rows_of(outputs), strict=False):
                if section.head_size and section.name in ("query", "key")[: 1 + with_keys]:
                    place = torch.arange(len(rows), device="cpu")
                    shared = place % section.head_size >= (own_channels or section.head_size)
                    heads[rows] = place // section.head_size
                    powers[rows] = torch.where(shared | (not with_keys), 1.0, 0.5).to(powers.dtype)
            if powers.any():
                dims = {"weight": int(matrices.transposed), "bias": 0}
                names = dims.keys() & dict(linear.named_parameters(recurse=False))
                targets += [Target(linear, name, dims[name], ClipRows(heads, powers)) for name in sorted(names)[::-1]]
        return targets


def _outputs(linear: nn.Module, matrices: Matrices) -> int:
    return matrices.outputs(cast(Tensor, linear.weight).shape)
