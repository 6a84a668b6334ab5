"""Repairs of gradients and losses that stock Megatron gets wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import MLA_MODULE

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.models.hybrid.hybrid_block import HybridStack
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention
    from torch import Tensor

changes = Changes()
_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module:LanguageModule"


@changes.rewrite(
    f"{MLA_MODULE}:MLASelfAttention.get_query_key_value_tensors",
    "kv_compressed = apply_module(self.kv_layernorm)(kv_compressed)",
    after="k_pos_emb = sum_shared_key_gradient(self, k_pos_emb)",
)
def sum_shared_key_gradient(settings: Settings, mla: MLASelfAttention, shared_key: Tensor) -> Tensor:
    """All heads use this key, but each tensor-parallel rank sees the gradient from its own heads only."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    config = mla.config
    projection = getattr(mla, "linear_kv_down_proj", None)
    replicated = projection is None or len(projection.weight) == config.kv_lora_rank + config.qk_pos_emb_head_dim
    if replicated and config.sequence_parallel:  # it was gathered, and the gather's backward pass sums
        return shared_key
    return copy_to_tensor_model_parallel_region(shared_key, group=mla.tp_group)


@changes.after(f"{MLA_MODULE}:MLASelfAttention.__init__")
def count_query_latent_norm_once(mla: MLASelfAttention, settings: Settings) -> None:
    """Megatron sums the gradient of anything called `q_layernorm` over the ranks, but MLA's is whole on each."""
    if hasattr(mla, "q_layernorm") and not mla.config.sequence_parallel:
        for weight in mla.q_layernorm.parameters():
            weight.average_gradients_across_tp_domain = True


@changes.wrap(f"{_LANGUAGE_MODULE}.compute_language_model_loss")
def mask_padded_vocabulary(
    original: Callable[..., Tensor],
    settings: Settings,
    self: LanguageModule,
    labels: Tensor,
    logits: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """The vocabulary is padded to a multiple of 128 x TP. With the padding in the softmax, TP changes the loss."""
    from yunmo_patches.mcore.loss import mask_padded_logits

    return original(self, labels, mask_padded_logits(self, logits), *args, **kwargs)


# With tied embeddings, the pipeline stage of multi-token prediction has the table too. Stock gives its output layer
# an unused weight besides, which no checkpoint can hold.
for _model in ("gpt.gpt_model:GPTModel", "hybrid.hybrid_model:HybridModel"):
    changes.rewrite(
        f"megatron.core.models.{_model}.__init__",
        "self.pre_process and self.share_embeddings_and_output_weights",
        becomes="(self.pre_process or self.mtp_process) and self.share_embeddings_and_output_weights",
        name="tie_output_layer_under_mtp",
    )


@changes.wrap(f"{_LANGUAGE_MODULE}.setup_embeddings_and_output_layer")
def keep_tied_embedding_gradient(original: Callable[..., None], settings: Settings, self: LanguageModule) -> None:
    """Once the output layer has added its gradient to the buffer, the lookup's is dropped unless this is set."""
    original(self)
    if self.share_embeddings_and_output_weights and getattr(self, "mtp_process", False):
        self.shared_embedding_or_output_weight().zero_out_wgrad = True


# A non-reentrant checkpoint hands back a copy of a saved weight, without the `main_grad` to add its gradient to.
_LINEAR = "megatron.core.tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication"
for _method, _anchor, _new in (
    ("forward", "ctx.save_for_backward(input, weight)", "ctx.parameter = weight"),
    ("backward", "input, weight = ctx.saved_tensors", "weight = ctx.parameter"),
):
    changes.rewrite(f"{_LINEAR}.{_method}", _anchor, after=_new, proof=False, name="keep_main_grad_in_checkpoints")


@changes.wrap("megatron.core.models.hybrid.hybrid_block:HybridStack.forward", proof=False)
def own_dropout_masks(
    original: Callable[..., Any], settings: Settings, self: HybridStack, *args: object, **kwargs: object
) -> Any:
    """Sequence-parallel ranks hold other tokens. `TransformerBlock` and multi-token prediction fork already."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    if not self.config.sequence_parallel or self.is_mtp_layer:
        return original(self, *args, **kwargs)
    settings.mark_fired("own_dropout_masks")
    with get_cuda_rng_tracker().fork():
        return original(self, *args, **kwargs)
