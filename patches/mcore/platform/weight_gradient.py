"""The two functions of apex's `fused_weight_gradient_mlp_cuda`, on PyTorch's own matrix product."""

from torch import Tensor

from yunmo_megatron.memory.gradients import add_product


def wgrad_gemm_accum_fp32(inputs: Tensor, output_gradient: Tensor, main_grad: Tensor) -> None:
    add_product(main_grad, output_gradient.flatten(0, -2).T, inputs.flatten(0, -2))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
