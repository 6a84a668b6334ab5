"""The forward and backward passes of the delta rule, as launches of our kernels. All samples lie end to end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.hopper.launching import run
from yunmo_megatron.hopper.shared import tiles_of
from yunmo_megatron.kda.chunks.gradients import kda_input_gradients
from yunmo_megatron.kda.chunks.plan import CHUNK_TOKENS, Plan
from yunmo_megatron.kda.chunks.scans import VALUES, kda_join_cuts, kda_scan, kda_scan_to_cuts
from yunmo_megatron.kda.chunks.within import BLOCK, kda_within_chunks

WITHIN: dict[str, Any] = {"num_warps": 4}
SCAN: dict[str, Any] = {"STAGES": 3, "num_warps": 4}
_JOIN_ROWS = 16
_MOST_VALUES = 128
"""The value channels whose tiles fit in shared memory. Chunk-wise context parallelism brings twice as many."""


class Inputs(NamedTuple):
    """The differentiable inputs. A token's heads are adjacent in memory; all else is contiguous."""

    q: Tensor
    """`[tokens, h, dk]`, like `k` and `g`."""
    k: Tensor
    v: Tensor
    """`[tokens, h, dv]`."""
    g: Tensor
    beta: Tensor
    """`[tokens, h]`."""
    initial: Tensor | None
    """fp32 `[documents, h, dv, dk]`."""
    A_log: Tensor | None
    dt_bias: Tensor | None


class Rule(NamedTuple):
    """All else that defines a call."""

    plan: Plan
    scale: float
    gate: str | None
    """How `g` becomes the log decay: "softplus", "bounded", or None if it is that already."""
    bound: float
    multiprocessors: int


class Prepared(NamedTuple):
    """What the scans read for each chunk and head."""

    decayed: Tensor
    """`[3, 64, dk]`: queries and keys decayed from the chunk's start, and keys decayed to its end. The last keep
    their lengths, which saves a rounding: an update is divided by its key's length instead."""
    vectors: Tensor
    """fp32 `[dk + 4 * 64]`: the decay over the whole chunk; then for each token its beta over its key's length, and
    the inverse lengths of its query and key; then the last level that the decay needs."""
    pairs: Tensor
    """`[2, 64, 64]`: how much of each update a later query reads, and how much of it a later error loses."""


class Kept(NamedTuple):
    """What the backward pass need not compute again."""

    vectors: Tensor
    pairs: Tensor
    at_cuts: Tensor
    """fp32 `[cuts, h, dv, dk]`: the state at each cut."""
    maps: Tensor
    """fp32 `[cuts, h, dk, dk]`: what the piece after a cut makes of that state."""


class Scanned(NamedTuple):
    """What the backward pass' scans leave for the kernels that work on one chunk each."""

    errors: Tensor
    """`[tokens, h, dv]`, like `dupdates`."""
    dupdates: Tensor
    states: Tensor
    """`[chunks, h, dv, dk]`: the state before each chunk."""
    dstates: Tensor
    """The gradient of the state after each chunk."""


def forward(inputs: Inputs, rule: Rule, with_final: bool) -> tuple[Tensor, Tensor | None, Kept]:
    """The output `[tokens, h, dv]`, and the documents' final states if they are wanted."""
    return scan_forward(inputs, rule.plan, _prepare(inputs, rule, None), with_final)


def scan_forward(
    inputs: Inputs, plan: Plan, prepared: Prepared, with_final: bool
) -> tuple[Tensor, Tensor | None, Kept]:
    """The serial part of `forward`. The decay reaches it only by `prepared`, so it serves Gated DeltaNet too."""
    kept, out = _states_at_cuts(inputs, plan, prepared), inputs.v.new_empty(inputs.v.shape)
    final = kept.at_cuts.new_empty(plan.documents, *kept.at_cuts.shape[1:]) if with_final else None
    _scan(inputs, plan, prepared, None, (inputs.initial, kept.at_cuts, final, out, None, None), (None,) * 5)
    return out, final, kept


def scan_backward(
    inputs: Inputs, plan: Plan, prepared: Prepared, kept: Kept | None, dout: Tensor, dfinal: Tensor | None
) -> tuple[Scanned, Tensor | None]:
    """The serial part of `backward`, and the gradient of the initial states."""
    kept, v, initial = kept or _states_at_cuts(inputs, plan, prepared), inputs.v, inputs.initial
    dat_cuts, dinitial = torch.empty_like(kept.at_cuts), None if initial is None else torch.empty_like(initial)
    _across_cuts(inputs, plan, prepared, dout, dfinal, dat_cuts, kept.maps)
    errors, dupdates = v.new_empty(2, *v.shape)
    states, dstates = v.new_empty(2, len(plan.chunks), *kept.at_cuts.shape[1:])
    forward_side = initial, kept.at_cuts, None, None, errors, states
    _scan(inputs, plan, prepared, dout, forward_side, (dfinal, dat_cuts, dinitial, dupdates, dstates))
    return Scanned(errors, dupdates, states, dstates), dinitial


def backward(
    inputs: Inputs, rule: Rule, kept: Kept | None, dout: Tensor, dfinal: Tensor | None, into: list[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of `inputs`, in their order.

    Args:
        inputs: As for `forward`.
        rule: As for `forward`.
        kept: What `forward` returned, or None to compute it here.
        dout: Contiguous `[tokens, h, dv]`.
        dfinal: Laid out like `inputs.initial`, or None.
        into: Contiguous buffers for the gradients of `q`, `k`, `v`, `g` and `beta`, or None for any of them.
    """
    A_log, dt_bias, values = inputs.A_log, inputs.dt_bias, inputs.v.shape[2]
    prepared = _prepare(inputs, rule, kept)
    scanned, dinitial = scan_backward(inputs, rule.plan, prepared, kept, dout, dfinal)
    vectors = prepared.vectors
    del prepared, kept

    gradients = [x.new_empty(x.shape) if given is None else given for x, given in zip(inputs[:5], into, strict=True)]
    from_scans = dout, *scanned
    dgate = _input_gradients(inputs, rule, vectors, from_scans, gradients, 0)
    for first in range(_MOST_VALUES, values, _MOST_VALUES):
        terms = [x if index == 2 else torch.empty_like(x) for index, x in enumerate(gradients)]
        dgate += _input_gradients(inputs, rule, vectors, from_scans, terms, first)
        for index in (0, 1, 3, 4):
            gradients[index] += terms[index]
    dbias, drate = dgate.sum(0).unbind(1)
    dA_log = None if A_log is None else drate.sum(1).view_as(A_log).to(A_log.dtype)
    return [*gradients, dinitial, dA_log, None if dt_bias is None else dbias.reshape_as(dt_bias).to(dt_bias.dtype)]


def _input_gradients(
    inputs: Inputs, rule: Rule, vectors: Tensor, from_scans: tuple[Tensor, ...], gradients: list[Tensor], first: int
) -> Tensor:
    """Fill `gradients` with the terms of one tile of value channels. Returns each chunk's terms for the gate."""
    q, k, v, g, _, _, A_log, dt_bias = inputs
    (_, heads, width), chunks, (dq, dk, dv, dg, dbeta) = q.shape, rule.plan.chunks, gradients
    dgate, values = vectors.new_empty(len(chunks), heads, 2, width), min(v.shape[2], _MOST_VALUES)
    kda_input_gradients[(min(len(chunks) * heads, rule.multiprocessors),)](
        *(tiles_of(x.flatten(1), [CHUNK_TOKENS, width]) for x in (q, k, g)),
        *(tiles_of(x.flatten(1)[:, first:], [CHUNK_TOKENS, values]) for x in from_scans[:3]),
        *(tiles_of(x.view(-1, width)[first:], [values, width]) for x in from_scans[3:]),
        tiles_of(vectors.view(-1), [CHUNK_TOKENS]), vectors, A_log, dt_bias, dq, dk, dv[..., first:], dg, dbeta, dgate,
        chunks, rule.scale, rule.bound, heads, len(chunks) * heads,
        K=width, V=v.shape[2], GATE=rule.gate, num_warps=width // 16,
    )  # fmt: skip
    return dgate


def to_prepare(inputs: Inputs, plan: Plan, kept: Kept | None) -> Prepared:
    """Empty tensors, but for those that are `kept`. There is a head for each value head."""
    q, tiles, width = inputs.q, (len(plan.chunks), inputs.v.shape[1]), inputs.q.shape[2]
    return Prepared(
        q.new_empty(*tiles, 3, CHUNK_TOKENS, width),
        kept.vectors if kept else q.new_empty(*tiles, width + 4 * CHUNK_TOKENS, dtype=torch.float32),
        kept.pairs if kept else q.new_empty(*tiles, 2, CHUNK_TOKENS, CHUNK_TOKENS),
    )


def _prepare(inputs: Inputs, rule: Rule, kept: Kept | None) -> Prepared:
    q, k, _, g, beta, _, A_log, dt_bias = inputs
    (_, heads, width), prepared = q.shape, to_prepare(inputs, rule.plan, kept)
    run(
        kda_within_chunks, len(rule.plan.chunks) * heads,
        *(tiles_of(x.flatten(1), [CHUNK_TOKENS, BLOCK.value]) for x in (q, k, g)), beta, A_log, dt_bias, *prepared,
        rule.plan.chunks, rule.scale, rule.bound, heads, K=width, GATE=rule.gate, FIRST=not kept, **WITHIN,
    )  # fmt: skip
    return prepared


def _states_at_cuts(inputs: Inputs, plan: Plan, prepared: Prepared) -> Kept:
    (_, heads, values), width = inputs.v.shape, inputs.q.shape[2]
    at_cuts, maps = (prepared.vectors.new_empty(plan.cuts, heads, rows, width) for rows in (values, width))
    _across_cuts(inputs, plan, prepared, None, inputs.initial, at_cuts, maps)
    return Kept(prepared.vectors, prepared.pairs, at_cuts, maps)


def _across_cuts(
    inputs: Inputs, plan: Plan, prepared: Prepared, dout: Tensor | None, outer: Tensor | None, at_cuts: Tensor,
    maps: Tensor,
) -> None:  # fmt: skip
    """Fill `at_cuts` with the states, and `maps`; or, given `dout`, fill it with the states' gradients."""
    if not plan.cuts:
        return
    v, (_, heads, values, width) = inputs.v, at_cuts.shape
    programs = len(plan.pieces) * heads * (values + width * (dout is None)) // VALUES.value
    run(
        kda_scan_to_cuts, programs, v, dout, *prepared, plan.pieces, outer, at_cuts, maps, v.stride(0), heads,
        K=width, V=values, **SCAN,
    )  # fmt: skip
    run(
        kda_join_cuts, len(plan.runs) * heads * values // _JOIN_ROWS, at_cuts, maps, plan.runs, heads,
        K=width, V=values, ROWS=_JOIN_ROWS, BACKWARD=dout is not None,
    )  # fmt: skip


def _scan(
    inputs: Inputs, plan: Plan, prepared: Prepared, dout: Tensor | None, forward_side: tuple[Tensor | None, ...],
    backward_side: tuple[Tensor | None, ...],
) -> None:  # fmt: skip
    v, (_, heads, values) = inputs.v, inputs.v.shape
    programs = len(plan.pieces) * heads * values // VALUES.value * (1 if dout is None else 2)
    run(
        kda_scan, programs, v, dout, *prepared, plan.pieces, *forward_side, *backward_side, v.stride(0), heads,
        K=inputs.q.shape[2], V=values, **SCAN,
    )  # fmt: skip
