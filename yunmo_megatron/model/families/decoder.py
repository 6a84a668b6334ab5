"""The flags, config fields and tensors that decoders with RMSNorm and a SwiGLU MLP have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.family import FlagReader, refuse_import, require_fields
from yunmo_megatron.model.families.links import EMBEDDING, OUTPUT, Link, prefixed, stacked

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_DECODER_FIELDS = {
    "vocab-size": "vocab_size",
    "hidden-size": "hidden_size",
    "num-attention-heads": "num_attention_heads",
    "norm-epsilon": "rms_norm_eps",
    "max-position-embeddings": "max_position_embeddings",
}


def copy_to_flags(config: PreTrainedConfig, fields: Mapping[str, str]) -> dict[str, Any]:
    """The flags that equal a field of `config`. `fields` maps each flag to its field."""
    return {flag: getattr(config, field) for flag, field in fields.items()}


def copy_to_config(flags: FlagReader, fields: Mapping[str, str]) -> dict[str, Any]:
    """The inverse of `copy_to_flags`."""
    return {field: flags[flag] for flag, field in fields.items()}


def per_layer_flag(values: Sequence[bool]) -> str:
    """The value of a flag such as `--moe-layer-freq`, as in `[0]*3+[1]*58`."""
    return "+".join(f"[{int(value)}]*{len(list(run))}" for value, run in groupby(values))


def decoder_flags(config: PreTrainedConfig) -> dict[str, Any]:
    """The flags for the model's widths, norm, activation and embeddings."""
    if config.hidden_act not in ("silu", "swish"):
        refuse_import(f"the activation {config.hidden_act}")
    require_fields(config, {"is_causal": True})
    return copy_to_flags(config, _DECODER_FIELDS) | {
        "ffn-hidden-size": getattr(config, "intermediate_size", None),  # a family may have only experts
        "normalization": "RMSNorm",
        "swiglu": True,
        "untie-embeddings-and-output-weights": not config.tie_word_embeddings,
    }


def decoder_config(flags: FlagReader) -> dict[str, Any]:
    """The inverse of `decoder_flags`."""
    flags.require("normalization", "RMSNorm")
    flags.require("swiglu", True)
    tied = not flags["untie-embeddings-and-output-weights"]
    return copy_to_config(flags, _DECODER_FIELDS) | {
        "intermediate_size": flags["ffn-hidden-size"],
        "tie_word_embeddings": tied,
    }


def decoder_links(config: PreTrainedConfig, layers: Iterable[Link], final_norm: str) -> list[Link]:
    """The links of a whole model: the embedding, the layers, the final norm and, unless tied, the output layer.

    Args:
        layers: The links of all layers, with their full keys and names.
        final_norm: Megatron's name for the module: `final_layernorm` in a GPT model, `final_norm` in a hybrid one.
    """
    links = [Link(EMBEDDING, ["model.embed_tokens.weight"]), *layers]
    links.append(Link(f"decoder.{final_norm}.weight", ["model.norm.weight"]))
    if not config.tie_word_embeddings:
        links.append(Link(OUTPUT, ["lm_head.weight"]))
    return links


def gpt_links(config: PreTrainedConfig, layers: Sequence[list[Link]]) -> list[Link]:
    """The links of a whole GPT model, from each layer's relative to that layer.

    Megatron stacks the layers under the same keys, unless only some of them have experts.
    """
    links, alike = list[Link](), all(layer == layers[0] for layer in layers)
    for index, layer in enumerate(layers):
        own = prefixed("decoder.layers." if alike else f"decoder.layers.{index}.", f"model.layers.{index}.", layer)
        links += stacked(index, len(layers), own) if alike else own
    return decoder_links(config, links, "final_layernorm")


def swiglu_links(
    gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj", parameter: str = "weight"
) -> list[Link]:
    """The links of a SwiGLU MLP. Megatron's `linear_fc1` holds the gate's rows and then the up projection's.

    Args:
        gate, up, down: The names of the three projections in transformers.
        parameter: "weight" or "bias".
    """
    return [
        Link(f"linear_fc1.{parameter}", [f"{gate}.{parameter}", f"{up}.{parameter}"], shares=(1, 1)),
        Link(f"linear_fc2.{parameter}", [f"{down}.{parameter}"]),
    ]


def dense_mlp_links(*, biased: bool = False) -> list[Link]:
    """The links of a layer's dense MLP and of the norm before it, relative to the layer."""
    projections = swiglu_links()
    if biased:
        projections += swiglu_links(parameter="bias")
    norm = Link("mlp.linear_fc1.layer_norm_weight", ["post_attention_layernorm.weight"])
    return [norm, *prefixed("mlp.", "mlp.", projections)]
