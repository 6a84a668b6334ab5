"""Inputs and checks for KDA that serve on CPU and on the GPU's kernels."""

import random
from functools import partial

import torch
import torch.distributed as dist

from tests import oracles
from tests.compare import assert_close, random_lengths
from yunmo_megatron.kda import context_parallel, serial_chunk_kda
from yunmo_megatron.kda.layer import KdaLayer, KdaWeights
from yunmo_megatron.sequence import Documents, zigzag_shard

IN_KERNEL = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def kernel_inputs(batch, tokens, heads=2, width=8, states=None, device="cpu"):
    """Raw q, k, v, g and beta; A_log and dt_bias, for a slow decay; and initial states."""
    generator = torch.Generator().manual_seed(tokens)
    normal, dtype = (partial(torch.randn, generator=generator), torch.float32 if device == "cpu" else torch.bfloat16)
    tensors = [normal(batch, tokens, heads, width) for _ in range(4)] + [normal(batch, tokens, heads)]
    wide = [normal(heads) * 0.3, normal(heads * width) - 4, normal(states or batch, heads, width, width)]
    return [x.to(device, dtype) for x in tensors] + [x.to(device) for x in wide]


def call(kernel, **options):
    def run(q, k, v, g, beta, A_log, dt_bias, initial):
        return kernel(
            q,
            k,
            v,
            g,
            beta,
            A_log=A_log,
            dt_bias=dt_bias,
            initial_state=initial,
            output_final_state=True,
            **IN_KERNEL,
            **options,
        )

    return run


def oracle(lengths=None):
    def run(*tensors):
        q, k, v, g, beta, A_log, dt_bias, initial = (x.double() for x in tensors)
        decay = oracles.decay(g, A_log, dt_bias)
        return oracles.delta_rule(oracles.unit(q), oracles.unit(k), v, decay, beta.sigmoid(), initial, lengths)

    return run


def layer_inputs(batch, tokens, device="cpu", heads=4):
    """The input, then the weights in the order of `KdaWeights`."""
    width, hidden, dtype = (4, 12, torch.float32) if device == "cpu" else (128, 64, torch.bfloat16)
    normal, inner = partial(torch.randn, generator=torch.Generator().manual_seed(0)), heads * width

    def matrix(rows, columns):
        return (normal(rows, columns) / columns**0.5).to(device, dtype)

    x, conv, norm = (
        t.to(device, dtype) for t in (normal(batch, tokens, hidden), normal(3 * inner, 1, 4) / 2, 1 + normal(width) / 4)
    )
    gates = [matrix(*shape) for shape in [(width, hidden), (inner, width)] * 2]
    slow_decay = [(normal(heads) * 0.3).to(device), (normal(inner) - 4).to(device)]
    return [x, matrix(3 * inner, hidden), matrix(heads, hidden), conv, *slow_decay, norm, matrix(hidden, inner), *gates]


def check_spread(tokens, layouts, device="cpu"):
    """Head-wise and chunk-wise, plain and serial, on the ranks at hand. Returns how many cases."""
    shard, count = partial(zigzag_shard, rank=dist.get_rank(), ranks=dist.get_world_size(), dim=1), 0
    aligned, straddling = [tokens // 8] * 8, [tokens // 4 + 1, tokens // 2, tokens // 4 - 3, 2]
    for lengths in [
        None,
        aligned,
        straddling,
        *(random_lengths(random.Random(seed), tokens) for seed in range(layouts)),
    ]:
        x, *weights = layer_inputs(1 if lengths else 2, tokens, device)
        leaves = [t.double().requires_grad_() for t in (x, *weights)]
        out = oracles.kda_layer(leaves[0], leaves[1:], lengths)
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(x)
        dx, *dweights = torch.autograd.grad(out, leaves, dout.double())
        expected = [shard(out), shard(dx), *dweights]
        for spread in (context_parallel.headwise, context_parallel.chunkwise):
            for kernel in (None, partial(serial_chunk_kda, segment_size=64)):
                own = [t.clone().requires_grad_() for t in (shard(x), *weights)]
                layer = KdaLayer(weights=KdaWeights(*own[1:]), norm_eps=1e-5, kernel=kernel)
                out = spread(layer, own[0], dist.group.WORLD, Documents.from_lengths(lengths) if lengths else None)
                dx, *dweights = (t.float() for t in torch.autograd.grad(out, own, shard(dout)))
                for gradient in dweights:
                    dist.all_reduce(gradient)
                assert_close([out, dx, *dweights], expected, 1e-5 if device == "cpu" else 4e-2)
                count += 1
    return count
