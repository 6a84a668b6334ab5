"""Repair what the published wheel needs to train, and run the same with or without Transformer Engine and apex."""

from yunmo_megatron import Option, Patch
from yunmo_patches import FLA, MEGATRON, MODEL
from yunmo_patches.checks.layers import activation_problems, hybrid_problems, kda_problems
from yunmo_patches.checks.optimizers import optimizer_problems
from yunmo_patches.compat import (
    backend,
    buckets,
    checkpoints,
    gradients,
    kda,
    norms,
    optimizer,
    resuming,
    routers,
    start_up,
    without_te,
)

patch = Patch(
    "compat",
    default=True,
    order=0,
    provides=["script-checks"],
    supports=MEGATRON | FLA | {"emerging-optimizers": "==0.3.*"},
    optional_imports=["transformer_engine.pytorch", "apex"],
    precedes=MODEL,
    model_keys=["kda_two_stage_gates", "gdn_plain_output_norm", "yarn_partial_rotary", *routers.MODEL_KEYS],
    options={"ordered_buckets": Option(True, "Overlapped reductions start in one order on every rank")},
)
for concern in (
    start_up,
    backend,
    without_te,
    norms,
    gradients,
    buckets,
    optimizer,
    checkpoints,
    resuming,
    kda,
    routers,
):
    patch.include(concern.changes)
patch.check(hybrid_problems)
patch.check(kda_problems)
patch.check(activation_problems)
patch.check(optimizer_problems)
patch.check(routers.router_problems)
