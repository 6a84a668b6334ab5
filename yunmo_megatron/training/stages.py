"""Training in stages: which stage a run is, what it may change, and where its data begins."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.config.recipe import OWN_TO_A_STAGE
from yunmo_megatron.config.stages import stage_layers
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.blends import SHARED, blends, training_blend_file
from yunmo_megatron.planning.dataset import fingerprints
from yunmo_megatron.planning.flags import default_of
from yunmo_megatron.planning.plan import DATA_SOURCES, Plan
from yunmo_megatron.planning.review import bears_on

_POSITION_FLAGS = (
    *("rotary-base", "rotary-scaling-factor", "rotary-seq-len-interpolation-factor", "rope-type"),
    *("use-rope-scaling", "rope-scaling-factor", "position-embedding-type", "original-max-position-embeddings"),
    *("mscale", "mscale-all-dim", "yarn-beta-fast", "yarn-beta-slow", "yarn-original-max-position-embeddings"),
    *("window-size", "window-attn-skip-freq"),
)
"""They change the model, and none of its weights' shapes. A longer context usually needs some of them."""
_SAMPLE_FLAGS = *DATA_SOURCES, "split", "seq-length", "seed", "dataloader-type"
"""They decide which training sample has which number."""


@dataclass(kw_only=True)
class Stage:
    """What a manifest records of a stage. A run that continues no other has the defaults."""

    name: str | None = None
    steps_before: int = 0
    """The steps of the earlier stages."""
    sample_offset: int = 0
    """The samples of this stage's data that earlier stages have read."""
    shuffles: int = 0
    """How often the data has changed from one stage to the next. It is added to the seed that shuffles the data."""


def begins_a_stage(plan: Plan, start: Start) -> bool:
    """Whether the run starts from the stage before, and not from a checkpoint of its own."""
    if start.checkpoint is None or not stage_layers(plan.layers):
        return False
    return "save" not in plan.flags or start.checkpoint.parent.resolve() != Path(plan.flags["save"]).resolve()


def stated_changes(plan: Plan) -> list[str]:
    """The settings that a stage states, and so may change, by the names that `--allow-change` takes.

    Another optimizer, or another shape of the model, is not among them: the state would not fit.
    """
    names = list(OWN_TO_A_STAGE)
    for layer in stage_layers(plan.layers):
        names += [flag for flag in layer.megatron if flag in _POSITION_FLAGS or bears_on(flag) != "model"]
        if any(flag in layer.megatron for flag in DATA_SOURCES):
            names.append("datasets")  # also other contents at the same path
        for patch in plan.selection.patches:
            for key, option in patch.options.items():
                if key in layer.options.get(patch.name, ()) or any(flag in layer.megatron for flag in option.flags):
                    names.append(f"{patch.name}.{key}")
    return [name for name in names if name != "optimizer"]


def check_stage_start(plan: Plan, start: Start) -> None:
    """Refuse to continue a stage that has not ended, or to take another run's checkpoint for this stage's own."""
    manifest, layers = start.manifest, stage_layers(plan.layers)
    if not layers or manifest is None or start.weights_only:
        return
    if begins_a_stage(plan, start):
        last = manifest.get("last_step") or manifest["megatron"].get("train-iters", 0)
        if start.step < last and "ckpt-step" not in plan.flags:
            raise ConfigError(
                f"The stage before '{layers[0].stage}' has not ended: {start.checkpoint} is step {start.step} of "
                f"{last}. Run it to its end, or branch off here with --ckpt-step {start.step}."
            )
    elif "stage" not in manifest:
        raise ConfigError(
            f"{start.checkpoint} belongs to a run that continues no other, so it is not the stage "
            f"'{layers[0].stage}'. Give the stage another --save."
        )


def stage_of(plan: Plan, start: Start) -> tuple[Stage, bool]:
    """The run's stage, and whether it goes on in the data of the stage before.

    In that case, the samples which that stage has read are still to be added to `sample_offset`.
    """
    manifest = start.manifest if start.manifest and not start.weights_only else {}
    recorded = Stage(**manifest.get("stage", {}))
    if not begins_a_stage(plan, start):
        return recorded, False
    same_data = bool(manifest) and _sampling(manifest["megatron"]) == _sampling(plan.flags)
    same_data = same_data and _same_contents(plan, manifest.get("datasets", {}))
    stage = Stage(
        name=stage_layers(plan.layers)[0].stage,
        steps_before=start.step,
        sample_offset=recorded.sample_offset if same_data else 0,
        shuffles=recorded.shuffles + (not same_data),
    )
    return stage, same_data


def _same_contents(plan: Plan, before: Mapping[str, str]) -> bool:
    """A dataset may have been prepared again at its path, and a blend file may name others by now."""
    listed, now = blends(plan.final_flags), fingerprints(plan)
    file = training_blend_file(plan.final_flags)
    paths = map(str, [file[0]] if file else listed.get("train", listed.get(SHARED, ())))
    return not before or all(now[path] in before.values() for path in paths if path in now)


def _sampling(flags: Mapping[str, Any]) -> list[object]:
    return [flags.get(flag, default_of(flag)) for flag in _SAMPLE_FLAGS]
