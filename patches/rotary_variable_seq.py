"""Fit the rotary table to the actual sequence, whose length may change from step to step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_megatron.config.lengths import parse_lengths
from yunmo_patches import APPLY_ROTARY, MEGATRON, MODEL, VALIDATE_ARGS

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch(
    "rotary-variable-seq",
    order=20,
    supports=MEGATRON,
    precedes=MODEL,
    options={
        "lengths": Option(
            "",
            "Under `train`, cut samples to these lengths from these steps on, as in 1:1024,500:4096",
            verify=parse_lengths,
            changes_maths=True,
        )
    },
)


@patch.rewrite(
    APPLY_ROTARY,
    "if mla_rotary_interleaved is None:\n    mla_rotary_interleaved = config.multi_latent_attention",
    before="freqs, max_seqlen = fit_table(t, freqs, config, cu_seqlens, cp_group, max_seqlen)",
)
def fit_table(
    settings: Settings,
    t: Tensor,
    table: Tensor,
    config: Any,
    cu_seqlens: Tensor | None,
    cp_group: Any,
    longest: int | None,
) -> tuple[Tensor, int | None]:
    """Given a longer table, stock fails on plain input, and silently takes the wrong rows on packed input."""
    from yunmo_patches.mcore.attention.rotary import fit_packed_table, fit_plain_table

    if config.mrope_section is not None:  # its table has a row for each token, not for each position
        return table, longest
    if cu_seqlens is None:
        return fit_plain_table(table, len(t), cp_group), longest
    return fit_packed_table(table, cu_seqlens, longest)


@patch.after(VALIDATE_ARGS, proof=False)
def send_shapes_through_the_pipeline(args: Any, settings: Settings) -> None:
    args.variable_seq_lengths |= args.pipeline_model_parallel_size > 1
