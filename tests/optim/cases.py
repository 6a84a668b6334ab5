"""Checks of Muon that run alike on CPU and on the GPU's kernels."""

import torch
import torch.distributed as dist

from tests import oracles
from tests.compare import assert_close
from yunmo_megatron.optim import Matrices, MuonClip, Section
from yunmo_megatron.optim.layout import weight_parts
from yunmo_megatron.optim.matrices import pieces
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


def check_whole_matrices(device="cpu"):
    """Two steps on fused, stacked, tall and wide weights that share batches, and on one that fits no batch.

    The first step scales the gradients, as it does for Megatron's clipping.
    """
    weights = [((48, 72), [8, 16]), ((72, 16), None), ((2, 32, 72), [1, 1]), ((16, 16), None), ((20, 12), None)]
    for dtype, nesterov, tolerance in (
        (torch.float32, False, 1e-4),
        (torch.float32, True, 1e-4),
        (torch.float16, False, 1e-2),
    ):
        layouts = {}
        for shape, sections in weights:
            stack = Matrices(*(Section("", size) for size in sections or ()))
            parts = pieces(stack, shape) if len(shape) == 3 else weight_parts(shape, sections=sections)
            layouts[torch.randn(shape).to(device, dtype).requires_grad_()] = Layout(parts)
        optimizer = MuonClip([{"params": list(layouts), "apply_muon": True}], lr=1e-2, momentum=0.5, nesterov=nesterov)
        optimizer.layouts, optimizer.bucket_elements = layouts, 3 * 16 * 72
        first = [param.detach().to("cpu", torch.float64) for param in layouts]
        expected, momenta = [own.clone() for own in first], [torch.zeros_like(own) for own in first]
        optimizer._gradient_scale = torch.tensor(3.0, device=device)
        for scale in (3, 1):
            for param, (shape, sections), weight, momentum in zip(layouts, weights, expected, momenta, strict=True):
                param.grad = torch.randn(shape).to(param)
                gradient = scale * param.grad.double().cpu()
                momentum.mul_(0.5).add_(gradient)
                source = (gradient + 0.5 * momentum if nesterov else momentum).view(-1, *shape[-2:])
                weight.mul_(1 - 1e-3).sub_(
                    1e-2 * torch.stack([expected_update(own, sections) for own in source]).view(shape)
                )
            optimizer.step()
        reached = [
            param.double().cpu() + optimizer.state[param].get("compensation", torch.zeros(())).cpu()
            for param in layouts
        ]
        changes = ([own - start for own, start in zip(end, first, strict=True)] for end in (reached, expected))
        assert_close(*changes, 2 * tolerance if device == "cpu" else 2e-2)
        assert_close([optimizer.momentum_of(param) for param in layouts], momenta, tolerance / 10)
