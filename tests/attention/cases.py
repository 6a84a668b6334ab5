"""Checks of attention that run alike on CPU and on the GPU's kernels."""

import random
from functools import partial

import torch
import torch.distributed as dist

from tests import oracles
from tests.compare import assert_close, random_lengths, with_gradients
from yunmo_megatron.attention import Documents, FusedAttention, MaxLogits, RingAttention, UlyssesAttention
from yunmo_megatron.attention.block import Block
from yunmo_megatron.attention.fused import kernel_for
from yunmo_megatron.attention.history import History
from yunmo_megatron.attention.rectangles import Rectangles
from yunmo_megatron.memory.scan import Piece, serial_scan
from yunmo_megatron.sequence import zigzag_shard

FORMS = {"multi-head": (4, 4, 2, 2), "grouped": (8, 2, 2, 2), "mla": (4, 4, 3, 2)}
"""Heads, key-value heads, and the widths of keys and values in units."""


def inputs(form, tokens, batch=1, device="cpu"):
    heads, groups, width, value_width = FORMS[form]
    unit, dtype = (8, torch.float32) if device == "cpu" else (64, torch.bfloat16)
    generator = torch.Generator().manual_seed(tokens)
    shapes = (heads, width), (groups, width), (groups, value_width)
    return [torch.randn(tokens, batch, h, d * unit, generator=generator).to(device, dtype) for h, d in shapes]


def tolerance(device):
    return 1e-5 if device == "cpu" else 1e-2


def assert_max_logits(found, q, k, lengths, threshold, window=None):
    """Exact above the threshold; at or below it, a bound."""
    exact = oracles.logits(q, k, lengths, window=window).amax((0, 2, 3)).float()
    above = exact > threshold
    assert torch.allclose(found[above], exact[above], rtol=1e-4)
    assert (found[~above] >= exact[~above] - 1e-3).all() and (found[~above] <= threshold).all()


def check_alone(form, tokens, batch, lengths, device="cpu", window=None):
    q, k, v = inputs(form, tokens, batch, device)
    q[:, :, 0] *= 3
    seen = MaxLogits.empty(q.shape[2], 9.0, device)
    documents = Documents.from_lengths(lengths) if lengths else None
    actual = with_gradients(partial(FusedAttention(window=window), documents=documents, max_logits=seen), q, k, v)
    expected = with_gradients(
        partial(oracles.attention, lengths=lengths, window=window), q.double(), k.double(), v.double()
    )
    assert_close(actual, expected, tolerance(device))
    assert_max_logits(seen.values, q, k, lengths, 9.0, window)


def spread(degree, adaptive=False, head_groups=1, window=None):
    """Ulysses within neighbouring groups of `degree` ranks, and a ring across them."""
    world = dist.get_world_size()
    inner, _ = dist.new_subgroups(degree)
    ring, _ = dist.new_subgroups_by_enumeration([list(range(first, world, degree)) for first in range(degree)])
    core = FusedAttention(window=window) if degree == world else RingAttention(ring, adaptive=adaptive, window=window)
    return UlyssesAttention(core, inner, head_groups=head_groups)


def check_spread(tokens, layouts, device="cpu", window=None):
    """Every algorithm, form and packing on the ranks at hand, against the oracle. Returns how many cases."""
    rank, world, count = dist.get_rank(), dist.get_world_size(), 0
    shard = partial(zigzag_shard, rank=rank, ranks=world)
    ways = [
        (world, False, 1),
        (1, False, 1),
        (1, True, 1),
        *([(2, False, 1), (2, True, 2)] if world == 4 else [(2, False, 2)]),
    ]
    modules = [spread(*way, window) for way in ways]
    for form in FORMS:
        for lengths in [None, *(random_lengths(random.Random(seed), tokens) for seed in range(layouts))]:
            whole = inputs(form, tokens, 1 if lengths else 2, device)
            leaves = [x.double().requires_grad_() for x in whole]
            out = oracles.attention(*leaves, lengths, window=window)
            dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(whole[0])
            expected = [shard(x) for x in (out, *torch.autograd.grad(out, leaves, dout.double()))]
            for module in modules:
                own, seen = (
                    [shard(x).requires_grad_() for x in whole],
                    MaxLogits.empty(whole[0].shape[2], 3.0, device),
                )
                out = module(*own, documents=Documents.from_lengths(lengths) if lengths else None, max_logits=seen)
                assert_close([out, *torch.autograd.grad(out, own, shard(dout))], expected, tolerance(device))
                dist.all_reduce(seen.values, dist.ReduceOp.MAX)
                assert_max_logits(seen.values, *whole[:2], lengths, 3.0, window)
                count += 1
    return count


def check_by_segments(form, tokens, segment, device="cpu", window=None):
    q, k, v = inputs(form, tokens, 2, device)
    seen, block = MaxLogits.empty(q.shape[2], 0.0, device), Block(scale=q.shape[3] ** -0.5, causal=True, window=window)

    def by_segments(*tensors):
        def step(rows, parts, carried, weights):
            return [history.attend(range(tokens)[rows], *parts, block, seen)], ()

        history, chunks = History(range(tokens)), [slice(at, at + segment) for at in range(0, tokens, segment)]
        pieces = [Piece([rows] * 3, [rows], partial(step, rows), revisited=rows.stop < tokens) for rows in chunks]
        return serial_scan(pieces, tensors, [], [(*q.shape[:3], v.shape[3])])[0]

    expected = with_gradients(partial(oracles.attention, window=window), q.double(), k.double(), v.double())
    assert_close(with_gradients(by_segments, q, k, v), expected, tolerance(device))
    assert_max_logits(seen.values, q, k, None, 0.0, window)


def check_rectangles(kernel, queries, keys, device="cpu"):
    def plain(q, k, v):
        return torch.einsum("bhqk,kbhd->qbhd", (torch.einsum("qbhd,kbhd->bhqk", q, k) * block.scale).softmax(-1), v)

    q, (_, k, v) = inputs("mla", queries, 1, device)[0], inputs("mla", keys + 1, 1, device)
    k, v, block = k[1:], v[1:], Block(scale=q.shape[3] ** -0.5, causal=False, recurring=False)
    kernel = kernel or kernel_for(q, k, v, block)
    assert isinstance(kernel, Rectangles)
    saved, leaves = kernel.forward(q, k, v, block), [x.double().requires_grad_() for x in (q, k, v)]
    dout, out = torch.randn_like(saved.out), plain(*leaves)
    expected = [out, *torch.autograd.grad(out, leaves, dout.double())]
    assert_close([saved.out, *kernel.backward(dout, q, k, v, block, saved)], expected, tolerance(device))
