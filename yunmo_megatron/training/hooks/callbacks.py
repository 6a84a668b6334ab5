"""Call the launcher from Megatron's start-up and loop."""

from typing import Any

from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

patch = Patch("launcher-callbacks", order=1000)


@patch.before("megatron.training.training:pretrain", "callbacks")
def add_the_monitor(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.training.callbacks import normalize_callbacks

    arguments["callbacks"] = manager = normalize_callbacks(arguments["callbacks"])
    manager.add(Job.of(settings).callbacks())


@patch.before("megatron.training.arguments:validate_args", "args")
def show_the_flags(arguments: dict[str, Any], settings: Settings) -> None:
    Job.of(settings).on_flags(arguments["args"])


@patch.before("megatron.training.training:post_training_step_callbacks", "iteration")
def end_a_step(arguments: dict[str, Any], settings: Settings) -> None:
    for listener in Job.of(settings).after_step:
        listener(arguments["iteration"])


@patch.before("megatron.training.checkpointing:save_checkpoint", "iteration")
def check_before_a_save(arguments: dict[str, Any], settings: Settings) -> None:
    for check in Job.of(settings).before_save:
        check(arguments["iteration"])
