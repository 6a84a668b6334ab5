"""Add the step guard and the monitor to Megatron's loop."""

from typing import Any

from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

patch = Patch("launcher-callbacks", order=1000)


@patch.before("megatron.training.training:pretrain", "callbacks")
def add_the_monitor(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.training.callbacks import normalize_callbacks

    arguments["callbacks"] = manager = normalize_callbacks(arguments["callbacks"])
    manager.add(Job.of(settings).callbacks())
