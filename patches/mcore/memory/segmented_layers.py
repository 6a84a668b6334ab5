"""A mixer that goes by segments takes along the MLP that shares its checkpoint.

Otherwise the checkpoint runs the mixer again for the MLP's input, and the mixer then replays itself: three runs.
This way a segment's replay is the only recompute, and nothing between the two is ever as long as the sequence.
"""

from collections.abc import Callable
from typing import Any

from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from yunmo_megatron import Settings
from yunmo_megatron.memory.chunked import recurrent_forward
from yunmo_megatron.memory.scan import Tensors
from yunmo_megatron.sequence import Documents, Segment, plan_segments
from yunmo_patches.mcore.attention.segments import attention_segments
from yunmo_patches.mcore.guard import is_hooked
from yunmo_patches.mcore.kda import obstacle_to_segments
from yunmo_patches.mcore.memory.recompute import snapshot_random_streams
from yunmo_patches.mcore.memory.segment_call import Turn, offering
from yunmo_patches.mcore.packing import documents_of

_ABSENT = IdentityOp, IdentityFuncOp


def by_segments(
    settings: Settings, packed: Any, layers: list[Any], function: Callable[..., Any], args: tuple[Any, ...]
) -> Callable[..., Any]:
    """`function(*args)` runs `layers`. Gives a function with the same results: a replaying one, where that is safe."""
    mixer = getattr(layers[0], "self_attention", None)
    alone = len(layers) == 1 and isinstance(getattr(layers[0], "mlp", None), _ABSENT)
    if alone or not settings.options["by_segments"]:
        return function
    if not (plan := _segments(mixer, settings, packed, len(args[0]))):
        return function
    reason = _obstacle(mixer, layers, args[1:])
    settings.note(f"a mixer runs three times ({reason})" if reason else "mixer and MLP by segments")
    if reason:
        return function
    whole, segments = documents_of(packed) or Documents((0, len(args[0]))), {own.start: own for own in plan}

    def run(hidden: Tensor, *others: Any) -> tuple[Tensor, Any]:
        context = None  # cross-attention's, which these layers only pass on

        def step(rows: slice, carried: Tensors, part: Tensor) -> tuple[Tensor, Tensors]:
            nonlocal context
            with offering(turn := Turn(mixer, whole, segments[rows.start], carried)):
                out, context = function(part, *others)
            return out, turn.handed_on

        chunks = [own.rows for own in plan]
        return recurrent_forward(nn.ModuleList(layers), [hidden], chunks, step, snapshot_random_streams), context

    return run


def _segments(mixer: Any, settings: Settings, packed: Any, tokens: int) -> list[Segment]:
    """Those that the mixer, left alone, would replay."""
    kda, attention = settings.patches.get("kda-serial"), settings.patches.get("attention-init")
    if isinstance(mixer, KimiDeltaAttention) and kda and not obstacle_to_segments(mixer, kda):
        size = mixer._yunmo_kda_training_engine["segment_size"]
        gathered = tokens * (mixer.tp_group.size() if mixer.config.sequence_parallel else 1)
        return plan_segments((documents_of(packed) or Documents((0, gathered))).bounds, size) if size else []
    if isinstance(mixer, SelfAttention | MLASelfAttention) and attention and attention["segment_tokens"]:
        return attention_segments(documents_of(packed), attention["segment_tokens"])
    return []


def _obstacle(mixer: Any, layers: list[Any], others: tuple[Any, ...]) -> str | None:
    """All but the mixer must be known to treat each token by itself. Dropout would draw other masks by segments."""
    config = mixer.config
    parts = [part for layer in layers for child in layer.children() if child is not mixer for part in child.modules()]
    for present, name in (
        (config.sequence_parallel and mixer.tp_group.size() > 1, "sequence parallelism"),
        (any(getattr(layer, "is_moe_layer", False) for layer in layers), "experts"),
        (any(type(layer) not in (TransformerLayer, MLPLayer) for layer in layers), "another kind of layer"),
        (type(mixer) not in (KimiDeltaAttention, SelfAttention, MLASelfAttention), "another kind of mixer"),
        (not all(map(_is_tokenwise, parts)), "more than local norms and MLPs in its checkpoint"),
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
    known = MLP, ColumnParallelLinear, RowParallelLinear, *_ABSENT
    return type(part) in known or isinstance(part, nn.RMSNorm | nn.LayerNorm)
