"""A fast path that reads weights stands aside for a layer that someone has hooked."""

import pytest

from tests.compare import assert_close
from tests.runs import CP, SMALL, cached_gradients, gradients

MODEL = "--recipe tiny"


def hook_a_projection():
    from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention

    def build(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.out_proj.register_forward_hook(lambda module, inputs, outputs: (3 * outputs[0], outputs[1]))

    original = KimiDeltaAttention.__init__
    build.__wrapped__ = original
    KimiDeltaAttention.__init__ = build


@pytest.mark.parametrize(
    ("world", "flags", "said"),
    [
        (1, "--patch kda-serial --set engine.recurrent_segment_tokens=64", "delta rule only (hooks)"),
        (2, f"{CP} 2 --patch ulysses", "own all-to-all (hooks)"),
    ],
)
def test_a_hook_on_one_of_kdas_projections_runs(start, short_documents, world, flags, said):
    common = f"{MODEL} {SMALL} --data-path {short_documents} --dataloader-inter-document-masking"
    plain_run, expected = cached_gradients(common, start(MODEL), prepare=hook_a_projection)
    assert plain_run.losses != pytest.approx(cached_gradients(common, start(MODEL))[0].losses, rel=1e-4)
    run, actual = gradients(f"{common} {flags}", start(MODEL), world, prepare=hook_a_projection)
    assert_close(actual, expected, 1e-5)
    assert said in " ".join(run.output.split())
