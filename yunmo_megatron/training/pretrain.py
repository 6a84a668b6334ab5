"""The calls into Megatron's own training loop."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, get_args, global_vars, training

from yunmo_megatron.config.recipe import command_line_recipe
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.planning.layout import check_layout
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.registry import Selection
from yunmo_megatron.training.batches import ForwardStep, build_datasets
from yunmo_megatron.training.flags import Flags, is_megatron_flag, normalize


def configure(plan: Plan, lengths: dict[int, int]) -> tuple[Any, ForwardStep]:
    """Megatron's run config, from `sys.argv`."""
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args, data_cfg=argument_utils.gpt_data_config_from_args(args)
    )
    global_vars.set_run_config(config)
    return config, ForwardStep(config, lengths, torch.device(plan.selection.device))


def pretrain(config: Any, forward_step: ForwardStep, store: Any) -> None:
    try:
        training.pretrain(config, build_datasets, ModelType.encoder_or_decoder, forward_step, store=store)
    except SystemExit as stop:  # how Megatron ends at --exit-interval, or on SIGTERM
        if stop.code:
            raise
    dist.barrier()
    dist.destroy_process_group()


def check_script_layout(selection: Selection) -> None:
    args = get_args()
    if "ulysses" in selection:
        check_layout(Geometry.of(args, selection.model), args.world_size, selection.options)


def flags_of_script() -> Flags:
    words = sys.argv[next((i for i, word in enumerate(sys.argv) if word.startswith("--")), len(sys.argv)) :]
    given = command_line_recipe([], [], [], words).megatron
    return {
        flag: normalize(flag, value) for flag, value in given.items() if is_megatron_flag(flag) and flag != "yaml-cfg"
    }
