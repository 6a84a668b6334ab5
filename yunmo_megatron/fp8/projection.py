"""One weight, or one for each expert, as the steps from which FP8's forward and backward passes are put together."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from yunmo_megatron.fp8 import cublas
from yunmo_megatron.fp8.exchange import Exchange, ranks, start_gather, start_sum
from yunmo_megatron.fp8.operands import Operand, Quantized, padded
from yunmo_megatron.fp8.quantizer import Quantizer, operations_for
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices, Source
from yunmo_megatron.memory.gradients import WeightGradient, stay_out_of_graph


class Projection:
    """The products of one call with one weight.

    Args:
        weights: One `[out_features, in_features]`; if `rows` has `edges` for experts, one for each.
        rows: The tokens that are multiplied, those of other sequence-parallel ranks included.
        parts: The number of equal parts of the output features, each of which is padded to whole blocks.
        exclusive: As in `WeightGradient.finish`.
    """

    def __init__(
        self, quantizer: Quantizer, weights: Sequence[Tensor], rows: Rows, parts: int, exclusive: bool
    ) -> None:
        self.quantizer, self.weights, self.rows, self.parts, self.exclusive = quantizer, weights, rows, parts, exclusive
        self.weight, self.operations = weights[0], operations_for(weights[0])
        self.trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        with torch.no_grad():
            self.quantized = quantizer.weights(weights, parts)

    def quantize_input(
        self, source: Source, gather: ProcessGroup | None = None, *, save: bool = True
    ) -> tuple[Operand, list[Tensor]]:
        """The operand for `forward`, and what to save for `backward`: the transpose of this rank's tokens alone."""
        quantizer, rows = self.quantizer, self._own_rows(gather)
        plain, transposed = quantizer.quantize(
            source, rows, self.weight, "input", quantizer.format, transposed=self.trains and save, group=gather
        )
        assert plain is not None
        return start_gather(plain, gather, 0)(), [transposed.data, transposed.scales] if transposed else []

    def transposed_input(self, source: Source) -> Operand:
        """The operand for `weight_gradients`, if `quantize_input` did not save it."""
        quantizer = self.quantizer
        _, transposed = quantizer.quantize(source, self.rows, self.weight, "input", quantizer.format, plain=False)
        assert transposed is not None
        return transposed

    def quantize_gradient(self, source: Source, gather: ProcessGroup | None = None) -> Quantized:
        """The output's gradient, for `backward`."""
        quantizer, rows = self.quantizer, self._own_rows(gather)
        # With one scale, transposing the gathered gradient halves the traffic.
        afterwards = gather is not None and quantizer.recipe == "tensorwise"
        plain, transposed = quantizer.quantize(
            *(source, rows, self.weight, "gradient", quantizer.gradient_format),
            transposed=self.trains and not afterwards,
            group=gather,
        )
        assert plain is not None
        plain = start_gather(plain, gather, 0)()
        if self.trains and afterwards:
            return Quantized(plain, plain._replace(data=self.operations.transpose(plain.data)))
        return Quantized(plain, transposed and start_gather(transposed, gather, 1)())

    def forward(self, x: Operand, *, trim: bool) -> Tensor:
        """All output features, with their padding and the rows' unless `trim`, which needs `parts` to be 1."""
        return self._multiply(x, self.quantized.plain, True, len(self.weight) if trim else None)

    def forward_part(self, x: Operand, index: int) -> Tensor:
        """One part of the output features, without padding."""
        assert self.quantized.plain is not None
        width = len(self.weight) // self.parts
        band = self.quantized.plain.band(index * padded(width), (index + 1) * padded(width))
        return self._multiply(x, band, True, width)

    def backward(
        self, dout: Quantized, saved: Sequence[Tensor], exchange: Exchange, *, trim: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The input's gradient, and what autograd is to get for each weight. Communication overlaps the products."""
        assert dout.plain is not None
        if self.trains:
            inputs = start_gather(Operand(saved[0], saved[1], dout.plain.granularity), exchange.gather_input, 1)
        dx = self.input_gradient(dout.plain, trim=trim)
        x = inputs() if self.trains else None
        summed = start_sum(dx, exchange.gather_input, exchange.sum_input_gradient)
        dweights = self.weight_gradients(dout.transposed, x) if dout.transposed and x else [None] * len(self.weights)
        return summed(), dweights

    def input_gradient(self, dout: Operand | None, *, trim: bool) -> Tensor:
        assert dout is not None
        return self._multiply(dout, self.quantized.transposed, False, self.weight.shape[1] if trim else None)

    def _own_rows(self, group: ProcessGroup | None) -> Rows:
        return self.rows if group is None else Rows.equal(1, self.rows.count // ranks(group), self.weight.device)

    def _multiply(self, left: Operand, right: Operand | None, forward: bool, trim_to: int | None) -> Tensor:
        fast = forward or self.quantizer.fast_input_gradients
        out = multiply(self.quantizer, left, right, self.weight.dtype, fast=fast)
        return out if trim_to is None else self.rows.trim(out, trim_to)

    def weight_gradients(self, dout: Operand, x: Operand) -> list[Tensor | None]:
        """From transposed operands. The result is what autograd is to get for each weight."""
        gradient = WeightGradient(self.weight)
        add_weight_gradient(gradient.total, dout, x, self.parts, in_product=self.quantizer.call_cublaslt)
        return [gradient.finish(exclusive=self.exclusive)]


class ExpertProjection(Projection):
    """Each group of `rows` is multiplied by a weight of its own."""

    def _multiply(self, left: Operand, right: Operand | None, forward: bool, trim_to: int | None) -> Tensor:
        dtype = self.weight.dtype
        return self.operations.grouped_product(left, right, self.rows, dtype, stacked=forward, trim_to=trim_to)

    def weight_gradients(self, dout: Operand, x: Operand) -> list[Tensor | None]:
        gradients = [WeightGradient(weight) for weight in self.weights]
        self.operations.add_grouped_products([each.total for each in gradients], dout, x, self.rows, self.parts)
        return [each.finish(exclusive=self.exclusive) for each in gradients]


class UnwatchedExpertProjection(ExpertProjection):
    """For weights that stay out of the autograd graph. Each has an fp32 `main_grad`, and no hook waits for it."""

    def weight_gradients(self, dout: Operand, x: Operand) -> list[Tensor | None]:
        totals = [weight.main_grad for weight in self.weights]  # type: ignore[attr-defined]
        self.operations.add_grouped_products(totals, dout, x, self.rows, self.parts)
        return []


def expert_projections(
    quantizer: Quantizer,
    x: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    rows: Rows,
    exclusive: bool,
    notify: bool,
) -> tuple[Projection, Projection, Sequence[Tensor]]:
    """Both projections, and the weights that autograd must see: all or none."""
    weights = (*gates_and_ups, *downs)
    watched = not stay_out_of_graph(weights, x, notify=notify)
    kind = ExpertProjection if watched else UnwatchedExpertProjection
    first, second = kind(quantizer, gates_and_ups, rows, 2, exclusive), kind(quantizer, downs, rows, 1, exclusive)
    return first, second, weights if watched else ()


def multiply(quantizer: Quantizer, left: Operand, right: Operand | None, dtype: torch.dtype, *, fast: bool) -> Tensor:
    """`left @ right.T`. With `fast`, tensor cores keep the whole sum."""
    assert right is not None
    if fast and quantizer.call_cublaslt and cublas.can_multiply(left, right, dtype):
        return cublas.fast_product(left, right)
    return operations_for(left.data).product(left, right, dtype, fast=fast)


def add_weight_gradient(total: Tensor, dout: Operand, x: Operand, parts: int = 1, *, in_product: bool = False) -> None:
    """`total += dout @ x.T`, for transposed operands, in fp32. With `in_product`, in one kernel where that can be."""
    if in_product and total.is_cuda and cublas.can_add(total, dout, x):
        cublas.add_product(total, dout, x)
        return
    sums = operations_for(total).product(dout, x, torch.float32, fast=False)
    total += Rows.equal(parts, len(total) // parts, total.device).trim(sums, total.shape[1])


def as_source(*tensors: Tensor) -> Matrices:
    """Tensors of `[..., features]`, as matrices with a row for each token."""
    return Matrices([tensor.flatten(0, -2) for tensor in tensors])


def shaped_like(matrix: Tensor, shape: torch.Size, first: int) -> Tensor:
    """`[first, *shape[1:-1], columns]`. It is no view, which a caller could not change in place."""
    return matrix.view(first, *shape[1:-1], matrix.shape[1]).detach()
