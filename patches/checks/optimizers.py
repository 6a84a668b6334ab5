"""Megatron's optimizers whose state cannot be sharded, saved or loaded."""

from collections.abc import Iterator

from yunmo_megatron import Options, Run


def optimizer_problems(run: Run, options: Options) -> Iterator[str]:
    args = run.args
    distributed = args.use_distributed_optimizer or args.optimizer == "dist_muon"
    if args.optimizer == "sgd" and distributed and not args.optimizer_cpu_offload:
        yield "Megatron cannot shard the state of --optimizer sgd. Drop --use-distributed-optimizer."
    if not args.save or args.no_save_optim:
        return
    if args.optimizer == "soap" and args.ckpt_format == "torch_dist":
        yield "Megatron cannot save the preconditioners of --optimizer soap. Add --no-save-optim."
    # The distributed optimizer chooses the moments to save by --optimizer, and asks PyTorch's for a step count.
    scalar_lion = args.optimizer in ("muon", "dist_muon", "adaptive_muon") and args.muon_scalar_optimizer == "lion"
    if distributed and (args.optimizer == "lion" or (scalar_lion and not run.backend.uses_te)):
        yield (
            "With Lion, Megatron's distributed optimizer cannot save a state that it can load. Train without the "
            "distributed optimizer, or add --no-save-optim."
        )
