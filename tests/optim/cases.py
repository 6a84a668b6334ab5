"""A check of sharded Muon that runs alike on CPU and on the GPU's kernels."""

import torch
import torch.distributed as dist

from tests import oracles
from tests.compare import assert_close
from yunmo_megatron.optim import MuonClip
from yunmo_megatron.optim.layout import weight_parts
from yunmo_megatron.optim.muonclip import Layout

WEIGHTS = {
    "gated attention": ((96, 32), 0, [8, 8, 4, 4]),
    "fewer groups than ranks": ((48, 32), 0, [32, 8, 8]),
    "tall": ((128, 24), 0, None),
    "wide": ((24, 128), 1, None),
    "split along its short side": ((16, 72), 0, None),
    "square": ((40, 40), 0, None),
    "replicated": ((20, 36), None, None),
}
"""The whole shape, the dimension that is split, and the repeating pattern of logical matrices."""


def expected_update(gradient, sections):
    sections = sections or [len(gradient)]
    blocks = gradient.view(-1, sum(sections), gradient.shape[1]).split(sections, dim=1)
    return torch.cat([oracles.muon_update(block.flatten(0, 1)).view(block.shape) for block in blocks], 1).flatten(0, 1)


def sharded_optimizer(weights, bucket_elements, device="cpu"):
    """Returns it, and each parameter's expected update."""
    rank, ranks, layouts, expected = dist.get_rank(), dist.get_world_size(), {}, []
    torch.manual_seed(0)
    for shape, split, sections in weights:
        gradient = torch.randn(shape) * torch.rand(shape[0], 1)
        own, update = (
            t if split is None else t.chunk(ranks, split)[rank] for t in (gradient, expected_update(gradient, sections))
        )
        param = torch.zeros(own.shape, device=device, requires_grad=True)
        param.grad = own.contiguous().to(device)
        parts = weight_parts(own.shape, split=split, rank=rank, ranks=ranks, sections=sections)
        layouts[param] = Layout(parts, dist.group.WORLD)
        expected.append(-update)
    optimizer = MuonClip(list(layouts), lr=1.0)
    optimizer.layouts, optimizer.bucket_elements = layouts, bucket_elements
    return optimizer, expected


def check_sharded(device="cpu"):
    """Returns the replicated weight, which must be the same on every rank to the bit."""
    large = [((4096, 512), 0, None)] if device == "cuda" else [((1024, 16), 0, None)]
    for weights in (large, [WEIGHTS["replicated"]], list(WEIGHTS.values())):  # then some ranks own nothing
        for bucket_elements in (1, 1 << 20):
            optimizer, expected = sharded_optimizer(weights, bucket_elements, device)
            optimizer.step()
            assert_close(list(optimizer.layouts), expected, 1e-4 if device == "cpu" else 2e-2)
    return list(optimizer.layouts)[-1].tolist()
