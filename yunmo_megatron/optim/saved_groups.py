"""Loading an optimizer state whose parameter groups are not today's.

A PyTorch optimizer's state identifies weights only by their places in the groups. Version 1 of ours, which carries no
version, is grouped as `version_1_groups` says. Version 2 adds "version" and "names", each group's names of weights.
A state is written as version 1 whenever its groups are those of version 1, so older checkpoints stay valid templates
for `torch.distributed.checkpoint`.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from yunmo_megatron.optim.decisions import Decision
from yunmo_megatron.optim.muonclip import MuonClip
from yunmo_megatron.optim.operations import norm_dtype

VERSION = 2
_CONVERTED_STEP = 10_000.0
"""AdamW's step count for converted moments: late enough that it corrects them for no bias."""


def version_1_groups(model: nn.Module, decisions: Mapping[Tensor, Decision], clips: bool) -> list[list[str]]:
    """The names of the weights in each group of a version 1 state. `clips` is its `qk_clip_enabled`."""
    tables = [getattr(model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")]
    adamw = [table for table in tables if table is not None]
    matrices, query_key = set[Tensor](), set[Tensor]()
    for module in model.modules():
        children = dict(module.named_children())
        if hasattr(module, "experts") or (module is model and hasattr(model, "score")):
            adamw += [children[name] for name in ("gate", "router", "score") if name in children]
        matrices.update(child.weight for child in children.values() if isinstance(child, nn.Linear | Conv1D))
        if "experts" in children:
            matrices.update(stack for stack in children["experts"].parameters(recurse=False) if stack.dim() == 3)
        if clips:
            query_key.update(query_key_weights(module))
    matrices -= {param for module in adamw for param in module.parameters()}
    groups: dict[tuple[bool, ...], list[str]] = {}
    for param, decision in decisions.items():
        if param.requires_grad:
            groups.setdefault((param in matrices, param in query_key, param.dim() > 1), []).append(decision.name)
    return list(groups.values())


def query_key_weights(module: Any) -> list[Tensor]:
    """The weights of `module` that belong in an `is_qk` group: those that make only queries or keys, and MLA's."""
    normalizes = any(getattr(module, norm, None) is not None for norm in ("q_norm", "k_norm"))
    if normalizes or not (hasattr(module, "is_causal") and hasattr(module, "config")):
        return []
    if hasattr(module, "kv_b_proj"):
        linears = [getattr(module, "q_b_proj", None) or getattr(module, "q_proj", None), module.kv_b_proj]
    elif hasattr(module, "q_proj") and hasattr(getattr(module, "k_proj", None), "out_features"):
        heads = getattr(module.config, "num_attention_heads", None)
        linears = [module.q_proj] + [module.k_proj] * (
            module.k_proj.out_features // getattr(module, "head_dim", 1) == heads
        )
    else:
        return []
    return [param for linear in linears if linear is not None for param in linear.parameters(recurse=False)]


def regroup(
    saved: dict[str, Any], saved_names: Sequence[Sequence[str]], optimizer: MuonClip, names: list[list[str]]
) -> dict[str, Any]:
    """`saved`, whose groups hold the weights `saved_names`, as a state for `optimizer`, whose groups hold `names`."""
    found = {
        name: (group, saved["state"].get(key))
        for group, own in zip(saved["param_groups"], saved_names, strict=True)
        for name, key in zip(own, group["params"], strict=True)
    }
    if differing := sorted(found.keys() ^ {name for own in names for name in own}):
        raise ValueError(
            f"The optimizer state is of other weights than this optimizer's: {', '.join(differing[:5])} are in only "
            "one of the two. Build the model as it was when saved, with the same weights frozen."
        )
    states, new_groups, converted = {}, list[dict[str, Any]](), []
    for group, own in zip(optimizer.param_groups, names, strict=True):
        sources = [found[name][0] for name in own]
        source: dict[str, Any] = max(sources, key=lambda one: sum(other is one for other in sources), default={})
        new_groups.append(group | source | {"apply_muon": group["apply_muon"], "is_qk": group["is_qk"], "params": own})
        for name, param in zip(own, group["params"], strict=True):
            if not (state := found[name][1]):
                continue
            if any(value.dim() and value.shape != param.shape for value in state.values()):
                raise ValueError(
                    f"The optimizer state does not fit {name}, {tuple(param.shape)}. Is it another model's?"
                )
            if optimizer.takes_muon(param, group) != ("momentum_buffer" in state):
                state = _converted(state, new_groups[-1]["momentum"])
                converted.append(name)
            states[name] = state
    if converted:
        warnings.warn(
            f"These weights changed between Muon and AdamW since the state was saved, and keep their momentum: "
            f"{', '.join(converted)}.",
            stacklevel=3,
        )
    return {"state": states, "param_groups": new_groups}


def _converted(state: dict[str, Tensor], momentum: float) -> dict[str, Tensor]:
    """Muon's buffer is a sum where AdamW's is a mean. The second moment is that of uncorrelated gradients."""
    kept = {key: value for key, value in state.items() if key == "compensation"}
    if "momentum_buffer" not in state:
        return kept | {"momentum_buffer": state["exp_avg"] / (1 - momentum)}
    total = state["momentum_buffer"].to(norm_dtype(state["momentum_buffer"]))
    squares = (total.square() + total.square().mean()) * ((1 - momentum**2) / 2)
    return kept | {"exp_avg": total * (1 - momentum), "exp_avg_sq": squares, "step": torch.tensor(_CONVERTED_STEP)}
