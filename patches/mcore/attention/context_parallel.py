"""Setting Megatron's flags and attention layers up for `ulysses`."""

from argparse import Namespace

from megatron.core.transformer.attention import Attention

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.attention import RingAttention, UlyssesAttention
from yunmo_megatron.config.degrees import ulysses_degree
from yunmo_patches.checks.context_parallel import all_to_all_ranks, megatron_flags
from yunmo_patches.mcore.attention.core import CoreAttention
from yunmo_patches.mcore.platform.libraries import is_te_module


def fit_flags(args: Namespace, settings: Settings) -> None:
    run = settings.run
    assert run is not None
    if run.mesh.token_shards == 1:
        return
    if run.mesh.context > 1:
        flags = megatron_flags(run, settings.options)
        vars(args).update({flag.replace("-", "_"): value for flag, value in flags.items()})
    args.linear_cp_mode = "headwise"  # the patch does chunk-wise KDA itself, without Megatron's change of layout
    if run.packing_flag and "+" in run.geometry.symbols:
        args.apply_rope_fusion = False  # MLA's fused kernels know only Megatron's way of splitting documents
    degree = all_to_all_ranks(run, settings.options)
    settings.note(f"all-to-all over {degree}, ring over {run.mesh.token_shards // degree}")


def spread_core_attention(attention: Attention, settings: Settings) -> None:
    """Put the all-to-all, and the ring inside it, around the layer's core attention."""
    core, config, options = attention.core_attention, attention.config, settings.options
    ranks = config.context_parallel_size
    if ranks == options["head_groups"] == 1:
        return
    if not isinstance(core, CoreAttention):
        if not is_te_module(core):
            raise ConfigError(f"Patch 'ulysses' cannot spread a {type(core).__name__}. Use Megatron's core attention.")
        settings.mark_fired("spread_attention")  # it does the exchange itself, as `cp_comm_type` tells it
        return
    heads, group = config.num_attention_heads // config.tensor_model_parallel_size, attention.pg_collection.cp
    if (degree := ulysses_degree(options, ranks, heads)) < ranks:
        group, ring = attention.pg_collection.hcp if degree > 1 else (None, group)
        adaptive = options["algo"] == "hybrid_adaptive_cp_algo"
        core.attend = RingAttention(ring, scale=core.scale, dropout=core.dropout, adaptive=adaptive, window=core.window)
    core.attend = UlyssesAttention(core.attend, group, head_groups=options["head_groups"])
    core.attend.register_forward_pre_hook(lambda *_: settings.mark_fired("spread_attention"))
    core.ranks = ranks
