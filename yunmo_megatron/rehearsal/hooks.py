"""What a rehearsal changes in Megatron: its process groups, the routers' choices, and measurements round each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from yunmo_megatron.errors import TrainingError
from yunmo_megatron.model.layers import Attention, layer_kind
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.rehearsal.recording import Recorder
from yunmo_megatron.rehearsal.results import Step
from yunmo_megatron.rehearsal.stand_in import BACKEND
from yunmo_megatron.rehearsal.state import state_bytes

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    from yunmo_megatron.training.guard import Update

patch = Patch("rehearsal", order=1001)
_STEP = "megatron.training.training:train_step"
_CHOSEN_LOGIT = 2.0
"""A token's experts get this logit and the others its negative: a gap that no expert bias closes in a few steps."""


def _recorder(settings: Settings) -> Recorder:
    return settings.offered(Recorder)[-1]


@patch.before("torch.distributed:init_process_group", "backend")
@patch.before("torch.distributed:new_group", "backend")
def stand_in_for_the_other_ranks(arguments: dict[str, Any], settings: Settings) -> None:
    arguments["backend"] = BACKEND


@patch.replace("megatron.core.transformer.moe.moe_utils:apply_random_logits")
def deal_tokens_to_experts_in_turn(settings: Settings, logits: torch.Tensor) -> torch.Tensor:
    """Stock's forced balance is random. An exact one gives the same bytes in every step, and on every rank."""
    assert settings.run
    experts, chosen = logits.shape[-1], settings.run.args.moe_router_topk
    turns = torch.arange(logits.numel() // experts * chosen, device=logits.device).remainder(experts)
    dealt = torch.full_like(logits, -_CHOSEN_LOGIT).scatter_(-1, turns.view(*logits.shape[:-1], chosen), _CHOSEN_LOGIT)
    return logits - logits.detach() + dealt  # the router still gets its gradient


@patch.wrap("megatron.core.pipeline_parallel.p2p_communication:P2PCommunicator._communicate_shapes")
def receive_the_longest_shape(
    original: Callable[..., Any], settings: Settings, self: P2PCommunicator, *args: object, **kwargs: object
) -> tuple[list[int], list[int]]:
    """Where lengths may vary, a stage hears each tensor's shape from its neighbour."""
    assert settings.run
    original(self, *args, **kwargs)
    flags, mesh = settings.run.args, settings.run.mesh
    shape = [flags.seq_length // (mesh.context * mesh.sequence_shards), flags.micro_batch_size, flags.hidden_size]
    return shape, shape


@patch.wrap("megatron.core.distributed.param_gather:start_layerwise_param_gather")
def keep_the_other_owners_matrices(
    original: Callable[..., Any],
    settings: Settings,
    params_by_rank: list[list[nn.Parameter]],
    *args: object,
    **kwargs: object,
) -> Any:
    """In the compact layout, what is gathered overwrites the weights that other ranks own."""
    slots, work = original(params_by_rank, *args, **kwargs)
    for slot, weights in zip(slots or (), params_by_rank, strict=False):
        for place, weight in zip(slot.split([weight.numel() for weight in weights]), weights, strict=True):
            place.view(weight.shape).copy_(weight.detach())
    return slots, work


@patch.wrap("yunmo_patches.mcore.loss:real_vocab_size")
def give_this_rank_a_real_token(original: Callable[..., int], settings: Settings, model: LanguageModule) -> int:
    """The softmax sees this rank's rows alone, and in a small vocabulary they may all be padding."""
    return max(original(model), model.tp_group.rank() * model.vocab_size // model.tp_group.size() + 1)


@patch.before("yunmo_megatron.optim.sharded:_ExchangeBuffer._after", "self")
def receive_shards_of_noise(arguments: dict[str, Any], settings: Settings) -> None:
    """What Muon sends has another layout than what it receives, and its iteration diverges from a norm above 1."""
    received = arguments["self"]
    largest = max((len(slot) for slots in received.slots for slot in slots.values()), default=0)
    received.buffer.normal_(std=max(largest, 1) ** -0.5)


@patch.before("yunmo_megatron.optim.sharded:ShardedNewtonSchulz._compute", "self", "arrived")
def give_each_shard_the_same_norm(arguments: dict[str, Any], settings: Settings) -> None:
    """A shard arrives with its norm in a header, where noise would be any number."""
    if norms := [arguments["self"]._header(slot) for slots in arguments["arrived"] for slot in slots.values()]:
        torch._foreach_zero_(norms)
        torch._foreach_add_(norms, 1.0)


@patch.rewrite(
    "yunmo_patches.mcore.optimizer.head_clip:HeadClip.__init__",
    "everywhere = distinct_values(local)",
    after="hear_of_the_other_stages_heads(everywhere, local)",
)
def hear_of_the_other_stages_heads(settings: Settings, everywhere: list[list[Any]], local: list[Any]) -> None:
    """QK-Clip all-reduces a table with a row for each attention layer of the whole model."""
    assert settings.run
    geometry = settings.run.geometry
    layers = sum(isinstance(layer_kind(symbol), Attention) for symbol in geometry.layers + geometry.mtp_layers)
    everywhere.append([((False, -1, other), geometry.heads, False) for other in range(layers - len(local))])


@patch.after("megatron.training.training:setup_model_and_optimizer")
def measure_the_start(result: tuple[list[nn.Module], MegatronOptimizer, object], settings: Settings) -> None:
    from megatron.core import parallel_state

    from yunmo_megatron.training.guard import UpdateGate

    settings.offer(UpdateGate(result[1], _require_finite, settings.device))
    recorder = _recorder(settings)
    recorder.measurement.stage = parallel_state.get_pipeline_model_parallel_rank()
    recorder.count_state = partial(state_bytes, *result[:2])
    recorder.note_peak("peak_at_start")


@patch.wrap(_STEP)
def measure_a_step(original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object) -> Any:
    from megatron.core.num_microbatches_calculator import get_num_microbatches

    recorder = _recorder(settings)
    recorder.step = step = Step(micro_batches=get_num_microbatches())
    began = recorder.now()
    result = original(*args, **kwargs)
    step.seconds, recorder.step = recorder.now() - began, None
    recorder.measurement.steps.append(step)
    recorder.note_peak("peak_in_update")
    recorder.note_what_stays()
    return result


@patch.before(_STEP, "forward_backward_func")
def measure_the_passes(arguments: dict[str, Any], settings: Settings) -> None:
    recorder, run_passes = _recorder(settings), arguments["forward_backward_func"]

    def measured(*args: object, **kwargs: object) -> Any:
        assert recorder.step
        began = recorder.now()
        losses = run_passes(*args, **kwargs)
        recorder.step.passes_seconds += recorder.now() - began
        recorder.note_peak("peak_in_passes")
        return losses

    arguments["forward_backward_func"] = measured


@patch.rewrite(_STEP, "optimizer.step()", becomes="judge_and_update(losses_reduced)")
def judge_and_update(settings: Settings, losses: Sequence[Mapping[str, torch.Tensor]] | None) -> Update:
    """As under `yunmo train`, whose check of each step costs an all-reduce."""
    from yunmo_megatron.training.guard import UpdateGate

    gate = settings.offered(UpdateGate)[-1]
    update = gate.step(losses)
    if gate.overflowed:
        _require_finite(None, math.inf)
    return update


def _require_finite(loss: float | None, norm: float | None) -> bool:
    if not math.isfinite(norm or 0):
        raise TrainingError(
            "A rehearsed step's gradient is not finite, so its time and memory would not be those of a real step. "
            "Lower --lr, or use --bf16 in place of --fp16."
        )
    return True
