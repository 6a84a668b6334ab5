"""Whether a fast path may go round a module: read its weight and add to its gradient, without calling it."""

from collections.abc import Iterable

from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from yunmo_megatron import Settings
from yunmo_patches.mcore.fp8.linears import IN_FP8
from yunmo_patches.mcore.hybrid_spec import ReplicatedLinear
from yunmo_patches.mcore.zero_centred_norm import ZeroCentredRMSNorm

_FP8 = frozenset(IN_FP8.values())
_PLAIN = frozenset(
    {ColumnParallelLinear, RowParallelLinear, ReplicatedLinear, nn.Conv1d, nn.RMSNorm, ZeroCentredRMSNorm, *_FP8}
)
_TE_WRAPPERS = "megatron.core.extensions.transformer_engine"
_PLAIN_TE = frozenset(
    {
        *((_TE_WRAPPERS, name) for name in ("TELinear", "TEColumnParallelLinear", "TERowParallelLinear")),
        ("transformer_engine.pytorch.module.rmsnorm", "RMSNorm"),
    }
)


def why_not_bypass(modules: Iterable[nn.Module], settings: Settings, *, in_fp8: bool = False) -> str | None:
    """The reason why one of these linear layers, norms or convolutions has to be called; None if none has.

    Calling is needed wherever a module does more than the plain operation with its `.weight`.

    Args:
        in_fp8: A promise that the caller multiplies in FP8 wherever a module is an `Fp8Linear`.
    """
    if settings.run and settings.run.weight_sharding_flags:
        return "sharded weights"
    for module in modules:
        if reason := "FP8" if type(module) in _FP8 and not in_fp8 else _why_not_bypass(module):
            return reason
    return None


def is_hooked(module: nn.Module) -> bool:
    """Whether anyone watches or changes its calls. The data-parallel wrapper's hook only waits for the weights."""
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks or "forward" in vars(module):
        return True
    origins = (getattr(hook, "__module__", None) for hook in module._forward_pre_hooks.values())
    return any(origin != DistributedDataParallel.__module__ for origin in origins)


def is_plain(module: nn.Module) -> bool:
    """Whether its class is a linear layer, norm or convolution of Megatron's, PyTorch's or Transformer Engine's."""
    kind = type(module)
    return kind in _PLAIN or (kind.__module__, kind.__name__) in _PLAIN_TE


def _why_not_bypass(module: nn.Module) -> str | None:
    attributes, weight = vars(module), module._parameters.get("weight")  # getattr on a module is slow
    if not is_plain(module):
        fused = "layer_norm_weight" in module._parameters
        return "Transformer Engine's fused norm and linear layer" if fused else f"a {type(module).__name__}"
    if module._modules:
        return "adapters"
    if is_hooked(module):
        return "hooks"
    if attributes.get("gtp_remat_size", 1) > 1 or hasattr(weight, "__fsdp_param__"):
        return "sharded weights"
    if weight is not None and type(weight) not in (nn.Parameter, Tensor):
        return "sharded or quantized weights"
    if type(module).__module__ == _TE_WRAPPERS:
        config = attributes["config"]
        if config.fp8 or config.fp4 or attributes.get("te_quant_params") is not None:
            return "FP8 or FP4"
        if config.tp_comm_overlap or config.delay_wgrad_compute:
            return "Transformer Engine's overlap of communication"
    return None
