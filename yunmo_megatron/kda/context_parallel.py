"""Context parallelism for a KDA or GDN layer, over a sequence that is sharded in Megatron's zigzag layout.

Each rank gets a partial gradient for the weights. The caller sums these over the ranks, as under data parallelism.
"""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx

from yunmo_megatron.kda.layer import KdaLayer, Projected, channels_of
from yunmo_megatron.sequence import Documents, gather_sequence, scatter_sequence, zigzag_chunks
from yunmo_megatron.sequence.zigzag import zigzag_order


def headwise(layer: KdaLayer, x: Tensor, group: dist.ProcessGroup, documents: Documents | None = None) -> Tensor:
    """Run `layer` as Ulysses runs attention: each rank takes the whole sequence for a share of the heads.

    One all-to-all comes before the convolution and one after the delta rule. The result is shaped like `x`.

    Args:
        layer: The layer, the same on every rank. Its heads must divide among the ranks.
        x: `[b, s / ranks, hidden]`: this rank's shard.
        group: The context-parallel ranks.
        documents: The packed documents of the whole sequence.
    """
    ranks, rank, w = group.size(), group.rank(), layer.weights
    parts = layer.project(x)
    if parts.k.shape[2] % ranks:
        raise ValueError(
            f"{parts.k.shape[2]} KDA heads do not divide among {ranks} ranks; "
            "use chunk-wise KDA (ulysses.kda_mode=chunkwise)"
        )
    order = zigzag_order(x.shape[1] * ranks, ranks, x.device, documents)
    sent = [part.transpose(0, 1).unflatten(2, (ranks, -1)) for part in parts[:5]]
    q, k, v, decay, beta = (part.transpose(0, 1) for part in gather_sequence(sent, group, order)())
    conv = torch.cat([taps.chunk(ranks)[rank] for taps in w.conv.split(channels_of(parts[:3]))])
    local_weights = w._replace(conv=conv, A_log=w.A_log.chunk(ranks)[rank], dt_bias=w.dt_bias.chunk(ranks)[rank])
    local_layer = replace(layer, weights=local_weights)
    out, _ = local_layer.recur(
        local_layer.convolve((q, k, v), documents), parts._replace(decay=decay, beta=beta), documents
    )
    (out,) = scatter_sequence([out.transpose(0, 1)], group, order)()
    return layer.output(out.flatten(2, 3).transpose(0, 1), parts.gate)


def chunkwise(layer: KdaLayer, x: Tensor, group: dist.ProcessGroup, documents: Documents | None = None) -> Tensor:
    """Run `layer` with every rank keeping its tokens, and exchange only recurrent states. Any number of heads works.

    The ranks work in parallel. A chunk's outputs and final state are affine functions of its initial state, so each
    rank first computes those functions for its two chunks. It then gathers all chunks' functions, and composes them
    to get its initial states. The result is shaped like `x`.

    Args:
        layer: The layer, the same on every rank.
        x: `[b, s / ranks, hidden]`: this rank's shard.
        group: The context-parallel ranks.
        documents: The packed documents of the whole sequence, with `zigzag="sample"`.
    """
    if documents is not None and documents.zigzag != "sample":
        raise ValueError(
            "chunk-wise KDA needs the whole sample zigzagged, not each document; "
            "use head-wise KDA (ulysses.kda_mode=headwise)"
        )
    ranks, rank = group.size(), group.rank()
    whole = documents or Documents((0, x.shape[1] * ranks))
    chunks, halves = zigzag_chunks(whole.total, rank, ranks), x.chunk(2, dim=1)
    if len(chunks[0]) < layer.lookback:
        raise ValueError(
            f"chunks of {len(chunks[0])} tokens are shorter than the history that KDA's convolution needs; "
            "use a longer sequence or fewer context-parallel ranks"
        )
    tails = _gather_chunks([half[:, half.shape[1] - layer.lookback :] for half in halves], group)

    indices, results = (rank, 2 * ranks - 1 - rank), []
    for index, chunk, half in zip(indices, chunks, halves, strict=True):
        earlier = tails[index - 1] if index else None
        parts = layer.project(half, earlier)
        conv_documents = whole.window(chunk.start - layer.lookback * bool(index), chunk.stop)
        qkv = layer.convolve(parts[:3], conv_documents, keep=len(chunk))
        resumes = whole.around(chunk.start)[0] < chunk.start
        parts = parts._replace(q=qkv[0], k=qkv[1], v=qkv[2])
        results.append((*_affine_maps(layer, parts, whole.window(chunk.start, chunk.stop), resumes), parts.gate))

    maps = _gather_chunks([state_map for _, _, state_map, _ in results], group)
    width = parts.v.shape[-1]
    initial_states = [torch.zeros_like(maps[0][..., :width])]
    for state_map in maps[: indices[1]]:
        initial_states.append(state_map[..., :width] + state_map[..., width:] @ initial_states[-1])
    outs = []
    for index, (pieces, readout, _, gate) in zip(indices, results, strict=True):
        if readout is not None:
            pieces[0] = pieces[0] + torch.einsum("bshk,bhkv->bshv", readout, initial_states[index].to(readout.dtype))
        outs.append(layer.output(torch.cat(pieces, dim=1), gate))
    # A rank whose chunks both start a document uses no gathered map, but must still join the gather's backward pass.
    return _AddDependency.apply(torch.cat(outs, dim=1), maps[0])


def _affine_maps(
    layer: KdaLayer, parts: Projected, documents: Documents, resumes: bool
) -> tuple[list[Tensor], Tensor | None, Tensor]:
    """One chunk's outputs and final state, as affine functions of its initial state S.

    The delta rule treats each value channel independently. So extra value channels, which start from the identity
    matrix and receive zeros, reveal how S propagates.

    Returns:
        The outputs for S = 0, in consecutive pieces. Then R, `[b, s, h, dk]`, such that R S is to be added to the
        first piece, or None if the chunk starts a document. Then `[B | M]`, `[b, h, dk, dv + dk]`, such that the
        final state is B + M S.
    """
    (batch, _, heads, _), width = parts.v.shape, parts.k.shape[3]
    state_dtype = torch.promote_types(parts.k.dtype, torch.float32)
    cuts = sorted({0, documents.bounds[1] * resumes, documents.bounds[-2], documents.total})
    outs, readout = [], None
    for start, stop in pairwise(cuts):
        piece = Projected(*(part[:, start:stop] for part in parts))
        depends_on_state, initial, v = resumes and start == 0, None, piece.v
        if depends_on_state:
            v = torch.cat([v, v.new_zeros(*v.shape[:3], width)], dim=-1)
            initial = piece.k.new_zeros((batch, heads, width, v.shape[-1]), dtype=state_dtype)
            initial[..., -width:] = torch.eye(width, dtype=state_dtype, device=v.device)
        out, state = layer.recur(
            (piece.q, piece.k, v),
            piece,
            documents.window(start, stop),
            initial_state=initial,
            output_final_state=stop == documents.total,
        )
        if depends_on_state:
            out, readout = out.split([piece.v.shape[-1], width], dim=-1)
        outs.append(out)
    return outs, readout, state if depends_on_state else torch.nn.functional.pad(state, (0, width))


def _gather_chunks(pair: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
    """All-gather one tensor for each of a rank's two chunks, and return those of all chunks in sequence order."""
    first, second = _AllGather.apply(torch.stack(pair), group).unbind(1)
    return [*first, *reversed(second.unbind())]


class _AllGatherContext(FunctionCtx):
    group: dist.ProcessGroup


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _AllGatherContext, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        gathered = tensor.new_empty(group.size(), *tensor.shape)
        dist.all_gather_into_tensor(gathered.view(-1), tensor.view(-1), group)
        return gathered

    @staticmethod
    def backward(ctx: _AllGatherContext, gradient: Tensor) -> tuple[Tensor, None]:
        local_gradient = gradient.new_empty(gradient.shape[1:])
        dist.reduce_scatter_tensor(local_gradient.view(-1), gradient.contiguous().view(-1), group=ctx.group)
        return local_gradient, None


class _DependencyContext(FunctionCtx):
    zeros: Tensor


class _AddDependency(torch.autograd.Function):
    """Returns `tensor`, and gives `other` a zero gradient, so that the backward pass of `other` runs."""

    @staticmethod
    def forward(ctx: _DependencyContext, tensor: Tensor, other: Tensor) -> Tensor:
        ctx.zeros = other.new_zeros(()).expand_as(other)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: _DependencyContext, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.zeros
