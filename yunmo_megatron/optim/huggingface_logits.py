"""Each head's largest logit in a call of one of transformers' attention functions, without building all logits again.

Every query gets an upper bound on its logits, and only those whose bound exceeds the threshold have them computed.
The bound is the log-sum-exp that SDPA's kernels return, or the largest input of eager attention's softmax. For other
kernels it is the query's norm times the largest norm of a key.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._python_dispatch import TorchDispatchMode

from yunmo_megatron.attention import MaxLogits
from yunmo_megatron.attention.block import Block
from yunmo_megatron.optim.operations import norm_dtype

_STRIP_TOKENS = 256
_aten = torch.ops.aten
_SOFTMAX = _aten._softmax, _aten._safe_softmax
_SDPA = (
    _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_flash_attention_for_cpu,
    _aten._scaled_dot_product_efficient_attention,
    _aten._scaled_dot_product_cudnn_attention,
)


class AttentionCall(NamedTuple):
    """The arguments of an attention function."""

    query: Tensor
    """`[b, h, s, d]`."""
    key: Tensor
    """`[b, h_kv, s_kv, d]`."""
    mask: Tensor | BlockMask | None
    options: dict[str, Any]
    causal: bool
    flash: bool
    """Whether the function is flash attention, which reads packed documents from the options."""

    @property
    def scale(self) -> float:
        return self.options.get("scaling") or self.query.shape[-1] ** -0.5


class KernelBounds(TorchDispatchMode):
    """Keeps the log-sum-exp of an SDPA kernel that runs inside it, `[b, h, s]`, or the input of a softmax."""

    bounds: Tensor | None = None
    softmax_input: Tensor | None = None

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result, operator = func(*args, **kwargs or {}), getattr(func, "overloadpacket", None)
        if operator in _SDPA and result[1] is not None and result[1].dim() >= 3:
            self.bounds = result[1].detach().flatten(2)[..., : args[0].shape[2]]
        elif operator in _SOFTMAX and args[0].dim() == 4:
            self.softmax_input = args[0]
        return result


@torch.no_grad()
def max_logits(call: AttentionCall, threshold: float, seen: KernelBounds | None = None) -> Tensor:
    """Each head's largest unmasked logit, `[h]`. A value above `threshold` is exact; any other is an upper bound."""
    query, key, bounds = call.query, call.key, _bounds(call, seen)
    unmasked = call.mask is None and not call.flash and not call.options.get("sliding_window")
    if query.is_cuda and unmasked and query.shape[2] == key.shape[2]:  # this kernel does not make the host wait
        largest = MaxLogits.empty(query.shape[1], threshold, query.device)
        block = Block(scale=call.scale, causal=call.causal)
        largest.observe(query.permute(2, 0, 1, 3), key.to(query.dtype).permute(2, 0, 1, 3), bounds, block)
        return largest.values
    suspects = bounds > threshold
    for sample, head in suspects.any(-1).nonzero().tolist():
        keys = key[sample, head * key.shape[1] // query.shape[1]].float()
        for rows in suspects[sample, head].nonzero().flatten().split(_STRIP_TOKENS):
            with torch.autocast(query.device.type, enabled=False):
                logits = query[sample, head, rows].float() @ keys.T
            allowed = _allowed(call, sample, head, rows)
            bounds[sample, head, rows] = logits.masked_fill_(~allowed, -torch.inf).amax(-1) * call.scale
    return bounds.amax((0, 2))


def _bounds(call: AttentionCall, seen: KernelBounds | None) -> Tensor:
    """`[b, h, s]` in fp32: for each query, a number that none of its logits exceeds."""
    query, key = call.query, call.key
    if seen and seen.bounds is not None and seen.bounds.shape == query.shape[:3]:
        return seen.bounds.to(torch.float32, copy=True)
    keys = key.norm(dim=-1, dtype=norm_dtype(key)).amax(-1, keepdim=True)
    keys = keys.repeat_interleave(query.shape[1] // key.shape[1], 1)
    by_norms = (query.norm(dim=-1, dtype=norm_dtype(query)) * keys * call.scale).float()
    if seen and seen.softmax_input is not None and seen.softmax_input.shape[:3] == query.shape[:3]:
        largest = seen.softmax_input.amax(-1).float()
        return largest.where(largest != 0, by_norms)  # some families subtract each query's maximum first
    return by_norms


def _allowed(call: AttentionCall, sample: int, head: int, rows: Tensor) -> Tensor:
    """`[rows, s_kv]`: the keys that these queries may see."""
    mask, columns = call.mask, torch.arange(call.key.shape[2], device=rows.device)
    if isinstance(mask, BlockMask):
        return mask.mask_mod(rows.new_tensor(sample), rows.new_tensor(head), rows[:, None], columns[None])
    if mask is not None and mask.dim() == 4:
        part = mask.expand(*call.query.shape[:3], -1)[sample, head, rows, : len(columns)]
        return part if part.dtype == torch.bool else part > torch.finfo(part.dtype).min / 2
    # SDPA without a mask, or flash attention with its padding, window and documents.
    rows = rows + len(columns) - call.query.shape[2]
    distance = rows[:, None] - columns
    allowed = (distance >= 0) | (not call.causal)
    if window := call.options.get("sliding_window"):
        allowed = allowed & (distance.abs() < window)
    if mask is not None:
        return allowed & mask[sample].bool() & mask[sample, rows, None].bool()
    if not call.flash:
        return allowed
    if (cu_seqlens := call.options.get("cu_seq_lens_q")) is not None:
        document = torch.bucketize(columns, cu_seqlens, right=True)
    elif (positions := call.options.get("position_ids")) is not None and positions.shape == (1, len(columns)):
        document = (positions[0] == positions.min()).cumsum(0)
    else:
        return allowed
    return allowed & (document[rows, None] == document)
