"""Where a run starts, and whether it may go on from there with today's settings."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from yunmo_megatron.checkpoints.files import checkpoint_path, latest_checkpoint, read_manifest, step_of
from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import BearsOn, default_of
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.review import bears_on
from yunmo_megatron.registry import Catalog
from yunmo_megatron.registry.manifest import differences

_LENGTHS = "train-iters", "train-samples"
_ONCE = "finetune", "no-load-optim", "no-load-rng", "ckpt-step", "override-ckpt-iteration", "dsa-reset-indexer-on-load"
_READ_FROM_A_CHECKPOINT = "use-checkpoint-args", "use-mp-args-from-checkpoint-args"
_SPLITS = (
    *("tensor-model-parallel-size", "expert-model-parallel-size", "expert-tensor-parallel-size"),
    *("pipeline-model-parallel-size", "pipeline-model-parallel-layout", "hybrid-layer-pattern"),
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"),
    *("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split"),
)
"""The flags that decide which weights a rank holds."""


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run starts from, if any, and its manifest, if it has one."""

    checkpoint: Path | None = None
    manifest: dict[str, Any] | None = None
    weights_only: bool = False

    @property
    def step(self) -> int:
        return 0 if self.checkpoint is None or self.weights_only else step_of(self.checkpoint)


@dataclass(frozen=True)
class _StateForm:
    """What decides which tensors an optimizer saves."""

    optimizer: str
    distributed: bool
    has_master_weights: bool

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> Self:
        flags = manifest["megatron"]
        named = flags.get("optimizer", "adam")
        optimizer = "muonclip" if "muonclip" in manifest["patches"] else named.removeprefix("dist_")
        if optimizer.endswith("muon"):
            optimizer += f" with {flags.get('muon-scalar-optimizer', 'adam')}"
        distributed = bool(flags.get("use-distributed-optimizer")) or named == "dist_muon"
        in_16_bits = bool(flags.get("bf16") or flags.get("fp16"))
        return cls(optimizer, distributed, in_16_bits or (distributed and optimizer == "adam"))


def choose_start(plan: Plan) -> Start:
    """The latest checkpoint in `--save`; else that in `--load`; else none. Sets Megatron's flags to match."""
    flags = plan.flags
    if flags.get("optimizer") == "dist_muon":  # it implies the distributed optimizer
        plan.default("dist-ckpt-optim-fully-reshardable")
    if "async-save" in flags:
        plan.default("use-persistent-ckpt-worker")  # Megatron insists on it
    save, load, pretrained = (Path(flags[f]) if f in flags else None for f in ("save", "load", "pretrained-checkpoint"))
    checkpoint = latest_checkpoint(save) if save else None
    elsewhere = load is not None and not (save and load.resolve() == save.resolve())
    if checkpoint and checkpoint.name != "release":
        _drop_spent_flags(plan, checkpoint, elsewhere or pretrained is not None)
    elif checkpoint is None:
        if load and elsewhere:
            checkpoint = latest_checkpoint(load)
            if checkpoint is None and pretrained is None:
                raise no_checkpoint_in("load", load)
        if checkpoint is None and pretrained:
            checkpoint, plan.chosen["finetune"] = latest_checkpoint(pretrained), True
            if checkpoint is None:
                raise no_checkpoint_in("pretrained-checkpoint", pretrained)
        if save:
            plan.notes.append(f"{save} has no complete checkpoint yet{'' if checkpoint else ': starting afresh'}.")
    plan.chosen |= {"load": None, "pretrained-checkpoint": None} if load or pretrained else {}
    if checkpoint is None:
        _start_afresh(plan)
        return Start()
    if step := plan.final_flags.get("ckpt-step"):
        checkpoint = checkpoint_path(checkpoint.parent, step)
        if not checkpoint.is_dir():
            raise ConfigError(f"--ckpt-step {step}: {checkpoint} does not exist.")
    plan.chosen["load"] = str(checkpoint.parent)
    manifest = read_manifest(checkpoint, check_files=False)
    start = Start(checkpoint, manifest, checkpoint.name == "release" or "finetune" in plan.final_flags)
    plan.notes.append(
        f"Starting from the weights in {checkpoint}."
        if start.weights_only
        else f"Resuming from step {start.step}, in {checkpoint}."
    )
    return start


def no_checkpoint_in(flag: str, folder: Path) -> ConfigError:
    """The refusal of a folder that `--load` or its like names. It is often one step's folder."""
    step = re.fullmatch(r"iter_(\d+)", folder.name) if folder.is_dir() else None
    words = f": --{flag} {folder.parent} --ckpt-step {int(step[1])}" if step else ""
    return ConfigError(f"--{flag} {folder} holds no checkpoint. Name the folder that has the iter_* folders{words}.")


def _start_afresh(plan: Plan) -> None:
    """Megatron is given no `--load` then, so what its flags ask of an empty one is done here."""
    if "exit-on-missing-checkpoint" in plan.flags:
        raise ConfigError(
            "There is no checkpoint to start from, and --exit-on-missing-checkpoint is set. Give --load a folder that "
            "has one, or drop that flag to start afresh."
        )
    plan.chosen |= {flag: None for flag in _READ_FROM_A_CHECKPOINT if flag in plan.flags}


def _drop_spent_flags(plan: Plan, checkpoint: Path, loads_elsewhere: bool) -> None:
    """Drop flags such as `--finetune` on a restart: they apply to the first load alone.

    A flag has been applied if the run that saved `checkpoint` had it, or if it was meant for `--load`'s checkpoint.
    """
    given = [flag for flag in _ONCE if flag in plan.flags]
    manifest = read_manifest(checkpoint, check_files=False) if given else None
    for part in ("optim", "rng"):
        if manifest is not None and f"no-load-{part}" in given and manifest["megatron"].get(f"no-save-{part}"):
            given.remove(f"no-load-{part}")  # this checkpoint lacks it too
    spent = [
        flag
        for flag in given
        if flag == "finetune"
        or (loads_elsewhere and (manifest is None or flag == "ckpt-step"))
        or (manifest is not None and manifest["megatron"].get(flag) == plan.flags[flag])
    ]
    plan.chosen |= dict.fromkeys(spent)
    if spent:
        plan.notes.append(f"Not applied again on a restart: {', '.join(f'--{flag}' for flag in spent)}.")


def check_resume(plan: Plan, start: Start, manifest: Mapping[str, Any], allowed: Collection[str]) -> None:
    """Refuse what changes the maths, unless it is `allowed` by name or by "all". Note every other change."""
    if start.manifest is None:
        if start.checkpoint:
            plan.notes.append("It has no manifest, so only Megatron's own checks apply.")
        return
    flags, catalog = plan.final_flags, plan.catalog
    keeps_optimizer = not start.weights_only and "no-load-optim" not in flags
    refused, permitted = {}, {name.lstrip("-").replace("_", "-") for name in allowed}
    _check_file_format(start.checkpoint, start.manifest["megatron"], manifest["megatron"])
    if keeps_optimizer:
        _check_optimizer_state(start.checkpoint, start.manifest, manifest)
    old_flags = start.manifest["megatron"]
    if old_flags.get("no-save-rng") and not (start.weights_only or "no-load-rng" in flags):
        if old_flags.get("ckpt-format") == "torch":  # in its other formats Megatron does without
            raise ConfigError(f"{start.checkpoint} was saved under --no-save-rng. Add --no-load-rng.")
        plan.notes.append("It was saved under --no-save-rng, so the random generators start from the seed.")
    for key, (old, new) in _changes(start.manifest, manifest, catalog).items():
        kind, name = _kind(key, old, new, plan, catalog), key.removeprefix("megatron.").removeprefix("patches.")
        changes_maths = kind == "model" or (kind == "training" and keeps_optimizer)
        if changes_maths and not permitted & {"all", name.replace("_", "-")}:
            refused[name] = f"  - {name}: was {old}, now {new}"
        elif not start.weights_only or kind == "model":
            plan.notes.append(f"Changed since the checkpoint: {name}, from {old} to {new}.")
    if refused:
        raise ConfigError(
            "\n".join([f"{start.checkpoint} was trained with another model or optimizer:", *refused.values()])
            + "\nRestore these, or save to a new folder. "
            + f"To go on all the same, add --allow-change {','.join(refused)}."
        )
    if keeps_optimizer and any(start.manifest["megatron"].get(flag) != flags.get(flag) for flag in _LENGTHS):
        plan.notes.append("If the new length changes the number of passes over the data, Megatron shuffles it anew.")
    if "use-checkpoint-opt-param-scheduler" not in flags:
        plan.default("override-opt-param-scheduler")  # the schedule has been compared here


def _check_file_format(checkpoint: Path | None, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Megatron's older format has a file for each model-parallel rank."""
    changed = [flag for flag in _SPLITS if old.get(flag, default_of(flag)) != new.get(flag, default_of(flag))]
    if changed and old.get("ckpt-format") == "torch":
        raise ConfigError(
            f"{checkpoint} is in --ckpt-format torch, which fits only the layout that saved it, and --{changed[0]} has "
            "changed. Resume it once as it was saved, with --ckpt-format torch_dist --auto-detect-ckpt-format, and "
            "save."
        )


def _check_optimizer_state(checkpoint: Path | None, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Refuse the changes after which the saved state does not fit the optimizer, whatever `--allow-change` says."""
    afresh = "--no-load-optim, which starts the optimizer and the learning-rate schedule afresh."
    if old["megatron"].get("no-save-optim"):
        raise ConfigError(f"{checkpoint} was saved under --no-save-optim. Add {afresh}")
    was, now = _StateForm.of(old), _StateForm.of(new)
    if was.optimizer != now.optimizer:
        difference = f"it is that of {was.optimizer}, and this run has {now.optimizer}"
    elif was.distributed != now.distributed:
        difference = f"it was saved {'with' if was.distributed else 'without'} --use-distributed-optimizer"
    elif now.has_master_weights and not was.has_master_weights:
        difference = "it was saved in fp32, without the master weights that --bf16 and --fp16 need"
    else:
        return
    raise ConfigError(
        f"The optimizer's state in {checkpoint} does not fit this run: {difference}. Restore that; or add {afresh}"
    )


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], catalog: Catalog) -> dict[str, tuple[str, str]]:
    flags = {*old["megatron"], *new["megatron"]}

    def comparable(manifest: Mapping[str, Any]) -> dict[str, Any]:
        values = {flag: manifest["megatron"].get(flag, default_of(flag)) for flag in flags}
        sections = {key: manifest[key] for key in ("patches", "engine", "model", "packages")}
        # An option that is newer than the checkpoint was at its default.
        sections["patches"] = {name: _defaults(name, catalog) | own for name, own in manifest["patches"].items()}
        sections["model"] = ModelGeometry().to_dict() | manifest["model"]
        sections["layers"] = manifest.get("layers", "local")
        return sections | {"megatron": {flag: value for flag, value in values.items() if value is not None}}

    changes = differences(comparable(old), comparable(new))
    for patch in (patch for patch in catalog if f"patches.{patch.name}" in changes):
        if patch.changes_maths:  # its flags were recorded as its options on one side, so they only seem to differ
            own = [flag for option in patch.options.values() for flag in option.flags]
            for flag in own:
                changes.pop(f"megatron.{flag}", None)
            without = new if patch.name in old["patches"] else old
            if patch.replaces_te and any(without["megatron"].get(flag) for flag in own):  # only the layers differ
                changes[patch.name] = changes.pop(f"patches.{patch.name}")
        else:  # it only executes, but one of its options may change the maths
            defaults = {key: option.default for key, option in patch.options.items() if option.changes_maths}
            options = (defaults | manifest["patches"].get(patch.name, {}) for manifest in (old, new))
            sides = ({key: own[key] for key in defaults} for own in options)
            changes |= {f"patches.{patch.name}.{key}": pair for key, pair in differences(*sides).items()}
    if (
        old.get("tokenizer")
        and new.get("tokenizer")
        and old["tokenizer"]["fingerprint"] != new["tokenizer"]["fingerprint"]
    ):
        changes["tokenizer"] = old["tokenizer"]["name"], new["tokenizer"]["name"]
    fingerprints = old.get("datasets") or {}, new.get("datasets") or {}
    if paths := [path for path, was in fingerprints[0].items() if fingerprints[1].get(path, was) != was]:
        changes["datasets"] = ", ".join(paths), f"other data at {'that path' if len(paths) == 1 else 'those paths'}"
    return changes


def _defaults(name: str, catalog: Catalog) -> dict[str, Any]:
    """A patch's options as a manifest records them; none if it is not installed."""
    options = catalog[name].options if name in catalog.patches else {}
    return json.loads(json.dumps({key: option.default for key, option in options.items()}))


def _kind(key: str, old: str, new: str, plan: Plan, catalog: Catalog) -> BearsOn:
    section, _, name = key.partition(".")
    if section == "datasets":
        return "training"
    if section == "megatron":
        if name == "hybrid-layer-pattern" and old.replace("|", "") == new.replace("|", ""):
            return "execution"  # the bars only mark pipeline stages
        if name in ("data-path", "train-data-path") and not plan.has_data_source:
            return "training"  # it would go on with the built-in corpus
        if name in _LENGTHS:  # the learning rate and the weight decay may be spread over them
            flags = plan.final_flags
            fixed = "lr-decay-iters" in flags or "lr-decay-samples" in flags
            constant = flags.get("lr-decay-style") == "constant" and "lr-warmup-fraction" not in flags
            steady = flags.get("weight-decay-incr-style", "constant") == "constant"
            return "execution" if (fixed or constant) and steady else "training"
        return bears_on(name)
    if section == "patches":
        patch_name, _, option = name.partition(".")
        patch = catalog.patches.get(patch_name)
        subject = patch.options.get(option) if patch and option else patch
        return "training" if subject is None or subject.changes_maths else "execution"
    return "model" if section in ("model", "tokenizer") else "execution"
