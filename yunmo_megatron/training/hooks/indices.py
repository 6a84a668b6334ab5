"""Let every node build a dataset's indices for itself."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yunmo_megatron.registry import Patch, Settings

if TYPE_CHECKING:
    from megatron.core.datasets.gpt_dataset import GPTDataset

patch = Patch("launcher-indices", order=1000)


# Stock lets only rank 0 build a dataset's indices, and so needs a cache that all nodes share.
_BUILD_INDICES = "megatron.core.datasets.gpt_dataset:GPTDataset._build_document_sample_shuffle_indices"
patch.rewrite(
    _BUILD_INDICES,
    "not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0",
    becomes="True",
    name="build_indices_on_any_rank",
)


@patch.wrap(_BUILD_INDICES)
def build_indices_one_rank_at_a_time(original: Callable[..., Any], settings: Settings, self: "GPTDataset") -> Any:
    from filelock import FileLock

    if not self.config.path_to_cache:
        return original(self)
    cache = Path(self.config.path_to_cache)
    cache.mkdir(parents=True, exist_ok=True)
    unfinished = cache / f"{self.unique_description_hash}.unfinished"
    with FileLock(cache / ".lock"):
        if unfinished.exists():  # a rank was killed while it wrote them
            for path in cache.glob(f"{self.unique_description_hash}-*"):
                path.unlink()
        if not any(cache.glob(f"{self.unique_description_hash}-*")):
            unfinished.touch()
        indices = original(self)
        unfinished.unlink(missing_ok=True)
    return indices
