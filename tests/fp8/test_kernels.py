"""FP8's kernels with no GPU: their results under Triton's interpreter, and the code that it compiles for Hopper."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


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
    assert {kernel["name"] for kernel in compiled} == names
    for kernel in compiled:
        name, log, ptx = kernel["name"], kernel["log"], kernel["ptx"]
        assert kernel["shared"] <= 227 * 1024 and "Performance Loss" not in log, log
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 96, log  # a few registers may spill
        if "grouped" in name:
            assert re.search(r"wgmma\.mma_async\S*\.f32\.e[45]m[32]\.e4m3", ptx) and "cp.async.bulk.tensor" in ptx
        if name == "first_pass":
            assert re.search(r"cvt\.rn\.satfinite\.e[45]m[32]x2\.f32", ptx), "one rounding, straight from fp32"
            assert not re.search(r"(ld|st)\.(global|shared(::cta)?)\.b8", ptx), "no byte moves by itself"
