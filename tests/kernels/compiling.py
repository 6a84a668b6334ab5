"""Compile our Triton and Gluon kernels for a Hopper GPU that need not be there: `python -m tests.kernels.compiling`.

Each kernel is reached through the function that launches it, on CPU tensors, so it gets the arguments of a real call.
It prints a JSON list, with each kernel's name, PTX, bytes of shared memory, what `ptxas` said, and what it lost.
"""

import contextlib
import io
import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.machine_code import disassemble, lost_operands
from yunmo_megatron.attention.block import Block
from yunmo_megatron.attention.max_logits_kernel import raise_max_logits
from yunmo_megatron.fused import experts, rotary, rows
from yunmo_megatron.hopper.attention_backward import attention_backward
from yunmo_megatron.hopper.attention_forward import attention_forward
from yunmo_megatron.hopper.softmax import softmax_in_product
from yunmo_megatron.hopper.swiglu import swiglu_block
from yunmo_megatron.hopper.symmetric import symmetric_chain
from yunmo_megatron.optim import chain, kernels


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launch_everything():
    q, kv, lse, index = zeros(256, 1, 8, 64), zeros(256, 1, 2, 64), torch.zeros(1, 8, 256), torch.arange(256)
    attention_forward(q, kv, kv, 0.125)
    attention_backward(q, q, kv, kv, q, lse, 0.125)
    for window in (None, 100):
        attention_backward(*(tensor.repeat(1, 1, 1, 2) for tensor in (q, q, kv, kv, q)), lse, 0.125, window)
    swiglu_block(zeros(256, 64).requires_grad_(), zeros(1024, 64), zeros(64, 512)).sum().backward()
    softmax_in_product(zeros(256, 64), zeros(1024, 64), index, 1000, zeros(256, 1024))
    square = zeros(2, 512, 512).half()
    kernels.symmetric_product(square, square, square, 1.0, 1.0, 1.0)
    kernels.scale_and_add(square.float(), square.mT, torch.ones(2), 0.5)
    kernels.normalized(square.float(), torch.float16)
    symmetric_chain(square, square[None], (chain.GRAM,))
    raise_max_logits(torch.zeros(8), 100.0, q, kv, lse, Block(scale=0.125, causal=True))
    for x in (q, q.clone(), q.half(), zeros(q.numel() + 1)[1:].view_as(q), zeros(256, 1, 8, 65)[..., :64]):
        rotary.rotate(x, torch.zeros(256, 64))
    rows.add_rows(torch.zeros(256, 64), zeros(256, 64), index)
    experts._add_to_each(list(torch.zeros(2, 64, 64)), zeros(2, 64, 64))


class Relaunch:
    """What `launching.launch` keeps. A later call of the same form must be one that Triton compiles alike."""

    def __init__(self, digest, digest_for):
        self.digest, self.digest_for = digest, digest_for

    def __getitem__(self, grid):
        return self.check

    def check(self, *arguments):
        assert self.digest_for(*arguments) == self.digest, f"a form stands for two kernels: {arguments}"


def main(launch):
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            kernel = run(self, *arguments, warmup=True, **options)
        if kernel.hash not in compiled:
            facts = {"ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared, "log": log.getvalue()}
            multiplies = "wgmma.mma_async" in facts["ptx"]  # disassembling is slow, and only products lose operands
            facts["lost"] = lost_operands(disassemble(kernel.asm["cubin"])) if multiplies else []
            compiled[kernel.hash] = {"name": self.__name__, **facts}
        return Relaunch(kernel.hash, lambda *again: run(self, *again, warmup=True, **options).hash)

    triton.JITFunction.run = compile_only
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)
    launch()
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(launch_everything)
