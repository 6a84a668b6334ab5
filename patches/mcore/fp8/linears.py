"""Megatron's parallel linear layers, with their matrix products in FP8. This is the seam that projections go through.

They are classes of their own, so that a fast path which knows nothing of FP8 stands aside: see `why_not_bypass`.
"""

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from yunmo_megatron import fp8


class Fp8Linear(nn.Module):
    quantizer: fp8.Quantizer
    tp_group: ProcessGroup
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def adopt(cls, linear: nn.Module, quantizer: fp8.Quantizer) -> None:
        """Make `linear` an instance of this class. Its weights, their names and their sharding stay as they are."""
        linear.__class__ = cls
        vars(linear)["quantizer"] = quantizer

    def exchange(self) -> fp8.Exchange:
        """The tensor-parallel communication that goes with the products."""
        raise NotImplementedError

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **_: object) -> Tensor:
        fused = bool(self.gradient_accumulation_fusion)
        (out,) = fp8.linear(input, weight, self.quantizer, exchange=self.exchange(), exclusive=fused)
        return out if bias is None else out + bias


class Fp8ColumnParallelLinear(Fp8Linear, ColumnParallelLinear):
    @classmethod
    def adopt(cls, linear: Any, quantizer: fp8.Quantizer) -> None:
        super().adopt(linear, quantizer)
        linear.disable_grad_reduce |= linear.tp_group.size() == 1  # that idle step would compute a `DeferredNorm`

    def exchange(self) -> fp8.Exchange:
        if self.explicit_expert_comm:
            return fp8.Exchange()
        if self.sequence_parallel:
            return fp8.Exchange(gather_input=self.tp_group)
        return fp8.Exchange(sum_input_gradient=self.tp_group if self.allreduce_dgrad else None)


class Fp8RowParallelLinear(Fp8Linear, RowParallelLinear):
    def exchange(self) -> fp8.Exchange:
        scatters = self.sequence_parallel and not self.explicit_expert_comm and self.tp_group.size() > 1
        return fp8.Exchange(scatter_output=self.tp_group if scatters else None)

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        """Under sequence parallelism the product does the reduce-scatter, so that the backward pass gathers FP8."""
        if self.exchange().scatter_output is None:
            return RowParallelLinear.forward(self, input_)
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return self._forward_impl(input_, self.weight, added), returned


IN_FP8: dict[type, type[Fp8Linear]] = {
    ColumnParallelLinear: Fp8ColumnParallelLinear,
    RowParallelLinear: Fp8RowParallelLinear,
}
