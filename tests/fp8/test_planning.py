"""What `plan` makes of the patch and of Megatron's FP8 flags."""

import shlex
from unittest import mock

import pytest
import torch

from yunmo_megatron import ConfigError, fp8
from yunmo_megatron.cli.parser import parse_command_line
from yunmo_megatron.cli.training import recipe_layers
from yunmo_megatron.planning import plan as planning
from yunmo_megatron.planning.footprint import estimate
from yunmo_megatron.planning.plan import make_plan
from yunmo_megatron.planning.stage import stages_of
from yunmo_patches.checks.fp8 import fp8_notes, gradient_format


def planned(flags, world=None):
    layers = recipe_layers(parse_command_line(["plan", "--recipe", "dense-1b", *shlex.split(flags)]))
    return make_plan(layers, lambda: "cuda", lambda plan: plan.check(world))


@pytest.fixture
def with_te(monkeypatch, tmp_path):
    """Planning only looks whether Transformer Engine is there."""
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("flags", "expected", "advised"),
    [
        ("", "e5m2", False),
        ("--fp8-format e4m3", "e4m3", False),
        ("--fp8-recipe blockwise", "e4m3", False),
        ("--patch muonclip", "e4m3", False),
        ("--optimizer muon", "e4m3", False),
        ("--patch muonclip --fp8-format hybrid", "e5m2", True),
    ],
)
def test_the_gradients_format_follows_the_optimizer_unless_it_is_given(flags, expected, advised):
    run = planned(f"--patch fp8 {flags}").describe()
    assert gradient_format(run.patches["fp8"], run.patches, run) == expected
    assert any("--fp8-format e4m3" in note for note in fp8_notes(run, run.patches["fp8"])) == advised


def test_the_patch_takes_megatrons_flags_and_keeps_our_layers():
    plan = planned("--patch fp8 --fp8-format e4m3 --fp8-recipe blockwise --fp8-output-proj --first-last-layers-bf16")
    run = plan.describe()
    assert run.patches["fp8"] == {
        "recipe": "blockwise",
        "format": "e4m3",
        "output_layer": True,
        "fast_input_gradients": False,
        "call_cublaslt": True,
        "replay_experts": True,
    }
    assert not run.backend.uses_te and "fp8" in run.features and not plan.notes


@pytest.mark.parametrize(
    ("flags", "ours", "explained"),
    [
        ("", True, False),
        ("--fp8-recipe delayed --fp8-amax-history-len 1024", True, False),
        ("--no-patch fp8", False, False),
        ("--transformer-impl transformer_engine", False, False),
        ("--fp8-param-gather --use-distributed-optimizer", False, False),
        ("--fp8-recipe mxfp8", False, True),
        ("--fp8-recipe blockwise", False, True),
    ],
)
def test_whose_fp8_the_bare_flag_asks_for(with_te, flags, ours, explained):
    with mock.patch.object(planning, "_plan_with", wraps=planning._plan_with) as builds:
        plan = planned(f"--fp8-format hybrid {flags}")
    assert builds.call_count == 1 + explained
    assert ("fp8" in plan.describe().patches, plan.describe().backend.uses_te) == (ours, not ours)
    assert any("in place of fp8" in note for note in plan.notes) == explained
    assert "fp8" not in planned("").selection


@pytest.mark.parametrize(
    ("flags", "world", "words"),
    [
        ("", 3, "there are 3"),
        ("--fp8-recipe mxfp8", 3, "there are 3"),
        ("--fp8-recipe mxfp8 --num-query-groups 5", 2, "not 'mxfp8'"),
    ],
)
def test_the_bare_flag_reports_the_faults_of_the_layers_that_would_run(with_te, flags, world, words):
    with pytest.raises(ConfigError, match=words):
        planned(f"--fp8-format hybrid --tensor-model-parallel-size 2 {flags}", world)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fp8-recipe mxfp8", "not 'mxfp8'.*--no-patch fp8"),
        ("--fp8-recipe blockwise --fp8-format hybrid", "only E4M3"),
        ("--no-fp8-wgrad", "cannot honour --no-fp8-wgrad"),
        ("--transformer-impl transformer_engine", "needs our layers"),
        ("--fp16", "fp16"),
        ("--use-torch-fsdp2", "whole weights in FP8"),
        ("--cuda-graph-impl local", "whole weights in FP8"),
        ("--fp8-output-proj --no-patch fused-loss", "'fused-loss', which is off"),
        ("--fp8-output-proj --output-logit-dtype fp32", "Drop --output-logit-dtype"),
        ("--first-last-layers-bf16 --num-layers-at-end-in-bf16 15", "leave one of the 16"),
    ],
)
def test_refusals(flags, words):
    with pytest.raises(ConfigError, match=words):
        planned(f"--patch fp8 {flags}")


def test_an_option_without_effect_is_noted():
    for recipe, noted in (("tensorwise", False), ("blockwise", True)):
        run = planned(f"--patch fp8 --fp8-recipe {recipe} --set fp8.fast_input_gradients=true").describe()
        assert any("fast_input_gradients" in note for note in fp8_notes(run, run.patches["fp8"])) == noted


@pytest.mark.parametrize(
    ("capability", "cuda", "recipes"),
    [((8, 0), "13.0", []), ((9, 0), "12.8", ["tensorwise"]), ((10, 0), "13.0", ["tensorwise"]), ((9, 0), "13.0", None)],
)
def test_which_cards_run_which_recipe(monkeypatch, capability, cuda, recipes):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    both = ["tensorwise", "blockwise"]
    assert [r for r in both if not fp8.obstacle(torch.device("cuda"), r)] == (both if recipes is None else recipes)


def gib(flags):
    plan = planned(flags)
    return estimate(stages_of(plan.describe(), plan.selection.patches)).device_gib


def test_the_estimate_of_a_replay_leaves_out_gate_and_up():
    experts = "--patch fp8 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 1024"
    kept = 16 * 8 * 4096 * 2 * 2 * 1024 * 2
    assert gib(f"{experts} --set fp8.replay_experts=false") - gib(experts) == pytest.approx(kept / 2**30)


@pytest.mark.parametrize(
    "flags",
    ["--moe-expert-capacity-factor 1.25", "--moe-shared-expert-overlap --moe-shared-expert-intermediate-size 128"],
)
def test_the_estimate_knows_when_the_dispatcher_sorts(flags):
    experts = f"--patch fp8 --num-experts 8 --moe-token-dispatcher-type alltoall {flags}"
    assert gib(experts) == gib(f"{experts} --set fused-ops.experts_in_products=false")


def test_the_estimate_has_fp8s_weights_and_activations():
    weights = 16 * 2048 * (3072 + 2048 + 3 * 8192)
    halved, added = 2 * 2048 + 8192, 2048  # the norms' outputs and SwiGLU's; the attention's
    change = 2 * weights + 16 * 8 * 4096 * (added - halved)
    assert gib("--patch fp8") - gib("") == pytest.approx(change / 2**30)
    assert gib("--patch fp8 --fp8-output-proj") > gib("--patch fp8") + 4
