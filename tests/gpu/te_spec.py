"""A layer spec as a user's script would have it."""

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

layer = get_gpt_layer_with_transformer_engine_spec()
