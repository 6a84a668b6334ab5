"""Megatron's expert layer on `swiglu_experts`, which sorts the tokens by expert as it multiplies them.

With all experts on one rank, the tokens do not move at all. Under expert parallelism the products read the rows where
the all-to-all left them, and write them where it will fetch them. Any other dispatcher sorts the rows itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from yunmo_megatron import Settings, hopper
from yunmo_megatron.fused.routing import Routing, route_arrivals, route_sorted, route_tokens
from yunmo_patches.checks.memory import NEED_THE_DISPATCHER
from yunmo_patches.mcore.feed_forward.chunks import ChunksInProducts
from yunmo_patches.mcore.feed_forward.experts import ExpertsWithoutOverlap, weights_of, why_not_grouped
from yunmo_patches.mcore.guard import is_hooked

RoutedExperts = Callable[[Tensor, Tensor, Routing], Tensor]
"""From unsorted rows, the routing weights and the routing, to the experts' output for those rows."""


class OtherExperts(NamedTuple):
    """Offered by a patch that has products of its own for unsorted rows, as `fp8` has."""

    of: Callable[[SequentialMLP], RoutedExperts | None]


@dataclass
class Experts:
    """A rank's experts that have been found fit for `swiglu_experts`."""

    module: SequentialMLP
    settings: Settings

    @classmethod
    def of(cls, module: nn.Module, x: Tensor, settings: Settings) -> Experts | None:
        if not isinstance(module, SequentialMLP):
            return None
        reason = hopper.obstacle(x.device, x.dtype) if settings.options["experts_in_products"] else "as set"
        reason = reason or why_not_grouped(module, settings, in_chunks=True)
        if not reason and any(size % 64 for size in module.local_experts[0].linear_fc2.weight.shape):
            reason = "widths that are not multiples of 64"
        if reason:
            settings.mark_idle("experts_in_products", reason)
        return None if reason else cls(module, settings)

    def on_sorted_rows(self, rows: Tensor, counts: Tensor, factors: Tensor) -> Tensor:
        return self(rows, factors, route_sorted(counts, rows.device))

    def __call__(self, x: Tensor, factors: Tensor, routing: Routing) -> Tensor:
        from yunmo_megatron.hopper.experts import swiglu_experts

        settings, (first, second) = self.settings, weights_of(self.module)
        settings.mark_fired("experts_in_products")
        settings.note("grouped experts, gathered inside the products")
        chunk_rows = settings.engine.feed_forward_chunk_tokens
        for offer in settings.offered(ChunksInProducts) if len(factors) > chunk_rows else ():
            offer.settings.mark_fired("chunk_expert_products")
        ensure_params_ready([*first, *second])
        return swiglu_experts(
            *(x, factors, first, second, routing),
            chunk_rows=chunk_rows,
            replay=settings.engine.feed_forward_serial_backward,
            notify=self.module not in settings.store(ExpertsWithoutOverlap),
        )


@dataclass
class _Unmoved:
    """Stands in for a layer's dispatcher during one call, and leaves the tokens where they are."""

    layer: MoELayer
    stock: Any
    experts: RoutedExperts
    routing_map: Tensor | None = None

    def dispatch_preprocess(self, hidden: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self.routing_map = routing_map
        return hidden, probs

    def token_dispatch(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, probs

    def token_combine(self, hidden: Tensor) -> Tensor:
        return hidden

    combine_postprocess = wrap_layer_input = token_combine

    def finalize_layer_output(self, output: Tensor) -> Tensor:
        self.layer.token_dispatcher = self.stock
        return output


def choose_dispatcher(layer: MoELayer, hidden: Tensor, settings: Settings) -> None:
    """Set the dispatcher for the call that is beginning."""
    if isinstance(layer.token_dispatcher, _Unmoved):  # a recomputation stopped before the layer's end
        layer.token_dispatcher = layer.token_dispatcher.stock
    stock = layer.token_dispatcher
    plain = type(stock) in (MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher) and stock.ep_size == 1
    if plain and type(layer.router) is TopKRouter and (experts := _bypassable(layer, hidden, settings)):
        layer.token_dispatcher = _Unmoved(layer, stock, experts)


def run_unsorted(layer: MoELayer, hidden: Tensor, probs: Tensor, settings: Settings) -> Tensor | None:
    """The experts' output for rows that nobody has sorted, in their order; None if the dispatcher has to sort them."""
    dispatcher = layer.token_dispatcher
    if isinstance(dispatcher, _Unmoved):
        assert dispatcher.routing_map is not None
        routing, factors = route_tokens(dispatcher.routing_map, probs, layer.router.topk)
        return dispatcher.experts(hidden.flatten(0, -2), factors, routing).view_as(hidden)
    exchanged = type(dispatcher) is MoEAlltoAllTokenDispatcher and layer.num_local_experts > 1
    if not exchanged or not (experts := _bypassable(layer, hidden, settings)):
        return None
    dispatcher._maybe_dtoh_and_synchronize("before_permutation_2")  # the counts may be on their way to the host
    dispatcher.tokens_per_expert = None
    routing, factors = route_arrivals(dispatcher.num_global_tokens_per_local_expert, probs)
    return experts(hidden, factors, routing)


def _bypassable(layer: MoELayer, hidden: Tensor, settings: Settings) -> RoutedExperts | None:
    if layer.token_dispatcher.tp_size > 1 or hidden.numel() == 0 or _needs_the_dispatcher(layer.config):
        return None
    if type(layer.experts) is not SequentialMLP or is_hooked(layer.experts):
        return None
    for offer in settings.offered(OtherExperts) if settings.options["experts_in_products"] else ():
        if others := offer.of(layer.experts):
            settings.mark_fired("experts_in_products")
            return others
    return Experts.of(layer.experts, hidden, settings)


def _needs_the_dispatcher(config: TransformerConfig) -> bool:
    return config.cuda_graph_impl != "none" or any(getattr(config, name) for name in NEED_THE_DISPATCHER)
