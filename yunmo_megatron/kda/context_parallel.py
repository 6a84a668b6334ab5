"""A KDA layer over a sequence whose zigzag chunks are spread over ranks.

`x` is this rank's `[b, s / ranks, hidden]`, and `documents` describes the whole sequence. Each rank gets its own
share of the weights' gradients, to be summed over the ranks as under data parallelism.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.kda.layer import KdaLayer, Projected
from yunmo_megatron.sequence import Documents, gather_sequence, scatter_sequence, zigzag_chunks
from yunmo_megatron.sequence.zigzag import zigzag_order


def headwise(layer: KdaLayer, x: Tensor, group: dist.ProcessGroup, documents: Documents | None = None) -> Tensor:
    """Trade tokens for heads around the convolution and the delta rule: one all-to-all each way."""
    ranks, rank, w = group.size(), group.rank(), layer.weights
    if len(w.A_log) % ranks:
        raise ValueError(f"{len(w.A_log)} KDA heads do not divide among {ranks} ranks; use the chunk-wise form")
    order = zigzag_order(x.shape[1] * ranks, ranks, x.device, documents)
    parts = layer.project(x)
    sent = [part.transpose(0, 1).unflatten(2, (ranks, -1)) for part in parts[:5]]
    q, k, v, decay, beta = (part.transpose(0, 1) for part in gather_sequence(sent, group, order)())
    conv = w.conv.unflatten(0, (3, ranks, -1))[:, rank].flatten(0, 1)
    own_heads = w._replace(conv=conv, A_log=w.A_log.chunk(ranks)[rank], dt_bias=w.dt_bias.chunk(ranks)[rank])
    own = replace(layer, weights=own_heads)
    out, _ = own.recur(own.convolve((q, k, v), documents), parts._replace(decay=decay, beta=beta), documents)
    (out,) = scatter_sequence([out.transpose(0, 1)], group, order)()
    return layer.output(out.flatten(2, 3).transpose(0, 1), parts.gate)


def chunkwise(layer: KdaLayer, x: Tensor, group: dist.ProcessGroup, documents: Documents | None = None) -> Tensor:
    """Keep the tokens, and pass the state from chunk to chunk. Any number of ranks works.

    No rank waits for the one before. A chunk's outputs and final state are affine in the state that enters it,
    so each chunk first finds those two maps; composing the ranks' maps then gives every entering state.
    """
    if documents is not None and documents.zigzag != "sample":
        raise ValueError("chunk-wise KDA needs the whole sample zigzagged, not each document; use head-wise")
    ranks, rank = group.size(), group.rank()
    whole = documents or Documents((0, x.shape[1] * ranks))
    chunks, halves = zigzag_chunks(whole.total, rank, ranks), x.chunk(2, dim=1)
    if len(chunks[0]) < layer.lookback:
        raise ValueError(f"chunks of {len(chunks[0])} tokens are shorter than the convolution's reach")
    tails = _gather_chunks([half[:, half.shape[1] - layer.lookback :] for half in halves], group)

    indices, results = (rank, 2 * ranks - 1 - rank), []
    for index, chunk, half in zip(indices, chunks, halves, strict=True):
        earlier = tails[index - 1] if index else None
        parts = layer.project(half, earlier)
        reach = whole.window(chunk.start - layer.lookback * bool(index), chunk.stop)
        qkv = layer.convolve(parts[:3], reach, keep=len(chunk))
        resumes = whole.around(chunk.start)[0] < chunk.start
        parts = parts._replace(q=qkv[0], k=qkv[1], v=qkv[2])
        results.append((*_affine_maps(layer, parts, whole.window(chunk.start, chunk.stop), resumes), parts.gate))

    maps = _gather_chunks([state_map for _, _, state_map, _ in results], group)
    width = parts.v.shape[-1]
    entering = [torch.zeros_like(maps[0][..., :width])]
    for state_map in maps[: indices[1]]:
        entering.append(state_map[..., :width] + state_map[..., width:] @ entering[-1])
    outs = []
    for index, (pieces, readout, _, gate) in zip(indices, results, strict=True):
        if readout is not None:
            pieces[0] = pieces[0] + torch.einsum("bshk,bhkv->bshv", readout, entering[index].to(readout.dtype))
        outs.append(layer.output(torch.cat(pieces, dim=1), gate))
    # A rank whose chunks all open a document must still join the gather's backward pass.
    return _Tie.apply(torch.cat(outs, dim=1), maps[0])


def _affine_maps(
    layer: KdaLayer, parts: Projected, documents: Documents, resumes: bool
) -> tuple[list[Tensor], Tensor | None, Tensor]:
    """Outputs from a zero state; how the first piece's outputs read the entering state S; and `[B | M]`.

    The chunk ends in the state B + M S. The recurrence treats value channels alike and apart, so extra channels
    that start from the identity and receive only zeros trace what becomes of S.
    """
    batch, _, heads, width = parts.k.shape
    wide = torch.promote_types(parts.k.dtype, torch.float32)
    cuts = sorted({0, documents.bounds[1] * resumes, documents.bounds[-2], documents.total})
    outs, readout = [], None
    for start, stop in pairwise(cuts):
        own = Projected(*(part[:, start:stop] for part in parts))
        traced, initial, v = resumes and start == 0, None, own.v
        if traced:
            v = torch.cat([v, torch.zeros_like(own.k)], dim=-1)
            initial = own.k.new_zeros((batch, heads, width, v.shape[-1]), dtype=wide)
            initial[..., -width:] = torch.eye(width, dtype=wide, device=v.device)
        out, state = layer.recur(
            (own.q, own.k, v),
            own,
            documents.window(start, stop),
            initial_state=initial,
            output_final_state=stop == documents.total,
        )
        if traced:
            out, readout = out.split([own.v.shape[-1], width], dim=-1)
        outs.append(out)
    return outs, readout, state if traced else torch.nn.functional.pad(state, (0, width))


def _gather_chunks(pair: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
    """From each rank's tensors for its two chunks to every chunk's, in the order of the sequence."""
    first, second = _AllGather.apply(torch.stack(pair), group).unbind(1)
    return [*first, *reversed(second.unbind())]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        gathered = tensor.new_empty(group.size(), *tensor.shape)
        dist.all_gather_into_tensor(gathered.view(-1), tensor.view(-1), group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.new_empty(gradient.shape[1:])
        dist.reduce_scatter_tensor(own.view(-1), gradient.contiguous().view(-1), group=ctx.group)
        return own, None


class _Tie(torch.autograd.Function):
    """`tensor`, with a zero gradient for `other`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, other: Tensor) -> Tensor:
        ctx.zeros = other.new_zeros(()).expand_as(other)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.zeros
