"""MuonClip for a Hugging Face model: its parameter groups, its fused weights, and its options as a string."""

import inspect
import re
from typing import Any

from torch import nn

from yunmo_megatron.errors import suggest
from yunmo_megatron.optim.layout import weight_parts
from yunmo_megatron.optim.muonclip import Layout, MuonClip

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(MuonClip).parameters.items()
    if parameter.default is not parameter.empty
}


def muonclip_for_model(model: Any, optim_args: str | None = None, **arguments: Any) -> MuonClip:
    """Muon for linear layers and experts, AdamW for the rest, and a QK-Clip of each head.

    Pass the result to `Trainer(optimizers=(optimizer, None))`. `optimizer.clipper` holds the latest
    `max_logit` and `clipped_heads`, and its `remove()` takes the tracking off the model.

    Args:
        optim_args: `MuonClip`'s arguments as in `TrainingArguments`: `"qk_clip_tau=50,nesterov=true"`.
        arguments: The same as keywords. `optim_args` wins.
    """
    from transformers.pytorch_utils import Conv1D

    from yunmo_megatron.optim.huggingface_clip import ModelClipper

    arguments |= parse_optim_args(optim_args or "")
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    adamw_only = {param for module in ends if module is not None for param in module.parameters()}
    layouts: dict[Any, Layout] = {}
    for module in model.modules():
        if hasattr(module, "experts") or (module is model and hasattr(model, "score")):
            # Beside its experts, a mixture block holds only routers, gates and whole shared experts.
            siblings = [child for name, child in module.named_children() if name in ("gate", "router", "score")]
            adamw_only.update(param for child in siblings for param in child.parameters())
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                sections = _sections(module, name, child.out_features)
                layouts[child.weight] = Layout(weight_parts(child.weight.shape, sections=sections))
            elif isinstance(child, Conv1D) and child.weight.dim() == 2:
                layouts[child.weight] = Layout(weight_parts(child.weight.shape))
            elif name == "experts":
                for own_name, stack in child.named_parameters(recurse=False):
                    if stack.dim() == 3:
                        fused = own_name == "gate_up_proj" and not getattr(child, "is_transposed", False)
                        sections = [stack.shape[1] // (1 + fused)] * (len(stack) * (1 + fused))
                        layouts[stack] = Layout(weight_parts(stack.flatten(0, 1).shape, sections=sections))
    clipper = ModelClipper(model) if arguments.get("qk_clip_enabled", True) else None
    query_key = set(clipper.parameters() if clipper else ())
    groups: dict[tuple[bool, bool, bool], list[Any]] = {}
    for param in model.parameters():
        if param.requires_grad:
            key = param in layouts and param not in adamw_only, param in query_key, param.dim() > 1
            groups.setdefault(key, []).append(param)
    optimizer = MuonClip(
        [
            {"params": params, "apply_muon": muon, "is_qk": is_qk, **({} if decays else {"weight_decay": 0.0})}
            for (muon, is_qk, decays), params in groups.items()
        ],
        **arguments,
    )
    optimizer.layouts, optimizer.clipper = layouts, clipper
    if clipper:
        clipper.attach()
    return optimizer


def _sections(parent: Any, name: str, rows: int) -> list[int] | None:
    """The logical matrices in those of transformers' linear layers that hold several."""
    if name == "gate_up_proj":
        return [rows // 2] * 2
    if name == "kv_b_proj":
        return [parent.qk_nope_head_dim, parent.v_head_dim]
    if name == "qkv_proj":
        keys = parent.config.num_key_value_heads * parent.head_dim
        return [rows - 2 * keys, keys, keys]
    return None


def parse_optim_args(text: str) -> dict[str, Any]:
    """`"a=1, b=true, adamw_betas=(0.9, 0.95)"`, with each value in its argument's type."""
    parsed: dict[str, Any] = {}
    for item in filter(str.strip, re.split(r",(?![^(\[]*[)\]])", text)):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or name in parsed:
            raise ValueError(f"optim_args must be name=value pairs with no name twice, got {item.strip()!r}")
        if name not in _DEFAULTS:
            raise ValueError(f"MuonClip has no argument '{name}'. {suggest(name, _DEFAULTS)}")
        kind = type(_DEFAULTS[name])
        try:
            if kind is bool:
                parsed[name] = {"true": True, "false": False, "1": True, "0": False}[value.lower()]
            elif kind is tuple:
                first, second = map(float, value.strip("()[]").split(","))
                parsed[name] = first, second
            else:
                parsed[name] = kind(value)
        except (KeyError, ValueError):
            raise ValueError(f"{name} must be a value such as {_DEFAULTS[name]!r}, got {value!r}") from None
    return parsed
