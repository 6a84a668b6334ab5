"""MuonClip as the optimizer that Megatron builds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import ATTENTION, MLA, VALIDATE_ARGS
from yunmo_patches.checks.muon_flags import COEFFICIENTS

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
    from megatron.core.transformer import MegatronModule
    from torch import Tensor

changes = Changes()
_MUON, _CLIP, _GRADIENTS = "muon", "qk_clip", "clip_gradients_in_step"
changes.uses("megatron.core.optimizer.emerging_optimizers:EmergingOptimizerEntry", "config_to_kwargs", "init_state_fn")
changes.uses("megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._get_model_param_range_map")


@changes.setup
def muon(settings: Settings) -> Iterator[None]:
    """Registered as an emerging optimizer, it gets Megatron's master weights and layer-wise data-parallel split."""
    from megatron.core.optimizer.emerging_optimizers import _EMERGING_OPTIMIZERS

    from yunmo_patches.mcore.optimizer.muon import optimizer_entry

    _EMERGING_OPTIMIZERS["muonclip"] = optimizer_entry(settings)
    try:
        yield
    finally:
        _EMERGING_OPTIMIZERS.pop("muonclip", None)


@changes.before(VALIDATE_ARGS, "args", proof=False, name=_MUON)
def set_optimizer_flags(arguments: dict[str, Any], settings: Settings) -> None:
    args = arguments["args"]
    if settings.run and (polynomials := settings.run.flags.get("muon-coefficient-type")):
        settings.options = {**settings.options, "newton_schulz_coefficients": COEFFICIENTS[polynomials]}
    options = settings.options
    args.use_distributed_optimizer |= args.optimizer == "dist_muon"
    if args.use_distributed_optimizer and options["buffer_layout"] == "compact":
        args.layer_wise_param_layout = "compact"
    args.optimizer, args.lr, args.weight_decay = "muonclip", options["lr"], options["weight_decay"]
    args.adam_beta1, args.adam_beta2 = options["adamw_betas"]
    args.adam_eps, args.qk_clip, args.log_max_attention_logit = options["adamw_eps"], False, False  # it does both


@changes.before(
    "megatron.core.optimizer.layer_wise_optimizer:tag_params_for_buffer_routing",
    "model_chunks",
    proof=False,
    name=_MUON,
)
def mark_weights_before_they_get_buffers(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.optimizer.muon import mark_adamw_weights

    mark_adamw_weights(arguments["model_chunks"])


@changes.before("megatron.core.optimizer:get_megatron_optimizer", "config", "model_chunks", proof=False, name=_MUON)
def choose_muonclip(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.optimizer.muon import mark_adamw_weights

    arguments["config"].optimizer = "muonclip"
    mark_adamw_weights(arguments["model_chunks"])


@changes.wrap("megatron.core.optimizer.optimizer:ChainedOptimizer.step", proof=False, name=_GRADIENTS)
def allow_deferred_clipping(original: Callable[..., Any], settings: Settings, self: MegatronOptimizer) -> Any:
    from yunmo_patches.mcore.optimizer.gradient_clip import DeferredClip

    with settings.store(DeferredClip).during_step(self):
        return original(self)


@changes.wrap("megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32", proof=False, name=_GRADIENTS)
def defer_clipping(
    original: Callable[..., None],
    settings: Settings,
    parameters: list[Tensor],
    max_norm: float,
    total_norm: Tensor | float,
    use_decoupled_grad: bool = False,
) -> None:
    """Saves a pass over the matrices' gradients, which therefore stay unclipped in memory."""
    from yunmo_patches.mcore.optimizer.gradient_clip import DeferredClip

    plain = isinstance(parameters, list) and not use_decoupled_grad
    if not (plain and settings.store(DeferredClip).take(parameters, max_norm, total_norm)):
        original(parameters, max_norm, total_norm, use_decoupled_grad)


@changes.before(f"{ATTENTION}.__init__", "submodules", "config", "attn_mask_type", proof=False, name=_CLIP)
@changes.before(f"{MLA}.__init__", "submodules", "config", "attn_mask_type", proof=False, name=_CLIP)
def ask_for_attention_logits(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.attention.core import prefer_fused_core
    from yunmo_patches.mcore.optimizer.head_clip import with_te_logits

    if prefer_fused_core(arguments, settings):
        arguments["submodules"] = with_te_logits(arguments["submodules"])


@changes.wrap("megatron.core.optimizer:get_megatron_optimizer", proof=False, name=_CLIP)
def attach_clip(
    original: Callable[..., MegatronOptimizer],
    settings: Settings,
    config: OptimizerConfig,
    model_chunks: list[MegatronModule],
    *args: object,
    **kwargs: object,
) -> MegatronOptimizer:
    from yunmo_patches.mcore.optimizer.head_clip import HeadClip

    optimizer = original(config, model_chunks, *args, **kwargs)
    HeadClip(model_chunks, settings).attach(optimizer)
    return optimizer
