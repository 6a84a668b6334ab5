"""Evaluate on each set for the right number of batches, and hand each set's loss to the launcher by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from yunmo_megatron.planning.splits import check_set_names
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.validation_sets import SetLoss, SplitName, name_of_blend, names_of

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule
    from megatron.training.config import ValidationConfig
    from torch import Tensor
    from torch.utils.data import DataLoader

patch = Patch("launcher-evaluating", order=1000)
_TRAINING = "megatron.training.training"
_BY_NAME = "losses_by_name"


@dataclass
class _Sets:
    paths: dict[SplitName, Sequence[str]] = field(default_factory=dict)
    """The datasets in each split, if Megatron's builder made them."""
    names: list[str] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    """How many global batches each validation set has, under `--full-validation`."""
    results: list[tuple[float, int] | None] = field(default_factory=list)
    """The loss and the tokens of each set of the evaluation under way, on the last pipeline stage."""
    out_of_time: bool = False
    evaluated_whole_at: int | None = None


@patch.before(
    "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder.__init__",
    "config",
    name=_BY_NAME,
)
def remember_the_paths(arguments: dict[str, Any], settings: Settings) -> None:
    config = arguments["config"]
    _, valid, test = config.blend_per_split or [(["mock"], None) if config.mock else config.blend] * 3
    settings.store(_Sets).paths = {"validation": valid[0] if valid else (), "test": test[0] if test else ()}


@patch.after(f"{_TRAINING}:build_train_valid_test_data_loaders", name=_BY_NAME)
def name_and_measure_the_sets(loaders: tuple[object, list[DataLoader[Any]] | None, object], settings: Settings) -> None:
    """Rank 0 tells the others, of which some may read no data."""
    import torch.distributed as dist
    from megatron.training.global_vars import get_run_config, get_train_state

    sets, config, built = settings.store(_Sets), get_run_config().validation, loaders[1] or []
    if sets.names or not get_train_state().do_valid:
        return
    shared: list[Any] = [sets.paths, [_batches(loader) if config.full_validation else 0 for loader in built]]
    dist.broadcast_object_list(shared, 0)
    sets.paths, sets.batches = shared
    sets.names = _names(config, sets.paths.get("validation", ()), len(sets.batches))


def _batches(loader: DataLoader[Any] | None) -> int:
    from yunmo_megatron.training.evaluation_data import WholeBatches

    dataset = getattr(loader, "dataset", None)
    return dataset.batches if isinstance(dataset, WholeBatches) else len(loader or ())


def _names(config: ValidationConfig, paths: Sequence[str], count: int) -> list[str]:
    if given := config.validation_set_names:
        check_set_names(given, count, apart=config.multiple_validation_sets)
        return list(given)
    if count == 1:
        return [name_of_blend(paths) or "validation"]
    return names_of(paths) if len(paths) == count else [str(index) for index in range(count)]


@patch.wrap(f"{_TRAINING}:build_train_valid_test_data_iterators")
def keep_eval_iters(original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object) -> Any:
    """Stock overwrites it with the sets' lengths, and fails on those in the test split and the next virtual stage."""
    from megatron.training.global_vars import get_run_config

    with _changed(config := get_run_config().validation, eval_iters=config.eval_iters):
        return original(*args, **kwargs)


@patch.wrap(f"{_TRAINING}:evaluate_and_print_results", name=_BY_NAME)
def evaluate_each_set(
    original: Callable[..., None],
    settings: Settings,
    prefix: str,
    forward_step_func: Callable[..., Any],
    data_iterator: object,
    model: list[MegatronModule],
    iteration: int,
    *args: object,
    **kwargs: object,
) -> None:
    from megatron.training.global_vars import get_run_config

    from yunmo_megatron.gathering import distinct_values

    sets, config, job = settings.store(_Sets), get_run_config().validation, Job.of(settings)
    split: SplitName = "test" if kwargs.get("is_test") else "validation"
    whole = config.full_validation and split == "validation" and bool(sets.batches)
    apart = config.multiple_validation_sets and split == "validation"
    if sets.out_of_time or (whole and sets.evaluated_whole_at == iteration):  # at a run's end it would only repeat
        return
    if split == "test":
        names = [name_of_blend(sets.paths.get(split, ())) or split]
        kwargs["write_to_tensorboard"] = False  # stock would draw it as a point of the validation curve
        if not config.eval_iters:
            return job.say("The test split is not evaluated: that takes --eval-iters batches, and it is 0.")
    else:
        names = sets.names or [split]
    batches = sets.batches if whole else [config.eval_iters] * len(names)
    sets.results = []
    with _changed(
        config,
        full_validation=False,
        multiple_validation_sets=apart,
        eval_iters=batches if apart else batches[0],
        validation_set_names=config.validation_set_names if apart else None,
    ):
        iterators = _by_set(data_iterator, len(names), len(model)) if apart else data_iterator
        original(prefix, forward_step_func, iterators, model, iteration, *args, **kwargs)
    sets.evaluated_whole_at = iteration if whole else None
    results = next((own for own in distinct_values(sets.results) if any(own)), [])
    job.on_evaluated(split, [SetLoss(name, *found) for name, found in zip(names, results, strict=False) if found])
    if sets.out_of_time:
        job.say(f"--exit-duration-in-mins cut the evaluation at step {iteration} short.")


def _by_set(iterators: object, sets: int, chunks: int) -> list[object]:
    """Megatron has a list of the sets' iterators for each virtual stage, and evaluates as if it were the reverse."""
    if chunks > 1 and isinstance(iterators, list):
        return [list(stages) for stages in zip(*(_by_set(own, sets, 1) for own in iterators), strict=True)]
    return iterators if isinstance(iterators, list) else [iterators] * sets


@patch.wrap(f"{_TRAINING}:evaluate", name=_BY_NAME)
def evaluate_one_set(original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object) -> Any:
    sets = settings.store(_Sets)
    sets.results.append(None)
    *_, sets.out_of_time = result = original(*args, **kwargs)
    return result


@patch.rewrite(
    f"{_TRAINING}:evaluate",
    "numerator, denominator = total_loss_dict[key]",
    after="keep_the_result(key, numerator, denominator)",
    name=_BY_NAME,
)
def keep_the_result(settings: Settings, key: str, total: Tensor, tokens: Tensor) -> None:
    if key == "lm loss":
        settings.store(_Sets).results[-1] = float(total / tokens.clamp(min=1)), int(tokens)


# In 32 bits, a count of tokens is no longer exact beyond 16 million.
patch.rewrite(f"{_TRAINING}:evaluate", "torch.float", becomes="torch.float64", name="sum_in_64_bits")


@contextmanager
def _changed(config: ValidationConfig, **values: object) -> Iterator[None]:
    before = {key: getattr(config, key) for key in values}
    vars(config).update(values)
    try:
        yield
    finally:
        vars(config).update(before)
