"""The arguments of one call of the delta rule, and what has to hold between them."""

from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """The arguments of FLA's `chunk_kda`, in its order up to `A_log`. `reference_chunk_kda` describes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    scale: float | None = None
    initial_state: Tensor | None = None
    output_final_state: bool = False
    use_qk_l2norm_in_kernel: bool = False
    use_gate_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    safe_gate: bool = False
    lower_bound: float | None = None
    disable_recompute: bool = False
    return_intermediate_states: bool = False
    state_v_first: bool = False
    cu_seqlens: Tensor | None = None
    cu_seqlens_cpu: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    chunk_size: int = 64


_POSITIONAL = (*Call._fields[: Call._fields.index("A_log")], "cp_context", "use_graph", "max_num_seqs")


def by_name(args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of FLA's `chunk_kda` as keywords, in the one spelling that all kernels read alike."""
    named = dict(zip(_POSITIONAL, args, strict=False))
    if len(named) < len(args):
        raise TypeError(f"chunk_kda takes at most {len(named)} positional arguments, got {len(args)}")
    if twice := named.keys() & options.keys():
        raise TypeError(f"chunk_kda got multiple values for argument '{min(twice)}'")
    named |= options
    if unknown := named.keys() - {*_POSITIONAL, *Call._fields, "transpose_state_layout"}:  # FLA would ignore it
        raise TypeError(f"chunk_kda got an unexpected argument '{min(unknown)}'")
    if named.pop("transpose_state_layout", False):
        named["state_v_first"] = True
    if named.get("cu_seqlens") is None and named.get("cu_seqlens_cpu") is not None:
        raise ValueError("cu_seqlens_cpu is only a copy of cu_seqlens, without which FLA sees one document; pass both")
    return named


def as_kda(call: Call) -> Call:
    """A call of Gated DeltaNet as one of KDA: with a decay for each channel, and a key head for each value head."""
    repeats, width = call.v.shape[2] // call.q.shape[2], call.q.shape[3]
    q, k = (x if repeats == 1 else x[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3) for x in call[:2])
    dt_bias = None if call.dt_bias is None else call.dt_bias[:, None].expand(-1, width).flatten()
    return call._replace(q=q, k=k, g=call.g[..., None].expand(*call.g.shape, width), dt_bias=dt_bias)


def document_bounds(x: Tensor, cu_seqlens: Tensor | None) -> list[int]:
    """The token offsets of the documents in each sample of `x`, `[b, s, ...]`. Documents may be empty."""
    batch, tokens = x.shape[:2]
    if cu_seqlens is None:
        return [0, tokens]
    bounds = cu_seqlens.tolist()
    if batch != 1 or bounds[0] != 0 or bounds[-1] != tokens or bounds != sorted(bounds):
        raise ValueError(
            f"cu_seqlens must rise from 0 to the {tokens} tokens of a batch of one; "
            f"it runs from {bounds[0]} to {bounds[-1]}, and the batch is {batch}"
        )
    return bounds


def end_to_end(bounds: list[int], batch: int) -> tuple[int, ...]:
    """The offsets of all documents, once the samples are laid end to end. Only a single sample may be packed."""
    return tuple(bounds if batch == 1 else range(0, batch * bounds[-1] + 1, bounds[-1]))


def checked_bounds(call: Call) -> list[int]:
    """The call's `document_bounds`, once its tensors are known to have the sizes that a kernel will read."""
    bounds = document_bounds(call.q, call.cu_seqlens if call.cu_seqlens_cpu is None else call.cu_seqlens_cpu)
    (batch, tokens, _, width), (heads, values) = call.q.shape, call.v.shape[2:]
    state = (batch * (len(bounds) - 1), heads, *((values, width) if call.state_v_first else (width, values)))
    rows = batch, tokens, heads
    shapes = {
        "k": call.q.shape,
        "v": (*rows, values),
        "g": (*rows, width)[: max(3, call.g.dim())],
        "beta": rows,
        "initial_state": state,
    }
    if heads % call.q.shape[2]:
        raise ValueError(f"{heads} value heads do not divide among {call.q.shape[2]} key heads")
    for name, shape in shapes.items():
        if (tensor := getattr(call, name)) is not None and tensor.shape != shape:
            raise ValueError(f"{name} must be {tuple(shape)}, got {tuple(tensor.shape)}")
    for name, size in {"A_log": heads, "dt_bias": heads * width}.items():
        if call.use_gate_in_kernel and (tensor := getattr(call, name)) is not None and tensor.numel() != size:
            raise ValueError(f"{name} must have {size} elements, got {tensor.numel()}")
    if call.allow_neg_eigval and not call.use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    return bounds
