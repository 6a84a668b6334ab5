"""Having Megatron build its stacks of layers from the grid's modules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet
from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import nn

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.tp2d import Grid
from yunmo_patches.mcore.hybrid_spec import ReplicatedLinear
from yunmo_patches.mcore.tp2d import modules
from yunmo_patches.mcore.tp2d.groups import GridGroups
from yunmo_patches.mcore.tp2d.weights import adopt_mixer_weights, equalize_copies
from yunmo_patches.mcore.zero_centred_norm import ZeroCentredLayerNorm, ZeroCentredRMSNorm

_MIXERS = SelfAttention, MLASelfAttention, KimiDeltaAttention, GatedDeltaNet
_NORMS = nn.RMSNorm, nn.LayerNorm, ZeroCentredRMSNorm, ZeroCentredLayerNorm
_LINEARS: dict[str, type] = {
    **dict.fromkeys(("linear_qkv", "linear_q_proj", "in_proj", "linear_fc1"), modules.InwardLinear),
    **dict.fromkeys(("linear_proj", "out_proj", "linear_fc2"), modules.OutwardLinear),
    **dict.fromkeys(("linear_q_down_proj", "linear_kv_down_proj"), modules.LatentProjection),
    **dict.fromkeys(("f_a_proj", "g_a_proj"), modules.DownProjection),
    "beta_proj": modules.PerHeadProjection,
}
"""Those that touch the residual stream. A mixer's other layers stay Megatron's, and are split over X alone."""


@dataclass
class GridState:
    """The patch's own, in its `settings.store`."""

    groups: GridGroups | None = None
    building: bool = False
    """Whether a stack's constructor is running. A layer outside of one would not get its input in the grid's layout."""

    @property
    def grid(self) -> Grid:
        assert self.groups is not None
        return self.groups.grid


@contextmanager
def building_a_stack(config: TransformerConfig, settings: Settings) -> Iterator[None]:
    state = settings.store(GridState)
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        raise ConfigError("Patch 'tp-2d' needs sequence_parallel=True in the model's config.")
    if state.groups is None or state.grid.group is not parallel_state.get_tensor_model_parallel_group():
        state.groups = GridGroups.create(config, settings)
        settings.offer(state.grid)
    settings.note(f"{state.grid.x} x {state.grid.y}")
    outer, state.building = state.building, True
    try:
        yield
    finally:
        state.building = outer


def finish_stack(stack: nn.Module, settings: Settings) -> None:
    """Refuse layers that would misread the residual stream, and put the final norm on the grid."""
    state = settings.store(GridState)
    for layer in stack.get_submodule("layers"):  # type: ignore[attr-defined]
        _require(type(layer), (TransformerLayer, MoETransformerLayer, MLPLayer))
    for name in ("final_layernorm", "final_norm"):
        if (norm := getattr(stack, name, None)) is not None:
            _require(type(norm), _NORMS)
            config = stack.config
            setattr(stack, name, modules.GridNorm(config, config.hidden_size, norm.eps, state.grid))  # type: ignore[arg-type,union-attr]


def layer_on_grid(spec: TransformerLayerSubmodules, state: GridState) -> TransformerLayerSubmodules:
    """A layer's experts, with their norm, stay Megatron's: `with_whole_tokens` brings them their input."""
    if not state.building:
        raise ConfigError("Patch 'tp-2d' splits only the layers of a TransformerBlock or a HybridStack. Drop it.")
    for unused in (spec.cross_attention, spec.pre_cross_attn_layernorm):
        _require(unused, (IdentityOp,))
    for adds_residual in (spec.self_attn_bda, spec.cross_attn_bda, spec.mlp_bda):  # another may mix the channels
        _require(adds_residual, (IdentityFuncOp, get_bias_dropout_add))
    _require(_class_of(spec.self_attention), (IdentityOp, *_MIXERS))
    spec = replace(spec, input_layernorm=_norm_on_grid(spec.input_layernorm, state.grid))
    _require(_class_of(spec.mlp), (IdentityOp, MLP, MoELayer))
    if _class_of(spec.mlp) in (IdentityOp, MoELayer):
        return spec
    given = (
        spec.mlp.keywords if isinstance(spec.mlp, partial) else {**spec.mlp.params, "submodules": spec.mlp.submodules}
    )
    linears: MLPSubmodules = _linears_on_grid(given["submodules"], state.grid)
    mlp = partial(MLP.as_mlp_submodule, **given | {"submodules": linears})
    return replace(spec, mlp=mlp, pre_mlp_layernorm=_norm_on_grid(spec.pre_mlp_layernorm, state.grid))


def mixer_on_grid(arguments: dict[str, Any], state: GridState) -> None:
    """Edit the arguments of a mixer's constructor, unless they have come from a subclass's and are edited already."""
    if state.building and state.groups and arguments["pg_collection"].tp is not state.grid.x_group:
        arguments["submodules"] = _linears_on_grid(arguments["submodules"], state.grid)
        pair = state.groups.for_a_mixer(arguments["config"], arguments["pg_collection"])
        arguments["config"], arguments["pg_collection"] = pair


def finish_layer(layer: TransformerLayer, settings: Settings) -> None:
    grid = settings.store(GridState).grid
    adopt_mixer_weights(layer.self_attention, grid)
    equalize_copies(layer, grid, settings.device)


def _linears_on_grid[Spec: Any](spec: Spec, grid: Grid) -> Spec:
    names = [name for name in _LINEARS if getattr(spec, name, None) not in (None, IdentityOp)]
    for name in names:
        _require(getattr(spec, name), (ColumnParallelLinear, RowParallelLinear, ReplicatedLinear))
    return replace(spec, **{name: ModuleSpec(_LINEARS[name], {"grid": grid}) for name in names})


def _norm_on_grid(builder: type, grid: Grid) -> object:
    _require(builder, (IdentityOp, WrappedTorchNorm))
    return builder if builder is IdentityOp else partial(modules.GridNorm, grid=grid)


def _class_of(builder: object) -> object:
    """The class that a spec, or a partial of a class or of its class method, builds."""
    inner = builder.func if isinstance(builder, partial) else getattr(builder, "module", builder)
    return getattr(inner, "__self__", inner)


def _require(kind: object, known: tuple[object, ...]) -> None:
    if kind not in known:
        raise ConfigError(
            f"Patch 'tp-2d' cannot split a {getattr(kind, '__name__', kind)}. Build the model from Megatron's local "
            "layers, or use --tensor-model-parallel-size without the patch."
        )
