"""The part of `tp-2d` that builds Megatron's layers on the grid, and brings them their input in its layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_megatron.model.mesh import split_tensor_ranks
from yunmo_patches import COMPLETE_CONFIG, DELTA_LAYER, GDN, KDA, MLA, MLA_MODULE, TRANSFORMER_LAYER

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
    from megatron.core.transformer.transformer_layer import TransformerLayer
    from torch import Tensor, nn

changes = Changes()
_NAME = "layers_on_grid"
_BLOCK = "megatron.core.transformer.transformer_block:TransformerBlock"
_HYBRID = "megatron.core.models.hybrid.hybrid_block:HybridStack"
_MIXER = "config", "submodules", "pg_collection"


@changes.rewrite(
    COMPLETE_CONFIG,
    "self.num_attention_heads % self.tensor_model_parallel_size",
    becomes="self.num_attention_heads % head_shards(self)",
    proof=False,
    name=_NAME,
)
@changes.rewrite(
    COMPLETE_CONFIG,
    "self.num_query_groups % self.tensor_model_parallel_size != 0 "
    "and self.tensor_model_parallel_size % self.num_query_groups != 0",
    becomes="self.num_query_groups % head_shards(self) and head_shards(self) % self.num_query_groups",
    proof=False,
    name=_NAME,
)
def head_shards(settings: Settings, config: TransformerConfig) -> int:
    return split_tensor_ranks(config.tensor_model_parallel_size, settings.options["x"], settings.options["y"])[0]


for _latent in ("q", "kv"):
    changes.rewrite(
        f"{MLA_MODULE}:MLASelfAttention.__init__",
        f"raise ValueError(f'Unsupported linear_{_latent}_down_proj: {{submodules.linear_{_latent}_down_proj}}')",
        becomes="pass",
        proof=False,
        name=_NAME,
    )


@changes.wrap(f"{_BLOCK}.__init__", proof=False, name=_NAME)
@changes.wrap(f"{_HYBRID}.__init__", proof=False, name=_NAME)
def build_stack(
    original: Callable[..., None],
    settings: Settings,
    self: nn.Module,
    config: TransformerConfig,
    *args: object,
    **kwargs: object,
) -> None:
    from yunmo_patches.mcore.tp2d.building import building_a_stack, finish_stack

    with building_a_stack(config, settings):
        original(self, config, *args, **kwargs)
    finish_stack(self, settings)


@changes.wrap(
    "megatron.core.transformer.multi_token_prediction:MultiTokenPredictionLayer.__init__", proof=False, name=_NAME
)
def build_prediction_layer(
    original: Callable[..., None],
    settings: Settings,
    self: MultiTokenPredictionLayer,
    config: TransformerConfig,
    *args: object,
    **kwargs: object,
) -> None:
    from megatron.core.transformer.transformer_layer import TransformerLayer

    from yunmo_patches.mcore.tp2d.building import GridState, building_a_stack
    from yunmo_patches.mcore.tp2d.running import run_as_a_stack

    with building_a_stack(config, settings):
        original(self, config, *args, **kwargs)
    if isinstance(self.mtp_model_layer, TransformerLayer):
        run_as_a_stack(self.mtp_model_layer, settings.store(GridState).grid)


@changes.before(f"{TRANSFORMER_LAYER}.__init__", "submodules", proof=False, name=_NAME)
def choose_layer_modules(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.tp2d.building import GridState, layer_on_grid

    arguments["submodules"] = layer_on_grid(arguments["submodules"], settings.store(GridState))


@changes.before("megatron.core.transformer.attention:SelfAttention.__init__", *_MIXER, proof=False, name=_NAME)
@changes.before(f"{MLA_MODULE}:MLASelfAttention.__init__", *_MIXER, proof=False, name=_NAME)
@changes.before(f"{KDA}.__init__", *_MIXER, proof=False, name=_NAME)
@changes.before(f"{DELTA_LAYER}.__init__", *_MIXER, proof=False, name=_NAME)
def choose_mixer_modules(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.tp2d.building import GridState, mixer_on_grid

    mixer_on_grid(arguments, settings.store(GridState))


@changes.after(f"{TRANSFORMER_LAYER}.__init__", proof=False, name=_NAME)
def place_layer_weights(layer: TransformerLayer, settings: Settings) -> None:
    from yunmo_patches.mcore.tp2d.building import finish_layer

    finish_layer(layer, settings)


@changes.wrap(f"{_BLOCK}.forward", name=_NAME)
@changes.wrap(f"{_HYBRID}.forward", name=_NAME)
def enter_and_leave(
    original: Callable[..., Tensor],
    settings: Settings,
    self: nn.Module,
    hidden_states: Tensor | None,
    *args: object,
    **kwargs: object,
) -> Tensor:
    from yunmo_patches.mcore.tp2d.building import GridState
    from yunmo_patches.mcore.tp2d.running import run_stack

    return run_stack(original, self, hidden_states, args, kwargs, settings.store(GridState).grid)


@changes.before(f"{MLA}.forward", "self", "hidden_states", proof=False, name=_NAME)
@changes.before(f"{KDA}.forward", "self", "hidden_states", proof=False, name=_NAME)
@changes.before(f"{GDN}.forward", "self", "hidden_states", proof=False, name=_NAME)
def show_mixers_their_length(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.tp2d.running import as_whole_tokens

    arguments["hidden_states"] = as_whole_tokens(arguments["self"], arguments["hidden_states"])


@changes.wrap(f"{TRANSFORMER_LAYER}._forward_mlp", proof=False, name=_NAME)
def give_experts_whole_tokens(
    original: Callable[..., Tensor],
    settings: Settings,
    self: TransformerLayer,
    hidden_states: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    from yunmo_patches.mcore.tp2d.building import GridState
    from yunmo_patches.mcore.tp2d.running import with_whole_tokens

    def run(hidden: Tensor) -> Tensor:
        return original(self, hidden, *args, **kwargs)

    grid = settings.store(GridState).grid
    return with_whole_tokens(run, hidden_states, grid) if self.is_moe_layer else run(hidden_states)
