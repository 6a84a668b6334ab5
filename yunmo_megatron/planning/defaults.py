"""The Megatron flags that `train` sets where the user has not."""

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.plan import Plan


def require_a_device(plan: Plan) -> None:
    if plan.lacks_a_gpu:
        raise ConfigError(
            "No GPU is visible, and this recipe needs one. To run it on CPU all the same, add --patch cpu."
        )


def choose_flags(plan: Plan) -> None:
    flags = plan.flags
    plan.default("transformer-impl", plan.describe().backend.name)
    # With a mean for each micro-batch, an uneven loss mask would make the gradient depend on the layout.
    plan.default("calculate-per-token-loss")
    # The step guard covers these checks with one wait for the GPU a step, not several a micro-batch.
    plan.default("no-check-for-nan-in-loss-and-grad")
    plan.default("rerun-mode", "disabled")
    plan.default("max-position-embeddings", flags["seq-length"])
    plan.default("eval-iters", 0)
    plan.default("eval-interval", 1000)
    plan.default("no-one-logger")
    if "use-distributed-optimizer" in flags:
        plan.default("dist-ckpt-optim-fully-reshardable")
    if "save" in flags:
        plan.default("save-interval", 1000)
        plan.default("exit-signal-handler")
        if plan.final_flags.get("tokenizer-type") == "NullTokenizer":
            plan.default("no-save-tokenizer-assets")
    if not any(flag in flags for flag in ("train-data-path", "per-split-data-args-path")):
        plan.default("split", "98,2,0" if flags.get("eval-iters") else "100,0,0")
