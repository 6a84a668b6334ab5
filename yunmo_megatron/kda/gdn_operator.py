"""Gated DeltaNet's delta rule on our kernels, as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.kda import gdn_kernels as kernels
from yunmo_megatron.kda.arguments import Call, checked_bounds, end_to_end
from yunmo_megatron.kda.chunks import operator, passes
from yunmo_megatron.kda.chunks.passes import Inputs, Kept, Prepared
from yunmo_megatron.kda.chunks.plan import CHUNK_TOKENS, Plan, plan_chunks
from yunmo_megatron.kda.chunks.scans import VALUES

WITHIN: dict[str, Any] = {"num_warps": 4, "num_stages": 1}
GRADIENTS: dict[str, Any] = {"num_warps": 4, "num_stages": 2}


def gated_delta_rule(call: Call) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, the final states. `g` is the log decay itself, and `beta` the step itself."""
    bounds, (batch, _, heads, values) = checked_bounds(call), call.v.shape
    lanes = operator._multiprocessors(call.q.device) // (heads * values // VALUES.value)
    plan = plan_chunks(end_to_end(bounds, batch), lanes, call.q.device)
    tensors = (x.flatten(0, 1).contiguous() for x in (call.q, call.k, call.v, call.g.float(), call.beta.float()))
    initial, scale = operator._value_first(call.initial_state, call), call.scale or call.q.shape[3] ** -0.5
    out, final = _GatedDeltaRule.apply(plan, float(scale), call.output_final_state, *tensors, initial)
    return out.view(call.v.shape), operator._as_given(final, call)


class _Context(FunctionCtx):
    saved_tensors: tuple[Any, ...]
    plan: Plan
    scale: float


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, plan: Plan, scale: float, with_final: bool, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        inputs = _for_the_scans(*tensors)
        shape = plan.documents, *inputs.v.shape[1:], inputs.q.shape[2]
        out, final = torch.empty_like(inputs.v), inputs.v.new_empty(shape, dtype=torch.float32) if with_final else None
        with torch.cuda.device_of(out):
            prepared = _prepare(tensors, plan, scale, None)
            kept = passes._states_at_cuts(inputs, plan, prepared)
            passes._scan(
                inputs, plan, prepared, None, (inputs.initial, kept.at_cuts, final, out, None, None), (None,) * 5
            )
        ctx.plan, ctx.scale = plan, scale
        ctx.save_for_backward(*kept, *tensors)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, plan = ctx.saved_tensors, ctx.plan
        kept, (q, k, v, g, beta, initial) = Kept(*saved[:4]), saved[4:]
        inputs, prepared = _for_the_scans(*saved[4:]), _prepare(saved[4:], plan, ctx.scale, kept)
        (_, heads, values), width, repeats = v.shape, q.shape[2], v.shape[1] // q.shape[1]
        dout = torch.zeros_like(v) if dout is None else dout.contiguous()
        dfinal = None if dfinal is None else dfinal.contiguous()
        dat_cuts, dinitial = torch.empty_like(kept.at_cuts), None if initial is None else torch.empty_like(initial)
        passes._across_cuts(inputs, plan, prepared, dout, dfinal, dat_cuts, kept.maps)
        errors, dupdates = v.new_empty(2, *v.shape)
        states, dstates = v.new_empty(2, len(plan.chunks), heads, values, width)
        forward_side = initial, kept.at_cuts, None, None, errors, states
        passes._scan(inputs, plan, prepared, dout, forward_side, (dfinal, dat_cuts, dinitial, dupdates, dstates))
        del prepared
        dq, dk = terms = q.new_empty(2, *q.shape[:2], repeats, width)
        dv, dg, dbeta = (torch.empty_like(x) for x in (v, g, beta))
        dpairs, dsum = torch.empty_like(kept.pairs), g.new_empty((*kept.pairs.shape[:2], CHUNK_TOKENS))
        grid, given = (len(plan.chunks) * heads,), (q, k, g, kept.vectors)
        options = {"chunks": plan.chunks, "heads": heads, "K": width, "V": values, "REPEATS": repeats, **GRADIENTS}
        kernels.gdn_pair_gradients[grid](
            *given, dout, errors, dupdates, dpairs, dv, dsum, dbeta, scale=ctx.scale, **options
        )
        kernels.gdn_query_gradients[grid](*given, dout, states, dstates, dpairs, dq, dsum, scale=ctx.scale, **options)
        kernels.gdn_key_gradients[grid](*given, errors, dupdates, states, dstates, dpairs, dsum, dk, dg, **options)
        return None, None, None, *(terms.sum(3) if repeats > 1 else terms.squeeze(3)), dv, dg, dbeta, dinitial


def _for_the_scans(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None) -> Inputs:
    """The scans read only the shape of `q`, which for them has a head for each value head."""
    return Inputs(q[:, :1].expand(-1, v.shape[1], -1), k, v, g, beta, initial, None, None)


def _prepare(tensors: tuple[Any, ...], plan: Plan, scale: float, kept: Kept | None) -> Prepared:
    q, k, v, g, beta, _ = tensors
    chunks, heads, width = len(plan.chunks), v.shape[1], q.shape[2]
    prepared = Prepared(
        q.new_empty(chunks, heads, 3, CHUNK_TOKENS, width),
        kept.vectors if kept else g.new_empty(chunks, heads, width + 4 * CHUNK_TOKENS),
        kept.pairs if kept else q.new_empty(chunks, heads, 2, CHUNK_TOKENS, CHUNK_TOKENS),
    )
    kernels.gdn_within_chunks[(chunks * heads,)](
        q, k, g, beta, *prepared, plan.chunks, scale, heads, K=width, REPEATS=heads // q.shape[1], FIRST=not kept,
        **WITHIN,
    )  # fmt: skip
    return prepared
