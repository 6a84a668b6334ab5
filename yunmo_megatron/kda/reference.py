"""KDA and the operators around it in plain PyTorch, with FLA's signatures. They serve CPU tensors and fp64.

Each head keeps a state S, `[dk, dv]`. With the decay a = exp(g) along the key dimension, token t computes:

    S_t = (I - beta_t k_t k_t^T) diag(a_t) S_{t-1} + beta_t k_t v_t^T,    o_t = scale * S_t^T q_t
"""

from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 8
"""Tokens in a chunk. The decay between each pair of them is explicit: it cannot overflow, but costs this factor."""


def refuse_unsupported(function: str, arguments: Mapping[str, object]) -> None:
    """Refuse the keyword arguments that a replacement for one of FLA's functions does not implement.

    Args:
        function: The replacement's name, for the message.
        arguments: Its leftover keyword arguments. One that FLA knows raises `ValueError` unless it is None or
            False. An unknown one raises `TypeError`, although FLA itself would ignore it.
    """
    known = ("return_intermediate_states", "cp_context", "use_graph", "max_num_seqs")
    for name, value in arguments.items():
        if name not in known:
            raise TypeError(f"{function} got an unexpected argument '{name}'")
        if value is not None and value is not False:
            raise ValueError(f"{function} cannot honour {name}={value!r}; call FLA's own function on a GPU for that")


def reference_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **unsupported: object,
) -> tuple[Tensor, Tensor | None]:
    """FLA's `chunk_kda` in plain PyTorch: the gated delta rule of Kimi Delta Attention (arXiv:2510.26692).

    Args:
        q: Queries, `[b, s, h, dk]`.
        k: Keys, `[b, s, h, dk]`.
        v: Values, `[b, s, hv, dv]`, where `hv` is a multiple of `h`.
        g: The logarithm of the decay, `[b, s, hv, dk]`; or `[b, s, hv]` for Gated DeltaNet, whose heads have one each.
        beta: The delta rule's step size, `[b, s, hv]`.
        scale: The factor on the queries. None means `dk ** -0.5`.
        initial_state: `[n, hv, dk, dv]`, for `n` samples or packed documents. None means zeros.
        output_final_state: Whether to return the final states.
        use_qk_l2norm_in_kernel: Normalize each head of `q` and `k` to unit length first.
        use_gate_in_kernel: Take `g` as a raw projection, and use `-exp(A_log) * softplus(g + dt_bias)`.
        use_beta_sigmoid_in_kernel: Apply a sigmoid to `beta` first.
        allow_neg_eigval: Double that sigmoid, so that beta lies in (0, 2).
        safe_gate: Chooses among FLA's kernels; it has no effect here.
        lower_bound: With `use_gate_in_kernel`, use `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` instead.
        disable_recompute: Makes FLA keep its intermediate tensors; it has no effect here.
        state_v_first: States are `[n, hv, dv, dk]`.
        cu_seqlens: `[n + 1]`: the token offsets of packed documents. Needs a batch of one.
        cu_seqlens_cpu: A CPU copy of `cu_seqlens`, which saves FLA a wait for the GPU; it has no effect here.
        A_log: `[hv]`, for `use_gate_in_kernel`.
        dt_bias: `[hv * dk]` or `[hv]`, like `g`, for `use_gate_in_kernel`.
        chunk_size: Tokens in a chunk of FLA's kernels; it has no effect here.
        **unsupported: See `refuse_unsupported`.

    Returns:
        The output `[b, s, hv, dv]`, and the final states in at least fp32, or None if they were not asked for.
    """
    refuse_unsupported("reference_chunk_kda", unsupported)
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if cu_seqlens is not None and len(q) != 1:
        raise ValueError(f"cu_seqlens needs a batch of one, got {len(q)}")
    dtype = q.dtype
    q, k, v, g, beta = (_at_least_fp32(x) for x in (q, k, v, g, beta))
    g = g[..., None] if g.dim() == 3 else g
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    if initial_state is not None:
        initial_state = (initial_state.mT if state_v_first else initial_state).to(q.dtype)
    bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    with torch.autocast(q.device.type, enabled=False):
        out, final = _delta_rule(q, k, v, g, beta[..., None], initial_state, bounds)
    return out.to(dtype), (final.mT if state_v_first else final).contiguous() if output_final_state else None


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, bounds: list[int]
) -> tuple[Tensor, Tensor]:
    # Each document is padded to whole chunks with zeros, which leave the state as it is.
    spans = list(pairwise(bounds))
    counts = [-(-(stop - start) // _CHUNK) for start, stop in spans]
    positions, chunks = [], 0
    for (start, stop), count in zip(spans, counts, strict=True):
        positions.append(torch.arange(stop - start, device=q.device) + chunks * _CHUNK)
        chunks += count
    padded_index = torch.cat(positions)

    def chunked(x: Tensor) -> Tensor:  # [chunks, b, h, _CHUNK, d]
        padded = x.new_zeros(len(x), chunks * _CHUNK, *x.shape[2:]).index_copy(1, padded_index, x)
        return padded.unflatten(1, (chunks, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, g, beta = map(chunked, (q, k, v, g, beta))
    decay = g.cumsum(-2)
    # A token's decay to itself is a constant: as a difference, it would add and take away a large gradient.
    not_earlier = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=q.device).triu()[..., None]
    between = (decay[..., :, None, :] - decay[..., None, :, :]).masked_fill(not_earlier, 0).exp()
    decayed_keys = between * k[..., None, :, :]
    qk, kk = (decayed_keys @ torch.stack([q, k], -1)).unbind(-1)
    written = beta * torch.cat([k * decay.exp(), v], -1)
    solved = torch.linalg.solve_triangular((beta * kk).tril(-1), written, upper=False, unitriangular=True)
    w, u = solved.split([k.shape[-1], v.shape[-1]], -1)
    steps = zip(w, u, decayed_keys[..., -1, :, :].mT, decay[..., -1:, :].exp().mT, strict=True)

    batch = q.shape[1]
    starts = initial.split(batch) if initial is not None else None
    chunk_states, updates, finals = [], [], []
    for index, count in enumerate(counts):
        state = starts[index] if starts else q.new_zeros(batch, q.shape[2], k.shape[-1], v.shape[-1])
        for _, (chunk_w, chunk_u, keys, chunk_decay) in zip(range(count), steps, strict=False):
            chunk_states.append(state)
            updates.append(chunk_u - chunk_w @ state)
            state = chunk_decay * state + keys @ updates[-1]
        finals.append(state)
    out = (q * decay.exp()) @ torch.stack(chunk_states) + qk.tril() @ torch.stack(updates)
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2).index_select(1, padded_index), torch.cat(finals)


def _log_decay(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    if dt_bias is not None:
        g = g + dt_bias.view(g.shape[-2:])
    rate = 1.0 if A_log is None else _at_least_fp32(A_log).exp().view(-1, 1)
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`x`, `[..., d]`, divided by `sqrt(sum(x ** 2) + eps)` over its last dimension."""
    upcast = _at_least_fp32(x)
    return (upcast * torch.rsqrt(upcast.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **unsupported: object,
) -> tuple[Tensor, None]:
    """FLA's `causal_conv1d` in plain PyTorch: a depthwise convolution over each token and those before it.

    Args:
        x: `[b, s, channels]`.
        weight: `[channels, kernel_size]`. The last tap multiplies the current token.
        bias: `[channels]`, or None.
        initial_state: Must be None.
        output_final_state: Must be False.
        activation: None, or SiLU under the name "silu" or "swish".
        cu_seqlens: `[documents + 1]`: the token offsets of packed documents, which the convolution does not cross.
        cu_seqlens_cpu: Has no effect here.
        **unsupported: See `refuse_unsupported`.

    Returns:
        The output, shaped like `x`, and None in place of FLA's final state.
    """
    refuse_unsupported("causal_conv1d", unsupported)
    if initial_state is not None or output_final_state or activation not in (None, "silu", "swish"):
        raise ValueError("the reference convolution supports no initial or final state, and no activation but SiLU")
    tokens, width = x.shape[1], weight.shape[1]
    padded, taps = F.pad(_at_least_fp32(x), (0, 0, width - 1, 0)), _at_least_fp32(weight).T.contiguous()
    position = torch.arange(tokens, device=x.device)
    if cu_seqlens is not None:
        position = position - cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())
    out = padded[:, width - 1 :] * taps[-1]
    for back in range(1, width):
        earlier = padded[:, width - 1 - back : width - 1 - back + tokens]
        out = out.addcmul(earlier if cu_seqlens is None else earlier * (position >= back)[:, None], taps[-1 - back])
    out = out if bias is None else out + bias
    return (F.silu(out) if activation else out).to(x.dtype), None


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    """FLA's `rms_norm_gated` in plain PyTorch: `RMSNorm(x) * activation(g)`, shaped like `x`.

    Args:
        x: `[..., d]`, normalized over its last dimension.
        g: The gate, shaped like `x`.
        weight: `[d]`.
        bias: `[d]`, or None.
        activation: "sigmoid"; any other value means SiLU.
        residual: Must be None.
        prenorm: Must be False.
        residual_in_fp32: Has no effect here.
        eps: Added to the mean square.
    """
    if residual is not None or prenorm:
        raise ValueError("the reference norm supports neither residual nor prenorm")
    upcast = _at_least_fp32(x)
    out = upcast * torch.rsqrt(upcast.square().mean(-1, keepdim=True) + eps) * weight
    out = out if bias is None else out + bias
    return (out * (torch.sigmoid if activation == "sigmoid" else F.silu)(_at_least_fp32(g))).to(x.dtype)


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
