"""Megatron's KDA mixer as a `KdaLayer`, with its tensor-parallel communication done once, outside."""

from collections.abc import Callable, Mapping
from typing import Any

from megatron.core.tensor_parallel import mappings
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from yunmo_megatron import ConfigError
from yunmo_megatron.kda.layer import KdaLayer, KdaWeights
from yunmo_megatron.sequence import Documents
from yunmo_patches.mcore.memory.segment_call import take_turn
from yunmo_patches.mcore.packing import documents_of

Compute = Callable[[KdaLayer, Tensor, Documents | None], Tensor]


def obstacle(mixer: Any) -> str | None:
    """What `KdaLayer` lacks to compute this mixer, if anything."""
    config = mixer.config
    for present, name in (
        (mixer.bias or mixer.conv_bias, "biases"),
        (not mixer.use_qk_l2norm, "unnormalized queries and keys"),
        (mixer.activation not in ("silu", "swish"), "an activation other than SiLU (use --swiglu)"),
        (config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma, "a norm other than plain RMSNorm"),
        (config.fp8 or config.fp4, "FP8 or FP4"),
        (mixer.recompute_gdn or mixer.recompute_norm_out, "selective recompute"),
    ):
        if present:
            return name
    return None


def obstacle_to_segments(mixer: Any, options: Mapping[str, Any]) -> str | None:
    """Why, under these options of `kda-serial`, only the delta rule can go by segments, if so."""
    if not options["whole_layer"]:
        return "as set"
    return "context parallelism" if mixer.pg_collection.cp.size() > 1 else obstacle(mixer)


def by_segments(mixer: Any, layer: KdaLayer, x: Tensor, documents: Documents | None) -> Tensor:
    """All of `x` segment by segment, unless it is one segment already."""
    turn = take_turn(mixer, documents)
    if turn is None:
        return layer.by_segments(x, mixer._yunmo_kda_training_engine["segment_size"], documents)
    out, turn.handed_on = layer.one_segment(x, turn.whole, turn.segment, turn.carried)
    return out


def run_mixer(mixer: Any, hidden: Tensor, args: Any, kwargs: dict[str, Any], compute: Compute) -> tuple[Tensor, None]:
    """In place of `mixer.forward(hidden, *args, **kwargs)`, with `hidden` as `[s, b, width]`."""
    if reason := obstacle(mixer):
        raise ConfigError(f"This KDA layer has {reason}, which only Megatron's own forward pass supports.")
    options = dict(zip(("attention_mask", "inference_context", "packed_seq_params"), args, strict=False)) | kwargs
    if options.get("inference_context") is not None:
        raise NotImplementedError("Megatron's KDA layer does not support inference.")
    group, scattered = mixer.tp_group, mixer.config.sequence_parallel
    ensure_params_ready(mixer.parameters())  # the sub-modules' hooks, which would wait for these, do not run

    def replicated(name: str) -> Tensor:
        weight = getattr(mixer, name).weight
        if scattered or group.size() == 1:  # Megatron sums the ranks' shares of such a gradient itself
            return weight
        return mappings.copy_to_tensor_model_parallel_region(weight, group)

    stages: list[Any] = []
    if mixer.two_stage_gates:
        stages = [replicated("f_a_proj"), mixer.f_b_proj.weight, replicated("g_a_proj"), mixer.g_b_proj.weight]
    weights = KdaWeights(
        mixer.in_proj.weight,
        mixer.beta_proj.weight,
        mixer.conv1d.weight,
        mixer.A_log,
        mixer.dt_bias,
        mixer.out_norm.weight,
        mixer.out_proj.weight,
        *stages,
    )
    layer = KdaLayer(
        weights=weights,
        norm_eps=mixer.config.layernorm_epsilon,
        safe_gate=mixer.config.kda_safe_gate,
        lower_bound=mixer.config.kda_lower_bound,
        kernel=mixer.gated_delta_rule,
    )
    if scattered:
        hidden = mappings.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=group)
    elif group.size() > 1:
        hidden = mappings.copy_to_tensor_model_parallel_region(hidden, group)
    out = compute(layer, hidden.transpose(0, 1).contiguous(), documents_of(options.get("packed_seq_params")))
    out = out.transpose(0, 1).contiguous()
    if scattered:
        return mappings.reduce_scatter_to_sequence_parallel_region(out, group), None
    return mappings.reduce_from_tensor_model_parallel_region(out, group) if group.size() > 1 else out, None
