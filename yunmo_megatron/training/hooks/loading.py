"""Load the checkpoint that was checked, with this run's rates."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.registry import Patch, Settings

patch = Patch("launcher-loading", order=1000)
_CHECKPOINTING = "megatron.training.checkpointing"


@patch.wrap(f"{_CHECKPOINTING}:_resolve_load_iteration")
def load_the_checkpoint_that_was_checked(
    original: Callable[..., Any], settings: Settings, load_dir: Any, **kwargs: Any
) -> Any:
    """Stock prefers its second tracker, which a cut-off save, or a roll-back by hand, leaves ahead."""
    checked = settings.state.get("checkpoint")
    if checked is None or load_dir is None or Path(load_dir) != checked.parent:
        return original(load_dir, **kwargs)
    return checkpoints.step_of(checked), checked.name == "release", str(checked.parent / checkpoints.TRACKER)


# A checkpoint holds each parameter group's rates. Stock finds a group by them, so another --lr crashes; and it
# takes the betas from there, whatever the flags say. `check_resume` has compared them, so this run's are to hold.
_RATES = ("max_lr", "min_lr", "start_wd", "end_wd", "betas", "eps", "momentum")


@patch.rewrite(
    f"{_CHECKPOINTING}:load_checkpoint",
    "optimizer.load_state_dict(state_dict['optimizer'])",
    becomes="load_with_this_runs_rates(optimizer, state_dict['optimizer'], cfg.scheduler)",
)
def load_with_this_runs_rates(settings: Settings, optimizer: Any, state: Any, schedule: Any) -> None:
    saved = list(_param_groups(state))
    if schedule.override_opt_param_scheduler and len(saved) == len(optimizer.param_groups):
        settings.state["rates"] = [{key: own[key] for key in _RATES if key in own} for own in optimizer.param_groups]
        for group, rates in zip(saved, settings.state["rates"], strict=True):
            group.update(rates)
    optimizer.load_state_dict(state)


@patch.wrap(f"{_CHECKPOINTING}:load_checkpoint")
def keep_each_groups_own_rate(
    original: Callable[..., Any],
    settings: Settings,
    ddp_model: Any,
    optimizer: Any,
    opt_param_scheduler: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Overriding the schedule, stock gives every group --lr, also those with a rate of their own."""
    result = original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)
    if rates := settings.state.pop("rates", None):
        for group, own in zip(optimizer.param_groups, rates, strict=True):
            group.update(own)
        opt_param_scheduler.step(0)
    return result


def _param_groups(state: Any) -> Iterator[dict[str, Any]]:
    """Of an optimizer's state, or a chain's, in the order of its `param_groups`."""
    if isinstance(state, dict) and "param_groups" in state:
        yield from state["param_groups"]
    elif isinstance(state, dict) and "optimizer" in state:
        yield from _param_groups(state["optimizer"])
    elif isinstance(state, dict | list):
        for inner in state if isinstance(state, list) else (state[key] for key in sorted(state)):
            yield from _param_groups(inner)
