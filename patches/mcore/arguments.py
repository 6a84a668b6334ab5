"""Helpers for hooks that see Megatron's parsed flags."""

import sys
from argparse import Namespace

from yunmo_megatron import Settings
from yunmo_megatron.errors import refusal


def typed(flag: str) -> bool:
    """Whether `--flag` was given, as opposed to left at Megatron's default."""
    return any(word.partition("=")[0] == f"--{flag}" for word in sys.argv[1:])


def refuse(args: Namespace, settings: Settings, *flags: str) -> None:
    """Stop if any of these flags is in force."""
    for flag in flags:
        if getattr(args, flag.replace("-", "_")):
            raise refusal(settings.name, flag)


def refuse_sharded_weights(args: Namespace, settings: Settings) -> None:
    """For patches that read weights or add to their gradients directly, which needs them whole and unquantized."""
    refuse(args, settings, "use-megatron-fsdp", "use-torch-fsdp2", "fp8-param-gather", "fp4-param-gather")
    if (args.tensor_parallel_num_weight_shards or 0) > args.tensor_model_parallel_size:
        refuse(args, settings, "tensor-parallel-num-weight-shards")
