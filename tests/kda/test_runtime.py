"""`configure_kda_mixer_runtime` on FLA's own layer. On CPU the `cpu` patch supplies its other kernels."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.compare import assert_close, with_gradients
from tests.ranks import in_a_process
from yunmo_megatron import TrainingEngineConfig, apply
from yunmo_megatron.kda import configure_kda_mixer_runtime, serial_chunk_kda
from yunmo_megatron.kda.runtime import segment_tokens_of


def engine(tokens):
    return TrainingEngineConfig(
        recurrent_segment_tokens=tokens,
        recurrent_packed_documents=True,
        recurrent_official_forward_serial_backward=True,
    )


def fla_mixer():
    from fla.layers.kda import KimiDeltaAttention

    return KimiDeltaAttention(hidden_size=16, head_dim=8, num_heads=2, use_short_conv=False)


def segment_sizes(function):
    """The `segment_size` of each call of `serial_chunk_kda` that this thread makes."""
    sizes, code = [], serial_chunk_kda.__wrapped__.__code__

    def watch(frame, event, _):
        if event == "call" and frame.f_code is code:
            sizes.append(frame.f_locals["segment_size"])

    sys.setprofile(watch)
    try:
        function()
    finally:
        sys.setprofile(None)
    return sizes


def run_side_by_side():
    import fla.layers.kda as module

    apply(["cpu"], defaults=False)
    original, plain, x = module.chunk_kda, fla_mixer(), torch.randn(1, 150, 16)
    small, large = (configure_kda_mixer_runtime(copy.deepcopy(plain), engine(n)) for n in (64, 128))
    with pytest.raises(RuntimeError):
        small(torch.randn(1, 150, 5))
    twice = configure_kda_mixer_runtime(copy.deepcopy(small), engine(192))
    removed = configure_kda_mixer_runtime(copy.deepcopy(small), TrainingEngineConfig())
    copied, unpickled = copy.deepcopy(small), pickle.loads(pickle.dumps(small))

    def step(mixer):
        def forward(x):
            return torch.utils.checkpoint.checkpoint(lambda x: mixer(x)[0], x, use_reentrant=False)

        results = []
        sizes = segment_sizes(lambda: results.extend(with_gradients(forward, x)))
        return set(sizes), results

    mixers = [plain, small, large, twice, removed, copied, unpickled] * 2
    with ThreadPoolExecutor(7) as pool:
        sizes, results = zip(*pool.map(step, mixers), strict=True)
    assert list(sizes) == [set(), {64}, {128}, {192}, set(), {64}, {64}] * 2
    for result in results:
        assert_close(result, results[0], 1e-5)
    assert module.chunk_kda is original
    copied(x)[0].sum().backward()
    assert copied.A_log.grad is not None and small.A_log.grad is None


def test_mixers_with_different_engines_run_side_by_side():
    in_a_process(run_side_by_side)


def test_the_record_and_the_refusals():
    mixer = fla_mixer()
    record = {
        "format": "yunmo-next-kda-training-engine-v1",
        "installed": False,
        "segment_size": 0,
        "allow_packed_documents": False,
        "official_forward_serial_backward": False,
    }
    assert configure_kda_mixer_runtime(mixer, TrainingEngineConfig()) is mixer
    assert mixer._yunmo_kda_training_engine == record and "forward" not in vars(mixer)
    with pytest.raises(TypeError, match="TrainingEngineConfig"):
        configure_kda_mixer_runtime(mixer, engine(64).to_dict())
    with pytest.raises(RuntimeError, match="needs both"):
        configure_kda_mixer_runtime(mixer, TrainingEngineConfig(recurrent_segment_tokens=64))
    with pytest.raises(TypeError, match="not a KDA mixer"):
        configure_kda_mixer_runtime(torch.nn.Linear(2, 2), engine(64))
    assert configure_kda_mixer_runtime(mixer, engine(64))._yunmo_kda_training_engine == record | {
        "installed": True,
        "segment_size": 64,
        "allow_packed_documents": True,
        "official_forward_serial_backward": True,
        "dispatch": "instance_scoped",
    }


def test_the_segment_size_is_the_latest_one_given():
    mixer = fla_mixer()
    assert segment_tokens_of(mixer) == 0
    assert segment_tokens_of(configure_kda_mixer_runtime(mixer, engine(128))) == 128
    assert segment_tokens_of(configure_kda_mixer_runtime(mixer, TrainingEngineConfig())) == 0
