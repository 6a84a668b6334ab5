"""Plain PyTorch in place of the experts' GPU kernels, so that all that surrounds them can run on a CPU."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from yunmo_megatron.fused import rows
from yunmo_megatron.hopper import expert_epilogues, experts


def _groups_of(matrix, sources, edges):
    for start, stop in zip(edges.tolist(), edges[1:].tolist(), strict=False):
        yield slice(start, stop), (matrix[start:stop] if sources is None else matrix[sources[start:stop]]).float()


def grouped_product(left, sources, right, form, groups, finish, arguments):
    for weight, (at, x) in zip(right.each, _groups_of(left, sources, groups.edges), strict=True):
        tile = x @ (weight if form == "plain" else weight.T).float()
        if finish is expert_epilogues.store:
            out, targets, _ = arguments
            out[at if targets is None else targets[at]] = tile.to(out)
        elif finish is expert_epilogues.activate:
            factors, gate_up, activation, _ = arguments
            if gate_up is not None:
                gate_up[at] = tile
            activation[at] = _weighted(tile, factors[at])
        else:
            factors, gate_up, dgate_up, activation, dfactors, _ = arguments
            activation[at], differentiate = torch.func.vjp(_weighted, gate_up[at].float(), factors[at])
            dgate_up[at], dfactors[at, 0] = differentiate(tile)


def _weighted(gate_up, factors):
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up * factors[:, None]


def add_weight_gradients(totals, left, right, edges, sources):
    operands = (_groups_of(matrix, index, edges) for matrix, index in zip((left, right), sources, strict=True))
    for total, (_, outer), (_, inner) in zip(totals, *operands, strict=True):
        total += outer.T @ inner


def add_rows(total, x, index, *, keep=True):
    sums = torch.zeros(len(total) + 1, total.shape[1]).index_add_(0, index, x.float())[:-1]
    total.copy_(total + sums if keep else sums)


def install():
    """For a rank that ends after its run: nothing is undone."""
    from yunmo_patches.mcore.feed_forward import in_products, swiglu

    experts.grouped_product, experts.add_weight_gradients = grouped_product, add_weight_gradients
    experts.add_rows = rows.add_rows = add_rows
    experts.Matrices.of = lambda weights: SimpleNamespace(each=weights, shape=weights[0].shape)
    experts.Groups.within = lambda ends, part: SimpleNamespace(
        edges=F.pad(ends, (1, 0)).clamp(part.start, part.stop) - part.start
    )
    in_products.hopper = SimpleNamespace(obstacle=lambda device, dtype: None)
    swiglu.torch = SimpleNamespace(bfloat16=torch.float32)  # the only precision that it accepts
