"""MuonClip: Muon on matrices, with each one orthogonalized once, AdamW on the rest, and per-head QK-Clip."""

from typing import Any

from yunmo_megatron import Option, Patch
from yunmo_patches import MEGATRON, MODEL
from yunmo_patches.checks.muon_flags import ALREADY_SO, estimate_muon, muon_problems
from yunmo_patches.parts import muon_optimizer


def _maths(default: object, summary: str, *flags: str, **limits: Any) -> Option:
    return Option(default, summary, flags=flags, changes_maths=True, **limits)


patch = Patch(
    "muonclip",
    order=70,
    requires=["compat", "attention-init"],
    provides=["optimizer"],
    refuses=[
        *("fp16", "fp8-param-gather", "fp4-param-gather"),
        *("optimizer-cpu-offload", "use-precision-aware-optimizer", "optimizer-cuda-graph"),
    ],
    serves=["optimizer", "muon-coefficient-type", "log-max-attention-logit", *ALREADY_SO],
    supports=MEGATRON,
    precedes=MODEL,
    changes_maths=True,
    options={
        "lr": _maths(2e-4, "Peak learning rate, for Muon and AdamW alike", "lr", minimum=0),
        "momentum": _maths(0.95, "Muon's momentum", "muon-momentum", minimum=0, below=1),
        "weight_decay": _maths(0.1, "Decoupled weight decay", "weight-decay", minimum=0),
        "nesterov": _maths(False, "Orthogonalize G + momentum * M in place of M", "muon-nesterov"),
        "newton_schulz_steps": _maths(5, "Steps of the iteration", "muon-num-ns-steps", minimum=1),
        "newton_schulz_coefficients": _maths(
            "keller", "The iteration's polynomials", choices=("keller", "polar_express")
        ),
        "qk_clip_tau": _maths(100.0, "The largest attention logit left alone", "qk-clip-threshold", above=0),
        "qk_clip_enabled": _maths(True, "False only reports the logits", "qk-clip"),
        "rms_scale_factor": _maths(0.2, "The size of an update's entries", "muon-extra-scale-factor", above=0),
        "adamw_betas": _maths((0.9, 0.95), "AdamW's betas", "adam-beta1", "adam-beta2", minimum=0, below=1),
        "adamw_eps": _maths(1e-8, "AdamW's epsilon", "adam-eps", minimum=0),
        "per_head": _maths(False, "Orthogonalize each head by itself", "muon-split-qkv-per-head"),
        "bucket_elements": Option(1 << 27, "Matrix entries that a rank orthogonalizes at one time", minimum=1),
        "buffer_layout": Option(
            "padded",
            "The matrices' buffers under the distributed optimizer",
            choices=("padded", "compact"),
            flags=("layer-wise-param-layout",),
        ),
    },
)
patch.check(muon_problems)
patch.estimate(estimate_muon)
patch.include(muon_optimizer.changes)
