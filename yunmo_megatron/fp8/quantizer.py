"""An FP8 recipe, and all that is kept between calls: this step's weights, guesses of scales, and statistics."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from yunmo_megatron.fp8 import operands, reference
from yunmo_megatron.fp8.operands import Format, Granularity, Quantized
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices, Request, Source

Recipe = Literal["tensorwise", "blockwise"]


def obstacle(device: torch.device, recipe: Recipe) -> str | None:
    """Why this device cannot run the recipe, or None if it can. A CPU runs the reference."""
    if device.type != "cuda":
        return None
    capability, name = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    if torch.version.hip or capability < (9, 0):
        return f"it needs FP8 tensor cores of compute capability 9.0 or later, as an H100 has, and this is {name}"
    if recipe == "blockwise" and capability[0] != 9:
        return f"cuBLAS has blocks of 128 only on Hopper, and this is {name}"
    if recipe == "blockwise" and tuple(map(int, str(torch.version.cuda).split(".")[:2])) < (12, 9):
        return f"block scales need a PyTorch built for CUDA 12.9 or later, and this one is for {torch.version.cuda}"
    return None


def operations_for(tensor: Tensor) -> ModuleType:
    """The module that computes on this tensor's device: `gpu` or `reference`."""
    if not tensor.is_cuda:
        return reference
    from yunmo_megatron.fp8 import gpu

    return gpu


class _Cached(NamedTuple):
    quantized: Quantized
    versions: list[int]
    """PyTorch's counts of the weights' changes in place."""
    watches: Sequence[object]
    """Weak references that drop this entry when a weight's memory is freed, before another can get its address."""


class Quantizer:
    """Quantizes the operands of a model's products. One serves any number of layers.

    Args:
        recipe: "tensorwise" gives each tensor one scale. "blockwise" is DeepSeek-V3's (arXiv:2412.19437): a scale for
            each 128 x 128 of a weight, and for each 128 entries of anything else, along the dimension that is summed.
        gradients: The format of gradients; weights and activations are always E4M3. E5M2 has more range and a bit
            less precision, and needs a scale a tensor.
        fast_input_gradients: Whether tensor cores keep the whole sum for an input's gradient, as in the forward pass.
        call_cublaslt: Whether to call cuBLASLt directly, on a GPU with a scale a tensor. Large forward products then
            get faster kernels, and a weight's gradient is added to its buffer by the product itself.
    """

    def __init__(
        self,
        recipe: Recipe = "tensorwise",
        gradients: Literal["e4m3", "e5m2"] = "e4m3",
        *,
        fast_input_gradients: bool = False,
        call_cublaslt: bool = False,
    ) -> None:
        if recipe not in ("tensorwise", "blockwise"):
            raise ValueError(f"recipe must be 'tensorwise' or 'blockwise', got {recipe!r}")
        allowed = ("e4m3",) if recipe == "blockwise" else ("e4m3", "e5m2")
        if gradients not in allowed:
            raise ValueError(f"{recipe} gradients must be {' or '.join(allowed)}, got {gradients!r}")
        self.recipe, self.fast_input_gradients, self.call_cublaslt = recipe, fast_input_gradients, call_cublaslt
        self.format = operands.E4M3
        self.gradient_format = operands.E5M2 if gradients == "e5m2" else operands.E4M3
        self._weights: dict[Hashable, _Cached] | None = None
        self._guesses: dict[Hashable, Tensor] = {}
        self._tallies: dict[torch.device, Tensor] = {}
        self._tensors = 0

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        """A promise that no weight changes unseen after its first use inside, so that each is quantized only once.

        A change in place is seen, unless it goes through `.data` or another tensor on the same memory, as an
        optimizer's may. Outside, a weight is therefore quantized at every use.
        """
        outer, self._weights = self._weights, {}
        try:
            yield
        finally:
            self._weights.clear()  # its entries refer back to it
            self._weights = outer

    def weights(self, weights: Sequence[Tensor], parts: int) -> Quantized:
        """Equally shaped weights, one below the other. Each of the `parts` of each is padded to whole blocks."""
        first, cache = weights[0], self._weights
        key = *map(Tensor.data_ptr, weights), first.shape, first.stride(), parts  # the same for a weight's aliases
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
        if cache and (cached := cache.get(key)) and cached.versions == versions:
            return cached.quantized
        if other := next((weight.shape for weight in weights if weight.shape != first.shape), None):
            raise ValueError(f"experts' weights must have one shape, got {tuple(first.shape)} and {tuple(other)}")
        matrix = first if len(weights) == 1 else torch.cat(list(weights))
        rows = Rows.equal(len(weights) * parts, len(first) // parts, first.device)
        quantized = self.quantize(Matrices([matrix]), rows, first, "weight", self.format)
        if cache is not None:  # an adapter may compute a new weight for each call, and those must not pile up
            watches = [weakref.ref(weight.untyped_storage(), lambda _: cache.pop(key, None)) for weight in weights]
            cache[key] = _Cached(quantized, versions, watches)
        return quantized

    def quantize(
        self,
        source: Source,
        rows: Rows,
        weight: Tensor,
        role: str,
        form: Format,
        *,
        plain: bool = True,
        transposed: bool = True,
        group: ProcessGroup | None = None,
    ) -> Quantized:
        """One operand of the products with `weight`. Its `role` and the weight say whose last scale is the guess."""
        device, site = weight.device, (weight.device, weight.data_ptr(), role)
        if site not in self._guesses:
            self._guesses[site] = _counters(1, torch.int32, device)
        block: Granularity = "square" if role == "weight" else "vector"
        self._tensors += 1
        request = Request(
            rows=rows,
            format=form,
            granularity="tensor" if self.recipe == "tensorwise" else block,
            plain=plain,
            transposed=transposed,
            guess=self._guesses[site],
            tally=self._tally(device),
            group=group,
        )
        return operations_for(weight).quantize(source, request)

    def take_statistics(self, device: torch.device, group: ProcessGroup | None = None) -> dict[str, Tensor]:
        """Three shares since the last call, over the ranks of `group`. The host does not wait for them.

        "underflow" is that of the values, other than zero, which became zero. "overflow" is that of the tensors which
        outgrew their guessed scale, and "requantized" of those whose guess was wrong either way. No value is clipped:
        both kinds were quantized again.
        """
        tally = self._tally(device)
        counts = torch.cat([tally, tally.new_full((1,), self._tensors)])
        tally.zero_()
        self._tensors = 0
        if group is not None:
            dist.all_reduce(counts, group=group)
        totals = counts.clamp(min=1)
        overflow, requantized = counts[2:4] / totals[4]
        return {"underflow": counts[0] / totals[1], "overflow": overflow, "requantized": requantized}

    def _tally(self, device: torch.device) -> Tensor:
        if device not in self._tallies:
            self._tallies[device] = _counters(4, torch.int64, device)
        return self._tallies[device]


def _counters(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that training can still change in place if an evaluation in inference mode made them."""
    with torch.inference_mode(False):
        return torch.zeros(size, dtype=dtype, device=device)
