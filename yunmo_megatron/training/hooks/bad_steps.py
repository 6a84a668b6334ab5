"""Let the launcher judge each step before its update, and take the loop back to a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.hooks.position import Iterators, each_iterator

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import MegatronModule
    from torch import Tensor

patch = Patch("launcher-bad-steps", order=1100)
_TRAINING, _ROLLBACK = "megatron.training.training", "roll_back"
patch.uses("megatron.training.checkpointing:load_checkpoint", "load_dir", "finetune", "load_optim", "load_rng")


@dataclass
class _Data:
    builds: list[tuple[Callable[[], Sequence[Iterators]], Sequence[Iterators]]] = field(default_factory=list)
    """For each virtual stage, the call that built its iterators, and those iterators."""


@patch.rewrite(f"{_TRAINING}:train_step", "optimizer.step()", becomes="judge_and_update(optimizer, losses_reduced)")
def judge_and_update(
    settings: Settings, optimizer: MegatronOptimizer, losses: Sequence[Mapping[str, Tensor]] | None
) -> tuple[bool, Any, Any]:
    steps = Job.of(settings).bad_steps
    return steps.gate.step(losses) if steps and steps.gate else optimizer.step()


@patch.rewrite(
    f"{_TRAINING}:train_step",
    "not cfg.model.transformer.qk_clip",
    becomes="not cfg.model.transformer.qk_clip or clip_no_head_in_a_bad_step()",
)
def clip_no_head_in_a_bad_step(settings: Settings) -> bool:
    """Stock's QK-Clip scales the weights whether or not there was an update."""
    steps = Job.of(settings).bad_steps
    return bool(steps and steps.held_back)


@patch.wrap(f"{_TRAINING}:build_train_valid_test_data_iterators", name=_ROLLBACK)
def remember_how_data_is_built(
    original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object
) -> Any:
    build = partial(original, *args, **kwargs)
    settings.store(_Data).builds.append((build, iterators := build()))
    return iterators


# At `start_iteration` the loop switches the overlapped gather of weights on, which must not happen twice.
@patch.rewrite(
    f"{_TRAINING}:train",
    "maybe_verify_choices(iteration)",
    before="if roll_back(model, optimizer, opt_param_scheduler, checkpointing_context):\n"
    "    iteration = train_state.iteration\n"
    "    start_iteration = min(start_iteration, iteration - 1)\n"
    "    continue",
    name=_ROLLBACK,
)
def roll_back(
    settings: Settings,
    model: list[MegatronModule],
    optimizer: MegatronOptimizer,
    scheduler: OptimizerParamScheduler,
    context: dict[str, Any],
) -> bool:
    """Load the checkpoint that the step's judgement has chosen, if any, into the running job."""
    job = Job.of(settings)
    steps = job.bad_steps
    if not (steps and steps.current and steps.current.checkpoint is not None and steps.saved.folder):
        return False
    job.checkpoint, steps.current = checkpoints.checkpoint_path(steps.saved.folder, steps.current.checkpoint), None
    manifest = checkpoints.read_manifest(job.checkpoint, check_files=False)
    assert manifest
    _load(str(steps.saved.folder), model, optimizer, scheduler, context)
    for build, in_use in settings.store(_Data).builds:  # the loop and the evaluation keep the iterators that they have
        for old, new in zip(each_iterator(list(in_use)), each_iterator(list(build())), strict=True):
            vars(old).update(vars(new))
    for listener in job.on_rollback:
        listener(checkpoints.step_of(job.checkpoint), manifest)
    return True


def _load(
    folder: str,
    model: list[MegatronModule],
    optimizer: MegatronOptimizer,
    scheduler: OptimizerParamScheduler,
    context: dict[str, Any],
) -> None:
    from megatron.core.num_microbatches_calculator import update_num_microbatches
    from megatron.core.utils import unwrap_model
    from megatron.training import checkpointing, training
    from megatron.training.global_vars import get_args, get_run_config, get_train_state

    if training.should_disable_forward_pre_hook(get_args(), optimizer):
        training.force_param_sync(model, optimizer=optimizer)
    config, first = get_run_config().checkpoint, unwrap_model(model)[0]
    names = {"tp": "tp", "pp": "pp", "dp": "dp", "dp_cp": "dp_cp_gtp_remat", "expt_dp": "expt_dp"}
    groups = {f"{key}_group": getattr(getattr(first, "pg_collection", None), name, None) for key, name in names.items()}
    config.override_ckpt_iteration, override = None, config.override_ckpt_iteration
    scheduler.num_steps = 0  # loading adds the saved count
    checkpointing.load_checkpoint(
        model,
        optimizer,
        scheduler,
        checkpointing_context=context,
        rng_state_key_prefix=getattr(first, "rng_state_key_prefix", ""),
        restore_training_state=True,
        load_dir=folder,
        finetune=False,
        load_optim=True,
        load_rng=True,
        ckpt_step=None,
        pretrained_checkpoint=None,
        **groups,
    )
    config.override_ckpt_iteration = override
    update_num_microbatches(get_train_state().consumed_train_samples, consistency_check=False)
