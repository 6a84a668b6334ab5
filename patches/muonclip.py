"""MuonClip: Muon on matrices, with each one orthogonalized once, AdamW on the rest, and per-head QK-Clip."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import MEGATRON, MODEL, VALIDATE_ARGS


def _maths(default: Any, summary: str, *flags: str, **limits: Any) -> Option:
    return Option(default, summary, flags=flags, changes_maths=True, **limits)


patch = Patch(
    "muonclip",
    order=70,
    requires=["compat", "attention-init"],
    refuses=["fp16", "optimizer-cpu-offload", "use-precision-aware-optimizer", "optimizer-cuda-graph"],
    supports=MEGATRON,
    precedes=MODEL,
    changes_maths=True,
    options={
        "lr": _maths(2e-4, "Peak learning rate, for Muon and AdamW alike", "lr", minimum=0),
        "momentum": _maths(0.95, "Muon's momentum", "muon-momentum", minimum=0, below=1),
        "weight_decay": _maths(0.1, "Decoupled weight decay", "weight-decay", minimum=0),
        "nesterov": _maths(False, "Orthogonalize G + momentum * M in place of M", "muon-nesterov"),
        "newton_schulz_steps": _maths(5, "Steps of the iteration", "muon-num-ns-steps", minimum=1),
        "newton_schulz_coefficients": _maths(
            "keller", "The iteration's polynomials", choices=("keller", "polar_express")
        ),
        "qk_clip_tau": _maths(100.0, "The largest attention logit left alone", "qk-clip-threshold", above=0),
        "qk_clip_enabled": _maths(True, "False only reports the logits", "qk-clip"),
        "rms_scale_factor": _maths(0.2, "The size of an update's entries", "muon-extra-scale-factor", above=0),
        "adamw_betas": _maths((0.9, 0.95), "AdamW's betas", "adam-beta1", "adam-beta2", minimum=0, below=1),
        "adamw_eps": _maths(1e-8, "AdamW's epsilon", "adam-eps", minimum=0),
        "bucket_elements": Option(1 << 27, "Matrix entries that a rank orthogonalizes at one time", minimum=1),
    },
)
patch.uses("megatron.core.optimizer.emerging_optimizers:EmergingOptimizerEntry", "config_to_kwargs", "init_state_fn")
patch.uses("megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._get_model_param_range_map")


@patch.setup
def register_the_optimizer(settings: Settings) -> Iterator[None]:
    """As an emerging optimizer it gets Megatron's master weights and layer-wise data-parallel split."""
    from megatron.core.optimizer.emerging_optimizers import _EMERGING_OPTIMIZERS

    from yunmo_patches.mcore.optimizer.muon import optimizer_entry

    _EMERGING_OPTIMIZERS["muonclip"] = optimizer_entry(settings)
    try:
        yield
    finally:
        _EMERGING_OPTIMIZERS.pop("muonclip", None)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def take_over_the_optimizer_flags(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.checks.muon_flags import fit_arguments

    fit_arguments(arguments["args"], settings, patch)


@patch.before("megatron.core.optimizer.layer_wise_optimizer:tag_params_for_buffer_routing", "model_chunks", proof=False)
def mark_weights_before_they_get_buffers(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.optimizer.muon import mark_adamw_weights

    mark_adamw_weights(arguments["model_chunks"])


@patch.wrap("megatron.core.optimizer:get_megatron_optimizer", proof=False)
def build_muonclip(
    original: Callable[..., Any], settings: Settings, config: Any, model_chunks: list[Any], *args: Any, **kwargs: Any
) -> Any:
    from yunmo_patches.mcore.optimizer.head_clip import HeadClip
    from yunmo_patches.mcore.optimizer.muon import mark_adamw_weights

    config.optimizer = "muonclip"
    mark_adamw_weights(model_chunks)
    optimizer = original(config, model_chunks, *args, **kwargs)
    HeadClip(model_chunks, settings).attach(optimizer)
    return optimizer
