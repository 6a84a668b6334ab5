"""Making Megatron use Transformer Engine and apex on Transformer Engine's layers, and neither of them on ours."""

import os
from argparse import Namespace
from contextlib import ExitStack
from importlib import import_module

import torch
from megatron.core import utils
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig
from torch import nn

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.registry.namespaces import set_until_undone
from yunmo_megatron.registry.optional import load_failures

_APEX_WEIGHT_GRADIENT = "fused_weight_gradient_mlp_cuda"
_TRUST = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
"""The scaling history is a pickle, which Transformer Engine 2.21 loads only if this is set."""


class LocalChoices:
    """Megatron picks its Adam, its final norm and more as it is imported, from whichever library is installed.

    `apply` sets each of those names to what it is when neither library is there.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()
        self.undo = self._undo.close

    def apply(self) -> None:
        applier = {"multi_tensor_applier": utils.local_multi_tensor_applier}
        scaling = applier | {"multi_tensor_scale_impl": utils.local_multi_tensor_scale}
        norm = utils.local_multi_tensor_l2_norm
        choices: dict[str, dict[str, object]] = {
            "core.optimizer": {"USING_PYTORCH_OPTIMIZER": True, "Adam": torch.optim.AdamW, "SGD": torch.optim.SGD},
            "core.optimizer.distrib_optimizer": {
                "Adam": torch.optim.Adam,
                **dict.fromkeys(("HAVE_APEX_OR_TE", "USING_TE_OPTIMIZER", "USING_APEX_OPTIMIZER"), False),
            },
            "core.optimizer.clip_grads": scaling | {"l2_norm_impl": norm, "multi_tensor_scale_tensor_impl": None},
            "core.optimizer.optimizer": scaling,
            "training.utils.common_utils": applier | {"multi_tensor_l2norm": norm},
            "core.transformer.transformer_block": {"LayerNormImpl": WrappedTorchNorm},
            "core.ops.norm.fused_layer_norm": {"HAVE_FUSED_LAYER_NORM": False},
            "core.transformer.attention": {"SplitAlongDim": None},
            "core.transformer.moe.moe_utils": {"te_general_gemm": None},
            "core.tensor_parallel.layers": {"HAVE_TE": False},
        }
        for module, names in choices.items():
            for name, value in names.items():
                set_until_undone(vars(import_module(f"megatron.{module}")), name, value, self._undo)


def is_te_module(module: nn.Module) -> bool:
    return any(base.__module__.startswith("transformer_engine.") for base in type(module).__mro__)


def fit_flags(args: Namespace, settings: Settings) -> None:
    """Choose the layers that the run's description names, and switch off the default fusions that they lack."""
    run = settings.run
    assert run is not None
    weight_gradient = getattr(layers, _APEX_WEIGHT_GRADIENT, None)
    if run.backend.uses_te:
        if not HAVE_TE:
            raise ConfigError(
                f"This run needs Transformer Engine ({run.backend.reason}), which is installed but cannot load: "
                f"{load_failures.get('transformer_engine', 'Megatron does not find it')}. See docs/installing.md."
            )
        settings.store(LocalChoices).undo()
        if args.fp8 and args.fp8_recipe == "delayed" and (args.save or args.load) and os.environ.get(_TRUST) != "1":
            settings.note(f"to resume FP8's delayed scaling from a checkpoint that you trust, set {_TRUST}=1")
        unavailable = {
            # Megatron has fused rotary kernels for MLA only with YaRN.
            "apply_rope_fusion": "+" in run.geometry.symbols and args.rope_type == "rope",
            "gradient_accumulation_fusion": weight_gradient is None,
        }
    else:
        args.transformer_impl = "local"
        settings.store(LocalChoices).apply()
        args.no_persist_layer_norm = True
        unavailable = {
            "apply_rope_fusion": True,
            "masked_softmax_fusion": True,
            "gradient_accumulation_fusion": weight_gradient is None
            or weight_gradient.__name__ == _APEX_WEIGHT_GRADIENT,
        }
    unavailable["gradient_accumulation_fusion"] |= args.use_torch_fsdp2
    if switched_off := [name for name, missing in unavailable.items() if missing and getattr(args, name)]:
        vars(args).update(dict.fromkeys(switched_off, False))
        settings.note(f"off: {', '.join(switched_off)}")


def fit_config(config: TransformerConfig, settings: Settings) -> None:
    """A program that builds its config without Megatron's flags has no description, so the config decides."""
    if config.transformer_impl == "transformer_engine" and not (HAVE_TE and settings.device == "cuda"):
        config.transformer_impl = "local"
    if settings.run is None:
        choices = settings.store(LocalChoices)
        (choices.apply if config.transformer_impl == "local" else choices.undo)()
