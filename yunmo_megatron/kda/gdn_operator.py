"""Gated DeltaNet's delta rule on our kernels, as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.kda import gdn_kernels as kernels
from yunmo_megatron.kda.arguments import Call
from yunmo_megatron.kda.chunks import operator, passes
from yunmo_megatron.kda.chunks.passes import Inputs, Kept, Prepared
from yunmo_megatron.kda.chunks.plan import CHUNK_TOKENS, Plan

WITHIN: dict[str, Any] = {"num_warps": 4, "num_stages": 1}
GRADIENTS: dict[str, Any] = {"num_warps": 4, "num_stages": 2}


def gated_delta_rule(call: Call) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, the final states. `g` is the log decay itself, and `beta` the step itself."""
    plan = operator.plan_of(call)
    tensors = (x.flatten(0, 1).contiguous() for x in (call.q, call.k, call.v, call.g.float(), call.beta.float()))
    initial = operator.value_first(call.initial_state, call)
    scale = call.q.shape[3] ** -0.5 if call.scale is None else call.scale
    out, final = _GatedDeltaRule.apply(plan, float(scale), call.output_final_state, *tensors, initial, None, None)
    return out.view(call.v.shape), operator.as_given(final, call)


class _Context(FunctionCtx):
    saved_tensors: tuple[Any, ...]
    plan: Plan
    scale: float


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, plan: Plan, scale: float, with_final: bool, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        inputs = Inputs(*tensors)
        with torch.cuda.device_of(inputs.v):
            out, final, kept = passes.scan_forward(inputs, plan, _prepare(inputs, plan, scale, None), with_final)
        ctx.plan, ctx.scale = plan, scale
        ctx.save_for_backward(*kept, *tensors)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, plan = ctx.saved_tensors, ctx.plan
        kept, inputs = Kept(*saved[:4]), Inputs(*saved[4:])
        (q, k, v, g, beta, *_), prepared = inputs, _prepare(inputs, plan, ctx.scale, kept)
        (_, heads, values), width, repeats = v.shape, q.shape[2], v.shape[1] // q.shape[1]
        dout = torch.zeros_like(v) if dout is None else dout.contiguous()
        dfinal = None if dfinal is None else dfinal.contiguous()
        (errors, dupdates, states, dstates), dinitial = passes.scan_backward(inputs, plan, prepared, kept, dout, dfinal)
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
        dq, dk = terms.sum(3) if repeats > 1 else terms.squeeze(3)
        return None, None, None, dq, dk, dv, dg, dbeta, dinitial, None, None


def _prepare(inputs: Inputs, plan: Plan, scale: float, kept: Kept | None) -> Prepared:
    q, k, v, g, beta, *_ = inputs
    heads, prepared = v.shape[1], passes.to_prepare(inputs, plan, kept)
    kernels.gdn_within_chunks[(len(plan.chunks) * heads,)](
        q, k, g, beta, *prepared, plan.chunks, scale, heads, K=q.shape[2], REPEATS=heads // q.shape[1], FIRST=not kept,
        **WITHIN,
    )  # fmt: skip
    return prepared
