"""Checks of the fused loss that run alike on CPU and on the GPU's kernels."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.compare import assert_close
from yunmo_megatron.memory import linear_cross_entropy

VOCABULARY, PADDED = 257, 512


def check_loss(backend="pytorch", device="cpu", z_loss=0.0):
    """Alone, or with the vocabulary over the ranks at hand, of which the last may hold only padding."""
    group = dist.group.WORLD if dist.is_initialized() else None
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    torch.manual_seed(0)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 1e-2)
    hidden, weight = torch.randn(50, 2, 32).to(device, dtype), (torch.randn(PADDED, 32) / 4).to(device, dtype)
    labels = torch.randint(VOCABULARY, (50, 2)).to(device)
    labels[3, 0] = -100
    uneven = (torch.rand(50, 2) * (torch.rand(50, 2) > 0.4)).to(device)
    uneven[0] = 0
    for mask in (uneven, torch.zeros_like(uneven)):
        leaves = [hidden.double().requires_grad_(), weight.double().requires_grad_()]
        logits = (leaves[0] @ leaves[1][:VOCABULARY].T).flatten(0, 1)
        plain = F.cross_entropy(logits, labels.flatten(), reduction="none")
        plain = plain + z_loss * logits.logsumexp(1).square() * (labels.flatten() >= 0)
        dhidden, dweight = torch.autograd.grad((plain.view(50, 2) * mask).sum() / 7, leaves)
        for promise, chunk_tokens in ((None, 32), (mask, 32), (mask, 100)):
            own = [hidden.clone().requires_grad_(), weight.chunk(ranks)[rank].clone().requires_grad_()]
            losses = linear_cross_entropy(
                *own,
                labels,
                backend=backend,
                chunk_tokens=chunk_tokens,
                vocab_size=VOCABULARY,
                group=group,
                token_weights=promise,
                z_loss=z_loss,
            )
            actual = [losses.flatten(), *torch.autograd.grad((losses * mask).sum() / 7, own)]
            assert_close(actual, [plain, dhidden, dweight.chunk(ranks)[rank]], tolerance)
