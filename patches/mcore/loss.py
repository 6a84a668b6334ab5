"""The language-model loss on Megatron's vocabulary-parallel output layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.utils import ensure_params_ready
from megatron.training import global_vars
from torch import Tensor

from yunmo_megatron import Settings
from yunmo_megatron.memory import linear_cross_entropy
from yunmo_megatron.memory.cross_entropy import hopper_obstacle


def real_vocab_size(model: Any) -> int:
    """The model knows only the padded size. One built outside `pretrain()` is taken to have no padding."""
    args, tokenizer = global_vars._GLOBAL_ARGS, global_vars._GLOBAL_TOKENIZER
    sizes = [getattr(args, "vocab_size", None), getattr(tokenizer, "vocab_size", None)]
    return min(model.vocab_size, max(filter(None, sizes), default=model.vocab_size))


def mask_padded_logits(model: Any, logits: Tensor) -> Tensor:
    """`logits` is this rank's `[s, b, rows]`."""
    rows = logits.shape[-1]
    real_rows = real_vocab_size(model) - (0 if rows == model.vocab_size else model.tp_group.rank() * rows)
    if real_rows >= rows:
        return logits
    return logits.masked_fill(torch.arange(rows, device=logits.device) >= real_rows, -torch.inf)


def _backend(settings: Settings, weight: Tensor, group: Any) -> str:
    backend = settings.engine.cross_entropy_backend if weight.is_cuda else "pytorch"
    if backend != "liger" or not settings.options["softmax_in_product"]:
        return backend
    reason = hopper_obstacle(weight, group)
    settings.note(f"softmax by itself ({reason})" if reason else "softmax inside the product, in place of liger")
    return backend if reason else "hopper"


def fused_loss(
    model: Any,
    settings: Settings,
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    labels: Tensor,
    context: Any,
    scale_logits: Callable[[Tensor], Tensor],
    **_: Any,
) -> Tensor:
    """An `output_processor`: `[s, b, width]` to the `[b, s]` losses.

    A script whose loss is `(losses * w).sum()`, times any number, saves a matrix product by calling the model
    with `output_processor_context={"token_weights": w}`.
    """
    settings.mark_fired()
    weight = output_layer.weight if output_weight is None else output_weight
    ensure_params_ready([weight])
    group, scattered = output_layer.tp_group, output_layer.sequence_parallel
    if scattered:
        hidden_states = gather_from_sequence_parallel_region(
            hidden_states, tensor_parallel_output_grad=True, group=group
        )
    token_weights = context.get("token_weights") if isinstance(context, Mapping) else None
    losses = linear_cross_entropy(
        scale_logits(hidden_states).to(weight.dtype),
        weight,
        labels.T,
        backend=_backend(settings, weight, group),
        chunk_tokens=settings.options["chunk_tokens"],
        vocab_size=real_vocab_size(model),
        group=group,
        reduce_hidden_gradient=not scattered,
        token_weights=None if token_weights is None else token_weights.T,
        exclusive_weight=output_weight is None and not model.config.mtp_num_layers,
    )
    return losses.T.contiguous()
