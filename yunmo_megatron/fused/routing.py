"""Which rows each of a rank's experts takes, as indices on the device. The host waits for none of it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.sequence.documents import upload


class Routing(NamedTuple):
    """A routed row is one token as one expert sees it. The routed rows are sorted by expert."""

    ends: Tensor
    """int32 `[experts]`: where each expert's routed rows end. Any rows after the last are unused."""
    sources: Tensor | None = None
    """int32 `[routed rows]`: each one's row in the input and output. None if the input is sorted already."""
    summed: bool = False
    """Whether a row may go to several experts, or to none. An unused row's source then lies beyond the input."""


def route_sorted(counts: Tensor, device: torch.device) -> Routing:
    """For rows that are sorted already: `counts`, `[experts]`, of each expert."""
    return Routing(_on(counts.cumsum(0, dtype=torch.int32), device))


def route_tokens(chosen: Tensor, weights: Tensor, top_k: int) -> tuple[Routing, Tensor]:
    """The routing, and each routed row's weight, for tokens that have chosen at most `top_k` experts each.

    Args:
        chosen: bool `[tokens, experts]`.
        weights: `[tokens, experts]`. Only those of chosen experts get a gradient.
        top_k: The routed rows number `tokens * top_k`, of which the last are unused if some tokens chose fewer.
    """
    (tokens, experts), by_expert = chosen.shape, chosen.T.contiguous()
    ranks = by_expert.view(-1).cumsum(0, dtype=torch.int32)
    wanted = torch.arange(1, tokens * top_k + 1, dtype=torch.int32, device=chosen.device)
    places = torch.searchsorted(ranks, wanted)
    expert, token = places // tokens, places % tokens
    sources = torch.where(expert < experts, token, tokens).int()
    factors = weights.flatten().gather(0, token * experts + expert.clamp(max=experts - 1))
    return Routing(ranks[tokens - 1 :: tokens].contiguous(), sources, summed=True), factors


def route_arrivals(counts: Tensor, weights: Tensor) -> tuple[Routing, Tensor]:
    """The routing, and each routed row's weight, for rows that came from several ranks, each rank's sorted by expert.

    Args:
        counts: `[ranks, experts]`: the rows that each rank sent for each expert, on the host or on the device.
        weights: `[rows]`, in the order of arrival.
    """
    sizes = counts.T.flatten()
    arrived = F.pad(counts.flatten().cumsum(0), (1, 0))[:-1].view_as(counts).T.flatten()
    stops = sizes.cumsum(0)
    stops, shifts = _on(torch.stack([stops, arrived - (stops - sizes)]).int(), weights.device)
    rows = torch.arange(len(weights), dtype=torch.int32, device=weights.device)
    sources = rows + shifts[torch.searchsorted(stops, rows, right=True)]
    return Routing(stops[len(counts) - 1 :: len(counts)].contiguous(), sources), weights.gather(0, sources.long())


def _on(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else upload(tensor, device)
