"""Checks of the fused operators, for the GPU, for Triton's interpreter, or for plain CPU."""

from functools import partial

import torch
import torch.nn.functional as F

from tests.compare import assert_close, with_gradients


def precision(device):
    return (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 1e-2)


def check_rotary(device="cpu"):
    from yunmo_megatron.fused.rotary import rotate, split_and_rotate

    (dtype, tolerance), angles = precision(device), (torch.rand(9, 6) * 4000).repeat(1, 2).to(device)

    def plain(x):
        turned = torch.complex(x[..., :6], x[..., 6:12]) * torch.exp(1j * angles[:, None, None, :6].double()) * 1.25
        return torch.cat([turned.real, turned.imag, x[..., 12:16]], -1)

    x = torch.randn(9, 2, 3, 24).to(device, dtype)
    actual = with_gradients(lambda x: rotate(x[..., :16], angles, 1.25), x)
    assert_close(actual, with_gradients(plain, x.double()), tolerance)

    def plain_split(mixed):
        q, k, v = mixed.split([48, 16, 16], dim=-1)
        return plain(q.reshape(9, 2, 9, 16)), plain(k), v

    mixed = torch.randn(9, 2, 3, 80).to(device, dtype)
    actual = with_gradients(lambda mixed: split_and_rotate(mixed, angles, 16, 1.25), mixed)
    assert_close(actual, with_gradients(plain_split, mixed.double()), tolerance)


def check_norm(rows, device="cpu"):
    from yunmo_megatron.fused.norm import BranchRMSNorm

    dtype, tolerance = precision(device)
    x, weight, norm = (
        torch.randn(rows, 1, 48).to(device, dtype),
        torch.randn(48).to(device, dtype),
        BranchRMSNorm(48, 1e-5),
    )
    actual = with_gradients(lambda x, weight: torch.func.functional_call(norm, {"weight": weight}, x), x, weight)
    expected = with_gradients(lambda x, weight: (F.rms_norm(x, [48], weight, 1e-5), x * 1), x.double(), weight.double())
    assert_close(actual, expected, tolerance)

    norm.zero_centered_gamma = True
    norm, weight = BranchRMSNorm.sharing(norm), weight / 8
    actual = with_gradients(lambda x, weight: torch.func.functional_call(norm, {"weight": weight}, x), x, weight)
    expected = with_gradients(lambda x, w: (F.rms_norm(x, [48], 1 + w, 1e-5), x * 1), x.double(), weight.double())
    assert_close(actual, expected, tolerance)


def check_experts(device="cpu"):
    """Some experts get no token, and some tokens no expert."""
    from yunmo_megatron.fused.experts import grouped_linear
    from yunmo_megatron.fused.rows import add_rows, sum_rows, take_rows

    (dtype, tolerance), counts = precision(device), [0, 5, 0, 131, 1, 40, 0]
    index, ends = torch.randint(1, 49, (sum(counts),)).to(device), torch.tensor(counts).cumsum(0).int().to(device)
    tensors = [t.to(device, dtype) for t in (torch.randn(50, 32), *torch.randn(len(counts), 16, 32))]

    def plain(x, *weights):
        outs = torch.cat(list(map(F.linear, x[index].split(counts), weights)))
        return outs.new_zeros(50, 16).index_add(0, index, outs)

    def fused(x, *weights, notify=True):
        return sum_rows(grouped_linear(take_rows(x, index), weights, ends, notify=notify), index, 50)

    torch.full((1 << 20,), torch.nan, device=device)  # what an unwritten gradient would then hold
    expected = with_gradients(plain, *(t.double() for t in tensors))
    assert_close(with_gradients(fused, *tensors), expected, tolerance)

    # Buffers as Megatron lays them out: last weight first, with others in between.
    buffers, weights = torch.ones(len(counts), 2, 16, 32, device=device), [t.requires_grad_() for t in tensors[1:]]
    for weight, buffer in zip(reversed(weights), buffers, strict=True):
        weight.main_grad = buffer[0]
    actual = with_gradients(lambda x: fused(x, *weights, notify=False), tensors[0])
    assert_close(actual + [weight.main_grad - 1 for weight in weights], expected, tolerance)
    assert (buffers[:, 1] == 1).all()

    for frozen in (weights[3:4], weights):  # they keep their buffers, which the optimizer goes on reading
        before = [weight.requires_grad_(False).main_grad.clone() for weight in frozen]
        assert_close(with_gradients(lambda x: fused(x, *weights, notify=False), tensors[0]), expected[:2], tolerance)
        assert all(weight.main_grad.equal(old) for weight, old in zip(frozen, before, strict=True))

    total, rows = torch.randn(50, 1100, device=device), torch.randn(len(index), 1100).to(device, dtype)
    expected = total.double().index_add(0, index, rows.double())
    add_rows(total, rows, index)
    assert_close(total, expected, 1e-6)


def check_muon_kernels(device="cpu"):
    from yunmo_megatron.optim import kernels

    normal = partial(torch.randn, device=device, dtype=torch.float16)
    x, addend = normal(2, 264, 72), normal(2, 264, 264)
    addend = addend + addend.mT
    product = kernels.symmetric_product(x, x, addend, 0.5, 2.0, 3.0)
    assert torch.equal(product, product.mT)
    assert_close(product, 0.5 * x.double() @ x.double().mT + 2 * addend + 3 * torch.eye(264, device=device), 1e-3)
    out, factors = normal(2, 72, 264).float(), normal(2).float()
    expected = 0.9 * out + factors[:, None, None] * x.mT
    kernels.scale_and_add(out, x.mT, factors, 0.9)
    assert_close(out, expected, 1e-6)
    x, large = normal(4, 264, 73).float(), normal(1, 1031, 1030)
    x[0], x[1], x[2, -1, -1] = 0, x[1] * 1e12, torch.nan
    for matrices in x, x.mT, x[:, ::2, 1:], x[1:, :1, :1], large:
        expected = matrices.double() / matrices.double().norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
        actual = kernels.normalized(matrices, torch.float32)
        assert actual.is_contiguous()
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0, equal_nan=True)


def check_max_logits_kernel(device="cpu"):
    from tests import oracles
    from tests.attention.cases import assert_max_logits, inputs
    from yunmo_megatron.attention import Documents
    from yunmo_megatron.attention.block import Block
    from yunmo_megatron.attention.max_logits_kernel import raise_max_logits

    (q, k, _), lengths = inputs("grouped", 150, 1, device), [70, 1, 79]
    q[:, :, ::2] *= 3
    values, lse = torch.full((8,), -torch.inf, device=device), oracles.logits(q, k, lengths).logsumexp(-1).float()
    block = Block(scale=q.shape[-1] ** -0.5, causal=True, documents=Documents.from_lengths(lengths))
    raise_max_logits(values, 9.0, q, k, lse, block)
    assert (values > 9).any()
    assert_max_logits(values, q, k, lengths, 9.0)
