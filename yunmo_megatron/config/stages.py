"""What a recipe that `continues` another takes over from it, and what it has to state for itself."""

from collections.abc import Sequence
from pathlib import Path

from yunmo_megatron.config.recipe import Recipe, last_value
from yunmo_megatron.errors import ConfigError


def stage_layers(layers: Sequence[Recipe]) -> Sequence[Recipe]:
    """The layers of the last stage, the command line included; none for a run that continues no other."""
    firsts = [index for index, layer in enumerate(layers) if layer.stage]
    return layers[firsts[-1] :] if firsts else ()


def check_stage(layers: Sequence[Recipe]) -> None:
    """Refuse a stage that lacks what it does not take over from the stage before."""
    if not (own := stage_layers(layers)):
        return
    stage, load, save = f"The stage '{own[0].stage}'", last_value(own, "load"), last_value(own, "save")
    if not load:
        raise ConfigError(f"{stage} continues a recipe that has no `save`. Add that, or name its folder with --load.")
    if save and Path(str(save)).resolve() == Path(str(load)).resolve():
        raise ConfigError(f"{stage} would save into {load}, the folder of the stage before. Give it its own `save`.")
    if not (last_value(own, "train-iters") or last_value(own, "train-samples")):
        raise ConfigError(f"{stage} has no length. Give it `train-iters` or `train-samples`, which count its own.")
    ramp = "step-batch-size-schedule"
    if ramp in own[0].megatron and not (last_value(own, ramp) or last_value(own, "global-batch-size")):
        raise ConfigError(f"{stage} does not repeat the {ramp} of the stage before. Give it a `global-batch-size`.")
    if last_value(layers, "phase-transition-iterations"):
        raise ConfigError(f"{stage} cannot use --phase-transition-iterations. Make each phase a stage.")
