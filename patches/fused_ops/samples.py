"""The host's count of a step's samples, without a wait for the GPU."""

from yunmo_megatron import Changes, Settings

changes = Changes()


@changes.rewrite(
    "megatron.training.training:_get_samples_seen_in_iteration",
    "torch.tensor([-1], dtype=torch.int64, device=torch.cuda.current_device())",
    becomes="torch.tensor([-1], device=count_samples_on_host(get_pg_size(pg_collection.pp)))",
)
def count_samples_on_host(settings: Settings, stages: int) -> str:
    """Only a pipeline sends this number anywhere. On the GPU, it makes the host wait for the whole backward pass."""
    return settings.device if stages > 1 else "cpu"
