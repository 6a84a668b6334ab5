"""Loading the state of one library's Adam or SGD into another's.

PyTorch counts steps for each parameter; Transformer Engine and apex count them for each group. Each library also
keeps switches of its own in the groups, such as `fused` or `bias_correction`, which a load would replace.
"""

from typing import Any

import torch
from torch.optim import SGD, Adam, Optimizer

_TRAINED_WITH = ("lr", "betas", "eps", "weight_decay", "momentum")
"""The entries of an optimizer's `defaults` that come from the checkpoint. The others are the library's switches."""


def convert_on_load(optimizer: Optimizer | None) -> None:
    if isinstance(optimizer, Adam | SGD) or _counts_by_group(optimizer):
        assert optimizer is not None
        optimizer.register_load_state_dict_pre_hook(_convert)


def _counts_by_group(optimizer: Optimizer | None) -> bool:
    return type(optimizer).__module__.partition(".")[0] in ("transformer_engine", "apex")


def _convert(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """It edits the groups and states in place, since Transformer Engine reads them again after this hook."""
    groups, states = saved["param_groups"], list(saved["state"].values())
    for group, current in zip(groups, optimizer.param_groups, strict=False):
        group.update({key: current[key] for key in optimizer.defaults if key not in _TRAINED_WITH and key in current})
    counters = [holder["step"] for holder in (*states[:1], *groups) if "step" in holder]
    if not counters:
        return
    step = int(counters[0]) if states and "step" in states[0] else max(map(int, counters))
    if _counts_by_group(optimizer):
        for state in states:
            state.pop("step", None)
        for group in groups:
            if not torch.is_tensor(group.get("step")):  # under CUDA graphs it is one, and stays
                group["step"] = torch.tensor([step], dtype=torch.int, device="cuda") if _captures(optimizer) else step
    elif isinstance(optimizer, Adam):
        for group in groups:
            group.pop("step", None)
        for state in states:
            state.setdefault("step", torch.tensor(float(step)))


def _captures(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "capturable", False))
