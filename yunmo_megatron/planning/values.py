"""Values of Megatron's flags that cannot work in any layout, and that Megatron finds late or not at all."""

import math
from collections.abc import Iterator
from importlib.util import find_spec

from yunmo_megatron.description import Run

_POSITIVE = (
    *("global-batch-size", "eval-global-batch-size", "eval-micro-batch-size"),
    *("num-query-groups", "kv-channels", "ffn-hidden-size", "moe-ffn-hidden-size", "moe-router-topk"),
    *("log-interval", "tensorboard-log-interval", "save-interval", "make-vocab-size-divisible-by"),
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"),
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank", "seed"),
)
_BELOW_ONE = "hidden-dropout", "attention-dropout", "adam-beta1", "adam-beta2"
_NOT_NEGATIVE = (
    *("lr", "min-lr", "weight-decay", "start-weight-decay", "end-weight-decay", "adam-eps", "norm-epsilon"),
    *("init-method-std", "eval-iters", "eval-interval", "num-workers", "lr-warmup-iters", "lr-warmup-samples"),
)


def value_problems(run: Run) -> Iterator[str]:
    args, geometry, flags = run.args, run.geometry, run.flags
    yield from (f"--{flag} must be at least 1, got {flags[flag]}." for flag in _POSITIVE if flags.get(flag, 1) < 1)
    yield from _range_problems(run)
    if args.lr is not None and args.min_lr > args.lr >= 0:
        yield f"--min-lr {args.min_lr} is above --lr {args.lr}. Lower it."
    yield from () if args.skip_train else _schedule_problems(run)
    if args.spec and len(args.spec) != 2:
        yield "--spec takes a module and the name of a layer spec in it. For Megatron's usual layers, drop the flag."
    elif args.spec and not _is_importable(package := args.spec[0].partition(".")[0]):
        yield f"--spec {args.spec[0]} needs the package {package}. Put it on PYTHONPATH, or drop the flag."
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


def _range_problems(run: Run) -> Iterator[str]:
    flags = run.flags
    for flag in _NOT_NEGATIVE:
        if not 0 <= flags.get(flag, 0) < math.inf:
            yield f"--{flag} must be a number that is not negative, got {flags[flag]}."
    for flag in _BELOW_ONE:
        if not 0 <= flags.get(flag, 0) < 1:
            yield f"--{flag} must be at least 0 and less than 1, got {flags[flag]}."
    if not 0 <= flags.get("rotary-percent", 1) <= 1:
        yield f"--rotary-percent is a share from 0 to 1, as in 0.25. Got {flags['rotary-percent']}."
    if min(flags.get("iterations-to-skip", [1]), default=1) < 1:
        yield "--iterations-to-skip counts steps from 1, so a lower number would skip nothing."


def _schedule_problems(run: Run) -> Iterator[str]:
    """These show when a job is shortened for a trial, and only its length is changed."""
    args, flags = run.args, run.flags
    unit = "samples" if args.train_samples else "iters"
    length = next((flag for flag in ("max-steps", f"lr-decay-{unit}", f"train-{unit}") if flag in flags), None)
    if length and flags[length] <= (warm_up := flags.get(f"lr-warmup-{unit}", 0)):
        if warm_up:
            yield f"--lr-warmup-{unit} {warm_up} must be less than --{length} {flags[length]}. Shorten the warm-up."
        elif not length.startswith("train"):
            yield f"--{length} must be at least 1, got {flags[length]}."
    if not 0 <= (args.lr_warmup_fraction or 0) < 1:
        yield f"--lr-warmup-fraction must be at least 0 and less than 1, got {args.lr_warmup_fraction}."
    if args.lr is not None and args.lr_warmup_init > args.lr >= 0:
        yield f"--lr-warmup-init {args.lr_warmup_init} is above --lr {args.lr}. Lower it."
    batch = args.global_batch_size or args.micro_batch_size * run.mesh.data
    grows = "step-batch-size-schedule" in flags or "rampup-batch-size" in flags
    if args.train_samples and args.train_samples < batch and not grows:
        yield f"--train-samples {args.train_samples} is less than one global batch of {batch}. Raise it."


def _is_importable(package: str) -> bool:
    return package.isidentifier() and find_spec(package) is not None
