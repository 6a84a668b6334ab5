"""Where tensors enter and leave the grid's layouts: at the ends of a stack of layers, at experts, and at mixers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from yunmo_megatron import ConfigError
from yunmo_megatron.sequence import zigzag_shard
from yunmo_megatron.tp2d import Grid, join_channels, split_channels
from yunmo_patches.mcore.attention.rotary import fit_plain_table
from yunmo_patches.mcore.packing import cut_whole, documents_of
from yunmo_patches.mcore.tp2d.modules import GridLinear


def run_stack(
    forward: Callable[..., Tensor],
    stack: nn.Module,
    hidden: Tensor | None,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
    grid: Grid,
) -> Tensor:
    """Outside a stack the model has sequence parallelism's layout: embeddings, losses and pipelines stay Megatron's."""
    if len(args) > 1 or kwargs.get("inference_context") is not None or kwargs.get("extract_layer_indices"):
        raise ConfigError(
            "Under 'tp-2d' a stack of layers takes its arguments after the mask by keyword, and serves neither "
            "inference nor extract_layer_indices."
        )
    received: Any = stack.input_tensor
    outer = split_channels(hidden if stack.pre_process else received, grid)  # type: ignore[arg-type]
    stack.input_tensor = received if stack.pre_process else outer
    try:
        return join_channels(forward(stack, outer, *args, **_for_mixers(kwargs, len(outer) * grid.x, grid)), grid)
    finally:
        stack.input_tensor = received


def run_as_a_stack(layer: nn.Module, grid: Grid) -> None:
    """For the single layer that a GPT's multi-token prediction calls."""

    def enter(_: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> tuple[tuple[Tensor], dict[str, Any]]:
        outer = split_channels(*args, grid)
        return (outer,), _for_mixers(kwargs, len(outer) * grid.x, grid)

    layer.register_forward_pre_hook(enter, with_kwargs=True)
    layer.register_forward_hook(lambda _, __, out: (join_channels(out[0], grid), *out[1:]))


def with_whole_tokens(function: Callable[[Tensor], Tensor], outer: Tensor, grid: Grid) -> Tensor:
    """A router needs all channels of a token. Each rank gets the very tokens that it has under sequence parallelism."""
    return split_channels(function(join_channels(outer, grid)), grid)


def as_whole_tokens(mixer: nn.Module, outer: Tensor) -> Tensor:
    """The same memory as `[S / (x * y), b, h]`, since most mixers take the sequence's length from their input's shape.

    They pass it only to their linear layers, which view it as it was.
    """
    linear = next((child for child in mixer.children() if isinstance(child, GridLinear)), None)
    return outer.reshape(-1, outer.shape[1], outer.shape[2] * linear.grid.y) if linear else outer


def _for_mixers(kwargs: dict[str, Any], tokens: int, grid: Grid) -> dict[str, Any]:
    """The arguments of a stack, for mixers whose tokens are a shard of a zigzag over Y."""
    if grid.y == 1:
        return kwargs
    packed: PackedSeqParams | None = kwargs.get("packed_seq_params")
    context = parallel_state.get_context_parallel_group()
    if (documents := documents_of(packed)) is None:

        def own_rows(table: Tensor) -> Tensor:
            return zigzag_shard(fit_plain_table(table, tokens, context), grid.y_group.rank(), grid.y)

        return kwargs | {"rotary_pos_emb": tree_map_only(Tensor, own_rows, kwargs.get("rotary_pos_emb"))}
    if documents.zigzag == "sample":  # a packed batch's table is whole, and its rows are chosen by position
        return kwargs
    if context.size() > 1 and len(documents) > 1:
        raise ConfigError(
            "With --tp-y above 1, context parallelism must cut a packed sample whole, and this script cuts each "
            "document. Cut the sample and add --set ulysses.script_split=sample; or use --tp-y 1."
        )
    return kwargs | {"packed_seq_params": cut_whole(packed, documents)}
