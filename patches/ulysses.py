"""Context parallelism by all-to-all, alone or with a ring, for attention and KDA, packed or not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import ATTENTION, MEGATRON, MLA, MODEL, VALIDATE_ARGS
from yunmo_patches.checks.context_parallel import context_problems, estimate_exchange, options_for_flags
from yunmo_patches.parts import kda_across_ranks, sample_zigzag, script_split

if TYPE_CHECKING:
    from megatron.core.transformer.attention import Attention

patch = Patch(
    "ulysses",
    order=40,
    requires=["attention-init"],
    provides=["context-parallelism"],
    serves=["cp-comm-type", "hierarchical-context-parallel-sizes"],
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
        "script_split": Option(
            "auto",
            "What your own script cuts into zigzag chunks when it packs: the whole sample, or each document",
            choices=("auto", "sample", "document"),
        ),
    },
)
patch.choose(options_for_flags)
patch.check(context_problems)
patch.estimate(estimate_exchange)
patch.include(sample_zigzag.changes, script_split.changes, kda_across_ranks.changes)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def ask_for_process_groups(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.attention.context_parallel import fit_flags

    fit_flags(arguments["args"], settings)


@patch.before(f"{ATTENTION}.__init__", "submodules", "config", proof=False, name="spread_attention")
@patch.before(f"{MLA}.__init__", "submodules", "config", proof=False, name="spread_attention")
def ask_for_our_core_attention(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.attention.core import prefer_fused_core

    if arguments["config"].context_parallel_size > 1 or settings.options["head_groups"] > 1:
        prefer_fused_core(arguments, settings)


@patch.after(f"{ATTENTION}.__init__", proof=False)
@patch.after(f"{MLA}.__init__", proof=False)
def spread_attention(attention: Attention, settings: Settings) -> None:
    from yunmo_patches.mcore.attention.context_parallel import spread_core_attention

    spread_core_attention(attention, settings)
