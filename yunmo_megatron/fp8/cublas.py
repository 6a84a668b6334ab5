"""FP8 products as cuBLASLt can run them, and PyTorch's `scaled_mm` cannot ask for.

One adds into an fp32 matrix. The other picks a faster kernel than the one that cuBLASLt ranks first.
"""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import torch
from torch import Tensor

from yunmo_megatron.fp8.operands import Operand
from yunmo_megatron.hopper import is_hopper
from yunmo_megatron.hopper.launching import current_stream, on_device

# The values of cublasLt.h's enumerations.
_TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_IN_FP32, _TRANSPOSED = 68, 1
_TRANSPOSE_A, _SCALE_A, _SCALE_B, _FAST_ACCUMULATION = 3, 17, 18, 25
_TILE, _CUSTOM_OPTION = 1, 5
_WORKSPACE_LIMIT, _ALIGNMENT_C, _ALIGNMENT_D = 1, 7, 8
_WORKSPACE_BYTES, _ALIGNMENT = 32 << 20, 16
_CANDIDATES, _LEAST_ENTRIES = 12, 1 << 23
"""A result with fewer entries is left to PyTorch, whose kernel may use small tiles or split the sum."""
_FASTER_TILES, _FASTER_OPTIONS = {20, 29, 165, 197, 201}, {1, 2}
"""What marks the faster kernels on Hopper: tiles from 112 x 128 to 176 x 128, with one of two custom options.

With fast accumulation cuBLASLt ranks them late, yet they give the same bits sooner: see `benchmarks.fp8_kernels`.
"""


def can_add(total: Tensor, left: Operand, right: Operand) -> bool:
    """Whether the operands have one scale each and no padding in `total`, and cuBLASLt can write to that."""
    fits = total.shape == (len(left.data), len(right.data)) and total.dtype == torch.float32 and total.is_contiguous()
    return fits and left.granularity == right.granularity == "tensor" and total.data_ptr() % _ALIGNMENT == 0


def add_product(total: Tensor, left: Operand, right: Operand) -> None:
    """`total += left @ right.T` in one kernel, where `can_add` says so."""
    with on_device(total.device):
        _plan_for(total, left, right).run(total, left, right)


def can_multiply(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    """Whether `fast_product` takes these operands, and gives this dtype."""
    plain = left.granularity == right.granularity == "tensor" and left.data.is_contiguous()
    large = left.data.shape[0] * right.data.shape[0] >= _LEAST_ENTRIES
    return plain and large and right.data.is_contiguous() and dtype == torch.bfloat16 and is_hopper(left.data.device)


def fast_product(left: Operand, right: Operand) -> Tensor:
    """`left @ right.T` in bf16, with the whole sum kept in the tensor cores."""
    out = left.data.new_empty(left.data.shape[0], right.data.shape[0], dtype=torch.bfloat16)
    with on_device(out.device):
        _plan_for(out, left, right).run(out, left, right)
    return out


class Plan:
    """One size of product, as cuBLASLt is told of it.

    Its matrices are column-major, so it sees the transpose of each of ours. It therefore computes `A.T @ B`, with
    `right` as A and `left` as B, which is also the only form that it has for FP8. An `out` of fp32 is added to; one of
    bf16 is overwritten, with fast accumulation.
    """

    def __init__(
        self, rows: int, columns: int, depth: int, left: torch.dtype, right: torch.dtype, out: torch.dtype
    ) -> None:
        self.adds = out == torch.float32
        self.one, self.keep = byref(c_float(1)), byref(c_float(self.adds))
        self.operation = _create("MatmulDesc", c_int(_COMPUTE_IN_FP32), c_int(_TYPES[torch.float32]))
        _set("MatmulDesc", self.operation, _TRANSPOSE_A, c_int(_TRANSPOSED))
        _set("MatmulDesc", self.operation, _FAST_ACCUMULATION, c_int8(not self.adds))
        self.a, self.b, self.c = (
            _create("MatrixLayout", c_int(_TYPES[dtype]), c_uint64(height), c_uint64(width), c_int64(height))
            for dtype, height, width in ((right, depth, columns), (left, depth, rows), (out, columns, rows))
        )
        self.preference = _create("MatmulPreference")
        _set("MatmulPreference", self.preference, _WORKSPACE_LIMIT, c_uint64(_WORKSPACE_BYTES))
        for attribute in (_ALIGNMENT_C, _ALIGNMENT_D):
            _set("MatmulPreference", self.preference, attribute, c_uint32(_ALIGNMENT))
        self._choice: ctypes.Array[c_uint64] | None = None

    def run(self, total: Tensor, left: Operand, right: Operand) -> None:
        handle, out = c_void_p(torch.cuda.current_blas_handle()), _address(total)
        _set("MatmulDesc", self.operation, _SCALE_A, _address(right.scales))
        _set("MatmulDesc", self.operation, _SCALE_B, _address(left.scales))
        choice = self._choice = self._choice or self._choose(handle)
        workspace = total.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
        _call(
            *("Matmul", handle, self.operation, self.one, _address(right.data), self.a, _address(left.data), self.b),
            *(self.keep, out, self.c, out, self.c, choice, _address(workspace), c_size_t(_WORKSPACE_BYTES)),
            c_void_p(current_stream(total.device)),
        )

    def _choose(self, handle: c_void_p) -> "ctypes.Array[c_uint64]":
        """A `cublasLtMatmulHeuristicResult_t`: 96 bytes, which begin with the algorithm."""
        results, found = (c_uint64 * 12 * _CANDIDATES)(), c_int()
        problem = handle, self.operation, self.a, self.b, self.c, self.c, self.preference
        _call("MatmulAlgoGetHeuristic", *problem, 1 if self.adds else _CANDIDATES, results, byref(found))
        if not found.value:
            raise RuntimeError("cuBLASLt has no kernel for this FP8 product here. Switch off call_cublaslt.")
        return next(filter(_is_faster, results[: found.value]), results[0])


def _is_faster(choice: "ctypes.Array[c_uint64]") -> bool:
    tile, option = c_uint32(), c_uint32()
    for attribute, value in ((_TILE, tile), (_CUSTOM_OPTION, option)):
        _call("MatmulAlgoConfigGetAttribute", choice, attribute, byref(value), c_size_t(4), None)
    return tile.value in _FASTER_TILES and option.value in _FASTER_OPTIONS


def _plan_for(out: Tensor, left: Operand, right: Operand) -> Plan:
    """Each thread has its own, since a plan holds the addresses of the scales during a call."""
    dtypes = left.data.dtype, right.data.dtype, out.dtype
    return _plan(threading.get_ident(), out.device, *out.shape, left.data.shape[1], *dtypes)


@functools.lru_cache(maxsize=256)
def _plan(thread: int, device: torch.device, rows: int, columns: int, depth: int, *dtypes: torch.dtype) -> Plan:
    return Plan(rows, columns, depth, *dtypes)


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
        raise RuntimeError(f"cublasLt{name} failed with status {status}. Switch off call_cublaslt.")


def _create(kind: str, *arguments: object) -> c_void_p:
    descriptor = _Descriptor()
    descriptor.destroy = getattr(library(), f"cublasLt{kind}Destroy")
    _call(f"{kind}Create", byref(descriptor), *arguments)
    return descriptor


def _set(
    kind: str, descriptor: c_void_p, attribute: int, value: c_int8 | c_int | c_uint32 | c_uint64 | c_void_p
) -> None:
    _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
