"""Which of transformers' tensors make up each of Megatron's. One table serves both directions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


@dataclass(frozen=True)
class Link:
    key: str
    """In Megatron's checkpoint."""
    names: Sequence[str]
    """In the safetensors files."""
    shares: Sequence[int] = (1,)
    """Megatron's rows are `blocks` repeats of a stretch from each name, in these proportions."""
    blocks: int = 1
    index: tuple[int, ...] = ()
    """Megatron stacks a GPT model's layers, and a layer's experts, in one tensor: which entry, of `count`."""
    count: tuple[int, ...] = ()

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0].flatten() if self.key.endswith("A_log") else tensors[0]
        return torch.cat([tensor.unflatten(0, (self.blocks, -1)) for tensor in tensors], 1).flatten(0, 1)

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        if self.key.endswith("A_log"):
            return {self.names[0]: tensor.view(1, 1, -1, 1)}
        parts = tensor.unflatten(0, (self.blocks, sum(self.shares), -1)).split(list(self.shares), 1)
        return {name: part.flatten(0, 2).clone() for name, part in zip(self.names, parts, strict=True)}


def links_of(config: Any) -> list[Link]:
    hybrid = config.model_type == "kimi_linear"
    links = [Link(EMBEDDING, ["model.embed_tokens.weight"])]
    for layer in range(config.num_hidden_layers):
        if hybrid:
            mixer = _mla(config) if config.layer_types[layer] == "full_attention" else _kda()
            mlp = _experts(config) if config.mlp_layer_types[layer] == "sparse" else _dense(config)
            links += _within(f"decoder.layers.{2 * layer}.", f"model.layers.{layer}.", mixer)
            links += _within(f"decoder.layers.{2 * layer + 1}.", f"model.layers.{layer}.", mlp)
        else:
            own = _within("decoder.layers.", f"model.layers.{layer}.", [*_attention(config), *_dense(config)])
            links += [replace(link, index=(layer,), count=(config.num_hidden_layers,)) for link in own]
    links.append(Link(f"decoder.{'final_norm' if hybrid else 'final_layernorm'}.weight", ["model.norm.weight"]))
    return links + [Link(OUTPUT, ["lm_head.weight"])] * (not config.tie_word_embeddings)


def _within(key: str, name: str, links: Sequence[Link]) -> list[Link]:
    return [replace(link, key=key + link.key, names=[name + own for own in link.names]) for link in links]


def _weights(**names: str) -> list[Link]:
    return [Link(f"{key}.weight", [f"{name}.weight"]) for key, name in names.items()]


def _swiglu(gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj", kind: str = "weight") -> list[Link]:
    return [
        Link(f"linear_fc1.{kind}", [f"{gate}.{kind}", f"{up}.{kind}"], (1, 1)),
        Link(f"linear_fc2.{kind}", [f"{down}.{kind}"]),
    ]


def _dense(config: Any) -> list[Link]:
    own = _swiglu() + _swiglu(kind="bias") * getattr(config, "mlp_bias", False)
    return [
        Link("mlp.linear_fc1.layer_norm_weight", ["post_attention_layernorm.weight"]),
        *_within("mlp.", "mlp.", own),
    ]


def _attention(config: Any) -> Iterator[Link]:
    groups, biased = config.num_key_value_heads, getattr(config, "attention_bias", False)
    own = _weights(linear_proj="o_proj") + [Link("linear_proj.bias", ["o_proj.bias"])] * biased
    for kind in ["weight"] + ["bias"] * (biased or config.model_type == "qwen2"):
        names = [f"{part}_proj.{kind}" for part in "qkv"]
        own.append(Link(f"linear_qkv.{kind}", names, (config.num_attention_heads // groups, 1, 1), groups))
    own += _weights(q_layernorm="q_norm", k_layernorm="k_norm") * (config.model_type == "qwen3")
    yield Link("self_attention.linear_qkv.layer_norm_weight", ["input_layernorm.weight"])
    yield from _within("self_attention.", "self_attn.", own)


def _mixer(own: Sequence[Link]) -> list[Link]:
    return _weights(input_layernorm="input_layernorm") + _within("self_attention.", "self_attn.", own)


def _kda() -> list[Link]:
    own = _weights(beta_proj="b_proj", out_norm="o_norm", out_proj="o_proj")
    own += _weights(**{name: name for name in ("f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj")})
    for part in ("query", "key", "value"):
        own.append(Link(f"in_proj.weight.{part}", [f"{part[0]}_proj.weight"]))
        own.append(Link(f"conv1d.weight.{part}", [f"{part[0]}_conv1d.weight"]))
    return _mixer([*own, Link("A_log", ["A_log"]), Link("dt_bias", ["dt_bias"])])


def _mla(config: Any) -> list[Link]:
    own = _weights(linear_kv_down_proj="kv_a_proj_with_mqa", kv_layernorm="kv_a_layernorm")
    own += _weights(linear_kv_up_proj="kv_b_proj", linear_proj="o_proj")
    if config.q_lora_rank is None:
        return _mixer(own + _weights(linear_q_proj="q_proj"))
    return _mixer(
        own + _weights(linear_q_down_proj="q_a_proj", q_layernorm="q_a_layernorm", linear_q_up_proj="q_b_proj")
    )


def _experts(config: Any) -> list[Link]:
    own = [Link("router.weight", ["gate.weight"]), Link("router.expert_bias", ["gate.e_score_correction_bias"])]
    own += _within("shared_experts.", "shared_experts.", _swiglu()) * bool(config.n_shared_experts)
    for expert in range(config.num_local_experts):
        links = _within("experts.experts.", f"experts.{expert}.", _swiglu("w1", "w3", "w2"))
        own += [replace(link, index=(expert,), count=(config.num_local_experts,)) for link in links]
    return _weights(pre_mlp_layernorm="post_attention_layernorm") + _within("mlp.", "block_sparse_moe.", own)
