"""On our layers, Transformer Engine and apex change nothing by being installed."""

import json
import sys
from functools import partial
from importlib.util import find_spec

import pytest

from tests.runs import cached_train, train
from tests.training.test_resume import FIXTURE

pytestmark = pytest.mark.gpu
TE, APEX = ("transformer_engine",), ("apex", "amp_C", "fused_weight_gradient_mlp_cuda", "fused_layer_norm_cuda")
INSTALLED = {"neither": (), "apex": APEX, "te": TE, "both": TE + APEX}


def keep_only(modules):
    """As on a machine that has only these of the two libraries."""
    assert "megatron" not in sys.modules
    sys.modules.update(dict.fromkeys(set(TE + APEX) - set(modules)))


NEITHER = partial(keep_only, ())


@pytest.fixture(params=INSTALLED)
def installed(request):
    modules = INSTALLED[request.param]
    if missing := [name for name in modules if find_spec(name) is None]:
        pytest.skip(f"needs {missing[0]}")
    return partial(keep_only, modules) if modules else NEITHER


@pytest.mark.parametrize(
    "flags",
    ["--recipe tiny", "--recipe tiny-dense", "--recipe tiny-moe", "--recipe tiny --patch cpu"],
    ids=lambda flags: flags.removeprefix("--recipe ").replace(" --patch ", "-"),
)
def test_muonclip_trains_the_same(installed, flags):
    command = f"{flags} --patch muonclip --train-iters 4 --global-batch-size 2"
    run = cached_train(command, gpu=True, prepare=installed)
    assert f"Patches, on {'cpu' if 'cpu' in flags else 'cuda'}" in run.output and "ours (" in run.output
    run.assert_losses_match(cached_train(command, gpu=True, prepare=NEITHER), 1e-6)


def test_the_first_releases_checkpoint_resumes(installed):
    run = train(f"--recipe {FIXTURE}/recipe.yaml --load {FIXTURE}/checkpoint", gpu=True, prepare=installed)
    assert "on cuda" in run.output
    assert run.losses == pytest.approx(json.loads((FIXTURE / "losses.json").read_text()), rel=1e-3)
