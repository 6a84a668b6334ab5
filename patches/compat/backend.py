"""Describing a script's run, and making Megatron build the layers that the description names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_megatron.planning.script import describe_script
from yunmo_patches import COMPLETE_CONFIG, VALIDATE_ARGS

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.training.models.hybrid import HybridModelConfig
    from torch import Tensor, dtype

changes = Changes()
_BEFORE_ALL_OTHERS = 1_000_000

# What Megatron picks as it is imported, by whether Transformer Engine or apex is there. See `libraries.LocalChoices`.
for _target in (
    "optimizer:USING_PYTORCH_OPTIMIZER",
    "optimizer.distrib_optimizer:HAVE_APEX_OR_TE",
    "optimizer.clip_grads:l2_norm_impl",
    "optimizer.clip_grads:multi_tensor_scale_tensor_impl",
    "optimizer.optimizer:multi_tensor_scale_impl",
    "transformer.transformer_block:LayerNormImpl",
    "transformer.attention:SplitAlongDim",
    "transformer.moe.moe_utils:te_general_gemm",
    "ops.norm.fused_layer_norm:HAVE_FUSED_LAYER_NORM",
    "tensor_parallel.layers:_grad_accum_fusion_available",
):
    changes.uses(f"megatron.core.{_target}")


@changes.before(VALIDATE_ARGS, "args", "defaults", order=_BEFORE_ALL_OTHERS)
def check_script_flags(arguments: dict[str, Any], settings: Settings) -> None:
    """Under `yunmo run` and `apply`, this is the first sight of the flags. `yunmo train` has described its run."""
    if settings.run is None or settings.run.own_script:
        args = arguments["args"]
        vars(args).update(
            {name: value for name, value in arguments["defaults"].items() if getattr(args, name, None) is None}
        )
        for notice in describe_script(args, settings.in_force):
            settings.note(notice)


@changes.before(VALIDATE_ARGS, "args")
def fit_flags_to_layers(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.platform.libraries import fit_flags

    fit_flags(arguments["args"], settings)


@changes.before(COMPLETE_CONFIG, "self")
def fit_config_to_layers(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.platform.libraries import fit_config

    fit_config(arguments["self"], settings)
    if settings.model.kda_two_stage_gates:
        arguments["self"].kda_two_stage_gates = True  # each layer's config is a copy of this one's attributes


@changes.setup
def restore_library_choices(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.platform.libraries import LocalChoices

    try:
        yield
    finally:
        settings.store(LocalChoices).undo()


@changes.wrap("megatron.core.tensor_parallel.layers:_linear_forward", proof=False)
def logits_in_another_type(
    original: Callable[..., Tensor],
    settings: Settings,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output_dtype: dtype | None,
) -> Tensor:
    """For `--output-logit-dtype` stock calls Transformer Engine, whichever layers the run has."""
    if output_dtype in (None, input.dtype) or (settings.run and settings.run.backend.uses_te):
        return original(input, weight, bias, output_dtype)
    from yunmo_patches.mcore.wide_product import wide_linear

    return wide_linear(input, weight, bias, output_dtype)


@changes.wrap("megatron.training.models.hybrid:resolve_hybrid_stack_spec")
def build_hybrids_from_local_layers(
    original: Callable[..., ModuleSpec], settings: Settings, model_config: HybridModelConfig
) -> ModuleSpec:
    """Stock builds a hybrid from Transformer Engine's layers, whatever `--transformer-impl` says."""
    from yunmo_patches.mcore.hybrid_spec import local_hybrid_spec

    if model_config.hybrid_stack_spec is None and model_config.transformer.transformer_impl == "local":
        return local_hybrid_spec(model_config)
    return original(model_config)
