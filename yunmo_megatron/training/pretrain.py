"""The calls into Megatron's own training loop."""

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, training
from megatron.training.config import PretrainConfigContainer

from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.training.batches import ForwardStep, build_datasets


def configure(plan: Plan, lengths: dict[int, int]) -> tuple[PretrainConfigContainer, ForwardStep]:
    """Megatron's run config, from `sys.argv`."""
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args, data_cfg=argument_utils.gpt_data_config_from_args(args)
    )
    global_vars.set_run_config(config)
    return config, ForwardStep(config, lengths, torch.device(plan.selection.device))


def pretrain(config: PretrainConfigContainer, forward_step: ForwardStep, store: dist.Store) -> None:
    try:
        training.pretrain(config, build_datasets, ModelType.encoder_or_decoder, forward_step, store=store)
    except SystemExit as stop:  # how Megatron ends at --exit-interval, or on SIGTERM
        if stop.code:
            raise
    dist.barrier()
    dist.destroy_process_group()
