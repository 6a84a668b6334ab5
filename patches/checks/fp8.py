"""What the patch `fp8` makes of Megatron's flags, and what it does to memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Literal

from yunmo_megatron import Options, Run

if TYPE_CHECKING:
    from yunmo_megatron.planning.stage import Stage

_HISTORY = "fp8-amax-history-len", "fp8-amax-compute-algo", "fp8-interval", "fp8-margin"
_ALREADY_SO = "keep-fp8-transpose-cache", "moe-router-padding-for-fp8", "moe-router-padding-for-quantization"
_ENDS = "num-layers-at-start-in-bf16", "num-layers-at-end-in-bf16"
SERVED = (
    *("fp8-format", "fp8-recipe", "fp8-output-proj", "first-last-layers-bf16", "keep-mtp-in-bf16"),
    *(*_ENDS, *_HISTORY, *_ALREADY_SO),
)
REFUSED = "fp16", "batch-invariant-mode", "enable-cuda-graph", "external-cuda-graph"
_ONLY_TE = "fp8-param-gather", "no-fp8-wgrad", "disable-fp8-wgrad", "fp8-quantizer-factory", "fp4-format"
_ON_TE = "for Transformer Engine's FP8, use --fp8-format with --no-patch fp8"
_OUTPUT_STRIP_TOKENS = 16_384
"""Tokens whose logits' gradient exists in FP8 at one time."""


def verify_recipe(recipe: str) -> None:
    if recipe not in ("tensorwise", "blockwise", "delayed"):
        raise ValueError(f"our layers have tensorwise and blockwise, and not {recipe!r}. Choose one; or, {_ON_TE}.")


def _uses_muon(patches: Collection[str], run: Run | None) -> bool:
    return "muonclip" in patches or (run is not None and "muon" in run.args.optimizer)


def gradient_format(options: Options, patches: Collection[str], run: Run | None) -> Literal["e4m3", "e5m2"]:
    """Muon enlarges a gradient's weak directions, and the rounding errors in them. So it gets E4M3's extra bit."""
    if options["format"] == "auto":
        return "e4m3" if options["recipe"] == "blockwise" or _uses_muon(patches, run) else "e5m2"
    return "e5m2" if options["format"] == "hybrid" else "e4m3"


def fp8_problems(run: Run, options: Options) -> Iterator[str]:
    args = run.args
    if flags := [flag for flag in _ONLY_TE if run.flags.get(flag)]:
        yield f"Patch 'fp8' cannot honour --{flags[0]}. Drop the flag; or, {_ON_TE}."
    elif run.backend.uses_te:
        yield f"Patch 'fp8' needs our layers, which {run.backend.reason} rules out. Drop that; or, {_ON_TE}."
    for flag in run.weight_sharding_flags + ["cuda-graph-impl"] * (args.cuda_graph_impl != "none"):
        yield f"Patch 'fp8' caches whole weights in FP8, which --{flag} rules out. Drop the flag; or, {_ON_TE}."
    if options["recipe"] == "blockwise" and options["format"] == "hybrid":
        yield "PyTorch's products with block scales take only E4M3. Use --fp8-format e4m3, or --fp8-recipe tensorwise."
    if options["output_layer"] and "fused-loss" not in run.patches:
        yield "fp8.output_layer works through the patch 'fused-loss', which is off. Switch that on, or drop the option."
    if options["output_layer"] and run.flags.get("output-logit-dtype") not in (None, run.precision.dtype):
        yield "fp8.output_layer gives logits in the model's precision. Drop --output-logit-dtype, or drop the option."
    ends = args.num_layers_at_start_in_bf16, args.num_layers_at_end_in_bf16
    layers = len(run.geometry.layers) // run.geometry.symbols_per_layer
    if args.first_last_layers_bf16 and (min(ends) < 0 or sum(ends) >= layers):
        yield (
            f"--{_ENDS[0]} {ends[0]} and --{_ENDS[1]} {ends[1]} must be at least 0, and leave one of the {layers} "
            "layers in FP8. Change them, or drop --first-last-layers-bf16."
        )


def fp8_notes(run: Run, options: Options) -> Iterator[str]:
    """For the start-up table: the flags that are accepted, and not followed to the letter or not advisable."""
    if options["format"] == "hybrid" and _uses_muon(run.patches, run):
        yield "under Muon, --fp8-format e4m3 keeps the loss nearer to bf16's"
    if options["recipe"] == "delayed":
        yield "delayed runs as tensorwise, which takes one pass too and cannot overflow"
    if options["recipe"] == "blockwise" and options["fast_input_gradients"]:
        yield "no effect (block scales sum in fp32): fast_input_gradients"
    unpaired = () if run.args.first_last_layers_bf16 else _ENDS
    for flags, reason in (
        (_HISTORY, "no scale comes from a history"),
        (_ALREADY_SO, "already so"),
        (unpaired, "without --first-last-layers-bf16"),
    ):
        if given := [f"--{flag}" for flag in flags if flag in run.flags]:
            yield f"no effect ({reason}): {', '.join(given)}"


def estimate_fp8(stage: Stage, options: Options) -> None:
    """Each weight and its transpose take a byte for each entry. Layers that stay in bf16 are counted as FP8's."""
    stage.execution.saves_fp8, stage.execution.replays_experts = True, options["replay_experts"]
    stage.execution.extra_device_bytes += 2 * (stage.matrices + stage.experts)
    if options["output_layer"] and stage.last:
        strip = min(stage.tokens, stage.run.patches["fused-loss"]["chunk_tokens"], _OUTPUT_STRIP_TOKENS)
        stage.execution.extra_device_bytes += 2 * stage.vocabulary_weights
        stage.execution.extra_loss_bytes += stage.vocabulary_weights * (4 + 2 * strip / stage.run.geometry.hidden)
