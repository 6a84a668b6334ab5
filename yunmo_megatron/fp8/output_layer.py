"""The output layer's three matrix products in FP8, for `linear_cross_entropy`."""

from dataclasses import replace

from torch import Tensor

from yunmo_megatron.fp8 import operands
from yunmo_megatron.fp8.projection import add_weight_gradient, multiply
from yunmo_megatron.fp8.quantizer import Quantizer, operations_for
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices

_STRIP_TOKENS = 16_384
"""The tokens whose logits' gradient exists in FP8 at one time."""


class Fp8OutputProducts:
    """See `OutputProducts`.

    Most of a large vocabulary's probabilities are tiny beside the label's gradient, so their scale is as tight as can
    be; and with one scale they are in E5M2 whatever the other gradients are.
    """

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer
        wide = operands.E5M2 if quantizer.recipe == "tensorwise" else operands.E4M3
        self.gradient_format = replace(wide, step=1)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        quantizer, rows = self.quantizer, Rows.equal(1, len(hidden), hidden.device)
        x, _ = quantizer.quantize(Matrices([hidden]), rows, weight, "input", quantizer.format, transposed=False)
        assert x is not None
        out = multiply(quantizer, x, quantizer.weights([weight], 1).plain, hidden.dtype, fast=True)
        return rows.trim(out, len(weight))

    def backpropagate(
        self, dlogits: Tensor, scaled_hidden: Tensor, weight: Tensor, dhidden: Tensor, dweight: Tensor | None
    ) -> None:
        quantizer, transposed_weight = self.quantizer, self.quantizer.weights([weight], 1).transposed
        strips = (tensor.split(_STRIP_TOKENS) for tensor in (dlogits, scaled_hidden, dhidden))
        for gradient, hidden, out in zip(*strips, strict=True):
            rows = Rows.equal(1, len(hidden), hidden.device)
            plain, transposed = quantizer.quantize(
                Matrices([gradient]), rows, weight, "gradient", self.gradient_format, transposed=dweight is not None
            )
            product = operations_for(weight).product(plain, transposed_weight, out.dtype, fast=False)
            out.copy_(rows.trim(product, out.shape[1]))
            if dweight is not None and transposed is not None:
                _, x = quantizer.quantize(Matrices([hidden]), rows, weight, "scaled", quantizer.format, plain=False)
                assert x is not None
                add_weight_gradient(dweight, transposed, x, in_product=quantizer.call_cublaslt)
            del plain, transposed
