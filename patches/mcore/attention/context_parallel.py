"""Setting Megatron's flags and attention layers up for `ulysses`."""

from argparse import Namespace
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.attention import RingAttention, UlyssesAttention
from yunmo_megatron.config.degrees import ulysses_degree
from yunmo_patches.mcore.arguments import refuse, refuse_sharded_weights, typed
from yunmo_patches.mcore.attention.core import CoreAttention


def _degree(config: Any, settings: Settings) -> int:
    heads = config.num_attention_heads // config.tensor_model_parallel_size
    return ulysses_degree(settings.options, config.context_parallel_size, heads)


def fit_arguments(args: Namespace, settings: Settings) -> None:
    ranks, degree = args.context_parallel_size, _degree(args, settings)
    if ranks == 1:
        return
    refuse(args, settings, "dynamic-context-parallel")
    refuse_sharded_weights(args, settings)
    if {args.linear_cp_layout, args.attention_cp_layout} != {"zigzag"}:
        raise ConfigError("Patch 'ulysses' works on zigzag shards. Drop --linear-cp-layout and --attention-cp-layout.")
    sizes = [degree, ranks // degree] if 1 < degree < ranks else None
    kind = "a2a+p2p" if sizes else "a2a" if degree == ranks else "p2p"
    for flag, wanted in (("cp-comm-type", [kind]), ("hierarchical-context-parallel-sizes", sizes)):
        if typed(flag) and getattr(args, flag.replace("-", "_")) != wanted:
            raise ConfigError(f"--{flag} contradicts ulysses.algo and ulysses.degree. Drop the flag.")
    args.cp_comm_type, args.hierarchical_context_parallel_sizes = [kind], sizes
    args.linear_cp_mode = "headwise"  # the patch does chunk-wise itself, without Megatron's change of layout
    settings.note(f"all-to-all over {degree}, ring over {ranks // degree}")
    if HAVE_TE and args.transformer_impl == "transformer_engine":
        if settings.options["algo"] == "hybrid_adaptive_cp_algo" or settings.options["head_groups"] > 1:
            raise ConfigError(
                "Transformer Engine's attention has neither the adaptive ring nor head groups. "
                "Use --transformer-impl local."
            )
        settings.note(f"Transformer Engine's own {kind}")
    else:
        args.apply_rope_fusion = False  # the fused kernels know only Megatron's packed layout


def spread_core_attention(attention: Any, settings: Settings) -> None:
    core, config, options = attention.core_attention, attention.config, settings.options
    ranks = config.context_parallel_size
    if ranks == options["head_groups"] == 1:
        return
    if not isinstance(core, CoreAttention):
        if not type(core).__module__.startswith("megatron.core.extensions.transformer_engine"):
            raise ConfigError(f"Patch 'ulysses' cannot spread a {type(core).__name__}. Use Megatron's core attention.")
        settings.mark_fired()  # it does the exchange itself, as cp_comm_type tells it
        return
    degree, group = _degree(config, settings), attention.pg_collection.cp
    if degree < ranks:
        group, ring = attention.pg_collection.hcp if degree > 1 else (None, group)
        adaptive = options["algo"] == "hybrid_adaptive_cp_algo"
        core.attend = RingAttention(ring, scale=core.scale, dropout=core.dropout, adaptive=adaptive)
    core.attend = UlyssesAttention(core.attend, group, head_groups=options["head_groups"])
    core.attend.register_forward_pre_hook(lambda *_: settings.mark_fired())
    core.ranks = ranks
