"""Values of Megatron's flags that cannot work in any layout, and that Megatron finds late or not at all."""

from collections.abc import Iterator

from yunmo_megatron.description import Run

_POSITIVE = (
    *("global-batch-size", "eval-global-batch-size", "eval-micro-batch-size"),
    *("num-query-groups", "kv-channels", "ffn-hidden-size", "moe-ffn-hidden-size", "moe-router-topk"),
    *("log-interval", "tensorboard-log-interval", "save-interval", "make-vocab-size-divisible-by"),
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"),
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
)


def value_problems(run: Run) -> Iterator[str]:
    args, geometry, flags = run.args, run.geometry, run.flags
    yield from (f"--{flag} must be at least 1, got {flags[flag]}." for flag in _POSITIVE if flags.get(flag, 1) < 1)
    if args.lr is not None and args.min_lr > args.lr:
        yield f"--min-lr {args.min_lr} is above --lr {args.lr}. Lower it."
    if (args.max_position_embeddings or args.seq_length) < args.seq_length:
        yield f"--max-position-embeddings {args.max_position_embeddings} must be at least --seq-length."
    if not args.kv_channels and geometry.hidden % geometry.heads:
        yield f"--hidden-size {geometry.hidden} does not divide among {geometry.heads} heads. Set --kv-channels."
    rotates_whole_heads = args.position_embedding_type in ("rope", "yarn") and args.rotary_percent == 1
    if "*" in geometry.symbols and rotates_whole_heads and geometry.head_width % 2:
        yield f"Rotary embeddings need heads of an even width, not {geometry.head_width}. Change --kv-channels."
    if experts := args.num_experts:
        if args.moe_router_topk > experts:
            yield f"--moe-router-topk {args.moe_router_topk} is more than the {experts} experts. Lower it."
        groups, chosen = args.moe_router_num_groups, args.moe_router_group_topk
        if groups and chosen and (experts % groups or chosen > groups):
            yield (
                f"--moe-router-num-groups {groups} must divide the {experts} experts, and be at least "
                f"--moe-router-group-topk {chosen}."
            )
