"""Running a mixer and the MLP that shares its checkpoint together, one of the mixer's segments at a time.

Otherwise the mixer runs three times: in the forward pass, in the checkpoint's recompute for the MLP's input, and in
its own replay. Together, a segment's replay is the only recompute, and no tensor between the two is as long as the
sequence.
"""

from collections.abc import Callable, Sequence
from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet
from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from yunmo_megatron import Settings
from yunmo_megatron.memory.chunked import recurrent_forward
from yunmo_megatron.memory.scan import Tensors
from yunmo_megatron.sequence import Documents
from yunmo_patches.mcore.guard import is_hooked, is_plain
from yunmo_patches.mcore.memory.replay import is_quantized, snapshot_random_streams
from yunmo_patches.mcore.memory.segment_call import SegmentCall, Segmenter
from yunmo_patches.mcore.packing import documents_of

_ABSENT = IdentityOp, IdentityFuncOp


def by_segments(
    settings: Settings,
    packed: PackedSeqParams | None,
    layers: Sequence[nn.Module],
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> Callable[..., Any]:
    """A function with the results of `function(*args)`, which runs `layers`; by segments where that is safe."""
    mixer: Any = getattr(layers[0], "self_attention", None)
    mixer_alone = len(layers) == 1 and isinstance(getattr(layers[0], "mlp", None), _ABSENT)
    segmenters = [] if mixer_alone or not settings.options["by_segments"] else settings.offered(Segmenter)
    plans = [(other, other.segments(mixer, documents_of(packed), len(args[0]))) for other in segmenters]
    plan = [segment for _, own in plans for segment in own]
    revisited = [segment.rows for other, own in plans for segment in own if other.revisits and segment.pauses]
    if not plan:
        return function
    reason = _why_not_together(mixer, layers, args[1:])
    settings.note(f"a mixer runs three times ({reason})" if reason else "mixer and MLP by segments")
    if reason:
        return function
    whole, segments = documents_of(packed) or Documents((0, len(args[0]))), {segment.start: segment for segment in plan}

    def run(hidden: Tensor, *others: object) -> tuple[Tensor, Tensor | None]:
        context = None  # cross-attention's, which these layers only pass on
        shared: dict[object, Any] = {}

        def step(rows: slice, carried: Tensors, part: Tensor) -> tuple[Tensor, Tensors]:
            nonlocal context
            call = SegmentCall(whole, segments[rows.start], carried, shared)
            with call.passed_to(mixer):
                out, context = function(part, *others)
            return out, call.handed_on

        module, chunks = nn.ModuleList(layers), [segment.rows for segment in plan]
        return recurrent_forward(module, [hidden], chunks, step, snapshot_random_streams, revisited), context

    return run


def _why_not_together(mixer: MegatronModule, layers: Sequence[nn.Module], others: tuple[object, ...]) -> str | None:
    """All but the mixer must be known to treat each token by itself. Dropout would draw other masks by segments."""
    config = mixer.config
    parts = [part for layer in layers for child in layer.children() if child is not mixer for part in child.modules()]
    for present, name in (
        (config.sequence_parallel and mixer.tp_group.size() > 1, "sequence parallelism"),
        (any(getattr(layer, "is_moe_layer", False) for layer in layers), "experts"),
        (is_quantized(config), "FP8 or FP4"),
        (any(type(layer) not in (TransformerLayer, MLPLayer) for layer in layers), "another kind of layer"),
        (
            type(mixer) not in (KimiDeltaAttention, GatedDeltaNet, SelfAttention, MLASelfAttention),
            "another kind of mixer",
        ),
        (not all(map(_is_tokenwise, parts)), "more than norms and MLPs in its checkpoint"),
        (any(getattr(layer, "hidden_dropout", 0) for layer in layers), "dropout"),
        (any(map(is_hooked, (mixer, *layers, *parts))), "hooks on its layers"),
        (any(isinstance(other, Tensor) and other.requires_grad for other in others), "a second input with gradients"),
        (config.cuda_graph_impl != "none", "CUDA graphs"),
        (config.fine_grained_activation_offloading or config.cpu_offloading, "Megatron's own offloading"),
        (config.mlp_chunks_for_training > 1, "Megatron's own MLP chunks"),
    ):
        if present:
            return name
    return None


def _is_tokenwise(part: nn.Module) -> bool:
    linear_or_norm = is_plain(part) and not isinstance(part, nn.Conv1d)
    norm = isinstance(part, nn.RMSNorm | nn.LayerNorm) or type(part).__name__ == "TELayerNormColumnParallelLinear"
    return linear_or_norm or norm or type(part) in (MLP, *_ABSENT)
