"""From a job as it would train to one that can be compared: a few steps, no randomness, and nothing written."""

from collections.abc import Iterator
from pathlib import Path

from yunmo_megatron.checkpoints.files import latest_checkpoint
from yunmo_megatron.checkpoints.resume import no_checkpoint_in
from yunmo_megatron.errors import Problems
from yunmo_megatron.planning.batch_sizes import batch_schedule
from yunmo_megatron.planning.flags import Flags
from yunmo_megatron.verification.setups import Setup

STARTING_FLAGS = "load", "pretrained-checkpoint", "ckpt-step", "finetune"
_WRITING = (
    *("save", "async-save", "log-progress", "tensorboard-dir", "wandb-project", "config-logger-dir", "profile"),
    *("save-activations-interval", "save-dgrads-interval", "save-params-interval", "save-wgrads-interval"),
    *("save-tokens-per-expert-interval", "logits-save-dir", "moe-routing-trace-path", "record-memory-history"),
    *("ckpt-convert-format", "dump-param-to-param-group-map"),
)
_LENGTH = (
    *("train-samples", "max-steps", "exit-interval", "exit-duration-in-mins", "exit-on-missing-checkpoint"),
    *("iterations-to-skip", "phase-transition-iterations", "skip-train", "override-ckpt-iteration"),
    *("full-validation", "eval-global-batch-size", "eval-micro-batch-size", "start-eval-at-iter"),
    *("step-batch-size-schedule", "rampup-batch-size"),
)
_RATE_SCHEDULE = (
    *("lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction", "lr-warmup-init", "lr-decay-iters"),
    *("lr-decay-samples", "lr-wsd-decay-iters", "lr-wsd-decay-samples", "lr-wsd-decay-style"),
    *("step-lr-rescale-schedule", "step-lr-rescale-warmup-samples", "use-checkpoint-opt-param-scheduler"),
)
_RANDOM = "moe-input-jitter-eps", "moe-router-force-load-balancing", "moe-router-force-biased", "mtp-hsm"
_OPAQUE = {
    "use-precision-aware-optimizer": "keeps the master weights to itself",
    "overlap-moe-expert-parallel-comm": "runs the layers without calling them",
    "dynamic-context-parallel": "moves tokens between micro-batches",
    "sequence-packing-scheduler": "moves tokens between micro-batches",
    "use-checkpoint-args": "describes the model only once it loads",
    "freeze-all-layers": "leaves no gradient",
}
_LOSS_SCALE = 16


def adjusted(job: Setup, steps: int) -> tuple[Setup, list[str]]:
    """The job to record, and a sentence for each change that the user should know of."""
    if problems := list(_problems(job)):
        raise Problems(problems)
    run, flags, notes = job.run, job.flags, []
    batch = batch_schedule(flags).get(0) or flags.get("global-batch-size") or run.args.micro_batch_size * run.mesh.data
    changes: Flags = dict.fromkeys((*_WRITING, *_LENGTH, *_RATE_SCHEDULE, *_RANDOM, *STARTING_FLAGS))
    changes |= {"train-iters": steps, "global-batch-size": batch, "lr-decay-style": "constant", "eval-iters": 0}
    changes |= {"hidden-dropout": 0.0, "attention-dropout": 0.0, "num-workers": 0}
    if run.args.hidden_dropout or run.args.attention_dropout:
        notes.append("Dropout is switched off on both sides, since each layout draws other masks.")
    if random := [f"--{flag}" for flag in _RANDOM if flag in flags]:
        notes.append(f"Switched off on both sides, since it is random: {', '.join(random)}.")
    if run.args.dataloader_type == "cyclic":  # it shuffles each data-parallel rank's share by itself
        changes["dataloader-type"] = "single"
        notes.append("Both sides read the data in order, not as --dataloader-type cyclic does.")
    if run.args.fp16:
        changes["loss-scale"] = _LOSS_SCALE
        notes.append(f"The loss scale is fixed at {_LOSS_SCALE}, so that no step is spent on finding one.")
    if start := _start(flags):
        changes |= start | {"finetune": True}
        notes.append(
            f"Both sides start from the weights in {start['load']} as the job loads them, with a fresh optimizer."
        )
    if len(job.axes) and (flag := _defined_by_layout(flags)):
        notes.append(f"{flag} is defined on the tokens that a rank holds, so another layout may rightly differ.")
    return job.with_flags(changes), notes


def _problems(job: Setup) -> Iterator[str]:
    run, args = job.run, job.run.args
    reasons = {flag: why for flag, why in _OPAQUE.items() if job.flags.get(flag)}
    reasons |= dict.fromkeys(run.weight_sharding_flags, "leaves no rank a whole weight")
    if args.cuda_graph_impl != "none" or args.enable_cuda_graph or args.external_cuda_graph:
        reasons["cuda-graph-impl"] = "replays the layers without calling them"
    if run.mesh.context > 1 and {args.linear_cp_layout, args.attention_cp_layout} != {"zigzag"}:
        reasons["linear-cp-layout"] = "moves tokens between ranks from layer to layer"
    for flag, why in reasons.items():
        yield f"`yunmo verify` cannot look into a run with --{flag}, which {why}. Verify the job without it."


def _start(flags: Flags) -> Flags:
    """The checkpoint that `train` would take."""
    folders = {flag: Path(flags[flag]) for flag in ("save", "load", "pretrained-checkpoint") if flag in flags}
    for flag, folder in folders.items():
        if latest_checkpoint(folder):
            is_for_another = flag == "save" and folders.get("load", folder).resolve() != folder.resolve()
            return {"load": str(folder), "ckpt-step": None if is_for_another else flags.get("ckpt-step")}
    for flag, folder in folders.items():
        if "save" not in folders or folder.resolve() != folders["save"].resolve():
            raise no_checkpoint_in(flag, folder)
    return {}


def _defined_by_layout(flags: Flags) -> str | None:
    if "moe-expert-capacity-factor" in flags:
        return "--moe-expert-capacity-factor"
    kinds = set(flags.get("moe-router-load-balancing-type", ())) & {"sinkhorn", "global_aux_loss", "quantile_balancing"}
    return f"--moe-router-load-balancing-type {min(kinds)}" if kinds else None
