"""QK-Clip for a Megatron model.

All layers write their heads' largest logits into one table, which one all-reduce a step completes. The clip is
applied to master weights right after their update, by whichever rank owns them; Megatron's own copy to bf16
and its gather over data-parallel ranks then carry the result everywhere.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention, SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.attention import MaxLogits
from yunmo_megatron.gathering import distinct_values
from yunmo_megatron.optim import qk_clip
from yunmo_megatron.optim.qk_clip import ClipRows
from yunmo_megatron.optimizer_chains import leaves
from yunmo_patches.mcore.attention.core import CoreAttention, Submodules


def with_te_logits(submodules: Submodules) -> Submodules:
    """The spec with a Transformer Engine core attention that reports its largest logits.

    Only that core gets the setting: on the model's config it would also start Megatron's own logging of them.
    """

    def build(*, config: TransformerConfig, **kwargs: object) -> nn.Module:
        reporting = copy.copy(config)
        reporting.log_max_attention_logit = True
        return TEDotProductAttention(config=reporting, **kwargs)

    return dataclasses.replace(submodules, core_attention=build)


class HeadClip:
    """The table of every attention head's largest logit in a step, and the weights to scale for each head."""

    def __init__(self, model_chunks: Sequence[nn.Module], settings: Settings) -> None:
        options = settings.options
        self.settings, self.tau = settings, options["qk_clip_tau"]
        layers: list[Any] = [m for chunk in model_chunks for m in chunk.modules() if isinstance(m, Attention)]
        keys = [
            (layer.is_mtp_layer, layer.layer_number, index * layer.is_mtp_layer) for index, layer in enumerate(layers)
        ]
        clips = [options["qk_clip_enabled"] and not _normalizes_heads(layer) for layer in layers]
        if any(map(_normalizes_heads, layers)):
            settings.note("QK-norm undoes any scaling of Q and K: logits are reported, not clipped")
        local = [
            (key, layer.config.num_attention_heads, clip) for key, layer, clip in zip(keys, layers, clips, strict=True)
        ]
        everywhere = distinct_values(local)
        known = sorted({entry for entries in everywhere for entry in entries})

        device = next(model_chunks[0].parameters()).device
        self.table = torch.full(
            (len(known), max((heads for _, heads, _ in known), default=0)), -torch.inf, device=device
        )
        self.clippable = torch.tensor([clip for *_, clip in known], dtype=torch.bool, device=device)[:, None]
        self.gamma = torch.ones_like(self.table)
        self.targets: list[tuple[Any, ClipRows, int]] = []
        for layer, entry in zip(layers, local, strict=True):
            row, rank, ranks = known.index(entry), layer.tp_group.rank(), layer.tp_group.size()
            _track(layer.core_attention, MaxLogits(self.table[row, : entry[1]].chunk(ranks)[rank], self.tau))
            for weight, rows in _clip_rows(layer) if entry[2] else ():
                self.targets.append((weight, rows.shard(rank, ranks, device), row))

    def attach(self, optimizer: MegatronOptimizer) -> None:
        if self.table.numel() == 0:
            return
        step = optimizer.step

        @functools.wraps(step)
        def clipped_step(*args: object, **kwargs: object) -> Any:
            self._decide()
            return step(*args, **kwargs)

        optimizer.step = clipped_step
        for owner in leaves(optimizer):
            pieces = [(*piece, rows, row) for weight, rows, row in self.targets if (piece := _master(owner, weight))]
            if pieces:
                owner.optimizer.register_step_post_hook(functools.partial(self._scale, pieces))

    def _decide(self) -> None:
        dist.all_reduce(self.table, dist.ReduceOp.MAX)
        self.gamma = torch.where(self.clippable, qk_clip.clip_factors(self.table, self.tau), 1.0)
        largest = self.table.max()
        self.settings.metrics.update(
            max_logit=largest, max_logit_is_bound=largest <= self.tau, clipped_heads=(self.gamma < 1).sum()
        )
        self.table.fill_(-torch.inf)
        self.settings.mark_fired("qk_clip")

    @torch.no_grad()
    def _scale(self, pieces: list[tuple[Tensor, slice, ClipRows, int]], *_: object) -> None:
        for master, owned, rows, row in pieces:
            master.mul_(rows.factors(self.gamma[row])[owned].view(-1, *[1] * (master.dim() - 1)))


def _normalizes_heads(layer: Attention) -> bool:
    """MLA's norms are of its latents, and come before the weights that the clip scales."""
    norms = [layer.q_layernorm, layer.k_layernorm] if isinstance(layer, SelfAttention) else []
    return any(norm is not None and not isinstance(norm, IdentityOp) for norm in norms)


def _track(core: CoreAttention | TEDotProductAttention, max_logits: MaxLogits) -> None:
    if isinstance(core, CoreAttention):
        core.max_logits = max_logits
        return
    if not hasattr(core, "current_max_attn_logits"):
        raise ConfigError(f"QK-Clip cannot read logits from a {type(core).__name__}. Use Megatron's core attention.")

    def collect(*_: object) -> None:  # Transformer Engine's core keeps a running maximum, in evaluation too
        seen, core.current_max_attn_logits = core.current_max_attn_logits, None
        if core.training:
            torch.maximum(max_logits.values, seen.detach().float(), out=max_logits.values)

    core.register_forward_hook(collect)


def _clip_rows(layer: Attention) -> Iterator[tuple[Tensor, ClipRows]]:
    config = layer.config
    heads = config.num_attention_heads
    if isinstance(layer, MLASelfAttention):
        query = layer.linear_q_proj if config.q_lora_rank is None else layer.linear_q_up_proj
        linears = [
            (query, qk_clip.mla_query_rows(heads, config.qk_head_dim, config.qk_pos_emb_head_dim)),
            (layer.linear_kv_up_proj, qk_clip.mla_key_value_rows(heads, config.qk_head_dim, config.v_head_dim)),
        ]
    elif isinstance(layer, SelfAttention):
        rows = qk_clip.fused_qkv_rows(heads, config.num_query_groups, config.kv_channels, config.attention_output_gate)
        linears = [(layer.linear_qkv, rows)]
    else:
        raise ConfigError(f"QK-Clip does not know {type(layer).__name__}. Set muonclip.qk_clip_enabled=false.")
    for linear, rows in linears:
        yield from ((p, rows) for p in (linear.weight, linear.bias) if isinstance(p, nn.Parameter) and p.requires_grad)


def _master(owner: MegatronOptimizer, weight: Tensor) -> tuple[Tensor, slice] | None:
    """What `owner` updates of the weight on this rank, and which rows those are."""
    if isinstance(owner, DistributedOptimizer):  # it holds biases, each rank a stretch of them
        if weight not in owner.model_param_gbuf_map:
            return None
        stretch = owner._get_model_param_range_map(weight)["param"]
        owned = slice(stretch.start, stretch.end)
        return getattr(weight, "main_param", weight.data[owned]), owned
    master = getattr(weight, "main_param", weight)
    updated = any(master is param for group in owner.optimizer.param_groups for param in group["params"])
    return (master, slice(None)) if updated else None
