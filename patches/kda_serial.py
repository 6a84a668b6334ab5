"""Run each KDA or GDN layer one segment at a time, and replay the segments for the backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from yunmo_megatron import Option, Options, Patch, Settings
from yunmo_patches import DELTA_LAYER, FLA, KDA, MEGATRON, MODEL
from yunmo_patches.parts import fla_segments

if TYPE_CHECKING:
    from yunmo_megatron.planning.stage import Stage
    from yunmo_patches.mcore.kda import Mixer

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
    saves_memory={40: "--patch kda-serial", 70: "--patch kda-serial"},
    options={
        "whole_layer": Option(
            True, "Projections, convolution, norm and output go by segments too; false is the delta rule alone"
        )
    },
)
patch.include(fla_segments.changes)
patch.check(lambda run, options: patch.refusals(run.weight_sharding_flags * options["whole_layer"]))
patch.check(lambda run, options: patch.refusals(["gdn-kernel-backend"] * (run.args.gdn_kernel_backend != "fla")))


@patch.estimate
def estimate_segments(stage: Stage, options: Options) -> None:
    run, execution = stage.run, stage.execution
    execution.recurrence_segment_tokens = run.engine.recurrent_segment_tokens
    on_one_rank = run.mesh.context == 1 and not run.mesh.two_dimensional
    if options["whole_layer"] and on_one_rank and not run.precision.quantization:
        execution.mixer_segment_tokens |= dict.fromkeys("KG", run.engine.recurrent_segment_tokens)


@patch.after(f"{KDA}.__init__")
def segment_delta_rule(mixer: Mixer, settings: Settings) -> None:
    from yunmo_megatron.kda import configure_kda_mixer_runtime
    from yunmo_patches.mcore.kda import BySegments, kernels_of

    configure_kda_mixer_runtime(mixer, settings.engine)
    reason = BySegments(settings).why_not(mixer)
    settings.note(f"delta rule only ({reason})" if reason else "whole layer")
    settings.note(f"on {kernels_of(mixer, settings)}")


@patch.after(f"{DELTA_LAYER}.__init__", name="segment_delta_rule", proof=False)
def segment_gdn(mixer: Mixer, settings: Settings) -> None:
    from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet

    if isinstance(mixer, GatedDeltaNet):
        settings.mark_fired("segment_delta_rule")
        segment_delta_rule(mixer, settings)


@patch.setup
def segment_whole_layer(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.kda import BySegments

    settings.offer(BySegments(settings))
    yield
