"""Load the checkpoint that was checked, with this run's learning rates, and say why a load fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import MegatronModule
    from megatron.training.config import SchedulerConfig

patch = Patch("launcher-loading", order=1000)
_CHECKPOINTING = "megatron.training.checkpointing"


@patch.wrap(f"{_CHECKPOINTING}:_resolve_load_iteration")
def load_the_checkpoint_that_was_checked(
    original: Callable[..., Any], settings: Settings, load_dir: str | None, **kwargs: object
) -> Any:
    """Stock prefers its second tracker, which a cut-off save, or a roll-back by hand, leaves ahead."""
    checked = Job.of(settings).checkpoint
    if checked is None or load_dir is None or Path(load_dir) != checked.parent:
        return original(load_dir, **kwargs)
    return checkpoints.step_of(checked), checked.name == "release", str(checked.parent / checkpoints.TRACKER)


# A checkpoint holds each parameter group's hyperparameters. Stock finds a group by them, so another --lr crashes;
# and it takes the betas from there, whatever the flags say. `check_resume` has compared them, so this run's apply.
_RATES = ("max_lr", "min_lr", "start_wd", "end_wd", "betas", "eps", "momentum")


@patch.rewrite(
    f"{_CHECKPOINTING}:load_checkpoint",
    "optimizer.load_state_dict(state_dict['optimizer'])",
    becomes="load_with_this_runs_rates(optimizer, state_dict['optimizer'], cfg.scheduler)",
)
def load_with_this_runs_rates(
    settings: Settings, optimizer: MegatronOptimizer, state: object, schedule: SchedulerConfig
) -> None:
    saved = list(_param_groups(state))
    if schedule.override_opt_param_scheduler and len(saved) == len(optimizer.param_groups):
        settings.state["rates"] = [{key: new[key] for key in _RATES if key in new} for new in optimizer.param_groups]
        for group, rates in zip(saved, settings.state["rates"], strict=True):
            group.update(rates)
    optimizer.load_state_dict(state)


@patch.wrap(f"{_CHECKPOINTING}:load_checkpoint")
def keep_each_groups_own_rate(
    original: Callable[..., Any],
    settings: Settings,
    ddp_model: list[MegatronModule],
    optimizer: MegatronOptimizer,
    opt_param_scheduler: OptimizerParamScheduler,
    *args: object,
    **kwargs: object,
) -> Any:
    """Overriding the schedule, stock gives every group --lr, also those with a rate of their own."""
    result = original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)
    if rates := settings.state.pop("rates", None):
        for group, values in zip(optimizer.param_groups, rates, strict=True):
            group.update(values)
        opt_param_scheduler.step(0)
    return result


@patch.wrap(f"{_CHECKPOINTING}:load_checkpoint")
def explain_a_failed_load(original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object) -> Any:
    """Stock hides the cause among every rank's traceback, or prints it and exits with status 0."""
    from torch.distributed.checkpoint.api import CheckpointException

    where = Job.of(settings).checkpoint or "the checkpoint"
    try:
        return original(*args, **kwargs)
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise TrainingError(
            f"Loading {where} failed: {type(cause).__name__}: {str(cause)[:400]}. Check that the flags describe the "
            "model that was saved. If only the optimizer's state is at fault, add --no-load-optim."
        ) from error
    except SystemExit as stop:
        if stop.code:
            raise
        if not isinstance(stop.__context__, KeyError):
            raise TrainingError(
                f"Loading {where} failed: {stop.__context__ or 'Megatron gave up; its log says why'}. Check that the "
                "flags describe the model, and in --ckpt-format torch the layout, that was saved."
            ) from stop
        raise TrainingError(
            f"Loading {where} failed: it has no {stop.__context__}. Add --no-load-rng, or --finetune."
        ) from stop


def _param_groups(state: object) -> Iterator[dict[str, Any]]:
    """Of an optimizer's state, or a chain's, in the order of its `param_groups`."""
    if isinstance(state, dict) and "param_groups" in state:
        yield from state["param_groups"]
    elif isinstance(state, dict) and "optimizer" in state:
        yield from _param_groups(state["optimizer"])
    elif isinstance(state, dict | list):
        for inner in state if isinstance(state, list) else (state[key] for key in sorted(state)):
            yield from _param_groups(inner)
