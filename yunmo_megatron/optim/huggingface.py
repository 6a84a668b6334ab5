"""MuonClip for a Hugging Face model or its `Trainer`, with options given as keywords or as a string."""

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from yunmo_megatron.errors import suggest
from yunmo_megatron.optim.muonclip import MuonClip

if TYPE_CHECKING:
    from yunmo_megatron.optim.model_optimizer import ModelMuonClip

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(MuonClip).parameters.items()
    if parameter.default not in (parameter.empty, None)
}


def muonclip_for_model(model: nn.Module, optim_args: str | None = None, **arguments: Any) -> "ModelMuonClip":
    """A `MuonClip` with Muon for each logical matrix, AdamW for other parameters, and QK-Clip for each head.

    `optimizer.describe()` says what was decided for each weight. `optimizer.clipper` holds the latest step's
    `max_logit` and `clipped_heads`, and its `remove()` detaches the tracking from the model.

    Args:
        model: Any model; call `fully_shard` and `parallelize_module` on it first. QK-Clip needs transformers' attention
            modules, which are changed so that they track their logits, unless `qk_clip_enabled` is false.
        optim_args: `MuonClip`'s arguments in the format of `TrainingArguments`: `"qk_clip_tau=50,nesterov=true"`.
        **arguments: `MuonClip`'s arguments as keywords. `optim_args` takes precedence.
    """
    from yunmo_megatron.optim.model_optimizer import ModelMuonClip

    return ModelMuonClip(model, **arguments | parse_optim_args(optim_args or ""))


def muonclip_factory() -> Callable[..., "ModelMuonClip"]:
    """For `Trainer(optimizer_cls_and_kwargs=(muonclip_factory, arguments))`, which builds the optimizer itself.

    The Trainer needs that form under FSDP. `arguments` are those of `muonclip_for_model`.
    """
    return muonclip_for_model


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
