"""Build the validation sets as Megatron's flags describe them: apart or blended, in part or each token once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry import Patch, Settings

if TYPE_CHECKING:
    import numpy as np
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset
    from megatron.core.datasets.megatron_dataset import MegatronDataset

patch = Patch("launcher-validation-data", order=1000)
_DATASETS, _TRAINING = "megatron.core.datasets", "megatron.training.training"
_BUILDER = f"{_DATASETS}.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder"
_WHOLE, _SEVERAL = "count_each_token_once", "several_sets_in_part"
patch.uses(f"{_BUILDER}.build_generic_dataset", "cls", "is_built_on_rank", "synchronize_ranks")


@patch.wrap(f"{_BUILDER}.__init__", name="build_each_set_by_itself")
def accept_weights_in_a_full_validation(
    original: Callable[..., None],
    settings: Settings,
    self: BlendedMegatronDatasetBuilder,
    cls: type[MegatronDataset],
    sizes: list[int | None],
    *args: object,
    **kwargs: object,
) -> None:
    original(self, cls, [sizes[0], sizes[1] or 0, *sizes[2:]], *args, **kwargs)
    self.sizes = sizes


@patch.wrap(f"{_BUILDER}.build")
def build_each_set_by_itself(
    original: Callable[..., Any], settings: Settings, self: BlendedMegatronDatasetBuilder
) -> Any:
    """Stock keeps only `--valid-data-path`'s sets apart, and cannot go once through a blend that has weights."""
    from megatron.core.datasets.utils import Split

    from yunmo_megatron.training.evaluation_data import join

    config, sizes, apart = self.config, self.sizes, self.config.multiple_validation_sets
    if config.blend:
        prefixes, weights = config.blend
        blended = config.split_matrix[1] and (weights or len(prefixes) > 1)
    else:
        prefixes, weights = (config.blend_per_split or [None] * 3)[1] or ((), None)
        blended = len(prefixes) > 1 and not apart
    if not (blended and sizes[1] != 0 and (apart or (config.full_validation and weights))):
        return original(self)
    self.sizes = [sizes[0], 1, sizes[2]]  # a blend of one sample shows which documents each set has
    train, blend, test = original(self)
    self.sizes, sets = sizes, []
    for part in blend.datasets if blend is not None else [None] * len(prefixes):
        source = (part.dataset, part.dataset_path, part.indices) if part is not None else ()
        sets.append(
            self.build_generic_dataset(self.cls, self.is_built_on_rank, True, *source, sizes[1], Split.valid, config)
        )
    return [train, sets if apart else join(sets), test]


def _is_read_whole(dataset: MegatronDataset) -> bool:
    return bool(dataset.config.full_validation) and dataset.index_split.name == "valid"


@patch.after(f"{_DATASETS}.megatron_dataset:MegatronDataset.__init__", name=_WHOLE)
def keep_the_last_partial_sample(dataset: MegatronDataset, settings: Settings) -> None:
    """Its indices get a name of their own in the cache, since stock's name does not tell the two kinds apart."""
    if _is_read_whole(dataset):
        dataset.config.drop_last_partial_validation_sequence = False
        dataset.unique_identifiers["whole"] = True
        described = f"{dataset.unique_description} whole".encode()
        dataset.unique_description_hash = hashlib.md5(described, usedforsecurity=False).hexdigest()


@patch.rewrite(
    f"{_DATASETS}.gpt_dataset:GPTDataset._build_document_sample_shuffle_indices",
    "from megatron.core.datasets import helpers",
    before="keep_the_stored_order(self, document_index)",
    name=_WHOLE,
)
def keep_the_stored_order(settings: Settings, dataset: GPTDataset, documents: np.ndarray[Any, Any]) -> None:
    """The loss of a whole set then does not depend on `--seed`."""
    if _is_read_whole(dataset):
        documents.sort()


@patch.before("megatron.training.datasets.data_samplers:build_pretraining_data_loader", "dataset", "consumed_samples")
def fit_the_set_to_the_batches(arguments: dict[str, Any], settings: Settings) -> None:
    """Stock runs out of a blend that is smaller than all the evaluations together, and fails on the next batch."""
    from megatron.training.global_vars import get_run_config

    from yunmo_megatron.training.evaluation_data import Repeated, WholeBatches, split_of

    config, dataset = get_run_config(), arguments["dataset"]
    validation, kind, split = config.validation, config.data.dataloader.dataloader_type, split_of(dataset)
    if split is None or split.name == "train" or kind == "external":
        return
    whole = split.name == "valid" and validation.full_validation
    if not len(dataset):
        if split.name == "valid" and (whole or validation.eval_iters):
            raise ConfigError("A validation set is too short for one sample. Give it more text, or a larger share.")
    elif whole:
        arguments["dataset"] = WholeBatches(dataset, validation.eval_global_batch_size)
    elif kind != "cyclic":
        arguments["dataset"] = Repeated(dataset)


# Megatron keeps one count of the validation samples that were read. Each of the sets has given an equal part.
_LOADERS = f"{_TRAINING}:build_train_valid_test_data_loaders"
patch.rewrite(
    _LOADERS,
    "raise NotImplementedError('--multiple-validation-sets currently requires --full-validation')",
    becomes="pass",
    name=_SEVERAL,
)
patch.rewrite(
    _LOADERS,
    "train_state.consumed_valid_samples",
    becomes="train_state.consumed_valid_samples // len(valid_ds)",
    name=_SEVERAL,
)
# Under a script, some ranks have no loader.
patch.rewrite(
    f"{_TRAINING}:build_train_valid_test_data_iterators",
    "len(valid_dataloaders[0])",
    becomes="len(valid_dataloaders[0] or ())",
    name=_WHOLE,
)
