"""Context parallelism by all-to-all, alone or with a ring, for attention and KDA, packed or not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import APPLY_ROTARY, ATTENTION, KDA, MEGATRON, MLA, MODEL, VALIDATE_ARGS

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch(
    "ulysses",
    order=40,
    requires=["attention-init"],
    supports=MEGATRON,
    precedes=MODEL,
    options={
        "algo": Option(
            "ulysses_cp_algo",
            "All-to-all over all ranks; or within groups, with a ring across them, which may skip masked blocks",
            choices=("ulysses_cp_algo", "hybrid_cp_algo", "hybrid_adaptive_cp_algo"),
            flags=("context-parallel-algo",),
        ),
        "degree": Option(
            0,
            "Ranks in each all-to-all group of a hybrid; 1 is a pure ring, 0 the most that the heads allow, up to 8",
            minimum=0,
            flags=("ulysses-degree-in-cp",),
        ),
        "head_groups": Option(1, "Rounds in which a rank takes its heads, each overlapping the next", minimum=1),
        "kda_mode": Option(
            "headwise",
            "KDA trades tokens for heads, or keeps its tokens and passes the state on",
            choices=("headwise", "chunkwise"),
            flags=("linear-cp-mode",),
        ),
    },
)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def ask_for_process_groups(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.attention.context_parallel import fit_arguments

    fit_arguments(arguments["args"], settings)


@patch.after(f"{ATTENTION}.__init__", proof=False)
@patch.after(f"{MLA}.__init__", proof=False)
def wrap_the_core_attention(attention: Any, settings: Settings) -> None:
    from yunmo_patches.mcore.attention.context_parallel import spread_core_attention

    spread_core_attention(attention, settings)


@patch.wrap(APPLY_ROTARY, proof=False)
def rotate_by_explicit_positions(
    original: Callable[..., Tensor],
    settings: Settings,
    t: Tensor,
    freqs: Tensor,
    config: Any,
    cu_seqlens: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Stock assumes that each document is zigzagged by itself. `train` zigzags the whole sample."""
    from yunmo_megatron.sequence import Documents
    from yunmo_patches.mcore.attention.rotary import rows_for_sample_shard

    if cu_seqlens is None or config.context_parallel_size == 1 or not freqs.shape[-1]:
        return original(t, freqs, config, cu_seqlens, *args, **kwargs)
    if (documents := Documents.of(cu_seqlens)).zigzag == "document":
        return original(t, freqs, config, cu_seqlens, *args, **kwargs)
    rows = rows_for_sample_shard(freqs, documents, kwargs["cp_group"])
    return original(t.unsqueeze(1), rows, config, None, *args, **kwargs).squeeze(1)


@patch.wrap(f"{KDA}.__init__", proof=False)
def let_kda_have_fewer_heads_than_ranks(
    original: Callable[..., None], settings: Settings, self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    if settings.options["kda_mode"] == "chunkwise":
        config.linear_cp_mode = "chunkwise"  # on this layer's own copy, so that the layout stays zigzag
    original(self, config, *args, **kwargs)


@patch.wrap(f"{KDA}.forward", proof=False)
def spread_kda(
    original: Callable[..., Any], settings: Settings, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    from yunmo_megatron.kda import context_parallel
    from yunmo_patches.mcore.kda import run_mixer

    group = self.pg_collection.cp
    if group.size() == 1:
        return original(self, hidden_states, *args, **kwargs)
    settings.mark_fired()
    spread = getattr(context_parallel, settings.options["kda_mode"])
    return run_mixer(self, hidden_states, args, kwargs, lambda layer, x, documents: spread(layer, x, group, documents))
