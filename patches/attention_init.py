"""Give attention and MLA a fused core attention that handles packed documents and builds no S x S mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import ATTENTION, MEGATRON, MLA, MODEL, VALIDATE_ARGS
from yunmo_patches.checks.layers import attention_problems, estimate_attention
from yunmo_patches.parts import mla

if TYPE_CHECKING:
    from megatron.core.transformer.attention import Attention
    from torch import Tensor

patch = Patch(
    "attention-init",
    default=True,
    order=10,
    requires=["compat"],
    provides=["packed-documents"],
    supports=MEGATRON,
    precedes=MODEL,
    without_it="Megatron's unfused attention is several times slower, and its memory grows as the length squared.",
    model_keys=["mla_rotary", "mla_latent_norm_eps", "mla_yarn_beta_fast", "mla_yarn_beta_slow"],
    saves_memory={10: "--patch attention-init", 60: "--set attention-init.segment_tokens=131072"},
    options={
        "segment_tokens": Option(
            0,
            "Attention layers take up to this many tokens at a time, and replay them in the backward pass; 0 takes "
            "all at once",
            minimum=0,
        ),
        "own_kernels": Option(True, "On Hopper, heads of 64 or 128 run on our kernels; false keeps cuDNN's"),
    },
)
patch.check(attention_problems)
patch.estimate(estimate_attention)
patch.include(mla.changes)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def build_no_mask(arguments: dict[str, Any], settings: Settings) -> None:
    arguments["args"].create_attention_mask_in_dataloader = False


@patch.before(f"{ATTENTION}.__init__", "submodules", "config", proof=False)
@patch.before(f"{MLA}.__init__", "submodules", "config", proof=False)
def fused_core_attention(arguments: dict[str, Any], settings: Settings) -> None:
    """It runs before the constructor, since Megatron's local core refuses context parallelism inside it."""
    from yunmo_patches.mcore.attention.core import with_fused_core

    arguments["submodules"] = with_fused_core(arguments["submodules"], arguments["config"], settings)


@patch.setup
def share_segments_with_checkpoints(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.attention.segments import AttentionSegmenter

    if settings.options["segment_tokens"] and "attention_segments" not in settings.switched_off:
        settings.offer(AttentionSegmenter(settings.options["segment_tokens"]))
    yield


@patch.wrap(f"{ATTENTION}.forward", proof=False)
@patch.wrap(f"{MLA}.forward", proof=False)
def attention_segments(
    original: Callable[..., Any], settings: Settings, self: Attention, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not settings.options["segment_tokens"]:
        return original(self, hidden_states, *args, **kwargs)
    from yunmo_patches.mcore.attention.segments import attend_by_segments, report_segments

    report_segments(self, settings)
    return attend_by_segments(original, self, hidden_states, settings.options["segment_tokens"], args, kwargs)
