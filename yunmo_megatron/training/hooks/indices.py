"""Let every node build a dataset's indices for itself, and keep Megatron from passing over faults in the data."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.splits import Span, split_documents
from yunmo_megatron.registry import Patch, Settings

if TYPE_CHECKING:
    import numpy as np
    from megatron.core.datasets.blended_dataset import BlendedDataset
    from megatron.core.datasets.gpt_dataset import GPTDataset

patch = Patch("launcher-indices", order=1000)
_SAMPLED_LENGTHS = 1 << 14
"""From each end of a dataset's index. Every rank reads them, for every dataset."""


# Stock lets only rank 0 build the indices of a dataset or a blend, and so needs a cache that all nodes share.
_DATASET = "megatron.core.datasets.gpt_dataset:GPTDataset._build_document_sample_shuffle_indices"
_BLEND = "megatron.core.datasets.blended_dataset:BlendedDataset._build_indices"
for _target in (_DATASET, _BLEND):
    patch.rewrite(
        _target,
        "not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0",
        becomes="True",
        name="build_indices_on_any_rank",
    )


@patch.wrap(_DATASET, name="build_indices_one_rank_at_a_time")
def build_a_datasets_indices(original: Callable[..., Any], settings: Settings, self: "GPTDataset") -> Any:
    kind, cache = type(self).__name__, self.config.path_to_cache
    if not cache and not self.config.mock:
        cache = f"{self.dataset.path_prefix}/cache/{kind}_indices"
    kind = f"{kind}-{self.index_split.name}"
    if not self.config.mock and not Path(f"{cache}/{self.unique_description_hash}-{kind}-description.txt").exists():
        _name_by_contents(self)  # indices that stock Megatron has built are still found
    return _cached(partial(original, self), cache, self.unique_description_hash, kind)


def _name_by_contents(dataset: "GPTDataset") -> None:
    """Stock names indices by the dataset's path, and so cuts one that was made anew by the old documents' lengths."""
    lengths = dataset.dataset.sequence_lengths
    sample = b"%d:" % len(lengths) + lengths[:_SAMPLED_LENGTHS].tobytes() + lengths[-_SAMPLED_LENGTHS:].tobytes()
    dataset.unique_identifiers["lengths"] = digest = hashlib.sha256(sample).hexdigest()  # a blend's name follows
    dataset.unique_description_hash = hashlib.sha256(f"{dataset.unique_description_hash}{digest}".encode()).hexdigest()


@patch.wrap(_BLEND, name="build_indices_one_rank_at_a_time")
def build_a_blends_indices(original: Callable[..., Any], settings: Settings, self: "BlendedDataset") -> Any:
    kind, cache = f"{type(self).__name__}-{self.split.name}", self.config.path_to_cache
    return _cached(partial(original, self), cache, self.unique_description_hash, kind)


def _cached[T](load_or_build: Callable[[], T], folder: str | None, key: str, kind: str) -> T:
    """A rank that finds the files whole takes no lock and writes nothing, so the cache may be read-only."""
    from filelock import FileLock

    if not folder:
        return load_or_build()
    cache = Path(folder)
    first_file, unfinished = cache / f"{key}-{kind}-description.txt", cache / f"{key}.unfinished"
    if first_file.exists() and not unfinished.exists():  # in this order: the marker comes first and goes last
        return load_or_build()
    with ExitStack() as held:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cache / f"{key}.lock"))
        except OSError as error:
            raise ConfigError(
                f"{cache} has no indices for this run, and cannot be written: {error.strerror}. "
                "Give a --data-cache-path that can."
            ) from None
        if unfinished.exists():  # a rank was killed while it wrote them
            for path in cache.glob(f"{key}-*"):
                path.unlink()
        if not first_file.exists():
            unfinished.touch()
        indices = load_or_build()
        unfinished.unlink(missing_ok=True)
    return indices


@patch.rewrite(
    "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder._build_megatron_dataset_splits",
    "end = int(round(split[i][1] * float(num_elements)))",
    after="beg, end = give_each_split_a_document(split, sizes, num_elements, i, beg, end)",
)
def give_each_split_a_document(
    settings: Settings, spans: list[Span], samples: list[int | None], documents: int, index: int, start: int, stop: int
) -> tuple[int, int]:
    """The bounds of the split `index`. They are Megatron's, unless a split that is read would be empty."""
    counts = split_documents(spans, documents, [count != 0 for count in samples])
    if counts == split_documents(spans, documents, [False] * len(spans)):
        return start, stop
    return sum(counts[:index]), sum(counts[: index + 1])


@patch.before("megatron.core.datasets.gpt_dataset:GPTDataset._get_num_epochs", "self", "num_tokens_per_epoch")
def refuse_an_empty_split(arguments: dict[str, Any], settings: Settings) -> None:
    """Stock would count passes over it for ever."""
    dataset = arguments["self"]
    if dataset.num_samples and not arguments["num_tokens_per_epoch"]:
        raise ConfigError(
            f"The {dataset.index_split.name} split of {dataset.dataset_path} has no tokens. --split divides whole "
            "documents: change its shares, or give each split files of its own."
        )


@patch.after("megatron.core.datasets.indexed_dataset:IndexedDataset.get")
def keep_negative_ids_visible(ids: "np.ndarray[Any, Any]", settings: Settings) -> "np.ndarray[Any, Any] | None":
    """Megatron takes -1 for padding, and trains on a zero in its place. Any other negative id reaches our check."""
    ours = settings.run is not None and not settings.run.own_script
    return ids - (ids == -1) if ours and ids.dtype.kind == "i" else None
