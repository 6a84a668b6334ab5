"""The output layer and its cross-entropy in one, a chunk of tokens at a time: the full logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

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
        backend: "pytorch", or "liger" on a GPU.
        vocab_size: Rows from this one on are padding, and stay out of the softmax.
        reduce_hidden_gradient: False leaves each rank its own share of the gradient of `hidden`, for a caller
            that reduce-scatters it.
        token_weights: A promise that what is minimized is some multiple of `(losses * token_weights).sum()`.
            The gradients then come from the forward pass's logits, which saves one matrix product in four.
            A broken promise is an error in the backward pass.
        exclusive_weight: See `WeightGradient.finish`.
    """
    if backend not in ("liger", "pytorch"):
        raise ValueError(f"backend must be 'liger' or 'pytorch', got {backend!r}")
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


@dataclass(frozen=True, kw_only=True)
class _Plan:
    backend: str
    chunk_tokens: int
    real_rows: int
    group: dist.ProcessGroup | None
    reduce: bool
    exclusive: bool

    def chunks(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's rows, losses and logit gradient. The last is valid until the next chunk."""
        loss = liger_loss if self.backend == "liger" else pytorch_loss
        buffer = hidden.new_empty(min(len(hidden), self.chunk_tokens), len(weight))
        for start in range(0, len(hidden), self.chunk_tokens):
            rows = slice(start, start + self.chunk_tokens)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            logits[:, self.real_rows :] = -torch.inf
            yield rows, *loss(logits, labels[rows], self.group)


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, promised: Tensor | None, plan: _Plan
    ) -> Tensor:
        ctx.weight, ctx.plan, ctx.eager = weight, plan, promised is not None
        wide = torch.promote_types(hidden.dtype, torch.float32)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        if promised is None:
            for rows, chunk_losses, _ in plan.chunks(hidden, weight, labels):
                losses[rows] = chunk_losses
            ctx.save_for_backward(hidden, labels)
            return losses
        dhidden, promised = torch.empty_like(hidden), promised.to(wide)
        dweight = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        for rows, chunk_losses, dlogits in plan.chunks(hidden, weight, labels):
            losses[rows] = chunk_losses
            torch.mm(dlogits, weight, out=dhidden[rows])
            if dweight is not None:
                add_product(dweight, dlogits.T, _scaled(hidden[rows], promised[rows]))
        ctx.save_for_backward(dhidden, dweight, promised)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        plan, gradient = ctx.plan, WeightGradient(ctx.weight) if ctx.needs_input_grad[1] else None
        if ctx.eager:
            dhidden, dweight, promised = ctx.saved_tensors
            heaviest = promised.abs().argmax(0, keepdim=True)
            multiple = torch.where(promised[heaviest] == 0, 0, dlosses[heaviest] / promised[heaviest])
            kept = torch.isclose(dlosses, multiple * promised, rtol=1e-4, atol=0) | ~dlosses.isfinite()
            torch._assert_async(kept.all(), "the loss is not a multiple of (losses * token_weights).sum()")
            if gradient:
                gradient.total.addcmul_(dweight, multiple[0])
        else:
            hidden, labels = ctx.saved_tensors
            dhidden = torch.empty_like(hidden)
            for rows, _, dlogits in plan.chunks(hidden, ctx.weight, labels):
                torch.mm(dlogits, ctx.weight, out=dhidden[rows])
                if gradient:
                    add_product(gradient.total, dlogits.T, _scaled(hidden[rows], dlosses[rows]))
        dhidden = _scaled(dhidden, dlosses)
        if plan.group is not None and plan.reduce:
            dist.all_reduce(dhidden, group=plan.group)
        return dhidden, gradient.finish(exclusive=plan.exclusive) if gradient else None, None, None, None
