"""An FP8 product that adds into an fp32 matrix. cuBLASLt can do that, and PyTorch's `scaled_mm` cannot ask it to."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import torch
from torch import Tensor

from yunmo_megatron.fp8.operands import Operand

# The values of cublasLt.h's enumerations.
_TYPES = {torch.float32: 0, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_IN_FP32, _TRANSPOSED = 68, 1
_TRANSPOSE_A, _SCALE_A, _SCALE_B = 3, 17, 18
_WORKSPACE_LIMIT, _ALIGNMENT_C, _ALIGNMENT_D = 1, 7, 8
_WORKSPACE_BYTES, _ALIGNMENT = 32 << 20, 16


def can_add(total: Tensor, left: Operand, right: Operand) -> bool:
    """Whether the operands have one scale each and no padding in `total`, and cuBLASLt can write to that."""
    fits = total.shape == (len(left.data), len(right.data)) and total.dtype == torch.float32 and total.is_contiguous()
    return fits and left.granularity == right.granularity == "tensor" and total.data_ptr() % _ALIGNMENT == 0


def add_product(total: Tensor, left: Operand, right: Operand) -> None:
    """`total += left @ right.T` in one kernel, where `can_add` says so."""
    with torch.cuda.device(total.device):
        plan = _plan(total.device, *total.shape, left.data.shape[1], left.data.dtype, right.data.dtype)
        plan.run(total, left, right)


class Plan:
    """One size of product, as cuBLASLt is told of it.

    Its matrices are column-major, so it sees the transpose of each of ours. It therefore computes `A.T @ B`, with
    `right` as A and `left` as B, which is also the only form that it has for FP8.
    """

    def __init__(self, rows: int, columns: int, depth: int, left: torch.dtype, right: torch.dtype) -> None:
        self.operation = _create("MatmulDesc", c_int(_COMPUTE_IN_FP32), c_int(_TYPES[torch.float32]))
        _set("MatmulDesc", self.operation, _TRANSPOSE_A, c_int(_TRANSPOSED))
        self.a, self.b, self.c = (
            _create("MatrixLayout", c_int(_TYPES[dtype]), c_uint64(height), c_uint64(width), c_int64(height))
            for dtype, height, width in ((right, depth, columns), (left, depth, rows), (torch.float32, columns, rows))
        )
        self.preference = _create("MatmulPreference")
        _set("MatmulPreference", self.preference, _WORKSPACE_LIMIT, c_uint64(_WORKSPACE_BYTES))
        for attribute in (_ALIGNMENT_C, _ALIGNMENT_D):
            _set("MatmulPreference", self.preference, attribute, c_uint32(_ALIGNMENT))
        self._choice: ctypes.Array[c_uint64] | None = None

    def run(self, total: Tensor, left: Operand, right: Operand) -> None:
        handle, one, out = c_void_p(torch.cuda.current_blas_handle()), byref(c_float(1)), _address(total)
        _set("MatmulDesc", self.operation, _SCALE_A, _address(right.scales))
        _set("MatmulDesc", self.operation, _SCALE_B, _address(left.scales))
        choice = self._choice = self._choice or self._choose(handle)
        workspace = total.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
        _call(
            *("Matmul", handle, self.operation, one, _address(right.data), self.a, _address(left.data), self.b),
            *(one, out, self.c, out, self.c, choice, _address(workspace), c_size_t(_WORKSPACE_BYTES)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )

    def _choose(self, handle: c_void_p) -> "ctypes.Array[c_uint64]":
        """A `cublasLtMatmulHeuristicResult_t`: 96 bytes, which begin with the algorithm."""
        choice, found = (c_uint64 * 12)(), c_int()
        layouts = self.a, self.b, self.c, self.c
        _call("MatmulAlgoGetHeuristic", handle, self.operation, *layouts, self.preference, 1, choice, byref(found))
        if not found.value:
            raise RuntimeError("cuBLASLt has no FP8 product that adds to fp32 here. Switch off add_in_product.")
        return choice


@functools.lru_cache(maxsize=256)
def _plan(device: torch.device, rows: int, columns: int, depth: int, left: torch.dtype, right: torch.dtype) -> Plan:
    return Plan(rows, columns, depth, left, right)


class _Descriptor(c_void_p):
    """One of cuBLASLt's objects, which is destroyed with this one."""

    destroy: "ctypes._NamedFuncPointer"

    def __del__(self) -> None:
        if self.value:
            self.destroy(self)


@functools.cache
def library() -> ctypes.CDLL:
    """The copy that PyTorch has loaded."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}. Switch off add_in_product.")


def _create(kind: str, *arguments: object) -> c_void_p:
    descriptor = _Descriptor()
    descriptor.destroy = getattr(library(), f"cublasLt{kind}Destroy")
    _call(f"{kind}Create", byref(descriptor), *arguments)
    return descriptor


def _set(kind: str, descriptor: c_void_p, attribute: int, value: c_int | c_uint32 | c_uint64 | c_void_p) -> None:
    _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
