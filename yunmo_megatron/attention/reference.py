"""Attention in plain PyTorch, a strip of queries at a time: the kernel for CPU, fp32 and fp64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients

STRIP_TOKENS = 64


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    seed = int(torch.randint(2**62, (), device=q.device)) if block.dropout else None
    generator = _generator(seed, q.device)
    values = _by_group(v, k)
    outs, lses = [], []
    for _, keys, logits in strips(q, k, block):
        lses.append(logits.logsumexp(-1))
        weights = logits.sub_(lses[-1][..., None]).exp_() * _kept(logits, block.dropout, generator)
        outs.append(weights @ values[..., keys, :])
    return Attended(_by_token(torch.cat(outs, -2), q), torch.cat(lses, -1).flatten(1, 2), seed)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    generator = _generator(saved.rng, q.device)
    queries, all_keys, values, douts, outs = (_by_group(t, k) for t in (q, k, v, dout, saved.out))
    lse = saved.lse.unflatten(1, (k.shape[2], -1))[..., None]
    dq, dk, dv = (torch.zeros_like(t) for t in (queries, all_keys, values))
    mean = (douts * outs).sum(-1, keepdim=True)
    for rows, keys, logits in strips(q, k, block):
        weights = logits.sub_(lse[..., rows, :]).exp_()
        kept = _kept(weights, block.dropout, generator)
        dv[..., keys, :] += ((weights * kept).mT @ douts[..., rows, :]).sum(2, keepdim=True)
        dweights = douts[..., rows, :] @ values[..., keys, :].mT * kept
        dlogits = dweights.sub_(mean[..., rows, :]).mul_(weights).mul_(block.scale)
        dq[..., rows, :] = dlogits @ all_keys[..., keys, :]
        dk[..., keys, :] += (dlogits.mT @ queries[..., rows, :]).sum(2, keepdim=True)
    return _by_token(dq, q), _by_token(dk, k), _by_token(dv, v)


def strips(q: Tensor, k: Tensor, block: Block) -> Iterator[tuple[slice, slice, Tensor]]:
    """Rows, the keys that they may see, and their masked, scaled logits `[b, groups, h / groups, rows, keys]`."""
    queries, keys = _by_group(q, k) * block.scale, _by_group(k, k)
    for start in range(0, len(q), STRIP_TOKENS):
        rows = slice(start, min(len(q), start + STRIP_TOKENS))
        first = block.documents.around(start)[0] if block.documents else 0
        seen = slice(first, rows.stop if block.causal else len(k))
        logits = queries[..., rows, :] @ keys[..., seen, :].mT
        if block.causal:
            behind = torch.arange(start, rows.stop, device=q.device)[:, None] - torch.arange(
                first, seen.stop, device=q.device
            )
            hidden = behind < 0
            if block.documents:
                hidden |= behind > block.documents.positions(q.device)[rows, None]
            logits.masked_fill_(hidden, -torch.inf)
        yield rows, seen, logits


def _by_group(tensor: Tensor, k: Tensor) -> Tensor:
    """`[s, b, h, d]` as `[b, groups, h / groups, s, d]`, in at least fp32."""
    grouped = tensor.permute(1, 2, 0, 3).unflatten(1, (k.shape[2], -1))
    return grouped.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def _by_token(grouped: Tensor, like: Tensor) -> Tensor:
    return grouped.flatten(1, 2).permute(2, 0, 1, 3).to(like.dtype).contiguous()


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def _kept(like: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor | float:
    if not dropout:
        return 1.0
    return torch.empty_like(like).bernoulli_(1 - dropout, generator=generator) / (1 - dropout)
