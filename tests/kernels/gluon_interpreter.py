"""Importing this lets Triton's interpreter run Gluon kernels that are defined afterwards, if they use no partitions.

Layouts are ignored, and copies and products end at once, so this checks arithmetic, indices and the barriers' counts,
but no ordering. New shared memory holds NaN.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia import hopper as host
from triton.runtime import interpreter

_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Shared:
    """Shared memory, as a view of a NumPy array. bf16 is held as its bits."""

    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, list(data.shape)

    def index(self, index):
        assert 0 <= int(index) < len(self.data)
        return Shared(self.data[int(index)], self.dtype)

    def permute(self, order):
        return Shared(self.data.transpose(order), self.dtype)

    def load(self, layout=None):
        return tl.tensor(interpreter.TensorHandle(self.data.copy(), self.dtype), tl.block_type(self.dtype, self.shape))

    def store(self, x):
        assert x.dtype == self.dtype and list(x.handle.data.shape) == self.shape
        self.data[...] = x.handle.data


class Descriptor:
    layout = padding = None

    def __init__(self, tensor, block_shape, layout):
        assert tensor.data_ptr() % 16 == 0 and all(s * tensor.element_size() % 16 == 0 for s in tensor.stride()[:-1])
        self.base, self.block_shape, self.dtype = tensor.detach(), block_shape, _TYPES[tensor.dtype]


def allocate(dtype, shape, layout, value=None):
    kind = interpreter._get_np_dtype(dtype)
    shape = [int(size) for size in shape]
    if dtype == tl.int64:  # a barrier: the bytes still awaited, and the uses completed
        return Shared(np.zeros((shape[0], 2), kind), dtype)
    memory = Shared(np.full(shape, 0x7FC0 if dtype == tl.bfloat16 else np.nan, kind), dtype)
    if value is not None:
        memory.store(value)
    return memory


def expect(barrier, size, wanted=True):
    assert barrier.data[0] == 0
    barrier.data[0] = int(size) if wanted else 0


def load_tile(source, corner, barrier, buffer, wanted=True):
    if wanted:
        part = source.base[tuple(slice(int(at), int(at) + n) for at, n in zip(corner, buffer.shape, strict=True))]
        buffer.data[...] = 0
        bits = part.contiguous().view(-1).view(torch.uint8).numpy().view(buffer.data.dtype)
        buffer.data[tuple(map(slice, part.shape))] = bits.reshape(part.shape)
        barrier.data[0] -= buffer.data.nbytes
        assert barrier.data[0] >= 0, "more bytes than expected"
        barrier.data[1] += barrier.data[0] == 0


def wait(barrier, parity):
    assert barrier.data[0] == 0 and barrier.data[1] % 2 != int(parity), "this would wait for ever"


def multiply(left, right, total, use_acc=True):
    left, right = (x.load() if isinstance(x, Shared) else x for x in (left, right))
    assert left.dtype == right.dtype
    return tl.dot(left, right, total if use_acc else None)


def assembly(code, constraints, arguments, dtype, is_pure, pack):
    return 1.0 / arguments[0] if code.startswith("rcp") else arguments[0].to(dtype)


def jit(function=None, **options):
    if function is None:
        return jit
    function.__globals__["tl"] = tl  # the interpreter looks for it there
    return triton.jit(function)


def type_name(annotation, stock=triton.runtime.jit._normalize_ty):
    return "constexpr" if annotation == "gl.constexpr" else stock(annotation)


def nothing(*arguments):
    pass


def _as_in_triton(name):
    return lambda *arguments: getattr(tl, name)(*arguments)


for _name in ("abs", "cdiv", "exp", "exp2", "load", "max", "maximum", "minimum", "num_programs", "program_id", "rsqrt"):
    setattr(gl, _name, _as_in_triton(_name))
for _name in ("static_range", "store", "sum", "where", "zeros_like"):
    setattr(gl, _name, _as_in_triton(_name))
gluon.jit, gluon.constexpr_function, tl.block_type.layout = jit, lambda function: nothing, None
gl.arange, gl.zeros = lambda start, end, _: tl.arange(start, end), lambda shape, dtype, _: tl.zeros(shape, dtype)
gl.convert_layout, gl.inline_asm_elementwise, gl.allocate_shared_memory = lambda x, _: x, assembly, allocate
hopper.mbarrier.invalidate = nothing
gl.barrier = gl.SliceLayout = gl.DotOperandLayout = hopper.fence_async_shared = hopper.mbarrier.init = nothing
hopper.mbarrier.expect, hopper.mbarrier.wait, hopper.tma.async_load = expect, wait, load_tile
triton.runtime.jit._normalize_ty = type_name
hopper.warpgroup_mma, host.TensorDescriptor.from_tensor = multiply, Descriptor
