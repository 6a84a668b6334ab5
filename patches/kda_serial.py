"""Run each KDA layer one segment at a time, and replay the segments for the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import FLA, KDA, MEGATRON, MODEL, VALIDATE_ARGS
from yunmo_patches.mcore.arguments import refuse_sharded_weights

if TYPE_CHECKING:
    from torch import Tensor, nn

patch = Patch(
    "kda-serial",
    order=50,
    requires=["compat"],
    supports=MEGATRON | FLA,
    precedes=MODEL,
    enabled_by=lambda engine: engine.recurrent_segment_tokens > 0,
    engine_defaults={"recurrent_segment_tokens": 8192},
    engine_requires={"recurrent_packed_documents": True, "recurrent_official_forward_serial_backward": True},
    engine_off={
        "recurrent_segment_tokens": 0,
        "recurrent_packed_documents": False,
        "recurrent_official_forward_serial_backward": False,
    },
    options={
        "whole_layer": Option(
            True, "Projections, convolution, norm and output go by segments too; false is the delta rule alone"
        )
    },
)
# The parts of FLA from which a segment's gradients are put together.
patch.uses("fla.modules.norm.l2norm:l2norm_bwd_kernel")
patch.uses("fla.ops.common.gate:chunk_gate_cumsum_fwd", "scale", "use_gate", "lower_bound")
patch.uses("fla.ops.common.gate:chunk_gate_cumsum_bwd", "use_gate", "lower_bound")
patch.uses("fla.ops.common.chunk_delta_h:chunk_gated_delta_rule_fwd_h", "gk", "state_v_first")
patch.uses("fla.ops.kda.chunk_fwd_intra:chunk_kda_fwd_intra", "gk", "safe_gate", "disable_recompute")
patch.uses("fla.ops.kda.chunk_bwd_h:chunk_kda_bwd_dhu_dv", "Aqk", "h0", "dht", "state_v_first")
patch.uses("fla.ops.kda.chunk_bwd_wy:chunk_kda_bwd_wy_dqkg", "dAqk", "state_v_first")
patch.uses("fla.ops.kda.chunk_bwd_intra:chunk_kda_bwd_intra", "dAqk", "dAkk", "safe_gate")


@patch.before(VALIDATE_ARGS, "args", proof=False)
def check_flags(arguments: dict[str, Any], settings: Settings) -> None:
    if settings.options["whole_layer"]:
        refuse_sharded_weights(arguments["args"], settings)


@patch.after(f"{KDA}.__init__", proof=False)
def attach_serial_engine(mixer: nn.Module, settings: Settings) -> None:
    from yunmo_megatron.kda import configure_kda_mixer_runtime
    from yunmo_patches.mcore.kda import obstacle_to_segments

    configure_kda_mixer_runtime(mixer, settings.engine)
    reason = obstacle_to_segments(mixer, settings.options)
    scope = f"delta rule only ({reason})" if reason else "whole layer"
    settings.note(f"{scope}, on {'FLA kernels' if settings.device == 'cuda' else 'the PyTorch reference'}")


@patch.wrap(f"{KDA}.forward")
def run_the_whole_layer_by_segments(
    original: Callable[..., Any], settings: Settings, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    from yunmo_patches.mcore.kda import by_segments, obstacle_to_segments, run_mixer

    if not self._yunmo_kda_training_engine["segment_size"] or obstacle_to_segments(self, settings.options):
        return original(self, hidden_states, *args, **kwargs)
    return run_mixer(self, hidden_states, args, kwargs, partial(by_segments, self))


@patch.wrap("fla.ops.utils.index:prepare_chunk_indices", proof=False)
def upload_indices_without_waiting(
    original: Callable[..., Tensor],
    settings: Settings,
    cu_seqlens: Tensor,
    chunk_size: int,
    cu_seqlens_cpu: Tensor | None = None,
) -> Tensor:
    """FLA's own copy waits for the GPU. Its cache of a few entries hides that for one batch, but not for segments."""
    from yunmo_megatron.sequence.documents import upload

    if cu_seqlens_cpu is None or cu_seqlens_cpu.is_cuda or not cu_seqlens.is_cuda:
        return original(cu_seqlens, chunk_size, cu_seqlens_cpu=cu_seqlens_cpu)
    return upload(original(cu_seqlens_cpu, chunk_size).to(cu_seqlens.dtype), cu_seqlens.device)
