"""The built-in patches, one module or package each.

These modules only declare: listing the patches must not import torch or Megatron, so each hook imports what it needs
when it runs. Code that builds on Megatron's classes is in `mcore`, and the longer checks are in `checks`.
"""

MEGATRON = {"megatron-core": "==0.21.*"}
FLA = {"fla-core": "==0.6.*"}
LIGER = {"liger-kernel": "==0.8.*"}
MODEL = "megatron.core.transformer.module:MegatronModule"
VALIDATE_ARGS = "megatron.training.arguments:validate_args"
ATTENTION = "megatron.core.transformer.attention:Attention"
MLA_MODULE = "megatron.core.transformer.multi_latent_attention"
MLA = f"{MLA_MODULE}:MultiLatentAttention"
KDA = "megatron.core.ssm.gated_delta_net.kda:KimiDeltaAttention"
GDN = "megatron.core.ssm.gated_delta_net.gdn:GatedDeltaNet"
DELTA_LAYER = "megatron.core.ssm.gated_delta_net.common:_GDNBase"
"""The base class of KDA and GDN. GDN has no constructor of its own."""
MLP = "megatron.core.transformer.mlp:MLP"
TRANSFORMER_LAYER = "megatron.core.transformer.transformer_layer:_TransformerLayer"
DATA_PARALLEL = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
APPLY_ROTARY = "megatron.core.models.common.embeddings.rope_utils:apply_rotary_pos_emb"
COMPLETE_CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__"
