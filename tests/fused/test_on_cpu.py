"""Our Triton kernels, and Liger's as we launch them, under Triton's interpreter."""

import os
import subprocess
import sys

INTERPRETED = """
import torch, triton
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter
from tests.fused import cases
from tests.memory.cases import check_loss
from tests.optim.cases import check_whole_matrices
from yunmo_megatron.optim import whole

# The interpreter makes an index with int(array), which NumPy 2 refuses for arrays of one element.
stock = interpreter._patch_lang_tensor
def patch_tensor(tensor, *args):
    stock(tensor, *args)
    tensor.__index__ = lambda self: int(self.handle.data.item())
interpreter._patch_lang_tensor = patch_tensor
rms_norm.rsqrt = lambda x: triton.language.rsqrt(x)  # it has no libdevice

torch.manual_seed(0)
cases.check_rotary()
cases.check_norm(13)
cases.check_experts()
cases.check_muon_kernels()
cases.check_max_logits_kernel()
check_loss("liger")
whole._DEVICES = ("cpu",)
check_whole_matrices()
"""


def test_the_kernels_match_fp64():
    done = subprocess.run(
        [sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
