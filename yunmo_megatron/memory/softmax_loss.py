"""The cross-entropy of one chunk of logits and its gradient, `softmax - one_hot`, over a sharded vocabulary."""

import torch
import torch.distributed as dist
from torch import Tensor

IGNORED = -100
"""The label of a token that has neither a loss nor a gradient."""
_STRIP_TOKENS = 4096
"""The number of tokens whose logits `pytorch_loss` converts to fp32 at one time."""


def pytorch_loss(
    logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None, z_loss: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Each token's loss, `[tokens]`, and its gradient with respect to the logits, shaped like `logits`.

    Args:
        logits: `[tokens, vocabulary / ranks]`: this rank's shard. It may be overwritten.
        labels: `[tokens]`: ids in the whole vocabulary, or `IGNORED`.
        group: The ranks over which the vocabulary is sharded, or None.
        z_loss: The weight with which the squared log-sum-exp of a token's logits is added to its loss.
    """
    losses = []
    for strip, strip_labels in zip(logits.split(_STRIP_TOKENS), labels.split(_STRIP_TOKENS), strict=True):
        loss, gradient = _softmax_loss(strip, strip_labels, group, z_loss)
        strip.copy_(gradient)
        losses.append(loss)
        del gradient
    return torch.cat(losses), logits


def _softmax_loss(
    logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    local_labels = labels[:, None] - (0 if group is None else group.rank() * logits.shape[1])
    on_this_rank = (local_labels >= 0) & (local_labels < logits.shape[1])
    local_labels = local_labels.masked_fill(~on_this_rank, 0)
    row_max = scores.amax(1, keepdim=True)
    if group is not None:
        dist.all_reduce(row_max, dist.ReduceOp.MAX, group)
    target = scores.sub_(row_max).gather(1, local_labels).masked_fill_(~on_this_rank, 0)
    sums = torch.stack([scores.exp_().sum(1, keepdim=True), target])
    if group is not None:
        dist.all_reduce(sums, group=group)
    counted = labels[:, None] != IGNORED
    losses, factors = sums[0].log() - sums[1], counted / sums[0]
    if z_loss:
        log_sum = sums[0].log() + row_max
        losses, factors = losses + z_loss * log_sum.square(), factors * (1 + 2 * z_loss * log_sum)
    gradient = scores.mul_(factors).scatter_add_(1, local_labels, -on_this_rank.to(scores.dtype))
    return (losses * counted)[:, 0], gradient


def liger_loss(
    logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None, z_loss: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`pytorch_loss` on Liger's Triton kernels, with the same arguments and results."""
    if group is not None and z_loss:  # Liger's kernel for a sharded vocabulary has no such term
        return pytorch_loss(logits, labels, group, z_loss)
    if group is not None:
        from liger_kernel.ops.vocab_parallel_cross_entropy import LigerVocabParallelCEFunction

        with torch.enable_grad():
            leaf = logits.detach().unsqueeze(1).requires_grad_()
            losses = LigerVocabParallelCEFunction.apply(leaf, labels[:, None], group, IGNORED, 0.0, "pytorch", "global")
        return losses.detach()[:, 0], torch.autograd.grad(losses, leaf, torch.ones_like(losses))[0][:, 0]

    # Launch the kernel directly: Liger's wrapper waits for the GPU in order to count and check the labels.
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    losses = torch.zeros(len(logits), device=logits.device)
    liger_cross_entropy_kernel[(len(logits),)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=labels,
        Y_stride=labels.stride(0),
        weight_ptr=None,
        loss_ptr=losses,
        z_loss_ptr=None,
        loss_stride=1,
        token_accuracy_ptr=None,
        token_accuracy_stride=0,
        predicted_tokens_ptr=None,
        predicted_tokens_stride=0,
        n_cols=logits.shape[1],
        n_non_ignore=2,  # the three counts are read only by the mean reduction
        sum_non_ignore_weight=2,
        weight_sum=0.0,
        ignore_index=IGNORED,
        lse_square_scale=z_loss,
        label_smoothing=0.0,
        reduction="none",
        softcap=None,
        RETURN_Z_LOSS=False,
        RETURN_TOKEN_ACCURACY=False,
        RETURN_PREDICTED_TOKENS=False,
        HAS_WEIGHT=False,
        HAS_SOFTCAPPING=False,
        HAS_GRADIENTS=True,
        BLOCK_SIZE=min(32768, 1 << (logits.shape[1] - 1).bit_length()),
        num_warps=32,
    )
    return losses, logits
