"""What FP8 does once a step: weights keep their quantized copies while a schedule runs, and statistics are reported."""

from collections.abc import Callable
from typing import Any

from yunmo_megatron import Changes, Settings

changes = Changes()
_SCHEDULE = "megatron.core.pipeline_parallel.schedules:forward_backward"


@changes.wrap(f"{_SCHEDULE}_no_pipelining", proof=False)
@changes.wrap(f"{_SCHEDULE}_pipelining_with_interleaving", proof=False)
@changes.wrap(f"{_SCHEDULE}_pipelining_without_interleaving", proof=False)
def quantize_weights_once(original: Callable[..., Any], settings: Settings, **kwargs: object) -> Any:
    """A schedule runs all micro-batches of a step, and no optimizer."""
    import torch
    import torch.distributed as dist

    from yunmo_patches.mcore.fp8.layers import quantizer_of

    quantizer, training = quantizer_of(settings), not kwargs.get("forward_only")
    with quantizer.constant_weights():
        result = original(**kwargs)
    device = torch.device("cuda", torch.cuda.current_device()) if settings.device == "cuda" else torch.device("cpu")
    statistics = quantizer.take_statistics(device, dist.group.WORLD if training else None)
    if training:
        settings.metrics.update({f"fp8_{name}": share for name, share in statistics.items()})
    return result
