"""`MuonClip` for a whole model: it knows each weight by name, also after a trainer has sharded or wrapped the model."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from yunmo_megatron.optim.ddp import latest_pass, watch
from yunmo_megatron.optim.decisions import Decision, decide, plain_name
from yunmo_megatron.optim.huggingface_clip import ModelClipper
from yunmo_megatron.optim.matrices import Matrices
from yunmo_megatron.optim.muonclip import MuonClip, WeightLayout, takes_muon
from yunmo_megatron.optim.saved_groups import VERSION, query_key_weights, regroup, version_1_groups

_FOREIGN = "added."
"""How the name starts of a weight that was added to the optimizer and is not the model's."""


class ModelMuonClip(MuonClip):
    """What `muonclip_for_model` returns. It takes the model, and `MuonClip`'s arguments as keywords."""

    def __init__(self, model: nn.Module, **arguments: Any) -> None:
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            model = next(model.children())
        decisions, clips = decide(model), arguments.get("qk_clip_enabled", True)
        query_key = {param for module in model.modules() if clips for param in query_key_weights(module)}
        groups: dict[tuple[bool, bool, bool], list[Tensor]] = {}
        for param, decision in decisions.items():
            if param.requires_grad:
                groups.setdefault((decision.matrices is not None, param in query_key, param.dim() > 1), []).append(
                    param
                )
        self._model: nn.Module = model
        # accelerate replaces the parameters in the groups with sharded ones, so a weight is known by its place.
        self._decisions = [[decisions[param] for param in params] for params in groups.values()]
        self._by_param: dict[Tensor, Decision | None] = {}
        self._first_added = len(groups)
        self._follows_ddp, self._found_replicas = True, False
        self._left_out = set[str]()
        super().__init__(
            [
                {"params": params, "apply_muon": muon, "is_qk": is_qk, **({} if decays else {"weight_decay": 0.0})}
                for (muon, is_qk, decays), params in groups.items()
            ],
            **arguments,
        )
        self._version_1 = {clipped: version_1_groups(model, decisions, clipped) for clipped in (False, True)}
        _warn_of_unplaced([decision for group in self._decisions for decision in group])
        if torch.distributed.is_initialized():
            watch(model)
        if clips:
            self.clipper = clipper = ModelClipper(model, decisions, self.clip_threshold)
            clipper.attach()

    def __getstate__(self) -> dict[str, Any]:
        kept = "_model", "_decisions", "_first_added", "_follows_ddp", "_found_replicas", "_left_out", "_version_1"
        return super().__getstate__() | {key: vars(self)[key] for key in kept} | {"_by_param": {}}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As for any PyTorch optimizer. The model's weights go by the table, unless the group sets `apply_muon`."""
        super().add_param_group(param_group)
        index, group = len(self.param_groups) - 1, self.param_groups[-1]
        if index < self._first_added:
            return
        known, added = decide(self._model), []
        for place, param in enumerate(group["params"]):
            decision = known.get(param, Decision(f"{_FOREIGN}{index}.{place}", tuple(param.shape), None))
            if param not in known or group["apply_muon"] is not None:
                matrices = (decision.matrices or Matrices()) if takes_muon(param, group) else None
                decision = decision._replace(matrices=matrices, why="by its group", placed=True)
            added.append(decision)
        self._decisions.append(added)
        _warn_of_unplaced(added)

    def describe(self) -> str:
        """A table of each trainable weight, its optimizer, and the logical matrices that it holds."""
        rows = [decision for group in self._decisions for decision in group]
        width = max(len(decision.name) for decision in rows)
        return "\n".join(f"{decision.name:{width}}  {decision.summary(self.per_head)}" for decision in rows)

    def matrices_of(self, param: Tensor) -> Matrices:
        """The logical matrices in `param`, as the table of families has them."""
        decision = self._decision_of(param)
        return (decision and decision.matrices) or super().matrices_of(param)

    def takes_muon(self, param: Tensor, group: dict[str, Any]) -> bool:
        """As `MuonClip.takes_muon`. Where the group does not say, the table of families does."""
        if group["apply_muon"] is None and (decision := self._decision_of(param)):
            return decision.matrices is not None
        return super().takes_muon(param, group)

    def step(  # type: ignore[override]
        self, closure: Callable[[], float] | None = None, max_logits: float | Tensor | None = None
    ) -> float | None:
        """As `MuonClip.step`."""
        self._check_the_weights()
        self._follow_ddp()
        return super().step(closure, max_logits)

    def state_dict(self) -> dict[str, Any]:
        """As for any PyTorch optimizer. `saved_groups` describes the format."""
        names = self._names()
        as_version_1 = names == self._version_1[bool(self.param_groups[0]["qk_clip_enabled"])]
        return super().state_dict() | ({} if as_version_1 else {"version": VERSION, "names": names})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of any version. Each weight gets its own state, whichever group it was in."""
        if state_dict.get("version", 1) > VERSION:
            raise ValueError(f"This optimizer state has version {state_dict['version']}. Upgrade yunmo_megatron.")
        keys, names = [group["params"] for group in state_dict["param_groups"]], self._names()
        candidates = [state_dict["names"]] if "names" in state_dict else [names]
        if "names" not in state_dict and all(isinstance(key, int) for group in keys for key in group):
            clipped = bool(state_dict["param_groups"][0].get("qk_clip_enabled"))
            candidates = [*(self._version_1[own] + names[self._first_added :] for own in (clipped, not clipped)), names]
        saved_names = next((own for own in candidates if list(map(len, own)) == list(map(len, keys))), None)
        if saved_names is None:
            raise ValueError(
                f"The optimizer state has groups of {list(map(len, keys))} weights, and this optimizer of "
                f"{list(map(len, names))}. Build the model as it was when saved, with the same weights frozen."
            )
        super().load_state_dict(regroup(state_dict, saved_names, self, names))

    def _names(self) -> list[list[str]]:
        return [[decision.name for decision in group] for group in self._decisions]

    def _held(self) -> dict[Tensor, Decision]:
        groups = zip(self.param_groups, self._decisions, strict=False)
        return {
            param: own for group, decisions in groups for param, own in zip(group["params"], decisions, strict=False)
        }

    def _decision_of(self, param: Tensor) -> Decision | None:
        if param not in self._by_param:
            self._by_param = {param: None, **self._held()}
        return self._by_param[param]

    def _find_layout(self, param: Tensor) -> WeightLayout:
        layout, decision = super()._find_layout(param), self._decision_of(param)
        foreign = decision is None or decision.name.startswith(_FOREIGN)
        unshared = foreign and self._found_replicas and not isinstance(param, DTensor)  # DDP does not average it
        return layout._replace(group=None) if unshared else layout

    def _follow_ddp(self) -> None:
        """Share the matrices among DDP's ranks, until a step's gradients differ among them. Then the momenta do too."""
        seen = latest_pass(self._model)
        if seen is None or not self._follows_ddp or (self.replicas is not None and not self._found_replicas):
            return
        self._follows_ddp = self._found_replicas = seen.averages
        if (replicas := seen.group if seen.averages else None) is not self.replicas:
            self.replicas = replicas
            self.layouts.clear()

    def _check_the_weights(self) -> None:
        """Stop or warn if the model has changed since the optimizer was built, so that a weight would miss its step."""
        held, current = self._held(), {param: name for name, param in self._model.named_parameters()}
        for param, decision in held.items():
            if decision.matrices and decision.shape != param.shape:
                raise ValueError(
                    f"{decision.name} was {decision.shape} when the optimizer was built, and is {tuple(param.shape)} "
                    "now. Build the optimizer after changing the model. Flattened weights, as under FSDP1 or "
                    "DeepSpeed's ZeRO, cannot take Muon: use FSDP2."
                )
        in_groups = {param for group in self.param_groups for param in group["params"]}
        left_out = [plain_name(name) for own, name in current.items() if own.grad is not None and own not in in_groups]
        gone = {decision.name for param, decision in held.items() if param not in current}
        if replaced := [name for name in left_out if name in gone]:
            raise RuntimeError(
                f"{_some(replaced)} replaced after the optimizer was built, and would never be updated. Call "
                "muonclip_for_model after fully_shard or parallelize_module."
            )
        if new := [name for name in left_out if name not in self._left_out]:
            self._left_out.update(new)
            warnings.warn(
                f"{_some(new)} not given to MuonClip, which leaves out what is frozen when it is built. Unless another "
                "optimizer uses these gradients, add the weights with add_param_group.",
                stacklevel=4,
            )


def _some(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more weights were" if names[1:] else f"{names[0]} was"


def _warn_of_unplaced(decisions: list[Decision]) -> None:
    unplaced: dict[tuple[str, str], list[str]] = {}
    for decision in (decision for decision in decisions if not decision.placed):
        treatment = "Muon, as one matrix" if decision.matrices else "AdamW"
        unplaced.setdefault((decision.why, treatment), []).append(decision.name)
    for (why, treatment), names in unplaced.items():
        warnings.warn(
            f"MuonClip cannot place {', '.join(names)}: {why}. "
            f"Using {treatment}. Say what such a weight holds with yunmo_megatron.optim.register_weight.",
            stacklevel=4,
        )
