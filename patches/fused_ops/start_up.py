"""Leaving out the compiled functions, and their warm-up, that the fused paths make needless."""

from collections.abc import Callable
from typing import Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import VALIDATE_ARGS

changes = Changes()


@changes.before(VALIDATE_ARGS, "args", proof=False)
def skip_needless_compilation(arguments: dict[str, Any], settings: Settings) -> None:
    """Without bias and dropout, the compiled bias-dropout-add is a single addition."""
    args = arguments["args"]
    args.bias_dropout_fusion &= args.add_bias_linear or args.hidden_dropout > 0


@changes.wrap("megatron.training.kernel_warmup:warmup_training_kernels", proof=False)
@changes.wrap("megatron.training.initialize:_warmup_jit_function", proof=False)
def skip_warm_up(original: Callable[..., None], settings: Settings, *args: object, **kwargs: object) -> None:
    """Stock's warm-up compiles functions that are not used, on tensors as long as the whole sequence."""
