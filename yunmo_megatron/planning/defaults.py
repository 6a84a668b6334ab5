"""The Megatron flags that `train` sets where the user has not."""

from contextlib import suppress

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.batch_sizes import schedule_flags
from yunmo_megatron.planning.blends import blends
from yunmo_megatron.planning.dataset import check_data
from yunmo_megatron.planning.flags import Flags, default_of
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.splits import split_shares

_BY_SPLIT = "train-data-path", "valid-data-path", "test-data-path", "per-split-data-args-path"


def require_a_device(plan: Plan) -> None:
    if plan.lacks_a_gpu:
        raise ConfigError(
            "No GPU is visible, and this recipe needs one. To run it on CPU all the same, add --patch cpu."
        )


def choose_flags(plan: Plan) -> None:
    """Set the defaults, once the data has been chosen, and check the data against the flags that result."""
    plan.default("transformer-impl", plan.describe().backend.name)
    for flag, value in default_flags(plan.flags).items():
        plan.default(flag, value)
    if "save" in plan.flags and plan.final_flags.get("tokenizer-type") == "NullTokenizer":
        plan.default("no-save-tokenizer-assets")
    plan.chosen |= schedule_flags(plan.flags)
    if "ddp-average-in-collective" in plan.flags:
        plan.chosen["ddp-average-in-collective"] = None  # Megatron refuses it beside a loss per token
    check_data(plan)
    silent = not (plan.chosen.get("eval-iters", True) or "full-validation" in plan.flags)
    if silent and "eval-interval" in plan.flags:
        plan.notes.append("--eval-interval has no effect without validation data. Add --eval-iters N.")


def default_flags(flags: Flags) -> Flags:
    """The defaults that follow from the user's flags alone."""
    defaults = {
        # With a mean for each micro-batch, an uneven loss mask would make the gradient depend on the layout.
        "calculate-per-token-loss": True,
        # The step guard covers these checks with one wait for the GPU a step, not several a micro-batch.
        "no-check-for-nan-in-loss-and-grad": True,
        "rerun-mode": "disabled",
        "max-position-embeddings": flags.get("seq-length"),
        "eval-iters": default_of("eval-iters") if _asks_for_evaluation(flags) else 0,
        "eval-interval": 1000,
        "no-one-logger": True,
    }
    if "use-distributed-optimizer" in flags:
        defaults["dist-ckpt-optim-fully-reshardable"] = True
    if "save" in flags:
        defaults |= {"save-interval": 1000, "exit-signal-handler": True}
    if not any(flag in flags for flag in _BY_SPLIT):
        defaults["split"] = "98,2,0" if flags.get("eval-iters") else "100,0,0"
    return defaults


def _asks_for_evaluation(flags: Flags) -> bool:
    """Whether the flags say when to evaluate and on what, and leave only the number of batches to Megatron."""
    has_data = any(split_shares(flags)[1:2])
    with suppress(ConfigError):  # these may be an earlier run's flags, whose blend file is gone
        has_data = has_data or "valid" in blends(flags)
    return has_data and ("eval-interval" in flags or "skip-train" in flags) and "full-validation" not in flags
