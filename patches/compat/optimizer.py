"""Repairs that let Megatron's optimizers run on PyTorch's Adam, and in fp32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, ConfigError, Settings

if TYPE_CHECKING:
    from megatron.core.optimizer import OptimizerConfig
    from torch.optim import Optimizer

changes = Changes()

# PyTorch's Adam has no state before its first step, and increments each parameter's `step` in place.
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
changes.rewrite(
    f"{_DISTRIBUTED}.state_dict",
    "list(set([s['step'].item() for s in inner_state_dict['state'].values()]))",
    becomes="list({s['step'].item() for s in inner_state_dict['state'].values()}) or [0.0]",
    name="allow_empty_adam_state",
)
changes.rewrite(
    f"{_DISTRIBUTED}.load_state_dict", "s['step'] = step", becomes="s['step'] = step.clone()", name="unshare_adam_step"
)


@changes.rewrite(
    "megatron.core.optimizer.layer_wise_optimizer:LayerWiseDistributedOptimizer.__init__",
    "self.tp_group = getattr(self.pg_collection, 'tp', None)",
    before="wrap_fp32_optimizers(optimizers, config, init_state_fn_list)",
)
def wrap_fp32_optimizers(
    settings: Settings,
    optimizers: list[Optimizer],
    config: OptimizerConfig,
    init_state_fns: Sequence[Callable[..., None]] | None,
) -> None:
    """Stock wraps them only in bf16. The same wrapper takes fp32 weights, and gives the state the same form."""
    from megatron.core.optimizer import Float16OptimizerWithFloat16Params

    if config.fp16:
        raise ConfigError("The layer-wise optimizer does not support --fp16. Use --bf16.")
    if not config.bf16:
        optimizers[:] = [
            Float16OptimizerWithFloat16Params(inner, config, None, init_state_fns[i] if init_state_fns else None)
            for i, inner in enumerate(optimizers)
        ]
