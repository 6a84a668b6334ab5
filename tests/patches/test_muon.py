"""`muonclip`'s update inside Megatron, read from checkpoints and held against the formula in fp64."""

import functools
import itertools
import math
import tempfile

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests import oracles
from tests.compare import assert_close
from tests.runs import EP, PP, SMALL, TP, tensors, train

GATED = "--recipe tiny-dense --num-layers 2 --attention-output-gate"
EXPERTS = "--recipe tiny-moe --hybrid-layer-pattern K-+E"
LR, DECAY = 0.05, 0.1
ADAMW = ("embeddings", "output_layer", "norm", "router", "conv1d", "A_log", "dt_bias")


def logical_rows(key, rows):
    """The rows of each logical matrix in a stored weight."""
    index = torch.arange(rows)
    if "linear_qkv" in key:  # in each of 2 groups: 4 queries, their gates, a key and a value, all 8 wide
        return [part.flatten() for part in index.view(2, -1).split([32, 32, 8, 8], dim=1)]
    if "linear_kv_up_proj" in key:
        return [part.flatten() for part in index.view(4, -1).chunk(2, dim=1)]
    return index.chunk(2 if "linear_fc1" in key else 1)


@functools.cache
def one_step(arguments, checkpoint, world):
    with tempfile.TemporaryDirectory() as folder:
        rate = f"--lr {LR} --lr-warmup-iters 0 --lr-decay-style constant --weight-decay {DECAY}"
        command = f"{arguments} {SMALL} {rate} --patch muonclip --load {checkpoint} --finetune --train-iters 1"
        train(f"{command} --save {folder}", world)
        return tensors(folder), tensors(folder, "optimizer.state.momentum_buffer.")


@pytest.mark.parametrize(
    ("model", "world", "flags"),
    [
        (GATED, 1, ""),
        (GATED, 2, f"{TP} 2"),
        (GATED, 4, f"{TP} 4 --set muonclip.bucket_elements=5000"),
        (GATED, 4, f"{PP} 2 --use-distributed-optimizer"),
        (EXPERTS, 1, ""),
        (EXPERTS, 4, f"{TP} 2 --sequence-parallel --use-distributed-optimizer"),
        (EXPERTS, 2, f"{EP} 2"),
    ],
)
def test_each_logical_matrix_moves_by_the_formula(start, model, world, flags):
    before, (after, momenta) = tensors(start(model)), one_step(f"{model} {flags}", start(model), world)
    assert_close(momenta, one_step(f"{model} ", start(model), 1)[1], 1e-5)
    weights = [key for key in before if not key.startswith("optimizer") and "_extra_state" not in key]
    assert momenta.keys() == {key for key in weights if not any(word in key for word in ADAMW)}
    for key, momentum in momenta.items():
        update = (before[key].double() * (1 - LR * DECAY) - after[key].double()) / LR
        for own, gradient in zip(*(t.reshape(-1, *t.shape[-2:]) for t in (update, momentum)), strict=True):
            for rows in logical_rows(key, len(own)):
                assert_close({key: own[rows]}, {key: oracles.muon_update(gradient[rows])}, 1e-4)


@pytest.mark.parametrize(
    ("model", "world", "flags"), [(GATED, 4, f"{TP} 4"), (EXPERTS, 2, f"{TP} 2 --sequence-parallel")]
)
def test_per_head_orthogonalizes_each_head(start, model, world, flags):
    before = tensors(start(model))
    after, momenta = one_step(f"{model} {flags} --muon-split-qkv-per-head", start(model), world)
    heights = {"linear_qkv": 8, "linear_q_proj": 24, "linear_kv_up_proj": 16, "query": 16, "key": 16, "value": 16}
    checked = [(key, height) for key in momenta for name, height in heights.items() if name in key.split(".")]
    assert len(checked) == (1 if model == GATED else 5)
    for key, height in checked:
        update = (before[key].double() * (1 - LR * DECAY) - after[key].double()) / LR
        heads, gradients = (own.reshape(-1, height, own.shape[-1]) for own in (update, momenta[key]))
        assert_close({key: heads}, {key: torch.stack([oracles.muon_update(own) for own in gradients])}, 1e-4)


def report_scaling():
    def report(optimizer, *_):
        if getattr(optimizer, "_gradient_scale", None) is not None:
            print("the step scales", flush=True)

    register_optimizer_step_pre_hook(report)


def as_a_script_that_clips():
    """It clips by itself before step 1, has step 2 skipped, and switches clipping off for step 3."""
    from megatron.training import training

    report_scaling()
    build, numbers = training.setup_model_and_optimizer, itertools.count(1)

    def own_step(optimizer, step):
        number = next(numbers)
        for inner in optimizer.chained_optimizers:
            if number == 1:
                inner.prepare_grads()
                inner.clip_grad_norm(0.1)
            inner.config.grad_norm_skip_threshold = 1e-9 if number == 2 else math.inf
            inner.config.clip_grad = 0.0 if number == 3 else 0.05
        return step()

    @functools.wraps(build)
    def with_own_step(*args, **kwargs):
        _, optimizer, _ = built = build(*args, **kwargs)
        optimizer.step = functools.partial(own_step, optimizer, optimizer.step)
        return built

    training.setup_model_and_optimizer = with_own_step


def check_clipping(command, folder, world=1, tolerance=1e-5, **options):
    """Against Megatron's own pass over the gradients. Each step is clipped, each by another factor."""
    command += " --patch muonclip --finetune --train-iters 3 --clip-grad 0.05 --muon-nesterov"
    options.setdefault("prepare", report_scaling)
    run = train(f"{command} --save {folder}/ours", world, **options)
    stock = train(f"{command} --save {folder}/stock --no-patch muonclip.clip_gradients_in_step", world, **options)
    assert len({record["grad_norm"] for record in run.records if record["grad_norm"] > 0.1}) == 3
    run.assert_losses_match(stock, tolerance)
    assert_close(*(tensors(folder / side, "optimizer.state.momentum_buffer.") for side in ("ours", "stock")), tolerance)
    assert "the step scales" in run.log and "the step scales" not in stock.log


def test_gradients_are_clipped_as_megatron_clips_them(start, tmp_path):
    check_clipping(f"{EXPERTS} {SMALL} --load {start(EXPERTS)} {EP} 2 --use-distributed-optimizer", tmp_path, 2)


def test_a_scripts_own_clipping_and_a_skipped_step_leave_no_wrong_factor(start, tmp_path):
    check_clipping(f"{GATED} {SMALL} --load {start(GATED)}", tmp_path, prepare=as_a_script_that_clips)


def clipping_inside_megatrons_step():
    from megatron.core.optimizer.optimizer import ChainedOptimizer

    step = ChainedOptimizer.step

    def own_step(self):
        self.prepare_grads()
        self.chained_optimizers[0].clip_grad_norm(0.1)
        return step(self)

    ChainedOptimizer.step = own_step


def test_clipping_twice_inside_the_step_is_refused_and_the_advice_works():
    command, advice = f"{GATED} {SMALL} --patch muonclip --train-iters 1", "--no-patch muonclip.clip_gradients_in_step"
    assert advice in train(command, prepare=clipping_inside_megatrons_step, succeeds=False).output
    assert train(f"{command} {advice}", prepare=clipping_inside_megatrons_step).losses


def test_tied_weights_stay_equal_across_pipeline_stages(start):
    model = "--recipe tiny-dense --num-layers 2 --set megatron.untie-embeddings-and-output-weights=false"
    command = f"{model} {SMALL} --patch muonclip --load {start(model)} --finetune --train-iters 4"
    train(f"{command} {PP} 2 --use-distributed-optimizer", 4).assert_losses_match(train(command), 1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--optimizer sgd", "contradicts"), ("--muon-tp-mode distributed", "no counterpart"), ("--fp16", "--fp16")],
)
def test_a_flag_of_megatrons_optimizers_is_never_ignored(flags, message):
    assert message in train(f"--recipe tiny-dense --patch muonclip {flags}", succeeds=False).output
