"""The output layer and its cross-entropy in one, a chunk of tokens at a time: no more logits than that ever exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from yunmo_megatron import hopper
from yunmo_megatron.memory.gradients import WeightGradient, add_product
from yunmo_megatron.memory.softmax_loss import IGNORED, liger_loss, pytorch_loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    backend: str = "pytorch",
    chunk_tokens: int = 4096,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    reduce_hidden_gradient: bool = True,
    token_weights: Tensor | None = None,
    exclusive_weight: bool = False,
) -> Tensor:
    """Each token's loss under the logits `hidden @ weight.T`, shaped as `labels`. A negative label gives 0.

    Args:
        hidden: `[..., width]`, the same on every rank of `group`.
        weight: This rank's `[rows, width]` of the vocabulary.
        backend: "pytorch"; "liger" on a GPU; or "hopper", the fastest, where `hopper_obstacle` gives None.
        vocab_size: Rows from this one on are padding, and stay out of the softmax.
        reduce_hidden_gradient: False leaves each rank its own share of the gradient of `hidden`, for a caller
            that reduce-scatters it.
        token_weights: A promise that what is minimized is some multiple of `(losses * token_weights).sum()`.
            The gradients then come from the forward pass's logits, which saves one matrix product in four.
            A broken promise is an error in the backward pass. Tokens that fit one chunk save that product even
            without one, since the chunk is kept.
        exclusive_weight: See `WeightGradient.finish`.
    """
    if backend not in ("hopper", "liger", "pytorch"):
        raise ValueError(f"backend must be 'hopper', 'liger' or 'pytorch', got {backend!r}")
    if backend == "hopper" and (reason := hopper_obstacle(weight, group)):
        raise ValueError(f"backend 'hopper' cannot run here: {reason}. Use 'liger' or 'pytorch'.")
    if backend == "hopper" and hidden.dtype != weight.dtype:
        raise ValueError(f"hidden states of {hidden.dtype} do not fit a weight of {weight.dtype}")
    if hidden.shape[:-1] != labels.shape:
        raise ValueError(f"hidden states {tuple(hidden.shape)} do not fit labels {tuple(labels.shape)}")
    if group is not None and group.size() == 1:
        group = None
    first_row = 0 if group is None else group.rank() * len(weight)
    plan = _Plan(
        backend=backend,
        chunk_tokens=chunk_tokens,
        real_rows=len(weight) if vocab_size is None else max(0, vocab_size - first_row),
        group=group,
        reduce=reduce_hidden_gradient,
        exclusive=exclusive_weight,
    )
    flat_labels = labels.flatten().masked_fill(labels.flatten() < 0, IGNORED)
    promised = token_weights.flatten() if token_weights is not None and torch.is_grad_enabled() else None
    return _LinearCrossEntropy.apply(hidden.flatten(0, -2), weight, flat_labels, promised, plan).view(labels.shape)


def hopper_obstacle(weight: Tensor, group: dist.ProcessGroup | None) -> str | None:
    if group is not None and group.size() > 1:
        return "tensor parallelism"
    if any(size % 8 for size in weight.shape):
        return "sizes that are no multiples of 8"
    return hopper.obstacle(weight.device, weight.dtype)


class _Chunk(NamedTuple):
    rows: slice
    losses: Tensor
    dlogits: Tensor
    """Valid until the next chunk."""
    factors: Tensor | float
    """What each row of `dlogits` has yet to be multiplied by."""

    def pass_back(
        self, hidden: Tensor, weight: Tensor, dlosses: Tensor, dhidden: Tensor, dweight: Tensor | None
    ) -> None:
        """Add to `dweight`, and write its rows of `dhidden`, which still lack `dlosses` and `factors`."""
        torch.mm(self.dlogits, weight, out=dhidden[self.rows])
        if dweight is not None:
            add_product(dweight, self.dlogits.T, _scaled(hidden[self.rows], dlosses[self.rows] * self.factors))


@dataclass(frozen=True, kw_only=True)
class _Plan:
    backend: str
    chunk_tokens: int
    real_rows: int
    group: dist.ProcessGroup | None
    reduce: bool
    exclusive: bool

    def chunks(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterator[_Chunk]:
        buffer = hidden.new_empty(min(len(hidden), self.chunk_tokens), len(weight))
        for start in range(0, len(hidden), self.chunk_tokens):
            rows = slice(start, start + self.chunk_tokens)
            out = buffer[: len(hidden[rows])]
            if self.backend == "hopper":
                from yunmo_megatron.hopper.softmax import softmax_in_product

                losses, factors = softmax_in_product(hidden[rows], weight, labels[rows], self.real_rows, out)
                yield _Chunk(rows, losses, out, factors)
                continue
            logits = torch.mm(hidden[rows], weight.T, out=out)
            logits[:, self.real_rows :] = -torch.inf
            loss = liger_loss if self.backend == "liger" else pytorch_loss
            yield _Chunk(rows, *loss(logits, labels[rows], self.group), 1.0)


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))


def _multiple(dlosses: Tensor, promised: Tensor) -> Tensor:
    heaviest = promised.abs().argmax(0, keepdim=True)
    multiple = torch.where(promised[heaviest] == 0, 0, dlosses[heaviest] / promised[heaviest])
    kept = torch.isclose(dlosses, multiple * promised, rtol=1e-4, atol=0) | ~dlosses.isfinite()
    torch._assert_async(kept.all(), "the loss is not a multiple of (losses * token_weights).sum()")
    return multiple[0]


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, promised: Tensor | None, plan: _Plan
    ) -> Tensor:
        ctx.weight, ctx.plan, single = weight, plan, 0 < len(hidden) <= plan.chunk_tokens
        wide = torch.promote_types(hidden.dtype, torch.float32)
        ctx.eager, promised = promised is not None and not single, None if promised is None else promised.to(wide)
        losses, factors = (hidden.new_empty(len(hidden), dtype=wide) for _ in range(2))
        dhidden = torch.empty_like(hidden) if ctx.eager else None
        dweight = torch.zeros_like(weight, dtype=wide) if ctx.eager and ctx.needs_input_grad[1] else None
        for chunk in plan.chunks(hidden, weight, labels):
            losses[chunk.rows], factors[chunk.rows] = chunk.losses, chunk.factors
            if dhidden is not None and promised is not None:
                chunk.pass_back(hidden, weight, promised, dhidden, dweight)
        saved = (dhidden, dweight) if ctx.eager else (hidden, labels, chunk.dlogits if single else None)
        ctx.save_for_backward(*saved, promised, factors)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        plan, gradient = ctx.plan, WeightGradient(ctx.weight) if ctx.needs_input_grad[1] else None
        *saved, promised, factors = ctx.saved_tensors
        multiple = None if promised is None else _multiple(dlosses, promised)
        if ctx.eager:
            dhidden, dweight = saved
            if gradient and multiple is not None:
                gradient.total.addcmul_(dweight, multiple)
        else:
            hidden, labels, dlogits = saved
            chunks = [_Chunk(slice(None), dlosses, dlogits, factors)]
            dhidden, factors = torch.empty_like(hidden), torch.empty_like(factors)
            # Made anew, a chunk need not come with the factors that it had.
            for chunk in plan.chunks(hidden, ctx.weight, labels) if dlogits is None else chunks:
                factors[chunk.rows] = chunk.factors
                chunk.pass_back(hidden, ctx.weight, dlosses, dhidden, gradient.total if gradient else None)
        dhidden = _scaled(dhidden, dlosses * factors)
        if plan.group is not None and plan.reduce:
            dist.all_reduce(dhidden, group=plan.group)
        return dhidden, gradient.finish(exclusive=plan.exclusive) if gradient else None, None, None, None
