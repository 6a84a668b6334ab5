"""From a job's plan to that of its rehearsal: a few short steps, which read no checkpoint and write nothing."""

from dataclasses import replace

from yunmo_megatron.config.recipe import OWN_TO_A_STAGE
from yunmo_megatron.description import Run
from yunmo_megatron.planning.plan import Plan

_DROPPED = (
    *OWN_TO_A_STAGE,
    *("global-batch-size", "phase-transition-iterations", "exit-duration-in-mins", "exit-signal-handler"),
    *("lr-decay-style", "skip-train", "full-validation", "eval-global-batch-size", "fake-process-group"),
    *("async-save", "save-interval", "save-retain-interval", "exit-on-missing-checkpoint", "logits-save-dir"),
    *("save-activations-interval", "save-dgrads-interval", "save-params-interval", "save-wgrads-interval"),
    *("save-tokens-per-expert-interval", "tensorboard-dir", "wandb-project", "log-progress"),
    *("enable-ft-package", "inprocess-restart", "check-weight-hash-across-dp-replicas-interval"),
)


def micro_batches_of_steps(run: Run, whole: int, timed_steps: int, *, whole_steps: bool) -> list[int]:
    """The micro-batches of each step to run: one step to warm up, and then those that are timed.

    A step is shortened to twice the micro-batches that fill the pipeline, and so still reaches its steady state and its
    peak of memory. A step of half that length tells a micro-batch's collectives from those that come once a step.

    Args:
        whole: The micro-batches in a step of the real job.
    """
    filling = max(run.mesh.pipeline, run.args.microbatch_group_size_per_vp_stage or 0, 2)
    if whole_steps or whole <= 2 * filling:
        return [whole] * (1 + timed_steps)
    return [filling, filling, *[2 * filling] * timed_steps]


def rehearsal_plan(plan: Plan, run: Run, micro_batches: list[int]) -> Plan:
    """`plan`, whose data and flags have been chosen, with one step for each entry of `micro_batches`."""
    args, steps = run.args, len(micro_batches)
    sizes = [count * args.micro_batch_size * run.mesh.data for count in micro_batches]
    starts = {size: sum(sizes[: sizes.index(size)]) * args.seq_length for size in sizes}
    chosen = dict.fromkeys(_DROPPED) | {
        "step-batch-size-schedule": " ".join(f"{tokens}:{size}" for size, tokens in starts.items()),
        # Megatron sizes its dataset as if every step were as short as the first.
        "train-iters": 2 * steps,
        "exit-interval": steps,
        "lr-decay-style": "constant",
        "eval-iters": 0,
        "moe-router-force-load-balancing": bool(args.num_experts) or None,
        "loss-scale": 1.0 if args.fp16 else None,  # a dynamic scale starts by skipping updates
    }
    return replace(plan, chosen=plan.chosen | chosen)
