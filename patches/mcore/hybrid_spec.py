"""The hybrid stack (KDA, GDN, MLA, attention, MLP, experts) from Megatron's local layers.

Checkpoint keys are those of the stock Transformer Engine stack, so checkpoints move between the two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import get_backend
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention, KimiDeltaAttentionSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlock,
    MultiTokenPredictionBlockSubmodules,
    get_mtp_layer_spec_for_backend,
)
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import Tensor, nn

from yunmo_megatron import ConfigError
from yunmo_megatron.model.layers import LAYER_KINDS

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.training.models.hybrid import HybridModelConfig


class ReplicatedLinear(MegatronModule):
    """A linear layer that every tensor-parallel rank holds whole: Transformer Engine's "duplicated" mode."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: Callable[[Tensor], object],
        bias: bool,
        **_: object,
    ) -> None:
        super().__init__(config)
        if bias:
            raise ConfigError(
                "KDA's two-stage gates take no bias on our layers. Use --transformer-impl transformer_engine."
            )
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(torch.empty(output_size, input_size, dtype=config.params_dtype, device=device))
        if config.perform_initialization:
            init_method(self.weight)  # from the default generator, which the tensor-parallel ranks share
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return nn.functional.linear(x, self.weight), None


def local_hybrid_spec(model_config: HybridModelConfig) -> ModuleSpec:
    config, pattern = model_config.transformer, model_config.hybrid_layer_pattern or ""
    unserved = (LAYER_KINDS[symbol] for symbol in pattern if symbol in LAYER_KINDS and LAYER_KINDS[symbol].needs_te)
    if kind := next(unserved, None):  # a config that was built without flags has had no check
        raise ConfigError(f"{kind.name} layers need Transformer Engine's layers, and this config asks for local ones.")

    def local(**arguments: object) -> TransformerLayerSubmodules:
        return get_gpt_layer_local_submodules(
            normalization=config.normalization, qk_layernorm=config.qk_layernorm, **arguments
        )

    dense = local(qk_l2_norm=config.qk_l2_norm)
    norm = dense.input_layernorm

    def mixer(module: ModuleSpec, **keys: str) -> ModuleSpec:
        submodules = TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=module,
            self_attn_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={f"{old}.": new for old, new in keys.items()},
        )
        return ModuleSpec(module=TransformerLayer, submodules=submodules)

    def feed_forward(layer: type, mlp: object, **keys: str) -> ModuleSpec:
        submodules = TransformerLayerSubmodules(
            pre_mlp_layernorm=norm,
            mlp=mlp,
            mlp_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={f"{old}.": new for old, new in keys.items()},
        )
        return ModuleSpec(module=layer, submodules=submodules)

    kda = KimiDeltaAttentionSubmodules(
        in_proj=ColumnParallelLinear,
        beta_proj=ColumnParallelLinear,
        f_a_proj=ReplicatedLinear,
        f_b_proj=ColumnParallelLinear,
        g_a_proj=ReplicatedLinear,
        g_b_proj=ColumnParallelLinear,
        out_norm=norm,
        out_proj=RowParallelLinear,
    )
    gdn = GatedDeltaNetSubmodules(in_proj=ColumnParallelLinear, out_norm=norm, out_proj=RowParallelLinear)
    mtp_layer = get_mtp_layer_spec_for_backend(None, get_backend("local"))
    mtp_layer.submodules.enorm = mtp_layer.submodules.hnorm = mtp_layer.submodules.layer_norm = norm
    submodules = HybridStackSubmodules(
        kda_layer=mixer(ModuleSpec(module=KimiDeltaAttention, submodules=kda)),
        gdn_layer=mixer(
            ModuleSpec(module=GatedDeltaNet, submodules=gdn), input_layernorm="self_attention.in_proj.layer_norm_"
        ),
        mla_layer=mixer(local(multi_latent_attention=True).self_attention),
        attention_layer=mixer(dense.self_attention, input_layernorm="self_attention.linear_qkv.layer_norm_"),
        mlp_layer=feed_forward(MLPLayer, dense.mlp, pre_mlp_layernorm="mlp.linear_fc1.layer_norm_"),
        moe_layer=feed_forward(MoETransformerLayer, local(num_experts=config.num_moe_experts or 1).mlp),
        mtp_block_spec=ModuleSpec(
            module=MultiTokenPredictionBlock, submodules=MultiTokenPredictionBlockSubmodules(layer_specs=[mtp_layer])
        ),
        final_norm=norm,
    )
    return ModuleSpec(module=HybridStack, submodules=submodules)
