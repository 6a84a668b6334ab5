"""Our Hopper kernels against fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests import oracles
from tests.attention.cases import assert_max_logits, check_alone
from tests.compare import assert_close, relative_error, with_gradients
from tests.memory.cases import check_loss
from yunmo_megatron.attention import FusedAttention, MaxLogits, cudnn, narrow
from yunmo_megatron.attention.block import Block
from yunmo_megatron.attention.fused import kernel_for
from yunmo_megatron.hopper.swiglu import swiglu_block
from yunmo_megatron.memory import linear_cross_entropy

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def poisoned_memory():
    """What a kernel fails to write is then NaN."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.cuda.empty_cache()
    blocks = [torch.full((size,), torch.nan, device="cuda").bfloat16() for size in [1 << 28] + [1 << 18] * 64]
    del blocks


@pytest.fixture
def backward_calls(monkeypatch):
    """The tokens of each call of our attention's backward kernel. It takes few logits, so that the oracle fits."""
    calls, real = [], narrow.backward
    monkeypatch.setattr(narrow, "backward", lambda dout, *rest: calls.append(len(dout)) or real(dout, *rest))
    monkeypatch.setattr(narrow, "_LEAST_LOGITS", 0)
    return calls


@pytest.fixture
def few_keys(monkeypatch):
    monkeypatch.setattr(narrow, "_LEAST_KEYS", 0)


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def plain_swiglu(x, gate_and_up, down):
    gate, up = (x @ gate_and_up.T).chunk(2, -1)
    return (F.silu(gate) * up) @ down.T


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 8, 72), (333, 200, 72), (4500, 72, 1160), (2300, 512, 2048)]
)
def test_swiglu(tokens, hidden, width):
    tensors = normal(tokens, 3, hidden), normal(2 * width, hidden, scale=2 / hidden**0.5), normal(hidden, width)
    actual = with_gradients(swiglu_block, *tensors)
    assert_close(actual, with_gradients(plain_swiglu, *(t.double() for t in tensors)), 1e-2)
    for _ in range(5):  # a race would show as a difference
        assert_close(with_gradients(swiglu_block, *tensors), actual, 0)


def test_swiglu_takes_strided_input_and_frozen_weights():
    x, gate_and_up, down = normal(2, 65, 300), normal(144, 64, scale=0.2), normal(64, 72)
    actual, expected = (
        with_gradients(lambda x, f=f: f(x[:, 1:].mT, gate_and_up.to(x), down.to(x)), own)
        for f, own in ((swiglu_block, x), (plain_swiglu, x.double()))
    )
    assert_close(actual, expected, 1e-2)


def test_the_loss_with_padding_masks_and_promises():
    check_loss("hopper", "cuda")


@pytest.mark.parametrize(("spread", "offset"), [(3, 0), (3, -192), (80, 0)], ids=["usual", "shifted", "diverged"])
def test_the_loss_on_logits_of_any_size(spread, offset):
    """Every other label is its row's most likely token, where the gradient is a small difference."""
    hidden, weight = normal(1500, 64), normal(5120, 64, scale=spread / 8)
    hidden[:, 0], weight[:, 0] = 1, offset
    labels = torch.randint(5120, (1500,), device="cuda")
    labels[::2] = (hidden @ weight.T).argmax(1)[::2]

    def plain(hidden, weight):
        logits = hidden @ weight.T
        rounded = logits + (logits.bfloat16() - logits).detach()  # as a bf16 output layer gives them
        return F.cross_entropy(rounded, labels, reduction="none")

    ours = partial(linear_cross_entropy, labels=labels, backend="hopper", chunk_tokens=1024)
    actual, expected = with_gradients(ours, hidden, weight), with_gradients(plain, hidden.double(), weight.double())
    assert_close(actual[0], expected[0], 1e-3)
    assert_close([t[:, 1:] for t in actual[1:]], [t[:, 1:] for t in expected[1:]], 1e-2)


@pytest.mark.parametrize(
    ("tokens", "batch", "heads", "groups"), [(128, 32, 32, 8), (1152, 5, 24, 6), (640, 18, 24, 3), (384, 29, 3, 3)]
)
@pytest.mark.parametrize("width", [64, 128])
def test_attention(backward_calls, width, tokens, batch, heads, groups):
    q, kv = normal(tokens, batch, heads, width, scale=2), normal(tokens, batch, groups, 2 * width)
    chosen = narrow if width == 64 else narrow.OwnBackward(cudnn)
    assert kernel_for(q, *kv.chunk(2, -1), Block(scale=0.125, causal=True, own_kernels=True)) == chosen
    assert kernel_for(q, *kv.chunk(2, -1), Block(scale=0.125, causal=True)) is cudnn
    seen = MaxLogits.empty(heads, 9.0, "cuda")
    ours = partial(with_gradients, lambda q, kv: FusedAttention()(q, *kv.chunk(2, -1), max_logits=seen), q, kv)
    actual = ours()
    expected = with_gradients(lambda q, kv: oracles.attention(q, *kv.chunk(2, -1)), q.double(), kv.double())
    assert_close(actual, expected, 1e-2)
    assert_max_logits(seen.values, q, kv[..., :width], None, 9.0)
    for _ in range(3):  # only the order of the queries' additions may vary
        out, dq, dkv = ours()
        assert_close([out, dkv], actual[::2], 0)
        assert_close(dq, actual[1], 1e-3)
    assert backward_calls == [tokens] * 4


@pytest.mark.parametrize(("width", "heads"), [(64, 8), (128, 8), (128, 2)])
def test_attention_in_a_window(backward_calls, few_keys, width, heads):
    """A window's far edge falls at each kind of place in a block of 64, or beyond the sequence."""
    inputs = normal(2176, 2, heads, width, scale=2), normal(2176, 2, 2, width), normal(2176, 2, 2, width)
    for window in (windows := [2, 63, 64, 65, 66, 127, 129, 200, 1024, 1025, 1087, 2100, 2175, 2176, 5000]):
        expected = with_gradients(partial(oracles.attention, window=window), *(tensor.double() for tensor in inputs))
        assert_close(with_gradients(FusedAttention(window=window), *inputs), expected, 1e-2)
    assert len(backward_calls) == len(windows)


@pytest.mark.parametrize("window", [None, 1024])
def test_attention_on_long_packed_documents(backward_calls, few_keys, window):
    """Each is extended to a standard length: the first by the tokens after it, the last by zeros."""
    check_alone("grouped", 9220, 1, [300, 4200, 620, 4100], "cuda", window)
    assert backward_calls == [5120] * 2


def test_equal_documents_stay_with_cudnn_as_a_strided_batch(backward_calls, few_keys):
    check_alone("grouped", 5120, 1, [2560] * 2, "cuda")
    assert not backward_calls


@pytest.mark.parametrize("spread", [1, 8], ids=["even", "peaked"])
def test_the_gradients_of_heads_of_128_are_about_as_near_fp64s_as_cudnns(backward_calls, few_keys, spread):
    """Ours round the attention weights to bf16 before they multiply the weights' gradient."""
    inputs = normal(4096, 1, 8, 128, scale=spread), normal(4096, 1, 2, 128), normal(4096, 1, 2, 128)
    exact = with_gradients(oracles.attention, *(tensor.double() for tensor in inputs))
    ours, theirs = (
        [relative_error(a, b) for a, b in zip(with_gradients(f, *inputs), exact, strict=True)]
        for f in (FusedAttention(), FusedAttention(own_kernels=False))
    )
    print("errors of the output, dq, dk and dv:", ours, "cuDNN's:", theirs)
    assert backward_calls == [4096]
    assert all(own < 1.25 * other for own, other in zip(ours, theirs, strict=True))


def test_more_than_2_to_the_31_elements():
    """The last samples of a batch that large equal the same alone."""
    block, weight = (
        partial(swiglu_block, gate_and_up=normal(4096, 64, scale=0.2), down=normal(64, 2048)),
        normal(65_536, 64),
    )

    def loss(x):
        labels = torch.arange(len(x), device="cuda")[:, None].expand(x.shape[:2])
        return linear_cross_entropy(x / 4, weight, labels, backend="hopper", chunk_tokens=1 << 20)

    def attend(x):
        return FusedAttention()(x, x[:, :, :8], x[:, :, 8:16])

    for function, shape in ((block, (8200, 64, 64)), (loss, (1040, 32, 64)), (attend, (1024, 1032, 32, 64))):
        whole, results = normal(*shape), []
        for x in (whole.requires_grad_(), whole.detach()[:, -8:].clone().requires_grad_()):
            out = function(x)
            results.append([t[-16:, -8:].clone() for t in (out, *torch.autograd.grad(out, x, out.detach()))])
            del out
        assert_close(*results, 5e-3)
