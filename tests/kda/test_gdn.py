"""Gated DeltaNet's layer against the maths written out, and its kernels under Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests import oracles
from tests.compare import assert_close, with_gradients
from yunmo_megatron.kda import reference_chunk_kda
from yunmo_megatron.kda.arguments import Call, as_kda
from yunmo_megatron.kda.gdn import GdnLayer
from yunmo_megatron.kda.layer import KdaWeights
from yunmo_megatron.sequence import Documents


def oracle(x, in_proj, conv, A_log, dt_bias, norm, out_proj):
    """Two key heads of 4, and four value heads of 3."""
    qkv, gate, beta, decay = (x @ in_proj.T).split([28, 12, 4, 4], -1)
    q, k, v = F.silu(F.conv1d(F.pad(qkv.mT, (3, 0)), conv, groups=28).mT).split([8, 8, 12], -1)
    q, k = (oracles.unit(t.unflatten(-1, (2, 4))).repeat_interleave(2, 2) for t in (q, k))
    g = oracles.decay(decay[..., None], A_log, dt_bias)
    out, _ = oracles.delta_rule(q, k, v.unflatten(-1, (4, 3)), g, beta.sigmoid())
    return (F.rms_norm(out, (3,), norm, 1e-5).flatten(2) * F.silu(gate)) @ out_proj.T


@pytest.mark.parametrize("lengths", [[150], [65, 1, 84]])
def test_whole_and_by_segments_equal_each_document_alone(lengths):
    shapes = (1, 150, 10), (48, 10), (28, 1, 4), (4,), (4,), (3,), (10, 12)
    tensors, documents = [torch.randn(shape).double() / 2 for shape in shapes], Documents.from_lengths(lengths)
    tensors[4] -= 3

    def layer(in_proj, *others):
        return GdnLayer(weights=KdaWeights(in_proj, None, *others), norm_eps=1e-5, key_width=4)

    expected = with_gradients(lambda x, *w: torch.cat([oracle(own, *w) for own in x.split(lengths, 1)], 1), *tensors)
    assert_close(with_gradients(lambda x, *w: layer(*w)(x, documents), *tensors), expected, 1e-9)
    assert_close(with_gradients(lambda x, *w: layer(*w).by_segments(x, 64, documents), *tensors), expected, 1e-9)


def test_a_call_means_the_same_as_one_of_kda():
    def run(convert):
        def call(*tensors):
            own = Call(*tensors[:5], A_log=tensors[5], dt_bias=tensors[6], use_gate_in_kernel=True)
            return reference_chunk_kda(**convert(own._replace(use_qk_l2norm_in_kernel=True))._asdict())

        return with_gradients(call, *tensors)

    tensors = [torch.rand(shape) for shape in [(2, 9, 2, 4)] * 2 + [(2, 9, 6, 3), (2, 9, 6), (2, 9, 6), (6,), (6,)]]
    assert_close(run(as_kda), run(lambda call: call), 1e-5)


def test_the_kernels_match_fp64():
    command, environment = [sys.executable, "-m", "tests.kda.gdn_cases"], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_kernels_compile_for_hopper_and_keep_their_operands(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.kda.gdn_compiling"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = json.loads(done.stdout)
    assert len(compiled) == 5 and all(kernel["shared"] <= 227 * 1024 for kernel in compiled)
    assert [kernel["name"] for kernel in compiled if kernel["lost"]] == []
