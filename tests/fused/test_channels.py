import sys

import pytest
import torch

from tests.compare import assert_close, with_gradients
from tests.patches.test_engine import HYBRID
from tests.runs import SMALL, cached_gradients, gradients
from yunmo_megatron.fused import channels
from yunmo_megatron.fused.channels import join, split


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "own", "shared"), [((5, 2), 16, 8), ((7,), 16, 8), ((1, 1), 8, 8), ((5,), 6, 3)])
def test_mlas_keys_and_values_are_those_of_plain_pytorch(dtype, tokens, own, shared):
    def ours(kv, latent):
        key, value = split(kv, own)
        assert value.is_contiguous()
        return torch.cat([join(key, latent[..., 8:]), value], -1)

    def plain(kv, latent):
        return torch.cat([kv[..., :own], latent[..., 8:].expand(*tokens, 3, -1), kv[..., own:]], -1)

    tensors = torch.randn(*tokens, 3, own + 16, dtype=dtype), torch.randn(*tokens, 1, 8 + shared, dtype=dtype)
    torch.testing.assert_close(with_gradients(ours, *tensors), with_gradients(plain, *tensors), rtol=0, atol=0)


def with_mla_heads():
    """As `fused-ops` does on a GPU."""
    from yunmo_patches import attention_init
    from yunmo_patches.fused_ops import mla

    attention_init.patch.include(mla.changes)
    channels.join = lambda *tensors: print("joined", file=sys.__stdout__, flush=True) or join(*tensors)


@pytest.mark.parametrize(("rotary", "packed"), [(False, False), (True, False), (True, True)])
def test_an_mla_layer_gives_megatrons_gradients(start, short_documents, rotary, packed):
    model = f"{HYBRID} --set model.mla_rotary={str(rotary).lower()}"
    flags = f"{model} {SMALL} --data-path {short_documents}" + " --dataloader-inter-document-masking" * packed
    run, actual = gradients(flags, start(model), prepare=with_mla_heads)
    assert "joined" in run.output + run.log
    assert_close(actual, cached_gradients(flags, start(model))[1], 1e-5)
