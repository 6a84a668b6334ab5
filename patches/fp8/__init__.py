"""Run the matrix products of every large projection in FP8, on our own layers."""

from yunmo_megatron import Option, Patch
from yunmo_patches import LIGER, MEGATRON, MODEL
from yunmo_patches.checks.fp8 import REFUSED, SERVED, estimate_fp8, fp8_problems, verify_recipe
from yunmo_patches.fp8 import layers, steps

patch = Patch(
    "fp8",
    order=40,
    requires=["compat"],
    provides=["fp8"],
    refuses=REFUSED,
    serves=SERVED,
    replaces_te=True,
    supports=MEGATRON | LIGER,
    precedes=MODEL,
    changes_maths=True,
    options={
        "recipe": Option(
            "tensorwise",
            "A scale for each tensor, or for each block of 128: `tensorwise`, `blockwise`",
            flags=("fp8-recipe",),
            verify=verify_recipe,
            changes_maths=True,
        ),
        "format": Option(
            "auto",
            "Gradients in E5M2 (hybrid) or in E4M3 like the rest; auto is e4m3 under Muon or with block scales",
            choices=("auto", "hybrid", "e4m3"),
            flags=("fp8-format",),
            changes_maths=True,
        ),
        "output_layer": Option(
            False, "The output layer's products run in FP8 too", flags=("fp8-output-proj",), changes_maths=True
        ),
        "fast_input_gradients": Option(
            False, "Tensor cores keep the whole sum for an input's gradient, as they do in the forward pass"
        ),
        "call_cublaslt": Option(
            True, "Call cuBLASLt directly, to speed up large forward products and add weight gradients in place"
        ),
        "replay_experts": Option(
            True, "With all experts on one rank and no recompute, the backward pass repeats their first product"
        ),
    },
)
patch.check(fp8_problems)
patch.estimate(estimate_fp8)
patch.include(layers.changes, steps.changes)
