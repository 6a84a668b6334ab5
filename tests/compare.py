"""Comparing results by relative error."""

import torch


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def assert_close(actual, expected, tolerance):
    """For tensors, or lists or dicts of them. NaN never passes."""
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    if not isinstance(expected, dict):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    assert actual.keys() == expected.keys()
    errors = {key: relative_error(actual[key], expected[key]) for key in expected}
    assert all(error <= tolerance for error in errors.values()), {k: e for k, e in errors.items() if not e <= tolerance}


def with_gradients(function, *inputs, seed=0):
    """`function`'s outputs, then the gradients of its inputs under seeded output gradients."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [out for out in outputs if out is not None]
    generator = torch.Generator().manual_seed(seed)
    # Rounded to bf16, so that every precision gets the same ones.
    seeds = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    return [out.detach() for out in outputs] + list(torch.autograd.grad(outputs, leaves, seeds))


def random_lengths(rng, total):
    """Documents that fill `total` tokens: a mix of tiny, middling and long ones."""
    lengths = []
    while left := total - sum(lengths):
        lengths.append(min(left, rng.choice([1, 2, 3, rng.randint(1, max(1, total // 6)), rng.randint(1, total)])))
    return lengths
