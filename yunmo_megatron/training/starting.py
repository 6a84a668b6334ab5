"""What `train` and `run` both do before a model is built: take the folder, find the checkpoint, and agree."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from yunmo_megatron.checkpoints.lock import FolderLock
from yunmo_megatron.checkpoints.resume import Start, check_resume, choose_start
from yunmo_megatron.errors import ConfigError, RankMismatchError, YunmoError
from yunmo_megatron.planning.dataset import fingerprints
from yunmo_megatron.planning.defaults import default_flags
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.training.meeting import Meeting, rank
from yunmo_megatron.training.stages import begins_a_stage, check_stage_start, stated_changes

Manifest = dict[str, Any]
_NODE_LOCAL_FLAGS = ("local-rank", "data-cache-path", "tensorboard-dir", "wandb-save-dir", "wandb-exp-name")


def manifest_of(plan: Plan, tokenizer: Mapping[str, Any] | None, command: str) -> Manifest:
    """What each of the run's checkpoints will record. `command` is "train" or "run"."""
    return build_manifest(plan.selection) | {
        "tokenizer": tokenizer,
        "command": command,
        "megatron": plan.flags | {"vocab-size": plan.final_flags.get("vocab-size")},
        "datasets": fingerprints(plan),
    }


def take_folder(plan: Plan, meeting: Meeting, held: ExitStack) -> FolderLock | None:
    """Rank 0 locks `--save` until `held` closes, and returns the lock. If it cannot, every rank raises."""
    folder, lock, refusal = plan.flags.get("save"), None, ""
    if rank() == 0 and folder and "://" not in folder:
        try:
            lock = held.enter_context(FolderLock(Path(folder)))
        except ConfigError as error:
            refusal = str(error)
    if refusal := meeting.from_rank_zero("folder", refusal):
        raise ConfigError(refusal)
    return lock


def agree_on_start(plan: Plan, forms: Sequence[Manifest], allowed: Sequence[str], meeting: Meeting) -> Start:
    """Choose and check the checkpoint to start from, set the plan's flags to match, and compare with the other ranks.

    Args:
        forms: The run's manifest, then any forms in which an earlier release recorded the same command.
        allowed: The changes since the checkpoint that the user has allowed.
    """
    try:
        start = choose_start(plan)
        check_stage_start(plan, start)
        stated = stated_changes(plan) if begins_a_stage(plan, start) else ()
        _check_resume(plan, start, forms, [*allowed, *stated])
    except YunmoError as error:
        with suppress(RankMismatchError):  # ranks that see other files are waiting
            meeting.agree({"error": str(error)})
        raise
    meeting.agree(
        forms[0]
        | {
            "megatron": {flag: value for flag, value in plan.flags.items() if flag not in _NODE_LOCAL_FLAGS},
            "tokenizer": (forms[0]["tokenizer"] or {}).get("fingerprint"),
            "datasets": list(forms[0]["datasets"].values()),  # a node may keep its copy elsewhere
            "checkpoint": start.checkpoint.name if start.checkpoint else None,
        }
    )
    return start


def _check_resume(plan: Plan, start: Start, forms: Sequence[Manifest], allowed: Sequence[str]) -> None:
    recorded = start.manifest
    if recorded is None:
        return check_resume(plan, start, forms[0], allowed)
    for form in forms[1:] if "command" not in recorded else ():
        with suppress(ConfigError):
            trial = replace(plan, chosen=dict(plan.chosen), notes=[])
            check_resume(trial, start, form, allowed)
            return check_resume(plan, start, form, allowed)
    # A flag that `train` set for the user on one side, and that was typed on the other, has not changed.
    old, new = dict(recorded["megatron"]), dict(forms[0]["megatron"])
    for flags, other, manifest in ((old, new, recorded), (new, old, forms[0])):
        if manifest.get("command", "train") == "train":
            implied = default_flags(flags) | {"tokenizer-type": "NullTokenizer"}
            flags |= {flag: value for flag, value in implied.items() if flag not in flags and other.get(flag) == value}
    check_resume(plan, replace(start, manifest=recorded | {"megatron": old}), forms[0] | {"megatron": new}, allowed)
