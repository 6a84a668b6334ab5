"""Give attention and MLA a fused core attention that handles packed documents and builds no S x S mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import ConfigError, Option, Patch, Settings
from yunmo_patches import APPLY_ROTARY, ATTENTION, MEGATRON, MLA, MODEL, VALIDATE_ARGS
from yunmo_patches.mcore.arguments import refuse

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch(
    "attention-init",
    default=True,
    order=10,
    requires=["compat"],
    supports=MEGATRON,
    precedes=MODEL,
    model_keys=["mla_rotary", "mla_latent_norm_eps"],
    options={
        "segment_tokens": Option(
            0,
            "Packed attention layers take whole documents, up to this many tokens at a time, and replay them in "
            "the backward pass; 0 takes all at once",
            minimum=0,
        ),
        "own_kernels": Option(True, "On Hopper, heads of 64 run on our kernels; false keeps cuDNN's"),
    },
)
_MLA_MODULE = MLA.partition(":")[0]


@patch.before(VALIDATE_ARGS, "args", proof=False)
def build_no_mask(arguments: dict[str, Any], settings: Settings) -> None:
    args = arguments["args"]
    if args.reset_attention_mask:
        raise ConfigError(
            "--reset-attention-mask builds an S x S mask. --dataloader-inter-document-masking keeps documents "
            "apart without one."
        )
    args.create_attention_mask_in_dataloader = False
    if settings.options["segment_tokens"]:
        refuse(args, settings, "attention-dropout")
        if args.context_parallel_size > 1 or (args.sequence_parallel and args.tensor_model_parallel_size > 1):
            raise ConfigError(
                "attention-init.segment_tokens needs whole documents on each rank. With context or sequence "
                "parallelism, set it to 0; ulysses.head_groups bounds the memory there."
            )


@patch.before(f"{ATTENTION}.__init__", "submodules", "config")
@patch.before(f"{MLA}.__init__", "submodules", "config")
def swap_the_core_attention(arguments: dict[str, Any], settings: Settings) -> None:
    """Before the constructor, since the local core refuses context parallelism inside it."""
    from yunmo_patches.mcore.attention.core import with_fused_core

    arguments["submodules"] = with_fused_core(arguments["submodules"], arguments["config"], settings)


@patch.after(f"{_MLA_MODULE}:MLASelfAttention.__init__")
def give_mla_its_geometry(mla: Any, settings: Settings) -> None:
    from yunmo_patches.mcore.attention.mla import drop_rotary, normalize_latents

    skipped = mla.config.no_rope_freq and mla.config.no_rope_freq[mla.layer_number - 1]
    if skipped or not settings.model.mla_rotary:
        drop_rotary(mla)
    if settings.model.mla_latent_norm_eps is not None:
        normalize_latents(mla, settings.model.mla_latent_norm_eps)


@patch.wrap(APPLY_ROTARY, proof=False)
def skip_an_empty_table(
    original: Callable[..., Tensor], settings: Settings, t: Tensor, freqs: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return original(t, freqs, *args, **kwargs) if freqs.shape[-1] else t


@patch.wrap(f"{_MLA_MODULE}:_prepare_mla_core_attention_value", proof=False)
def leave_packed_values_unpadded(
    original: Callable[..., Any],
    settings: Settings,
    parallel_attention: Any,
    query: Tensor,
    value: Tensor,
    packed_seq_params: Any,
) -> Any:
    from yunmo_patches.mcore.attention.core import CoreAttention

    ours = isinstance(parallel_attention.core_attention, CoreAttention)
    return original(parallel_attention, query, value, None if ours else packed_seq_params)


@patch.wrap(f"{ATTENTION}.forward", proof=False)
@patch.wrap(f"{MLA}.forward", proof=False)
def take_documents_by_segments(
    original: Callable[..., Any], settings: Settings, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not settings.options["segment_tokens"] or kwargs.get("packed_seq_params") is None:
        return original(self, hidden_states, *args, **kwargs)
    from yunmo_patches.mcore.attention.segments import attend_by_segments

    return attend_by_segments(original, self, hidden_states, settings.options["segment_tokens"], args, kwargs)
