"""Views of Megatron's datasets for evaluation: one that never runs out, and one that holds each sample once."""

from collections.abc import Sequence

import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.megatron_dataset import MegatronDataset
from megatron.core.datasets.utils import Split
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

Sample = dict[str, Tensor]


class Joined(ConcatDataset[Sample]):
    """Several validation datasets, end to end."""

    split = Split.valid


type Samples = MegatronDataset | BlendedDataset | Joined


def split_of(dataset: object) -> Split | None:
    """None for a dataset of a script's own kind."""
    if isinstance(dataset, MegatronDataset):
        return dataset.index_split
    return dataset.split if isinstance(dataset, BlendedDataset | Joined) else None


def join(datasets: Sequence[MegatronDataset | None]) -> Joined | None:
    """None on a rank that builds no datasets."""
    built = [dataset for dataset in datasets if dataset is not None]
    return Joined(built) if built else None


class Repeated(Dataset[Sample]):
    """`samples`, again and again."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.split = samples, split_of(samples)

    def __len__(self) -> int:
        return 1 << 62

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index % len(self.samples)]


class WholeBatches(Dataset[Sample]):
    """`samples`, and then samples that count for nothing, up to a whole number of global batches."""

    split = Split.test
    """Megatron then uses its plain sampler, at the evaluation's micro-batch size. Its sampler for a full validation
    ignores that size, and makes the ranks that have fewer samples read some twice."""

    def __init__(self, samples: Samples, batch_size: int) -> None:
        self.samples, self.batch_size = samples, batch_size
        self.batches = -(-len(samples) // batch_size)

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> Sample:
        if index < len(self.samples):
            return self.samples[index]
        filler = self.samples[index % len(self.samples)]
        return filler | {"loss_mask": torch.zeros_like(filler["loss_mask"])}
