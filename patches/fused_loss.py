"""Compute the output layer and its cross-entropy in chunks, without the full logits."""

from functools import partial
from typing import Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import LIGER, MEGATRON, MODEL, VALIDATE_ARGS
from yunmo_patches.checks.memory import estimate_loss
from yunmo_patches.parts import z_loss

patch = Patch(
    "fused-loss",
    default=True,
    order=50,
    requires=["compat"],
    refuses=["defer-embedding-wgrad-compute", "fp16-lm-cross-entropy"],
    serves=["cross-entropy-loss-fusion", "cross-entropy-fusion-impl"],
    without_it="All of a micro-batch's logits are held at once, in 16 bits and in 32.",
    supports=MEGATRON | LIGER,
    precedes=MODEL,
    engine_defaults={"cross_entropy_backend": "liger"},
    saves_memory={10: "--patch fused-loss"},
    fast_paths=["chunked_cross_entropy"],
    options={
        "chunk_tokens": Option(4096, "Tokens whose logits exist at one time", minimum=1),
        "softmax_in_product": Option(
            False, "On Hopper, the output layer's own product takes over the work of Liger's kernel"
        ),
        "z_loss": Option(0.0, "The weight of each token's squared log-sum-exp", minimum=0, below=1, changes_maths=True),
    },
)
patch.check(lambda run, options: patch.refusals(run.weight_sharding_flags))
patch.estimate(estimate_loss)
patch.include(z_loss.changes)
patch.uses("megatron.training.global_vars:_GLOBAL_ARGS")
patch.uses("megatron.training.global_vars:_GLOBAL_TOKENIZER")
patch.uses("liger_kernel.ops.cross_entropy:liger_cross_entropy_kernel")
patch.uses("liger_kernel.ops.vocab_parallel_cross_entropy:LigerVocabParallelCEFunction.forward", "tp_group")
_PARAMETERS = "self", "labels", "output_processor"


@patch.before(VALIDATE_ARGS, "args", proof=False)
def note_loss_backend(arguments: dict[str, Any], settings: Settings) -> None:
    backend = settings.engine.cross_entropy_backend
    settings.note(backend if settings.device == "cuda" or backend == "pytorch" else "pytorch stands in for liger")
    if arguments["args"].cross_entropy_loss_fusion:
        arguments["args"].cross_entropy_loss_fusion = False
        settings.note("in place of --cross-entropy-loss-fusion")


@patch.before("megatron.core.models.gpt.gpt_model:GPTModel.forward", *_PARAMETERS, proof=False)
@patch.before("megatron.core.models.hybrid.hybrid_model:HybridModel.forward", *_PARAMETERS, proof=False)
def chunked_cross_entropy(arguments: dict[str, Any], settings: Settings) -> None:
    """Give the model an output processor, unless the call wants logits (it has no labels) or brings its own."""
    from yunmo_patches.mcore.loss import fused_loss, why_not_fused

    model = arguments["self"]
    if arguments["labels"] is None or arguments["output_processor"] is not None:
        return
    if reason := why_not_fused(model, settings):
        settings.mark_idle("chunked_cross_entropy", reason)
    else:
        arguments["output_processor"] = partial(fused_loss, model, settings)
