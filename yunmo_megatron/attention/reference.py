"""Attention in plain PyTorch: the `Kernel` for CPU tensors, and for fp32 and fp64 on any device.

It works on a strip of `STRIP_TOKENS` queries at a time, so its memory is linear in the sequence length.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients

STRIP_TOKENS = 64


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    """See `Kernel.forward`."""
    seed = int(torch.randint(2**62, (), device=q.device)) if block.dropout else None
    generator = _generator(seed, q.device)
    values = _by_group(v, k)
    outs, lses = [], []
    for _, keys, logits in strips(q, k, block):
        lses.append(logits.logsumexp(-1))
        weights = logits.sub_(lses[-1][..., None]).exp_() * _dropout_mask(logits, block.dropout, generator)
        outs.append(weights @ values[..., keys, :])
    return Attended(_by_token(torch.cat(outs, -2), q), torch.cat(lses, -1).flatten(1, 2), seed)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    """See `Kernel.backward`."""
    generator = _generator(saved.rng, q.device)
    queries, all_keys, values, douts, outs = (_by_group(t, k) for t in (q, k, v, dout, saved.out))
    lse = saved.lse.unflatten(1, (k.shape[2], -1))[..., None]
    dq, dk, dv = (torch.zeros_like(t) for t in (queries, all_keys, values))
    mean = (douts * outs).sum(-1, keepdim=True)
    for rows, keys, logits in strips(q, k, block):
        weights = logits.sub_(lse[..., rows, :]).exp_()
        dropout_mask = _dropout_mask(weights, block.dropout, generator)
        dv[..., keys, :] += ((weights * dropout_mask).mT @ douts[..., rows, :]).sum(2, keepdim=True)
        dweights = douts[..., rows, :] @ values[..., keys, :].mT * dropout_mask
        dlogits = dweights.sub_(mean[..., rows, :]).mul_(weights).mul_(block.scale)
        dq[..., rows, :] = dlogits @ all_keys[..., keys, :]
        dk[..., keys, :] += (dlogits.mT @ queries[..., rows, :]).sum(2, keepdim=True)
    return _by_token(dq, q), _by_token(dk, k), _by_token(dv, v)


def strips(q: Tensor, k: Tensor, block: Block) -> Iterator[tuple[slice, slice, Tensor]]:
    """Compute the logits one strip of queries at a time. The arguments are as for `Kernel.forward`.

    Yields:
        The strip's slice of the queries, the slice of the keys that they may attend to, and the scaled and masked
        logits `[b, h_kv, h / h_kv, queries, keys]`, in at least fp32.
    """
    queries, keys = _by_group(q, k) * block.scale, _by_group(k, k)
    for start in range(0, len(q), STRIP_TOKENS):
        rows = slice(start, min(len(q), start + STRIP_TOKENS))
        first = block.documents.around(start)[0] if block.documents else 0
        first = max(first, start + 1 - block.window) if block.window else first
        visible = slice(first, rows.stop if block.causal else len(k))
        logits = queries[..., rows, :] @ keys[..., visible, :].mT
        if block.causal:
            distance = torch.arange(start, rows.stop, device=q.device)[:, None] - torch.arange(
                first, visible.stop, device=q.device
            )
            masked = (distance < 0) | (distance >= (block.window or len(k)))
            if block.documents:
                masked |= distance > block.documents.positions(q.device)[rows, None]
            logits.masked_fill_(masked, -torch.inf)
        yield rows, visible, logits


def _by_group(tensor: Tensor, k: Tensor) -> Tensor:
    """`[s, b, h, d]` as `[b, h_kv, h / h_kv, s, d]`, in at least fp32."""
    grouped = tensor.permute(1, 2, 0, 3).unflatten(1, (k.shape[2], -1))
    return grouped.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def _by_token(grouped: Tensor, like: Tensor) -> Tensor:
    return grouped.flatten(1, 2).permute(2, 0, 1, 3).to(like.dtype).contiguous()


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def _dropout_mask(like: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor | float:
    if not dropout:
        return 1.0
    return torch.empty_like(like).bernoulli_(1 - dropout, generator=generator) / (1 - dropout)
