"""QK-Clip for a Hugging Face model: tracking each attention head's largest logit, and rescaling its weights.

transformers chooses the attention function by a name in each attention module's config. Each tracked module gets a
proxy for its config that names `_tracked_attention`, which records the logits and then calls the original function.
No other model is affected.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from yunmo_megatron.optim import qk_clip
from yunmo_megatron.optim.qk_clip import ClipRows

_IMPLEMENTATION = "yunmo_max_logits"
_STRIP_TOKENS = 256


class AttentionModule(Protocol):
    """What MuonClip reads of transformers' attention modules, which have no common base class.

    A module has either the projections and sizes of ordinary attention, or those of MLA.
    """

    config: PreTrainedConfig
    is_causal: bool
    training: bool
    head_dim: int
    q_proj: nn.Linear
    k_proj: nn.Linear
    kv_b_proj: nn.Linear
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    def parameters(self) -> Iterator[nn.Parameter]: ...


class _TrackedConfig:
    """A proxy for a module's config that names another attention function, and holds the module's largest logits."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, config: PreTrainedConfig) -> None:
        self.untracked, self.max_logits = config, None

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "untracked":
            raise AttributeError(name)
        return getattr(self.untracked, name)


class ModelClipper:
    """The `HeadClipper` for a transformers model. It starts tracking when `attach` is called.

    Args:
        model: A model whose attention modules have `q_proj` and `k_proj`, or are MLA. Those that normalize their
            queries and keys are tracked but not clipped, with a warning.

    Attributes:
        max_logit: A scalar: the largest logit of any head, as of the latest `clip`.
        clipped_heads: A scalar: the number of heads that the latest `clip` rescaled.
    """

    def __init__(self, model: nn.Module) -> None:
        self.max_logit: Tensor | None = None
        self.clipped_heads: Tensor | None = None
        self._layers: dict[AttentionModule, list[tuple[Tensor, ClipRows]]] = {}
        for name, module in model.named_modules():
            if not (hasattr(module, "is_causal") and hasattr(module, "config")):
                continue
            if any(getattr(module, norm, None) is not None for norm in ("q_norm", "k_norm")):
                warnings.warn(
                    f"{type(module).__name__} normalizes queries and keys, so scaling their projections would do "
                    "nothing. Its logits are tracked, and not clipped.",
                    stacklevel=3,
                )
                self._layers[module] = []
            else:
                self._layers[module] = list(_clip_rows(name, module))
        if not self._layers:
            raise ValueError(
                f"{type(model).__name__} has no attention that QK-Clip supports; set qk_clip_enabled=False"
            )

    def parameters(self) -> list[Tensor]:
        """The weights and biases that clipping may rescale."""
        return [param for targets in self._layers.values() for param, _ in targets]

    def attach(self) -> None:
        """Start tracking logits, in forward passes that run in training mode with gradients enabled."""
        AttentionInterface.register(_IMPLEMENTATION, _tracked_attention)
        for module in self._layers:
            if not isinstance(module.config, _TrackedConfig):
                module.config = _TrackedConfig(module.config)

    def remove(self) -> None:
        """Stop tracking and clipping for good, and give the modules their original configs back."""
        for module in self._layers:
            module.config = getattr(module.config, "untracked", module.config)
        self._layers = {}

    def clip(self, tau: float) -> None:
        """Rescale the heads whose largest logit since the last call exceeds `tau`, and reset the tracking.

        Under `torch.distributed` every rank must call it, since the maximum is taken over all ranks.
        """
        if not self._layers:
            return
        device = next(next(iter(self._layers)).parameters()).device
        layer_maxima = []
        for module in self._layers:
            logits, module.config.max_logits = module.config.max_logits, None
            unseen = torch.full((module.config.num_attention_heads,), -torch.inf, device=device)
            layer_maxima.append(unseen if logits is None else logits.to(device))
        all_maxima = torch.cat(layer_maxima)
        if dist.is_initialized():  # data-parallel replicas must clip alike
            dist.all_reduce(all_maxima, dist.ReduceOp.MAX)
        self.max_logit, self.clipped_heads = all_maxima.max(), all_maxima.new_zeros((), dtype=torch.long)
        gammas = qk_clip.clip_factors(all_maxima, tau).split([len(heads) for heads in layer_maxima])
        for targets, gamma in zip(self._layers.values(), gammas, strict=True):
            trained = [(param, rows) for param, rows in targets if param.requires_grad]
            self.clipped_heads += (gamma < 1).sum() * bool(trained)
            for param, rows in trained:
                rows.shard(0, 1, param.device).apply(param, gamma.to(param.device))


def _clip_rows(name: str, module: AttentionModule) -> Iterator[tuple[Tensor, ClipRows]]:
    heads = module.config.num_attention_heads
    if hasattr(module, "kv_b_proj"):
        nope_width, rope_width = module.qk_nope_head_dim, module.qk_rope_head_dim
        linears = [
            (getattr(module, "q_b_proj", None) or module.q_proj, qk_clip.mla_query_rows(heads, nope_width, rope_width)),
            (module.kv_b_proj, qk_clip.mla_key_value_rows(heads, nope_width, module.v_head_dim)),
        ]
    elif hasattr(module, "q_proj") and hasattr(module, "k_proj"):
        width = module.head_dim
        groups, gate_width = module.k_proj.out_features // width, module.q_proj.out_features // heads - width
        linears = [(module.q_proj, qk_clip.query_rows(heads, groups, width, gate_width))]
        linears += [(module.k_proj, qk_clip.key_rows(heads, width))] * (groups == heads)
    else:
        raise ValueError(
            f"QK-Clip cannot find the query and key weights of {name} ({type(module).__name__}): it supports "
            "q_proj with k_proj, and MLA. Set qk_clip_enabled=False."
        )
    yield from ((param, rows) for linear, rows in linears for param in linear.parameters(recurse=False))


def _tracked_attention(
    module: AttentionModule, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: object
) -> tuple[Tensor, Tensor | None]:
    tracked = module.config
    if module.training and torch.is_grad_enabled():
        logits = _max_logits(module, query, key, attention_mask, kwargs)
        tracked.max_logits = logits if tracked.max_logits is None else torch.maximum(tracked.max_logits, logits)
    module.config = tracked.untracked  # the flash functions read the implementation's name from it
    try:
        name = module.config._attn_implementation
        eager = name in (None, "eager")
        attend = (
            sys.modules[type(module).__module__].eager_attention_forward if eager else ALL_ATTENTION_FUNCTIONS[name]
        )
        return attend(module, query, key, value, attention_mask, **kwargs)
    finally:
        module.config = tracked


@torch.no_grad()
def _max_logits(module: AttentionModule, query: Tensor, key: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
    """Each head's largest unmasked logit, `[h]`, computed for a strip of the `[b, h, s, d]` queries at a time."""
    if mask is not None and not isinstance(mask, Tensor):
        raise ValueError("QK-Clip tracks eager, SDPA and flash attention; choose one with attn_implementation")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    grouped, keys = query.unflatten(1, (key.shape[1], -1)), key[:, :, None].float().mT
    columns = torch.arange(key.shape[2], device=query.device)
    largest = torch.full((query.shape[1],), -torch.inf, device=query.device)
    for start in range(0, query.shape[2], _STRIP_TOKENS):
        rows = slice(start, start + _STRIP_TOKENS)
        with torch.autocast(query.device.type, enabled=False):
            logits = (grouped[..., rows, :].float() @ keys).flatten(1, 2)
        if mask is not None and mask.dim() == 4:
            part = mask[..., rows, : len(columns)] if mask.shape[2] > 1 else mask[..., : len(columns)]
            allowed = part if part.dtype == torch.bool else part > torch.finfo(part.dtype).min / 2
        else:
            allowed = _implied_mask(module, columns[len(columns) - query.shape[2] :][rows], columns, mask, options)
        largest = torch.maximum(largest, logits.masked_fill_(~allowed, -torch.inf).amax((0, 2, 3)) * scale)
    return largest


def _implied_mask(
    module: AttentionModule, rows: Tensor, columns: Tensor, padding: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """The pairs that SDPA allows without a mask, or flash attention given its padding, window and documents."""
    distance = (rows[:, None] - columns)[None, None]
    allowed = (distance >= 0) | (not module.is_causal)
    if window := options.get("sliding_window"):
        allowed = allowed & (distance.abs() < window)
    if padding is not None:
        return allowed & padding.bool()[:, None, None, :] & padding.bool()[:, None, rows, None]
    if "flash" not in str(module.config.untracked._attn_implementation):
        return allowed
    if (cu_seqlens := options.get("cu_seq_lens_q")) is not None:
        document = torch.bucketize(columns, cu_seqlens, right=True)
    elif (positions := options.get("position_ids")) is not None and positions.shape == (1, len(columns)):
        document = (positions[0] == positions.min()).cumsum(0)
    else:
        return allowed
    return allowed & (document[rows, None] == document)
