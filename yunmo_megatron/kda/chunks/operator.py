"""Our kernels behind the arguments of FLA's `chunk_kda`, as an autograd function."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.hopper.shared import packed
from yunmo_megatron.kda.arguments import Call, checked_bounds, end_to_end
from yunmo_megatron.kda.chunks import passes
from yunmo_megatron.kda.chunks.passes import Inputs, Kept, Rule
from yunmo_megatron.kda.chunks.plan import Plan, plan_chunks
from yunmo_megatron.kda.chunks.scans import VALUES


def delta_rule(call: Call) -> tuple[Tensor, Tensor | None]:
    """The output and, if the call asks for them, the final states."""
    inputs, rule = _lower(call)
    out, final = _DeltaRule.apply(rule, call.output_final_state, *inputs)
    return out.view(call.v.shape), as_given(final, call)


def delta_rule_gradients(
    call: Call, dout: Tensor, dfinal: Tensor | None, into: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of q, k, v, g, beta, the initial state, `A_log` and `dt_bias`, with no forward pass before.

    Args:
        call: The forward pass' arguments.
        dout: The gradient of its output.
        dfinal: The gradient of its final states, or None.
        into: Five buffers, or None for any, in which the first five gradients may be written and returned.
    """
    with torch.no_grad():
        inputs, rule = _lower(call)
        usable = [x if x is not None and x.is_contiguous() else None for x in into]
        usable[4] = None if call.use_beta_sigmoid_in_kernel else usable[4]
        dout, dfinal = packed(dout.flatten(0, 1)), value_first(dfinal, call)
        *found, dinitial, dA_log, ddt_bias = passes.backward(inputs, rule, None, dout, dfinal, usable)
        found = [
            x if x is given else cast(Tensor, x).unflatten(0, call.q.shape[:2])
            for x, given in zip(found, usable, strict=True)
        ]
        if call.use_beta_sigmoid_in_kernel:
            found[4] = cast(Tensor, found[4]) * inputs.beta.view_as(call.beta) * torch.sigmoid(-call.beta.float())
    return [*found, as_given(dinitial, call), dA_log, ddt_bias]


def plan_of(call: Call) -> Plan:
    """The chunks and pieces of the call's documents, once its arguments are checked."""
    bounds, (batch, _, heads, values) = checked_bounds(call), call.v.shape
    lanes = _multiprocessors(call.q.device) // (heads * values // VALUES.value)
    return plan_chunks(end_to_end(bounds, batch), lanes, call.q.device)


def _lower(call: Call) -> tuple[Inputs, Rule]:
    plan, beta, gated = plan_of(call), call.beta, call.use_gate_in_kernel
    if call.use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid() * 2 if call.allow_neg_eigval else beta.float().sigmoid()
    A_log, dt_bias = (x.contiguous() if gated and x is not None else None for x in (call.A_log, call.dt_bias))
    q, k, v, g = map(_rows, (call.q, call.k, call.v, call.g))
    inputs = Inputs(q, k, v, g, beta.flatten(0, 1).contiguous(), value_first(call.initial_state, call), A_log, dt_bias)
    gate = ("softplus" if call.lower_bound is None else "bounded") if gated else None
    scale = float(q.shape[2] ** -0.5 if call.scale is None else call.scale)
    return inputs, Rule(plan, scale, gate, float(call.lower_bound or 0), _multiprocessors(q.device))


def _rows(x: Tensor) -> Tensor:
    rows = x.flatten(0, 1)
    in_place = rows.stride()[1:] == (rows.shape[2], 1) and rows.stride(0) % 8 == rows.data_ptr() % 16 == 0
    return rows if in_place else rows.clone(memory_format=torch.contiguous_format)


def value_first(state: Tensor | None, call: Call) -> Tensor | None:
    """A state as the kernels lay it out. `as_given` is the way back."""
    return None if state is None else (state if call.state_v_first else state.mT).float().contiguous()


def as_given(state: Tensor | None, call: Call) -> Tensor | None:
    return state if state is None or call.state_v_first else state.mT.contiguous()


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class _Context(FunctionCtx):
    saved_tensors: tuple[Any, ...]
    rule: Rule


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, rule: Rule, with_final: bool, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        inputs = Inputs(*tensors)
        with torch.cuda.device_of(inputs.q):
            out, final, kept = passes.forward(inputs, rule, with_final)
        ctx.rule = rule
        ctx.save_for_backward(*kept, *tensors)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        kept, inputs = Kept(*saved[:4]), Inputs(*saved[4:])
        dout = inputs.v.new_zeros(inputs.v.shape) if dout is None else packed(dout)
        dfinal = None if dfinal is None else dfinal.contiguous()
        return None, None, *passes.backward(inputs, ctx.rule, kept, dout, dfinal, [None] * 5)
