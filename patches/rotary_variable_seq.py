"""Fit the rotary table to the actual sequence, whose length may change from step to step."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from yunmo_megatron import Option, Options, Patch, Run, Settings
from yunmo_megatron.config.lengths import parse_lengths
from yunmo_patches import APPLY_ROTARY, MEGATRON, MODEL, VALIDATE_ARGS

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from torch import Tensor
    from torch.distributed import ProcessGroup

patch = Patch(
    "rotary-variable-seq",
    order=20,
    provides=["variable-lengths"],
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


@patch.check
def check_lengths(run: Run, options: Options) -> Iterator[str]:
    multiple = run.mesh.sequence_multiple
    for length in () if run.own_script else parse_lengths(options["lengths"]).values():
        if length % multiple or length > run.args.seq_length:
            yield f"A sequence of {length} tokens must be a multiple of {multiple} here, and at most --seq-length."
    if run.mesh.pipeline > 1 and run.args.num_experts and run.args.moe_token_dispatcher_type == "allgather":
        yield "In a pipeline, 'rotary-variable-seq' needs --moe-token-dispatcher-type alltoall."


@patch.rewrite(
    APPLY_ROTARY,
    "if mla_rotary_interleaved is None:\n    mla_rotary_interleaved = config.multi_latent_attention",
    before="freqs, max_seqlen = fit_table(t, freqs, config, cu_seqlens, cp_group, max_seqlen)",
)
def fit_table(
    settings: Settings,
    t: Tensor,
    table: Tensor,
    config: TransformerConfig,
    cu_seqlens: Tensor | None,
    cp_group: ProcessGroup,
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
def send_shapes_through_the_pipeline(args: Namespace, settings: Settings) -> None:
    args.variable_seq_lengths |= args.pipeline_model_parallel_size > 1
