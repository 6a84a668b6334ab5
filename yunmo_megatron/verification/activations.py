"""Watching a model's forward pass: the tokens, each layer's output and the routers, with every token's place.

A step's activations of one layer make a table with a row for each token of the global batch, whatever the layout.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training import get_args
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from yunmo_megatron.sequence import Documents
from yunmo_megatron.sequence.zigzag import zigzag_order
from yunmo_megatron.tp2d import Grid
from yunmo_megatron.verification.recordings import Piece
from yunmo_megatron.verification.results import Kind
from yunmo_megatron.verification.rounding import Noise

_WATCHED = re.compile(r"embedding|decoder\.final_\w+|(decoder|mtp)\.layers\.\d+")
Keep = Callable[[Kind, str, Piece], None]
Steer = Callable[[str, Tensor], Tensor | None]
"""From a router's name and its tokens' rows `[s, b]`, to any logits `[s, b, experts]` that it is to route by."""


class Activations:
    """Fast paths stand aside for a hook on a layer. This uses PyTorch's global hook, so the run is what it would be.

    Only a model's `decoder` tells where its tokens are. Of a model without one, nothing is kept.

    Args:
        keep: Gets all that is seen.
        noise: Perturbs every module's output.
        grid: Under two-dimensional tensor parallelism, that in whose outer layout the decoder's outputs are.
    """

    def __init__(
        self, models: Sequence[MegatronModule], keep: Keep, noise: Noise | None, steer: Steer | None, grid: Grid | None
    ) -> None:
        self.keep, self.noise, self.steer, self.grid = keep, noise, steer, grid
        self.names = {module: name for model in models for name, module in _named_modules(model)}
        self.micro_batches = Counter[nn.Module]()
        """Those that each chunk of the model has had in this step."""
        self.steered: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
        self.seen: list[tuple[Kind, str, Tensor]] = []
        self.tokens_done = Counter[tuple[Kind, str]]()
        self.rows = self.unscattered_rows = torch.empty(0, 0)
        self.micro_batch = 0
        register_module_forward_hook(self._after_module)
        if not all(hasattr(model, "decoder") for model in models):
            return
        for model in models:
            model.register_forward_pre_hook(self._begin, with_kwargs=True)
            model.decoder.register_forward_pre_hook(self._place, with_kwargs=True)
            model.register_forward_hook(self._end)
        for router in (module for module in self.names if isinstance(module, TopKRouter)):
            router.routing = partial(self._route, router, router.routing)

    def next_step(self) -> None:
        self.micro_batches.clear()
        self.seen.clear()
        self.steered.clear()

    def _begin(self, model: MegatronModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.micro_batch = self.micro_batches[model]
        self.micro_batches[model] += 1
        self.tokens_done.clear()
        self.seen, self.rows = [], torch.empty(0, 0)
        if model.pre_process and (tokens := args[0] if args else kwargs.get("input_ids")) is not None:
            self.seen.append(("input", "tokens", tokens.T[..., None]))

    def _place(self, decoder: MegatronModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find the row of each token that this rank's layers get, `[s, b]`, and keep what came before them."""
        hidden = (args[0] if args else kwargs["hidden_states"]) if decoder.pre_process else decoder.input_tensor
        flags, context = get_args(), parallel_state.get_context_parallel_group()
        tensor, data = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_data_parallel_group()
        shards = tensor.size() if decoder.config.sequence_parallel else 1
        length = len(hidden) * shards * context.size()
        positions = torch.arange(length)
        if context.size() > 1:
            order = zigzag_order(length, context.size(), positions.device, _documents(kwargs.get("packed_seq_params")))
            positions = order[0].chunk(context.size())[context.rank()]
        first = (self.micro_batch * data.size() + data.rank()) * flags.micro_batch_size * flags.seq_length
        self.unscattered_rows = first + positions[:, None] + length * torch.arange(hidden.shape[1])
        self.rows = self.unscattered_rows.chunk(shards)[tensor.rank() % shards]
        if not decoder.pre_process:  # a later stage calls its embedding only for multi-token prediction
            self.tokens_done["output", "embedding"] = len(self.rows)
        for kind, name, values in self.seen:
            self._keep(kind, name, values, self.unscattered_rows if kind == "input" else self.rows)

    def _end(self, model: MegatronModule, args: tuple[Any, ...], output: object) -> None:
        if model.post_process and isinstance(output, Tensor) and output.T.shape == self.unscattered_rows.shape:
            self._keep("output", "output_layer (each token's loss)", output.T[..., None], self.unscattered_rows)

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        name, first = self.names.get(module), output[0] if isinstance(output, tuple) and output else output
        if not name or not isinstance(first, Tensor) or _is_in_backward_pass():
            return None
        if self.noise and (size := self.noise.size_for(name, module)):
            first = self.noise.both_ways(first, size)
            output = (first, *output[1:]) if isinstance(output, tuple) else first
        if _WATCHED.fullmatch(name) and not self.rows.numel():
            self.seen.append(("output", name, first))
        elif _WATCHED.fullmatch(name) and self.grid and name.startswith("decoder."):
            rows = self.unscattered_rows[self.grid.outer_tokens(len(self.unscattered_rows))]
            self._keep("output", name, first, rows, (self.grid.y_group.rank(), self.grid.y))
        elif _WATCHED.fullmatch(name):
            self._keep("output", name, first, self.rows)
        return output

    def _route(self, router: TopKRouter, routing: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A steered router sees the job's logits, so a near tie falls the same way; its gradient stays its own."""
        name, own = self.names[router], logits.detach()
        if _is_in_backward_pass():  # a recomputation: of the forward pass that had these logits
            if earlier := [pair for pair in self.steered.get(router, ()) if pair[0].shape == own.shape]:
                logits = min(earlier, key=lambda pair: float((pair[0] - own).abs().max()))[1] + (logits - own)
            return routing(logits, *args, **kwargs)
        call, rows = self._keep("output", name, own, self.rows)
        if self.steer and (given := self.steer(call, rows)) is not None:
            given = given.to(own)
            self.steered.setdefault(router, []).append((own, given))
            logits = given + (logits - own)
        _, routes = result = routing(logits, *args, **kwargs)
        if routes.dtype != torch.bool:  # the experts' numbers
            routes = (routes[..., None] == torch.arange(own.shape[-1], device=routes.device)).any(1)
        self._keep("routes", name, routes.view(own.shape), self.rows)
        return result

    def _keep(
        self, kind: Kind, name: str, values: Tensor, rows: Tensor, share: tuple[int, int] = (0, 1)
    ) -> tuple[str, Tensor]:
        """A module may get its tokens in consecutive segments, or run again. Returns this call's name and rows.

        `share` says which of how many equal parts of the channels `values` has.
        """
        call, start = divmod(self.tokens_done[kind, name], len(rows))
        self.tokens_done[kind, name] += len(values)
        name, rows, flags = name + f" (call {call + 1})" * bool(call), rows[start : start + len(values)], get_args()
        if values.shape[:2] == rows.shape:
            values = values.detach().flatten(2).flatten(0, 1).to("cpu", copy=True)
            (part, parts), width = share, values.shape[1]
            shape = flags.global_batch_size * flags.seq_length, parts * width
            self.keep(kind, name, Piece(shape, (rows.flatten(), slice(part * width, (part + 1) * width)), values))
        return name, rows


def _named_modules(model: MegatronModule) -> Iterator[tuple[str, nn.Module]]:
    """With layers numbered in the whole model, and not within this pipeline stage."""
    for name, module in model.named_modules():
        if local := re.match(r"decoder\.layers\.(\d+)", name):
            name = f"decoder.layers.{model.decoder.layers[int(local[1])].layer_number - 1}{name[local.end() :]}"
        yield name, module


def _documents(packed: Any) -> Documents | None:
    if packed is None or packed.qkv_format != "thd":
        return None
    return Documents.of(packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded)


def _is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1
