"""Checks and estimates of the patches that trade compute for memory."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from yunmo_megatron import Options, Run

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

    from yunmo_megatron.planning.stage import Stage

_OFF = "Drop the flag, or add --no-patch activation-checkpointing."
NEED_THE_DISPATCHER = (
    *("moe_expert_capacity_factor", "moe_router_padding_for_quantization", "moe_shared_expert_overlap"),
    *("batch_invariant_mode", "moe_ep_invariant_combine", "moe_training_matches_inference"),
    *("overlap_moe_expert_parallel_comm", "overlap_dispatch_backward_with_experts_wgrad"),
)
"""Settings of Megatron's under which its dispatcher has to sort the experts' tokens."""
_LOSS_STRIP_TOKENS = 4096
"""Tokens whose logits the PyTorch backend of the loss widens to fp32 at one time."""


def recompute_conflict(config: TransformerConfig | Namespace) -> str | None:
    """What in Megatron's config, or its flags, needs Megatron's own checkpointing, as a sentence."""
    selective = config.recompute_granularity == "selective" or getattr(config, "recompute_activations", False)
    for asked, name in (
        (selective, "Selective recompute (--recompute-activations, --recompute-granularity selective)"),
        (config.fp4, "--fp4-format"),
        (config.distribute_saved_activations, "--distribute-saved-activations"),
    ):
        if asked:
            return f"{name} needs Megatron's own checkpointing. {_OFF}"
    return None


def recompute_problems(run: Run, options: Options) -> Iterator[str]:
    if conflict := recompute_conflict(run.args):
        yield conflict
    flags = ["moe-layer-recompute", "moe-shortcut-connection", "cpu-offloading-num-layers"]
    flags += ["enable-cuda-graph", "external-cuda-graph", "overlap-moe-expert-parallel-comm"]
    flags += ["cuda-graph-impl"] * (run.flags.get("cuda-graph-impl") in ("local", "transformer_engine"))
    for flag in filter(run.flags.get, flags):
        yield f"Megatron cannot combine --{flag} with the full recompute of 'activation-checkpointing'. {_OFF}"


def kept_layers(options: Options, stage: int) -> int:
    """A later pipeline stage has fewer micro-batches in flight, and so has room for more."""
    return options["keep_layers"] + stage * options["keep_more_per_stage"]


def estimate_recompute(stage: Stage, options: Options) -> None:
    run, execution = stage.run, stage.execution
    execution.recomputes, execution.kept_layers = True, stage.chunks * kept_layers(options, stage.index)
    apart = run.mesh.sequence_shards > 1 or run.args.hidden_dropout or run.precision.quantization
    execution.mlp_joins_segments = options["by_segments"] and not apart


def estimate_kernels(stage: Stage, options: Options) -> None:
    """Those of `fused-ops`, on a Hopper GPU."""
    run, execution = stage.run, stage.execution
    if run.precision.dtype != "bf16":
        return
    execution.own_delta_rule = options["kda_kernels"] and run.args.linear_key_head_dim in (64, 128)
    plain = run.args.swiglu and not (run.args.add_bias_linear or run.backend.uses_te)
    gathers = _gathers_in_fp8(run) if "fp8" in run.features else options["grouped_experts"]
    execution.experts_in_products = options["experts_in_products"] and plain and gathers


def _gathers_in_fp8(run: Run) -> bool:
    """FP8's products gather only rows that the dispatcher need not sort, and take no chunks."""
    args, mesh = run.args, run.mesh
    exchanged = args.moe_token_dispatcher_type == "alltoall" and (args.num_experts or 0) > mesh.expert
    sorts = mesh.expert_tensor > 1 or any(getattr(args, name) for name in NEED_THE_DISPATCHER)
    return (mesh.expert == 1 or exchanged) and not (sorts or run.engine.feed_forward_chunk_tokens)


def estimate_loss(stage: Stage, options: Options) -> None:
    run, chunk = stage.run, min(stage.tokens, options["chunk_tokens"])
    summed_gradient = 4 * stage.vocabulary_weights * (chunk < stage.tokens)
    if run.engine.cross_entropy_backend == "liger":
        widened = 6 * chunk * (run.mesh.tensor > 1)
    else:
        widened = 4 * min(chunk, _LOSS_STRIP_TOKENS)
    rows = stage.vocabulary_weights / run.geometry.hidden
    stage.execution.loss_bytes = summed_gradient + rows * (chunk * run.precision.element_bytes + widened)
