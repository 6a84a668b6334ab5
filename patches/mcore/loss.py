"""The language-model loss on Megatron's vocabulary-parallel output layer."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.utils import ensure_params_ready
from megatron.training import global_vars
from torch import Tensor
from torch.distributed import ProcessGroup

from yunmo_megatron import Settings
from yunmo_megatron.fp8.output_layer import Fp8OutputProducts
from yunmo_megatron.memory import linear_cross_entropy
from yunmo_megatron.memory.cross_entropy import hopper_obstacle
from yunmo_patches.mcore.guard import why_not_bypass


def real_vocab_size(model: LanguageModule) -> int:
    """The vocabulary without its padding. A model that was built outside `pretrain()` is taken to have none."""
    args, tokenizer = global_vars._GLOBAL_ARGS, global_vars._GLOBAL_TOKENIZER
    sizes = [getattr(args, "vocab_size", None), getattr(tokenizer, "vocab_size", None)]
    return min(model.vocab_size, max(filter(None, sizes), default=model.vocab_size))


def mask_padded_logits(model: LanguageModule, logits: Tensor) -> Tensor:
    """This rank's `[s, b, rows]` logits, with minus infinity in the rows that only pad the vocabulary."""
    rows = logits.shape[-1]
    real_rows = real_vocab_size(model) - (0 if rows == model.vocab_size else model.tp_group.rank() * rows)
    if real_rows >= rows:
        return logits
    return logits.masked_fill(torch.arange(rows, device=logits.device) >= real_rows, -torch.inf)


def z_loss_weight(model: LanguageModule, settings: Settings) -> float:
    """0 in an evaluation, whose loss stays the cross-entropy."""
    return settings.options["z_loss"] if model.training and "add_z_loss" not in settings.switched_off else 0.0


def squared_log_sum_exp(model: LanguageModule, logits: Tensor) -> Tensor:
    """From this rank's `[s, b, rows]` logits to `[b, s]`, over the whole vocabulary, with autograd's gradient."""
    scores = mask_padded_logits(model, logits).float()
    largest = scores.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, model.tp_group)
    total = reduce_from_tensor_model_parallel_region((scores - largest).exp().sum(-1), group=model.tp_group)
    return (total.log() + largest[..., 0]).square().T


def why_not_fused(model: LanguageModule, settings: Settings) -> str | None:
    """Why the output layer has to be called and to give its logits whole, if so."""
    output_layer = getattr(model, "output_layer", None)
    if output_layer is None:  # an earlier pipeline stage
        return None
    if output_layer.output_dtype not in (None, model.config.params_dtype):
        return "--output-logit-dtype"
    return why_not_bypass([output_layer], settings)


def _backend(settings: Settings, weight: Tensor, group: ProcessGroup, in_fp8: bool) -> str:
    if in_fp8:
        settings.note("products in FP8")
    backend = settings.engine.cross_entropy_backend if weight.is_cuda else "pytorch"
    z_loss = settings.options["z_loss"]
    if backend == "liger" and z_loss and group.size() > 1:
        settings.note("pytorch stands in for liger (z_loss under tensor parallelism)")
        return "pytorch"
    if backend != "liger" or not settings.options["softmax_in_product"]:
        return backend
    reason = "FP8" if in_fp8 else "z_loss" if z_loss else hopper_obstacle(weight, group)
    settings.note(f"softmax by itself ({reason})" if reason else "softmax inside the product, in place of liger")
    return backend if reason else "hopper"


def fused_loss(
    model: LanguageModule,
    settings: Settings,
    *,
    hidden_states: Tensor,
    output_layer: ColumnParallelLinear,
    output_weight: Tensor | None,
    labels: Tensor,
    context: object,
    scale_logits: Callable[[Tensor], Tensor],
    **_: object,
) -> Tensor:
    """An `output_processor`: `[s, b, width]` to the `[b, s]` losses.

    A script whose loss is `(losses * w).sum()`, times any number, saves a matrix product by calling the model
    with `output_processor_context={"token_weights": w}`.
    """
    settings.mark_fired("chunked_cross_entropy")
    weight = output_layer.weight if output_weight is None else output_weight
    ensure_params_ready([weight])
    group, scattered = output_layer.tp_group, output_layer.sequence_parallel
    if scattered:
        hidden_states = gather_from_sequence_parallel_region(
            hidden_states, tensor_parallel_output_grad=True, group=group
        )
    token_weights = context.get("token_weights") if isinstance(context, Mapping) else None
    products = next(iter(settings.offered(Fp8OutputProducts)), None)
    losses = linear_cross_entropy(
        scale_logits(hidden_states).to(weight.dtype),
        weight,
        labels.T,
        backend=_backend(settings, weight, group, products is not None),
        chunk_tokens=settings.options["chunk_tokens"],
        vocab_size=real_vocab_size(model),
        group=group,
        reduce_hidden_gradient=not scattered,
        token_weights=None if token_weights is None else token_weights.T,
        exclusive_weight=output_weight is None and not model.config.mtp_num_layers,
        products=products,
        z_loss=z_loss_weight(model, settings),
    )
    return losses.T.contiguous()
