"""Fuse norms, rotary, SwiGLU, experts, the KDA layer, weight gradients and the optimizer's passes, without apex."""

from typing import Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import COMPLETE_CONFIG, FLA, LIGER, MEGATRON, MODEL
from yunmo_patches.checks.memory import estimate_kernels
from yunmo_patches.fused_ops import (
    experts,
    kda,
    mla,
    norm,
    optimizer,
    rotary,
    router,
    samples,
    start_up,
    swiglu,
    weight_gradients,
)

patch = Patch(
    "fused-ops",
    default=True,
    device="cuda",
    order=30,
    requires=["compat"],
    supports=MEGATRON | FLA | LIGER,
    precedes=MODEL,
    options={
        "grouped_experts": Option(True, "A rank's experts run as one grouped matrix product"),
        "experts_in_products": Option(True, "On Hopper, those products also gather, activate and weight the tokens"),
        "kda_kernels": Option(True, "On Hopper, KDA runs on our own kernels; false takes FLA's"),
        "swiglu_in_products": Option(True, "On Hopper, a dense block's activation runs inside its matrix products"),
    },
)
patch.estimate(estimate_kernels)
_PARTS = start_up, weight_gradients, norm, rotary, swiglu, experts, router, mla, kda, samples, optimizer
patch.include(*(part.changes for part in _PARTS))


@patch.before(COMPLETE_CONFIG, "self", proof=False)
def report_what_te_does_itself(arguments: dict[str, Any], settings: Settings) -> None:
    config = arguments["self"]
    if config.transformer_impl == "transformer_engine" and settings.run and settings.run.backend.uses_te:
        replaced = ["residual_gradient_in_norm", "fused_weight_gradients", "fused_adam", "gradient_norm_on_device"]
        replaced += ["rotary_kernel", "rotary_while_splitting"] * config.apply_rope_fusion
        replaced += ["grouped_experts", "experts_in_products"] * bool(config.num_moe_experts)
        for change in replaced:
            settings.mark_idle(change, "Transformer Engine's layers bring their own")
