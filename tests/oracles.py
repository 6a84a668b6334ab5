"""The maths written out as plainly as possible, in fp64. Shares no code with the project."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F


def logits(q, k, lengths=None, causal=True, scale=None, window=None):
    """`[b, h, s, s]`, masked."""
    k = k.double().repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    scores = torch.einsum("ibhd,jbhd->bhij", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    if not causal:
        return scores
    document = torch.repeat_interleave(torch.tensor(lengths or [len(q)])).to(q.device)
    return scores.masked_fill(~(document[:, None] == document).tril().triu(1 - (window or len(q))), -torch.inf)


def attention(q, k, v, lengths=None, causal=True, scale=None, window=None):
    v = v.double().repeat_interleave(q.shape[2] // v.shape[2], dim=2)
    return torch.einsum("bhij,jbhd->ibhd", logits(q, k, lengths, causal, scale, window).softmax(-1), v)


def delta_rule(q, k, v, g, beta, initial=None, lengths=None):
    """Token by token. States are `[documents * b, h, dk, dv]`."""
    batch, outs, finals = len(q), [], []
    for index, (start, stop) in enumerate(pairwise([0, *accumulate(lengths or [q.shape[1]])])):
        state = q.new_zeros(batch, v.shape[2], k.shape[3], v.shape[3])
        state = state if initial is None else initial[index * batch : (index + 1) * batch]
        for t in range(start, stop):
            state = state * g[:, t].exp()[..., None]
            error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
            state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
            outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[-1] ** -0.5)
        finals.append(state)
    return torch.stack(outs, 1), torch.cat(finals)


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def decay(g, A_log, dt_bias):
    return -A_log.exp()[:, None] * F.softplus(g + dt_bias.view(len(A_log), -1))


def kda_layer(x, weights, lengths=None):
    """Each document by itself. `weights` are in the order of `KdaWeights`, with two-stage gates."""
    in_proj, beta_proj, conv, A_log, dt_bias, norm, out_proj, f_a, f_b, g_a, g_b = (w.double() for w in weights)
    outs = []
    for part in x.double().split(lengths or x.shape[1], dim=1):
        mixed = F.conv1d(F.pad((part @ in_proj.T).mT, (conv.shape[-1] - 1, 0)), conv, groups=len(conv))
        q, k, v = (t.unflatten(-1, (len(A_log), -1)) for t in F.silu(mixed.mT).chunk(3, -1))
        g = decay((part @ f_a.T @ f_b.T).view(q.shape), A_log, dt_bias)
        out, _ = delta_rule(unit(q), unit(k), v, g, (part @ beta_proj.T).sigmoid())
        out = F.rms_norm(out, norm.shape, norm, 1e-5) * (part @ g_a.T @ g_b.T).view(out.shape).sigmoid()
        outs.append(out.flatten(2) @ out_proj.T)
    return torch.cat(outs, 1)


def newton_schulz(matrix, quintics=((3.4445, -4.7750, 2.0315),) * 5):
    x = matrix.double()
    x = x / x.norm(dim=(-2, -1), keepdim=True)
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    for a, b, c in quintics:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if tall else x


def muon_update(gradient):
    return 0.2 * max(gradient.shape) ** 0.5 * newton_schulz(gradient)
