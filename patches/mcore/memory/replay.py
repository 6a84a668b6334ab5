"""What a replay in the backward pass has to find as the first pass found it: random streams, and FP8's state."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.module import is_first_microbatch_tracked
from torch import Tensor, nn

from yunmo_megatron.memory import chunked_forward

_QUANTIZED_ROWS = 128
"""A multiple of the rows that every FP8 and FP4 recipe needs in a matrix product."""


def snapshot_random_streams() -> Callable[[], None]:
    """Record Megatron's own streams, from which tensor-parallel ranks draw dropout. Returns what restores them."""
    streams = get_cuda_rng_tracker().get_states()
    # A graph-safe tracker, such as that of --te-rng-tracker, hands out live generators, which go on advancing.
    generators = [stream for stream in streams.values() if isinstance(stream, torch.Generator)]
    capturing = bool(generators) and torch.cuda.is_current_stream_capturing()
    contents = [] if capturing else [(generator, generator.get_state()) for generator in generators]

    def restore() -> None:
        for generator, state in contents:
            generator.set_state(state)
        get_cuda_rng_tracker().set_states(dict(streams))

    return restore


def is_quantized(config: TransformerConfig) -> bool:
    """Whether any of Transformer Engine's linear layers may run in FP8 or FP4."""
    return bool(is_first_microbatch_tracked(config))


def aligned_rows(rows: int, config: TransformerConfig) -> int:
    """The nearest size of a chunk that quantized matrix products accept."""
    return max(1, rows // _QUANTIZED_ROWS) * _QUANTIZED_ROWS if is_quantized(config) else rows


def forward_in_pieces(
    module: MegatronModule,
    inputs: Sequence[Tensor | None],
    pieces: int | Sequence[slice],
    forward: Callable[..., Tensor],
    *,
    serial_backward: bool = True,
    revisited: Sequence[slice] = (),
) -> Tensor:
    """`chunked_forward` for one of Megatron's modules, on our layers or Transformer Engine's."""
    if is_quantized(module.config):
        # On a step's first micro-batch, a layer that caches its quantized weight overwrites `main_grad` in place of
        # adding to it. With several pieces, that would discard the gradients of all but one.
        for linear in module.modules():
            if hasattr(linear, "disable_parameter_transpose_cache"):
                linear.disable_parameter_transpose_cache = True
    with Fp8Replay([module]) as fp8:
        update_scales = fp8.take_over_scale_update()
        out = chunked_forward(
            module,
            inputs,
            pieces,
            serial_backward=serial_backward,
            forward=fp8.wrap(forward),
            snapshot=snapshot_random_streams,
            revisited=revisited,
        )
    if update_scales and out.requires_grad:
        next(x for x in (inputs[0], out) if x is not None and x.requires_grad).register_hook(update_scales)
    return out


class Fp8Replay:
    """Makes a function that runs inside this `with` block run under the same FP8 context and scales when replayed.

    A replay comes in the backward pass, where Transformer Engine's autocast has ended and, under delayed scaling, has
    already moved the scales on. Outside an FP8 context this class does nothing.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._first_pass = modules, True
        self._manager: Any = None
        if sys.modules.get("transformer_engine") is not None:
            from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as manager

            if manager.is_fp8_enabled():
                self._manager, self._recipe, self._group = manager, manager.get_fp8_recipe(), manager.get_fp8_group()

    def __enter__(self) -> "Fp8Replay":
        return self

    def __exit__(self, *exception: object) -> None:
        self._first_pass = False
        if self._manager is not None:  # only now: a layer gets its scales in its first call
            self._scales = [tensor.clone() for tensor in self._scaling_state()]

    def wrap[R](self, function: Callable[..., R]) -> Callable[..., R]:
        def run(*args: object) -> R:
            if self._first_pass:
                return function(*args)
            with self._as_in_first_pass():
                return function(*args)

        return function if self._manager is None else run

    def take_over_scale_update(self) -> Callable[[Tensor], None] | None:
        """If these modules come first in the FP8 context, a gradient hook that updates the gradients' scales.

        Under delayed scaling that falls to the backward pass of the first FP8 layer, once a micro-batch. A layer that
        runs in pieces would do it for each piece, of which ranks have different numbers, or never.
        """
        if self._manager is None or not torch.is_grad_enabled() or not self._manager.is_first_fp8_module():
            return None
        return lambda _: self._manager.reduce_and_update_fp8_tensors(forward=False)

    @contextmanager
    def _as_in_first_pass(self) -> Iterator[None]:
        from transformer_engine.pytorch import fp8_autocast

        live = self._scaling_state()
        current = [tensor.clone() for tensor in live]
        autocast = fp8_autocast(enabled=True, fp8_recipe=self._recipe, fp8_group=self._group)
        autocast.__enter__()
        self._manager.is_first_fp8_module()  # asking clears it, so that no layer in here updates the scales
        _copy(live, self._scales)
        try:
            yield
        finally:
            _copy(live, current)
            with torch.no_grad():  # with gradients on, leaving the context would move the forward scales on again
                autocast.__exit__(None, None, None)

    def _scaling_state(self) -> list[Tensor]:
        """Under delayed scaling: each layer's forward scales, and the maxima that it is collecting."""
        metas = (vars(inner).get("fp8_meta", {}) for module in self._modules for inner in module.modules())
        states = (meta.get("scaling_fwd") for meta in metas)
        return [tensor for s in states if hasattr(s, "amax_history") for tensor in (s.scale, s.amax_history[0])]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
