"""`MuonClip` for a whole model: it knows each weight by name, also after a trainer has sharded or wrapped the model."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yunmo_megatron.optim.decisions import Decision, decide
from yunmo_megatron.optim.huggingface_clip import ModelClipper
from yunmo_megatron.optim.matrices import Matrices
from yunmo_megatron.optim.muonclip import MuonClip
from yunmo_megatron.optim.saved_groups import VERSION, query_key_weights, regroup, version_1_groups

_WRAPPERS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[DistributedDataParallel]]" = weakref.WeakKeyDictionary()
"""The DDP wrapper inside which each model has run."""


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
        super().__init__(
            [
                {"params": params, "apply_muon": muon, "is_qk": is_qk, **({} if decays else {"weight_decay": 0.0})}
                for (muon, is_qk, decays), params in groups.items()
            ],
            **arguments,
        )
        self._model = model
        # accelerate replaces the parameters in the groups with sharded ones, so a weight is known by its place.
        self._decisions = [[decisions[param] for param in params] for params in groups.values()]
        self._version_1 = {clipped: version_1_groups(model, decisions, clipped) for clipped in (False, True)}
        self._warn_of_unplaced()
        if torch.distributed.is_initialized():
            model.register_forward_pre_hook(_note_wrapper)
        if clips:
            self.clipper = clipper = ModelClipper(model, decisions, self.clip_threshold)
            clipper.attach()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: vars(self)[key] for key in ("_model", "_decisions", "_version_1")}

    def describe(self) -> str:
        """A table of each trainable weight, its optimizer, and the logical matrices that it holds."""
        rows = [decision for group in self._decisions for decision in group]
        width = max(len(decision.name) for decision in rows)
        return "\n".join(f"{decision.name:{width}}  {decision.summary(self.per_head)}" for decision in rows)

    def matrices_of(self, param: Tensor) -> Matrices:
        """The logical matrices in `param`, as the table of families has them."""
        for group, decisions in zip(self.param_groups, self._decisions, strict=False):
            for own, decision in zip(group["params"], decisions, strict=False):
                if own is param and decision.shape != param.shape:
                    raise ValueError(
                        f"{decision.name} was {decision.shape} when the optimizer was built, and is "
                        f"{tuple(param.shape)} now. Build the optimizer after changing the model."
                    )
                if own is param and decision.matrices:
                    return decision.matrices
        return super().matrices_of(param)

    def step(  # type: ignore[override]
        self, closure: Callable[[], float] | None = None, max_logits: float | Tensor | None = None
    ) -> float | None:
        """As `MuonClip.step`."""
        if not self.state:
            self._check_that_the_weights_are_the_models()
        wrapper = _WRAPPERS.pop(self._model, lambda: None)()
        if wrapper is not None and self.replicas is None and not wrapper.parameters_to_ignore:
            self.replicas = wrapper.process_group
            self.layouts.clear()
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
            candidates = [self._version_1[clipped], self._version_1[not clipped], names]
        saved_names = next((own for own in candidates if list(map(len, own)) == list(map(len, keys))), None)
        if saved_names is None:
            raise ValueError(
                f"The optimizer state has groups of {list(map(len, keys))} weights, and this optimizer of "
                f"{list(map(len, names))}. Build the model as it was when saved, with the same weights frozen."
            )
        super().load_state_dict(regroup(state_dict, saved_names, self.param_groups, names))

    def _names(self) -> list[list[str]]:
        """Groups that the user added have only their places for names."""
        names = [[decision.name for decision in group] for group in self._decisions]
        added = enumerate(self.param_groups[len(names) :])
        return names + [[f"added.{index}.{place}" for place in range(len(group["params"]))] for index, group in added]

    def _warn_of_unplaced(self) -> None:
        unplaced: dict[tuple[str, str], list[Decision]] = {}
        for decision in (decision for group in self._decisions for decision in group if not decision.placed):
            treatment = "Muon, as one matrix" if decision.matrices else "AdamW"
            unplaced.setdefault((decision.why, treatment), []).append(decision)
        for (why, treatment), decisions in unplaced.items():
            warnings.warn(
                f"MuonClip cannot place {', '.join(decision.name for decision in decisions)}: {why}. "
                f"Using {treatment}. Say what such a weight holds with yunmo_megatron.optim.register_weight.",
                stacklevel=4,
            )

    def _check_that_the_weights_are_the_models(self) -> None:
        if all(param.grad is None for group in self.param_groups for param in group["params"]) and any(
            param.grad is not None for param in self._model.parameters()
        ):
            raise RuntimeError(
                "The model's weights were replaced after the optimizer was built, so none would be updated. Call "
                "muonclip_for_model after fully_shard or parallelize_module."
            )


def _note_wrapper(model: nn.Module, inputs: object) -> None:
    """A trainer wraps the model in DDP after the optimizer is built, and only a forward pass shows that it has."""
    if not torch.compiler.is_compiling() and (wrapper := DistributedDataParallel._get_active_ddp_module()):
        _WRAPPERS[model] = weakref.ref(wrapper)
