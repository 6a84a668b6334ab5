"""Refusing a run in which a script or a patch has overridden what the comparison relies on."""

from collections.abc import Sequence

import torch
from megatron.core.transformer import MegatronModule
from megatron.training import get_args

from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def refuse_overrides(run: Run, models: Sequence[MegatronModule]) -> None:
    """The reference is made by changing flags. What ignores them would leave it unlike the report's account of it."""
    args, config = get_args(), models[0].config
    for name, actual, planned in (
        ("params_dtype", config.params_dtype, _DTYPES[run.precision.dtype]),
        ("hidden_dropout", config.hidden_dropout, 0),
        ("attention_dropout", config.attention_dropout, 0),
        ("train_iters", args.train_iters, run.args.train_iters),
        ("global_batch_size", args.global_batch_size, run.args.global_batch_size),
    ):
        if actual != planned:
            raise ConfigError(
                f"`yunmo verify` started this run with {name}={planned}, and a script or a patch has made it {actual}. "
                "Let it take that setting from Megatron's flags."
            )
