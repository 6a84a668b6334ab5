"""QK-Clip for a Hugging Face model: tracking each attention head's largest logit, and rescaling its weights.

transformers chooses the attention function by a name in each attention module's config. Each tracked module gets a
proxy for its config that names `_tracked_attention`, which calls the original function and records the logits.
No other model is affected.

Scaling is proved to work before it is used. On real inputs, the module makes its queries and keys once as it is and
once with scaled weights, and the logits must shrink by the factors asked for.
"""

import contextlib
import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionInterface, Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from yunmo_megatron.optim import qk_clip
from yunmo_megatron.optim.clip_targets import ClipTargets, Target, scale
from yunmo_megatron.optim.decisions import Decision, decide
from yunmo_megatron.optim.dtensors import local
from yunmo_megatron.optim.huggingface_logits import AttentionCall, KernelBounds, max_logits

type AttentionModule = Any
"""transformers' attention modules have no common base class. Each has a `config`."""
type _Place = tuple[str, int | None, int, int]
"""What a layer is known by on every rank: its name, its index in the whole model, its heads and its ways to scale."""

_IMPLEMENTATIONS = "yunmo_max_logits", "yunmo_max_logits_flash"
"""Some modules prepare their inputs differently if the name of the attention function has "flash" in it."""
_QUERY_NORMS = "q_norm", "q_layernorm", "query_layernorm", "qk_norm"
_PROOF_TOKENS = 128
_PROOF_TOLERANCE = 0.1
"""How far the scaled logits may be from those asked for, relative to them."""


class _Stopped(Exception):
    """Ends a proof's forward pass at the attention function, with some of its logits."""


class _Layer:
    """A tracked module's config: a proxy that names another attention function, and holds the module's state."""

    def __init__(self, name: str, module: AttentionModule, targets: ClipTargets, tau: Callable[[], float]) -> None:
        self.untracked, self.layer_name, self.targets, self.tau = module.config, name, targets, tau
        self.eager_attention = _eager_attention(type(module))
        self.max_logits: Tensor | None = None
        self.exact_above = -math.inf
        self.proving = False
        self.proof_errors: Tensor | None = None
        """For each of `targets.ways`, from a proof since the last clip."""
        self.proved_for: list[bool] | None = None
        """Which targets were trainable in the last proof. None asks for a new proof."""
        self.proved_at = 0.0
        self.way: list[Target] | None = None

    @property
    def _attn_implementation(self) -> str:
        return _IMPLEMENTATIONS["flash" in (self.untracked._attn_implementation or "")]

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "untracked":
            raise AttributeError(name)
        return getattr(self.untracked, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not tracked."""
        return _itself, (self.untracked,)

    def trainable(self) -> list[bool]:
        return [target.param.requires_grad for way in self.targets.ways for target in way]


def _eager_attention(cls: type) -> Callable[..., Any] | None:
    """The eager function that the modules of `cls` name when they ask transformers for an attention function.

    None if they do not ask. Such a module has attention of its own, and may choose among its paths by the config.
    """
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base))
    for forward in filter(inspect.isfunction, forwards):
        for name in forward.__code__.co_names:
            if name.endswith("eager_attention_forward"):
                return forward.__globals__.get(name)
    return None


def _itself[T](value: T) -> T:
    return value


class ModelClipper:
    """The `HeadClipper` for a transformers model. It starts tracking when `attach` is called.

    Args:
        model: The model. Attention modules in which scaling has no effect are tracked but not clipped, with a warning.
        decisions: What `decide(model)` gives.
        tau: Gives the threshold of the next `clip`. Logits under it are only bounded. By default all are computed.

    Attributes:
        max_logit: A scalar: the largest logit of any head, as of the latest `clip`. It is exact if above the
            threshold, and else an upper bound.
        clipped_heads: A scalar: the number of heads that the latest `clip` rescaled.
    """

    def __init__(
        self,
        model: nn.Module,
        decisions: Mapping[Tensor, Decision] | None = None,
        tau: Callable[[], float] | None = None,
    ) -> None:
        self.max_logit: Tensor | None = None
        self.clipped_heads: Tensor | None = None
        self._layers: dict[AttentionModule, _Layer] = {}
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._warned: set[str] = set()
        self._model: nn.Module | None = model
        """None once it has been removed."""
        self._places: list[_Place] | None = None
        """The layers of all ranks. The stages of a pipeline have different ones."""
        decisions = decisions or decide(model)
        for name, module in model.named_modules():
            if "config" in vars(module) and _eager_attention(type(module)):
                module.config = getattr(module.config, "untracked", module.config)
                self._layers[module] = _Layer(name, module, ClipTargets(module, decisions), tau or _no_threshold)
        if not self._layers:
            self._warn(f"{type(model).__name__} has no attention that it can track", [])
        normalized = [layer for module, layer in self._layers.items() if _normalizes_queries(module)]
        unknown = [layer for layer in self._layers.values() if not layer.targets.ways and layer not in normalized]
        for layer in normalized:
            layer.targets.ways = []
        if normalized:
            self._warn("the queries are normalized, so scaling their projection would do nothing", normalized)
        if unknown:
            self._warn(
                "no plain linear layer makes the queries' heads: an adapter such as LoRA's wraps it, or the table of "
                "families lacks it",
                unknown,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelClipper":
        """Like a copy of the model, it tracks nothing."""
        twin = copy.copy(self)
        twin._layers, twin._hooks, twin._model = {}, [], None
        return twin

    def parameters(self) -> list[Tensor]:
        """The weights and biases that clipping may rescale."""
        return [target.param for layer in self._layers.values() for way in layer.targets.ways[:1] for target in way]

    def attach(self) -> None:
        """Start tracking logits, in forward passes that run in training mode with gradients enabled."""
        for name in _IMPLEMENTATIONS:
            AttentionInterface.register(name, _tracked_attention)
        for module, layer in self._layers.items():
            if module.config is not layer:
                module.config = layer
                self._hooks.append(module.register_forward_pre_hook(_prove_if_due, with_kwargs=True))

    def remove(self) -> None:
        """Stop tracking and clipping for good, and give the modules their original configs back."""
        for module in self._layers:
            module.config = getattr(module.config, "untracked", module.config)
        for hook in self._hooks:
            hook.remove()
        self._layers, self._hooks, self._model = {}, [], None

    def clip(self, tau: float) -> None:
        """Rescale the heads whose largest logit since the last call exceeds `tau`, and reset the tracking.

        Under `torch.distributed` every rank must call it, since the maximum is taken over all that have the layer.
        """
        if self._model is None or not (gathered := self._gather(next(iter(self._layers), self._model))):
            return
        if taken := [layer for module, layer in self._layers.items() if module.config is not layer]:
            self._warn("another optimizer was built for the model later, and only that one tracks the logits", taken)
        self.max_logit = torch.cat([logits for logits, _ in gathered.values()]).max()
        clipped, failed, due = 0, [], []
        for module, layer in self._layers.items():
            logits, errors = gathered[_place(module, layer)]
            largest = float(logits.max())
            if (errors >= 0).any():
                ways = (way for way, error in zip(layer.targets.ways, errors, strict=True) if error <= _PROOF_TOLERANCE)
                layer.way, layer.proved_at = next(ways, None), largest
                failed += [layer] * (layer.way is None)
            elif layer.way and largest > 2 * layer.proved_at:  # a clamp, for one, shows only once it is reached
                layer.proved_for = None
            if layer.way and largest > tau:
                gamma = qk_clip.clip_factors(logits.where(logits > layer.exact_above, -torch.inf), tau)
                clipped += int((gamma < 1).sum())
                due += [(target, gamma) for target in layer.way]
            layer.max_logits, layer.proof_errors, layer.exact_above = None, None, -math.inf
        torch.autograd.graph.increment_version(scale(due))
        self.clipped_heads = torch.tensor(clipped)
        if failed:
            self._warn("scaling the trainable query and key weights does not bring the logits down in step", failed)

    def _gather(self, near: nn.Module) -> dict[_Place, tuple[Tensor, Tensor]]:
        """On the CPU, each layer's largest logits and its proof's errors, over all ranks. Unseen is -inf.

        They travel on the device of the module `near`.
        """
        weight = local(next(near.parameters()))
        own = {_place(module, layer): (layer.max_logits, layer.proof_errors) for module, layer in self._layers.items()}
        if self._places is None and dist.is_initialized():
            by_rank = [list[_Place]() for _ in range(dist.get_world_size())]
            with torch.cuda.device_of(weight):
                dist.all_gather_object(by_rank, list(own))
            self._places = list(dict.fromkeys(place for places in by_rank for place in places))
        places = self._places or list(own)
        parts = [
            torch.full((size,), -torch.inf, device=weight.device) if seen is None else seen.to(weight.device)
            for place in places
            for seen, size in zip(own.get(place, (None, None)), place[2:], strict=True)
        ]
        if not parts:
            return {}
        together = torch.cat(parts).float()
        if dist.is_initialized():  # data-parallel replicas must clip alike
            dist.all_reduce(together, dist.ReduceOp.MAX)
        found = together.cpu().split([len(part) for part in parts])
        return dict(zip(places, zip(found[::2], found[1::2], strict=True), strict=True))

    def _warn(self, cause: str, layers: list[_Layer]) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            where = f" in {layers[0].layer_name}{f' and {len(layers) - 1} more' * (len(layers) > 1)}" if layers else ""
            warnings.warn(
                f"QK-Clip does not clip{where}: {cause}. The weights are left alone; qk_clip_enabled=False also stops "
                "the tracking of logits.",
                stacklevel=2,
            )


def _place(module: AttentionModule, layer: _Layer) -> _Place:
    return layer.layer_name, getattr(module, "layer_idx", None), layer.targets.heads or 1, len(layer.targets.ways)


def _no_threshold() -> float:
    return -math.inf


def _normalizes_queries(module: nn.Module) -> bool:
    """The common case, which can be told before any forward pass. The proof finds all others."""
    return any(name in _QUERY_NORMS and not isinstance(child, nn.Identity) for name, child in module.named_children())


@torch.compiler.disable
def _prove_if_due(module: AttentionModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    layer = module.config
    if not (isinstance(layer, _Layer) and module.training and torch.is_grad_enabled() and layer.targets.ways):
        return
    if layer.proved_for == layer.trainable():
        return
    args = tuple(None if isinstance(value, Cache) else value for value in args)
    kwargs = {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()}
    device = local(layer.targets.ways[0][0].param).device
    gamma = torch.tensor([1 / 4, 1 / 16], device=device).repeat(layer.targets.heads)[: layer.targets.heads]

    def logits_with(way: list[Target]) -> Tensor | None:
        kept = [local(target.param).data.clone() for target in way]
        try:
            scale((target, gamma) for target in way)
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                module.forward(*args, **kwargs)
        except _Stopped as stopped:
            return stopped.args[0]
        finally:
            for target, original in zip(way, kept, strict=True):
                local(target.param).data.copy_(original)
        return None  # the module has attention of its own

    errors, caches = torch.full((len(layer.targets.ways),), torch.inf, device=device), torch.is_autocast_cache_enabled()
    layer.proving, layer.proved_for = True, layer.trainable()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.no_grad(), _disable_current_modes():  # selective checkpointing must not record these operations
            if (plain := logits_with([])) is not None and layer.targets.heads % len(plain) == 0:
                first = layer.targets.first_head(len(plain))
                wanted = plain * gamma[first : first + len(plain), None].to(plain.device)
                for index, way in enumerate(layer.targets.ways):
                    misses = (cast(Tensor, logits_with(way)) - wanted).norm(dim=1) / wanted.norm(dim=1).clamp_min(1e-30)
                    errors[index] = misses.max().nan_to_num(torch.inf)
    finally:
        layer.proving = False
        torch.set_autocast_cache_enabled(caches)
    layer.proof_errors = errors


@torch.compiler.disable
def _tracked_attention(
    module: AttentionModule, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    layer = module.config
    if layer.proving:
        queries, keys = (t[:1, :, :: -(-t.shape[2] // _PROOF_TOKENS)].float() for t in (query, key))
        with torch.autocast(query.device.type, enabled=False):
            raise _Stopped((queries @ keys.repeat_interleave(query.shape[1] // key.shape[1], 1).mT)[0].flatten(1))
    module.config = layer.untracked  # the flash functions read the implementation's name from it
    try:
        name = module.config._attn_implementation or "eager"
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, layer.eager_attention)
        if not (module.training and torch.is_grad_enabled()):
            return attend(module, query, key, value, attention_mask, **kwargs)
        with KernelBounds() if name in ("eager", "sdpa") else contextlib.nullcontext() as seen:
            result = attend(module, query, key, value, attention_mask, **kwargs)
    finally:
        module.config = layer
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    layer.exact_above = max(layer.exact_above, threshold := layer.tau())
    with _disable_current_modes():
        found = max_logits(AttentionCall(query, key, attention_mask, kwargs, causal, "flash" in name), threshold, seen)
        if layer.max_logits is None:
            layer.max_logits = found.new_full((layer.targets.heads or 1,), -torch.inf)
        by_head = layer.targets.ways and layer.targets.heads % len(found) == 0
        first, found = (layer.targets.first_head(len(found)), found) if by_head else (0, found.max()[None])
        layer.max_logits[first : first + len(found)].clamp_(min=found)
    return result
