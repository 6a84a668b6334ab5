"""Megatron's MLP and its loop over experts as FP8 SwiGLU blocks.

Where these stand aside, Megatron's own code calls the linear layers, which are in FP8 all the same.
"""

from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from yunmo_megatron import Settings, fp8
from yunmo_megatron.fp8.routed import routed_experts
from yunmo_megatron.fused.routing import Routing
from yunmo_patches.mcore.feed_forward.experts import ExpertsWithoutOverlap, weights_of, why_one_by_one
from yunmo_patches.mcore.feed_forward.in_products import RoutedExperts
from yunmo_patches.mcore.feed_forward.swiglu import is_plain_swiglu
from yunmo_patches.mcore.fp8.linears import Fp8Linear
from yunmo_patches.mcore.guard import why_not_bypass


def _why_not_block(mlps: list[MLP], settings: Settings) -> str | None:
    if not is_plain_swiglu(mlps[0].config):
        return "not plain SwiGLU"
    linears = [mlp._modules[name] for mlp in mlps for name in ("linear_fc1", "linear_fc2")]
    reason = why_not_bypass(linears, settings, in_fp8=True)
    return reason or (None if all(isinstance(linear, Fp8Linear) for linear in linears) else "some weights in bf16")


def run_block(mlp: MLP, x: Tensor, factors: Tensor | None, settings: Settings) -> Tensor | None:
    """The output of a dense block, a shared expert or one routed expert; None if it is left to Megatron."""
    first, second = mlp.linear_fc1, mlp.linear_fc2
    if not isinstance(first, Fp8Linear):
        return None
    if reason := _why_not_block([mlp], settings):
        settings.mark_idle("swiglu_writes_fp8", reason)
        return None
    settings.mark_fired("swiglu_writes_fp8")
    weights = mlp.linear_fc1.weight, second.weight
    ensure_params_ready(weights)
    exchange = first.exchange()._replace(scatter_output=second.exchange().scatter_output)
    fused = mlp.config.gradient_accumulation_fusion
    out = fp8.swiglu_block(x, *weights, first.quantizer, factors=factors, exchange=exchange, exclusive=fused)
    if exchange.scatter_output is None and not second.explicit_expert_comm and second.tp_group.size() > 1:
        return reduce_from_tensor_model_parallel_region(out, second.tp_group)
    return out


def _grouped_quantizer(experts: SequentialMLP, settings: Settings) -> fp8.Quantizer | None:
    """That of experts which can run as grouped products in FP8; None for any others."""
    mlps = list(experts.local_experts)
    if not isinstance(linear := mlps[0].linear_fc1, Fp8Linear):
        return None
    if reason := why_one_by_one(experts, settings) or _why_not_block(mlps, settings):
        settings.mark_idle("grouped_fp8_experts", reason)
        return None
    settings.mark_fired("grouped_fp8_experts")
    return linear.quantizer


def _ready(experts: SequentialMLP, settings: Settings) -> tuple[list[Tensor], list[Tensor], dict[str, bool]]:
    """The first weights, the second, and the keywords that say what becomes of their gradients."""
    first, second = weights_of(experts)
    ensure_params_ready([*first, *second])
    notify = experts not in settings.store(ExpertsWithoutOverlap)
    return first, second, {"exclusive": experts.config.gradient_accumulation_fusion, "notify": notify}


def run_experts(
    experts: SequentialMLP, tokens: Tensor, counts: Tensor, probabilities: Tensor, settings: Settings
) -> Tensor | None:
    """`tokens` is `[rows, width]`, sorted by expert, and `counts` says how many rows each expert has."""
    if not (quantizer := _grouped_quantizer(experts, settings)):
        return None
    settings.mark_idle("unsorted_fp8_experts", "the dispatcher sorts the tokens")
    first, second, keywords = _ready(experts, settings)
    return fp8.swiglu_experts(tokens, first, second, counts, quantizer, factors=probabilities, **keywords)


def on_unsorted_rows(settings: Settings, experts: SequentialMLP) -> RoutedExperts | None:
    """A checkpointed layer keeps gate and up only briefly, so a replay would gain nothing there."""
    if not (quantizer := _grouped_quantizer(experts, settings)):
        return None
    replay = settings.options["replay_experts"] and experts.config.recompute_granularity != "full"

    def run(x: Tensor, factors: Tensor, routing: Routing) -> Tensor:
        first, second, keywords = _ready(experts, settings)
        settings.mark_fired("unsorted_fp8_experts")
        settings.note("experts, gathered as they are quantized")
        return routed_experts(x, factors, first, second, routing, quantizer, replay=replay, **keywords)

    return run
