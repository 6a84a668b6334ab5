"""`--async-save` in the `torch_dist` format, from a thread of the rank's own. Stock needs NVRx's worker process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yunmo_megatron.checkpoints.files import step_of
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.saving import explaining_a_failure

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    from yunmo_megatron.checkpoints.background import BackgroundSave
    from yunmo_megatron.checkpoints.staging import HostCopies

patch = Patch("launcher-background-saves", order=1000)
_QUEUE, _STRATEGY = "megatron.training.async_utils", "megatron.core.dist_checkpointing.strategies.torch"
_NAME = "save_from_a_thread"
patch.uses(f"{_STRATEGY}:_replace_state_dict_keys_with_sharded_keys", "sharded_state_dict", "keep_only_main_replica")
patch.uses(f"{_STRATEGY}:mcore_to_pyt_state_dict", "state_dict", "is_loading")


@dataclass
class _Saves:
    host: HostCopies | None = None
    """None if the run's asynchronous saves are left to stock, or it makes none."""
    pending: BackgroundSave | None = None


@patch.wrap(f"{_QUEUE}:init_persistent_async_worker", name=_NAME)
def start_no_worker(original: Callable[..., None], settings: Settings, *args: object, **kwargs: object) -> None:
    from megatron.training.global_vars import get_run_config

    from yunmo_megatron.checkpoints.staging import HostCopies

    config = get_run_config()
    dumps_logits = getattr(config.offline_distillation, "teacher_save", None) is not None
    if config.checkpoint.ckpt_format != "torch_dist" or "://" in (config.checkpoint.save or "") or dumps_logits:
        return original(*args, **kwargs)
    settings.store(_Saves).host = HostCopies(pinned=settings.device == "cuda")
    return None


@patch.before("megatron.training.training:train", "model", name=_NAME)
def pin_host_memory_at_the_start(arguments: dict[str, Any], settings: Settings) -> None:
    """For about this rank's share of the weights, their fp32 copies and two moments. A save adds what is missing."""
    from megatron.core import parallel_state
    from megatron.training.global_vars import get_run_config

    host, config = settings.store(_Saves).host, get_run_config().checkpoint
    if not (host and config.save and parallel_state.is_initialized()):
        return
    dense = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    experts, size = parallel_state.get_expert_data_parallel_world_size(), 0
    for weight in (weight for chunk in arguments["model"] for weight in chunk.parameters()):
        state = (8 if weight.itemsize == 4 else 12) * (config.save_optim and weight.requires_grad)
        size += weight.numel() * (weight.itemsize + state) // (dense if getattr(weight, "allreduce", True) else experts)
    host.reserve(size + size // 100)


@patch.wrap(f"{_STRATEGY}:TorchDistSaveShardedStrategy.async_save", name=_NAME)
def copy_to_the_host(
    original: Callable[..., Any],
    settings: Settings,
    self: TorchDistSaveShardedStrategy,
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: Path,
) -> Any:
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    from yunmo_megatron.checkpoints.background import BackgroundSave

    if (host := settings.store(_Saves).host) is None:
        return original(self, sharded_state_dict, checkpoint_dir)
    _finish(settings, wait=True)  # it still needs the host's memory
    share, *_ = strategy._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
    planner = strategy.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    state = strategy.mcore_to_pyt_state_dict(share, False)
    return BackgroundSave(state, Path(checkpoint_dir), planner, host, self.thread_count, settings.device)


@patch.wrap(f"{_QUEUE}:schedule_async_save", name=_NAME)
def start_writing(original: Callable[..., None], settings: Settings, async_request: BackgroundSave) -> None:
    saves = settings.store(_Saves)
    if saves.host is None:
        return original(async_request)
    saves.pending = async_request
    return async_request.start()


@patch.wrap(f"{_QUEUE}:maybe_finalize_async_save", name=_NAME)
def finish_a_written_save(
    original: Callable[..., None], settings: Settings, blocking: bool = False, *args: object, **kwargs: object
) -> None:
    _finish(settings, wait=blocking)
    original(blocking, *args, **kwargs)


@patch.wrap(f"{_QUEUE}:is_empty_async_queue", name=_NAME)
def count_our_save(original: Callable[[], bool], settings: Settings) -> bool:
    return settings.store(_Saves).pending is None and original()


@patch.rewrite(
    "megatron.training.checkpointing:save_checkpoint",
    "from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncRequest",
    becomes="if needs_nvrx():\n    from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncRequest",
    name=_NAME,
)
def needs_nvrx(settings: Settings) -> bool:
    return settings.store(_Saves).host is None


def _finish(settings: Settings, *, wait: bool) -> None:
    saves = settings.store(_Saves)
    if save := saves.pending:
        with explaining_a_failure(step_of(save.folder)):
            if save.is_written(wait=wait):
                saves.pending = None
                save.finish()
