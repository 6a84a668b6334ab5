"""Repairs of places where Megatron's local layers assume Transformer Engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import MLA_MODULE

if TYPE_CHECKING:
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from torch import nn

changes = Changes()

# Torch's norms work under sequence parallelism once their gradients are summed over the ranks.
_TORCH_NORM = "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__"
changes.rewrite(
    _TORCH_NORM,
    "assert not config.sequence_parallel, f'sequence parallel not supported by torch LayerNorm'",
    becomes="pass",
    name="allow_sequence_parallel_norms",
)
changes.rewrite(
    _TORCH_NORM,
    "return instance",
    before="for weight in instance.parameters(): weight.sequence_parallel = config.sequence_parallel",
    name="sum_norm_gradients",
)


# Without Transformer Engine its classes are mock objects or None, which `isinstance` rejects.
@changes.assign(f"{MLA_MODULE}:QuantizedTensor")
def stand_in_for_quantized_tensor(value: object, settings: Settings) -> type:
    return value if isinstance(value, type) else type("QuantizedTensor", (), {})


@changes.wrap("megatron.core.tensor_parallel.inference_layers:is_inference_column_parallel_linear")
def rule_out_inference_layers(original: Callable[..., bool], settings: Settings, module: nn.Module) -> bool:
    from yunmo_patches.mcore.platform.libraries import is_te_module

    return is_te_module(module) and original(module)


@changes.wrap("megatron.core.transformer.dot_product_attention:DotProductAttention.__init__")
def accept_mla_head_widths(
    original: Callable[..., None], settings: Settings, self: DotProductAttention, *args: object, **kwargs: Any
) -> None:
    kwargs.pop("k_channels", None)
    value_width = kwargs.pop("v_channels", None)
    original(self, *args, **kwargs)
    if value_width is not None:
        self.hidden_size_per_partition = value_width * self.num_attention_heads_per_partition
