"""Our KDA kernels with no GPU: their results under Triton's interpreter, and the plan by which they are launched."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_kernels_match_fp64():
    done = subprocess.run(
        [sys.executable, "-m", "tests.kda.interpreting"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
