"""Compute the output layer and its cross-entropy in chunks, without the full logits."""

from __future__ import annotations

from functools import partial
from typing import Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import LIGER, MEGATRON, MODEL, VALIDATE_ARGS
from yunmo_patches.mcore.arguments import refuse, refuse_sharded_weights

patch = Patch(
    "fused-loss",
    default=True,
    order=50,
    requires=["compat"],
    refuses=["defer-embedding-wgrad-compute", "fp16-lm-cross-entropy", "cross-entropy-loss-fusion"],
    supports=MEGATRON | LIGER,
    precedes=MODEL,
    engine_defaults={"cross_entropy_backend": "liger"},
    options={
        "chunk_tokens": Option(4096, "Tokens whose logits exist at one time", minimum=1),
        "softmax_in_product": Option(
            False, "On Hopper, the output layer's own product takes over the work of Liger's kernel"
        ),
    },
)
_PARAMETERS = "self", "labels", "output_processor"
patch.uses("megatron.training.global_vars:_GLOBAL_ARGS")
patch.uses("megatron.training.global_vars:_GLOBAL_TOKENIZER")
patch.uses("liger_kernel.ops.cross_entropy:liger_cross_entropy_kernel")
patch.uses("liger_kernel.ops.vocab_parallel_cross_entropy:LigerVocabParallelCEFunction.forward", "tp_group")


@patch.before(VALIDATE_ARGS, "args", proof=False)
def check_flags(arguments: dict[str, Any], settings: Settings) -> None:
    args = arguments["args"]
    refuse_sharded_weights(args, settings)
    refuse(args, settings, *patch.refuses)
    backend = settings.engine.cross_entropy_backend
    settings.note(backend if settings.device == "cuda" or backend == "pytorch" else "pytorch stands in for liger")


@patch.before("megatron.core.models.gpt.gpt_model:GPTModel.forward", *_PARAMETERS, proof=False)
@patch.before("megatron.core.models.hybrid.hybrid_model:HybridModel.forward", *_PARAMETERS, proof=False)
def supply_the_output_processor(arguments: dict[str, Any], settings: Settings) -> None:
    """A call without labels wants logits, and a script's own processor stays."""
    from yunmo_patches.mcore.loss import fused_loss

    if arguments["labels"] is not None and arguments["output_processor"] is None:
        arguments["output_processor"] = partial(fused_loss, arguments["self"], settings)
