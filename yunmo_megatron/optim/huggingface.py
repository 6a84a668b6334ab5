"""MuonClip for a Hugging Face model: its parameter groups, its fused weights, and options given as a string."""

import inspect
import re
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from yunmo_megatron.errors import suggest
from yunmo_megatron.optim.layout import weight_parts
from yunmo_megatron.optim.muonclip import MuonClip, WeightLayout

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from yunmo_megatron.optim.huggingface_clip import AttentionModule

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(MuonClip).parameters.items()
    if parameter.default is not parameter.empty
}


def muonclip_for_model(model: "PreTrainedModel", optim_args: str | None = None, **arguments: Any) -> MuonClip:
    """A `MuonClip` with Muon for linear layers and experts, AdamW for other parameters, and QK-Clip for each head.

    Pass the result to `Trainer(optimizers=(optimizer, None))`. `optimizer.clipper` holds the latest step's `max_logit`
    and `clipped_heads`, and its `remove()` detaches the tracking from the model.

    Args:
        model: A transformers model. Its attention modules are changed so that they track their logits, unless
            `qk_clip_enabled` is false.
        optim_args: `MuonClip`'s arguments in the format of `TrainingArguments`: `"qk_clip_tau=50,nesterov=true"`.
        **arguments: `MuonClip`'s arguments as keywords. `optim_args` takes precedence.
    """
    from transformers.pytorch_utils import Conv1D

    from yunmo_megatron.optim.huggingface_clip import ModelClipper

    arguments |= parse_optim_args(optim_args or "")
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
    adamw_only = {param for module in embeddings if module is not None for param in module.parameters()}
    layouts: dict[Tensor, WeightLayout] = {}
    for module in model.modules():
        if hasattr(module, "experts") or (module is model and hasattr(model, "score")):
            # The router of a mixture-of-experts block uses AdamW, and so does a classification head.
            siblings = [child for name, child in module.named_children() if name in ("gate", "router", "score")]
            adamw_only.update(param for child in siblings for param in child.parameters())
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                sections = _sections(module, name, child.out_features)
                layouts[child.weight] = WeightLayout(weight_parts(child.weight.shape, sections=sections))
            elif isinstance(child, Conv1D) and child.weight.dim() == 2:
                layouts[child.weight] = WeightLayout(weight_parts(child.weight.shape))
            elif name == "experts":
                for stack_name, stack in child.named_parameters(recurse=False):
                    if stack.dim() == 3:
                        fused = stack_name == "gate_up_proj" and not getattr(child, "is_transposed", False)
                        sections = [stack.shape[1] // (1 + fused)] * (len(stack) * (1 + fused))
                        layouts[stack] = WeightLayout(weight_parts(stack.flatten(0, 1).shape, sections=sections))
    clipper = ModelClipper(model) if arguments.get("qk_clip_enabled", True) else None
    query_key = set(clipper.parameters() if clipper else ())
    groups: dict[tuple[bool, bool, bool], list[Tensor]] = {}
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


def _sections(parent: "AttentionModule", name: str, rows: int) -> list[int] | None:
    """The `sections` for `weight_parts` of the linear layer `name`. `parent` is read only for attention's layers."""
    if name == "gate_up_proj":
        return [rows // 2] * 2
    if name == "kv_b_proj":
        return [parent.qk_nope_head_dim, parent.v_head_dim]
    if name == "qkv_proj":
        keys = parent.config.num_key_value_heads * parent.head_dim
        return [rows - 2 * keys, keys, keys]
    return None


def parse_optim_args(text: str) -> dict[str, Any]:
    """Parse `text`, such as `"lr=1e-3, adamw_betas=(0.9, 0.95)"`, into keyword arguments for `MuonClip`.

    Each value is converted to the type of that argument's default. An unknown name or a bad value raises `ValueError`.
    """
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
