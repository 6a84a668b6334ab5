"""Elementwise operations in the fewest instructions, where the compiler would take more."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def narrow(x: gl.tensor) -> gl.tensor:
    """`x.to(bfloat16)` by pairs. Triton may convert singly, which is slow and can serialize matrix products."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    """`x.to(float32)`."""
    if x.dtype == gl.bfloat16:
        code: gl.constexpr = "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, -65536; }"
        x = gl.inline_asm_elementwise(code, "=r,=r,r", [x], gl.float32, True, 2)
    return x.to(gl.float32)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    """`1 / x`, for an x whose reciprocal is a normal number."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)
