"""The output layer fused with its cross-entropy loss, so that only one chunk of tokens has logits at any time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron import hopper
from yunmo_megatron.memory.gradients import WeightGradient, add_product
from yunmo_megatron.memory.softmax_loss import IGNORED, liger_loss, pytorch_loss


class OutputProducts(Protocol):
    """Another way to do the output layer's matrix products, such as in FP8."""

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """`hidden @ weight.T`, contiguous."""

    def backpropagate(
        self, dlogits: Tensor, scaled_hidden: Tensor, weight: Tensor, dhidden: Tensor, dweight: Tensor | None
    ) -> None:
        """Write `dlogits @ weight` to `dhidden`, and add `dlogits.T @ scaled_hidden` to `dweight`."""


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
    products: OutputProducts | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Each token's cross-entropy under the logits `hidden @ weight.T`: in nats, in at least fp32, shaped like `labels`.

    Args:
        hidden: `[..., hidden_size]`, the same on every rank of `group`.
        weight: `[vocabulary / ranks, hidden_size]`: this rank's shard of the output layer.
        labels: `[...]`: ids in the whole vocabulary. A token with a negative label has a loss of 0.
        backend: "pytorch"; "liger", on a GPU; or "hopper", the fastest, where `hopper_obstacle` returns None.
        chunk_tokens: The number of tokens whose logits exist at one time.
        vocab_size: The size of the vocabulary without padding. Padded rows are left out of the softmax.
        group: The tensor-parallel ranks over which the vocabulary is sharded.
        reduce_hidden_gradient: Whether to all-reduce the gradient of `hidden` over `group`. Pass False if the
            caller reduce-scatters it, as under sequence parallelism.
        token_weights: `[...]`, such as the loss mask. Passing it promises that the final loss is a multiple of
            `(losses * token_weights).sum()`; the backward pass fails if it is not. The gradients are then computed
            during the forward pass, so the logits are not recomputed, which saves one matrix product in four.
            If all tokens fit one chunk, its logits are kept, and that product is saved in any case.
        exclusive_weight: A promise that every use of `weight` adds its gradient to `main_grad` itself. See
            `exclusive` in `WeightGradient.finish`.
        products: Takes the place of PyTorch's matrix products. The backend "hopper" has its own.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss, as in PaLM (arXiv:2204.02311).
    """
    if backend == "hopper" and z_loss:
        raise ValueError("backend 'hopper' has no z-loss. Use 'liger' or 'pytorch' with `z_loss`.")
    if backend == "hopper" and products is not None:
        raise ValueError("backend 'hopper' has its own matrix products. Use 'liger' or 'pytorch' with `products`.")
    if backend not in ("hopper", "liger", "pytorch"):
        raise ValueError(f"backend must be 'hopper', 'liger' or 'pytorch', got {backend!r}")
    if backend == "hopper" and (reason := hopper_obstacle(weight, group)):
        raise ValueError(f"backend 'hopper' cannot run here: {reason}. Use 'liger' or 'pytorch'.")
    if backend == "hopper" and hidden.dtype != weight.dtype:
        raise ValueError(
            f"backend 'hopper' needs hidden and weight in one dtype, got {hidden.dtype} and {weight.dtype}"
        )
    if hidden.shape[:-1] != labels.shape:
        raise ValueError(f"hidden {tuple(hidden.shape)} needs one label per token, got labels {tuple(labels.shape)}")
    if group is not None and group.size() == 1:
        group = None
    first_row = 0 if group is None else group.rank() * len(weight)
    chunked_loss = _ChunkedLoss(
        backend=backend,
        chunk_tokens=chunk_tokens,
        unpadded_rows=len(weight) if vocab_size is None else max(0, vocab_size - first_row),
        group=group,
        reduce=reduce_hidden_gradient,
        exclusive=exclusive_weight,
        products=products,
        z_loss=z_loss,
    )
    flat_labels = labels.flatten().masked_fill(labels.flatten() < 0, IGNORED)
    flat_weights = token_weights.flatten() if token_weights is not None and torch.is_grad_enabled() else None
    return _LinearCrossEntropy.apply(hidden.flatten(0, -2), weight, flat_labels, flat_weights, chunked_loss).view(
        labels.shape
    )


def hopper_obstacle(weight: Tensor, group: dist.ProcessGroup | None) -> str | None:
    """Why `linear_cross_entropy` cannot use the backend "hopper" with this `weight` and `group`; None if it can."""
    if group is not None and group.size() > 1:
        return "tensor parallelism"
    if any(size % 8 for size in weight.shape):
        return "sizes that are not multiples of 8"
    return hopper.obstacle(weight.device, weight.dtype)


class _Chunk(NamedTuple):
    """The losses of one chunk of tokens, and their gradients with respect to the logits."""

    rows: slice
    losses: Tensor
    dlogits: Tensor
    """`[tokens, vocabulary / ranks]`. The next chunk may overwrite it."""
    factors: Tensor | float
    """For each token, the factor by which its row of `dlogits` must still be multiplied."""
    products: OutputProducts | None = None

    def backpropagate(
        self, hidden: Tensor, weight: Tensor, dlosses: Tensor, dhidden: Tensor, dweight: Tensor | None
    ) -> None:
        """Add to `dweight`, and write this chunk's rows of `dhidden`, not yet scaled by `dlosses` and `factors`."""
        if self.products is not None:
            scaled = _scale_rows(hidden[self.rows], dlosses[self.rows] * self.factors)
            self.products.backpropagate(self.dlogits, scaled, weight, dhidden[self.rows], dweight)
            return
        torch.mm(self.dlogits, weight, out=dhidden[self.rows])
        if dweight is not None:
            add_product(dweight, self.dlogits.T, _scale_rows(hidden[self.rows], dlosses[self.rows] * self.factors))


@dataclass(frozen=True, kw_only=True)
class _ChunkedLoss:
    """The settings of one `linear_cross_entropy` call, and its loop over the chunks."""

    backend: str
    chunk_tokens: int
    unpadded_rows: int
    group: dist.ProcessGroup | None
    reduce: bool
    exclusive: bool
    products: OutputProducts | None
    z_loss: float

    def chunks(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterator[_Chunk]:
        buffer = hidden.new_empty(0 if self.products else min(len(hidden), self.chunk_tokens), len(weight))
        for start in range(0, len(hidden), self.chunk_tokens):
            rows = slice(start, start + self.chunk_tokens)
            out = buffer[: len(hidden[rows])]
            if self.backend == "hopper":
                from yunmo_megatron.hopper.softmax import softmax_in_product

                losses, factors = softmax_in_product(hidden[rows], weight, labels[rows], self.unpadded_rows, out)
                yield _Chunk(rows, losses, out, factors)
                continue
            if self.products:
                logits = self.products.logits(hidden[rows], weight)
            else:
                logits = torch.mm(hidden[rows], weight.T, out=out)
            logits[:, self.unpadded_rows :] = -torch.inf
            loss = liger_loss if self.backend == "liger" else pytorch_loss
            yield _Chunk(rows, *loss(logits, labels[rows], self.group, self.z_loss), 1.0, self.products)


def _scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))


def _loss_multiple(dlosses: Tensor, token_weights: Tensor) -> Tensor:
    """The scalar c for which `dlosses == c * token_weights`. The check runs on the device, so the host never waits."""
    heaviest = token_weights.abs().argmax(0, keepdim=True)
    multiple = torch.where(token_weights[heaviest] == 0, 0, dlosses[heaviest] / token_weights[heaviest])
    proportional = torch.isclose(dlosses, multiple * token_weights, rtol=1e-4, atol=0) | ~dlosses.isfinite()
    torch._assert_async(proportional.all(), "the loss is not a multiple of (losses * token_weights).sum()")
    return multiple[0]


class _LossContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    weight: Tensor
    chunked_loss: _ChunkedLoss
    gradients_ready: bool
    """Whether the forward pass computed the gradients, up to a factor."""


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _LossContext,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor | None,
        chunked_loss: _ChunkedLoss,
    ) -> Tensor:
        ctx.weight, ctx.chunked_loss, single_chunk = weight, chunked_loss, 0 < len(hidden) <= chunked_loss.chunk_tokens
        sum_dtype = torch.promote_types(hidden.dtype, torch.float32)
        ctx.gradients_ready, token_weights = (
            token_weights is not None and not single_chunk,
            None if token_weights is None else token_weights.to(sum_dtype),
        )
        losses, factors = (hidden.new_empty(len(hidden), dtype=sum_dtype) for _ in range(2))
        dhidden = torch.empty_like(hidden) if ctx.gradients_ready else None
        dweight = torch.zeros_like(weight, dtype=sum_dtype) if ctx.gradients_ready and ctx.needs_input_grad[1] else None
        for chunk in chunked_loss.chunks(hidden, weight, labels):
            losses[chunk.rows], factors[chunk.rows] = chunk.losses, chunk.factors
            if dhidden is not None and token_weights is not None:
                chunk.backpropagate(hidden, weight, token_weights, dhidden, dweight)
        saved = (dhidden, dweight) if ctx.gradients_ready else (hidden, labels, chunk.dlogits if single_chunk else None)
        ctx.save_for_backward(*saved, token_weights, factors)  # type: ignore[arg-type]  # PyTorch accepts None here
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: _LossContext, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        chunked_loss, gradient = ctx.chunked_loss, WeightGradient(ctx.weight) if ctx.needs_input_grad[1] else None
        *saved, token_weights, factors = ctx.saved_tensors
        multiple = None if token_weights is None else _loss_multiple(dlosses, token_weights)
        if ctx.gradients_ready:
            dhidden, dweight = saved
            if gradient and multiple is not None:
                gradient.total.addcmul_(dweight, multiple)
        else:
            hidden, labels, dlogits = saved
            chunks = [_Chunk(slice(None), dlosses, dlogits, factors, chunked_loss.products)]
            dhidden, factors = torch.empty_like(hidden), torch.empty_like(factors)
            # A recomputed chunk may have other factors than it had in the forward pass.
            for chunk in chunked_loss.chunks(hidden, ctx.weight, labels) if dlogits is None else chunks:
                factors[chunk.rows] = chunk.factors
                chunk.backpropagate(hidden, ctx.weight, dlosses, dhidden, gradient.total if gradient else None)
        dhidden = _scale_rows(dhidden, dlosses * factors)
        if chunked_loss.group is not None and chunked_loss.reduce:
            dist.all_reduce(dhidden, group=chunked_loss.group)
        return dhidden, gradient.finish(exclusive=chunked_loss.exclusive) if gradient else None, None, None, None
