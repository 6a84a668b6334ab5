"""FP8's kernels with no GPU: their results under Triton's interpreter, and the code that it compiles for Hopper."""

import ctypes
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.compare import assert_close
from yunmo_megatron import fp8
from yunmo_megatron.fp8 import cublas, reference
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices


def run(module, **environment):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.fp8.{module}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_kernels_match_the_reference():
    run("interpreting", TRITON_INTERPRET="1")


def test_the_kernels_compile_to_fp8_instructions_and_cublas_gets_layouts_that_it_takes(tmp_path):
    compiled = json.loads(run("compiling", TRITON_CACHE_DIR=str(tmp_path)))
    names = {"first_pass", "second_pass", "inverse_rms", "transpose", "grouped_product", "add_grouped_products"}
    assert {kernel["name"] for kernel in compiled} == names | {"_add_rows"}
    for kernel in compiled:
        name, log, ptx = kernel["name"], kernel["log"], kernel["ptx"]
        assert kernel["shared"] <= 227 * 1024 and "Performance Loss" not in log and not kernel["lost"], log
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 96, log  # a few registers may spill
        if "grouped" in name:
            assert re.search(r"wgmma\.mma_async\S*\.f32\.e[45]m[32]\.e4m3", ptx) and "cp.async.bulk.tensor" in ptx
        conversions = re.findall(r"^.*cvt\.rn\.satfinite.*$", ptx, re.MULTILINE)
        assert all("{low, high}" in line for line in conversions), "`ptxas` 12.8 can lose a pair converted by itself"
        if name == "first_pass":
            assert re.search(r"cvt\.rn\.satfinite\.e[45]m[32]x2\.f32", ptx), "one rounding, straight from fp32"
            assert not re.search(r"(ld|st)\.(global|shared(::cta)?)\.b8", ptx), "no byte moves by itself"


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch comes without cuBLASLt")
def test_what_cublaslt_is_told_describes_the_weights_gradient():
    """Its descriptors need no GPU. They are read back, and applied to the operands' memory as its manual says."""

    def attribute(kind, descriptor, number, value):
        size = ctypes.c_size_t(ctypes.sizeof(value))
        read = getattr(cublas.library(), f"cublasLt{kind}GetAttribute")
        assert read(descriptor, number, ctypes.byref(value), size, None) == 0
        return value.value

    def as_described(layout, memory):
        dtype = {0: torch.float32, 28: torch.float8_e4m3fn, 29: torch.float8_e5m2}
        rows, columns, stride = (attribute("MatrixLayout", layout, number, ctypes.c_int64()) for number in (2, 3, 4))
        memory = memory.view(dtype[attribute("MatrixLayout", layout, 0, ctypes.c_int())])
        return memory.float().as_strided((rows, columns), (1, stride))

    quantizer, rows, total = fp8.Quantizer(gradients="e5m2"), Rows.equal(1, 500, "cpu"), torch.zeros(128, 256)
    dout, x = (
        quantizer.quantize(Matrices([torch.randn(500, width)]), rows, total, "input", form).transposed
        for width, form in ((128, quantizer.gradient_format), (256, quantizer.format))
    )
    assert cublas.can_add(total, dout, x) and not cublas.can_add(total[:100], dout, x)
    plan = cublas.Plan(128, 256, 512, dout.data.dtype, x.data.dtype, total.dtype)
    assert [attribute("MatmulDesc", plan.operation, number, ctypes.c_int()) for number in (3, 4)] == [1, 0]
    as_described(plan.c, total).add_(as_described(plan.a, x.data).T @ as_described(plan.b, dout.data))
    assert_close(total * x.scales * dout.scales, reference.product(dout, x, torch.float32, fast=False), 1e-6)


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch comes without cuBLASLt")
def test_threads_do_not_share_the_descriptor_that_holds_the_scales():
    weight = fp8.Quantizer().weights([torch.randn(128, 128)], 1).plain
    problem = torch.zeros(128, 128), weight, weight
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(cublas._plan_for, *problem).result()
    assert cublas._plan_for(*problem) is cublas._plan_for(*problem) is not other
