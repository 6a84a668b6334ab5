"""Every optimizer's state resumes at any layout; what cannot resume is refused, with advice that works."""

import json
import shutil

import pytest

from tests.patches.test_compat import without
from tests.runs import EP, PP, TP, train
from yunmo_megatron.checkpoints.resume import Start, check_resume
from yunmo_megatron.cli.training import training_plan
from yunmo_megatron.config.recipe import command_line_recipe, load_recipe
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry.manifest import build_manifest

SHORT = "--seq-length 16 --micro-batch-size 1 --global-batch-size 2 --train-iters 3 --lr-warmup-iters 0 --adam-eps 1e-5"
EXPERTS = f"--recipe tiny-moe --hybrid-layer-pattern +-+E {SHORT}"
DENSE = f"--recipe tiny-dense --num-layers 1 {SHORT}"
SHARDED, ETP = "--use-distributed-optimizer", "--expert-tensor-parallel-size"
STAGE_WITHOUT_EXPERTS = 4, f"{PP} 2 {EP} 2"


def save_each_step(command, folder, layout=(1, "")):
    return train(f"{command} {layout[1]} --save {folder} --save-interval 1", layout[0])


def resume(command, folder, layout=(1, ""), **options):
    return train(f"{command} {layout[1]} --load {folder} --ckpt-step 1", layout[0], **options)


def assert_goes_on_alike(resumed, unbroken):
    for key in ("loss", "grad_norm", "lr"):
        expected = [record[key] for record in unbroken.records if record["step"] > 1]
        assert [record[key] for record in resumed.records] == pytest.approx(expected, rel=1e-5)


def assert_refused(run, advice):
    assert set(run.statuses) == {2} and advice in " ".join(run.output.split()) and not run.records


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        ("--decoupled-lr 0.02 --decoupled-min-lr 0", STAGE_WITHOUT_EXPERTS, (2, f"{EP} 2")),
        (SHARDED, STAGE_WITHOUT_EXPERTS, (2, f"{TP} 2 --sequence-parallel {ETP} 1")),
        ("--patch muonclip", (1, ""), (2, f"{EP} 2")),
        (f"--patch muonclip {SHARDED}", (2, f"{EP} 2"), (2, f"{PP} 2 --hybrid-layer-pattern +|-+E")),
        (f"--patch muonclip {SHARDED}", (2, ""), (2, "--set muonclip.buffer_layout=compact --overlap-grad-reduce")),
        ("--optimizer sgd --lr 0.3", (2, f"{EP} 2"), (1, "")),
        ("--optimizer dist_muon --muon-fp32-matmul-prec high", (1, ""), (2, f"{EP} 2")),
    ],
    ids=["adam", "distributed-adam", "muonclip", "distributed-muonclip", "compact-muonclip", "sgd", "muon"],
)
def test_experts_resume_at_another_layout(tmp_path, optimizer, first, second):
    unbroken = save_each_step(f"{EXPERTS} {optimizer}", tmp_path, first)
    assert_goes_on_alike(resume(f"{EXPERTS} {optimizer}", tmp_path, second), unbroken)


def test_stock_matches_the_optimizers_of_a_chain_by_position(tmp_path):
    save_each_step(EXPERTS, tmp_path)
    assert not resume(EXPERTS, tmp_path, (2, f"{EP} 2"), succeeds=False, **without("_load_global_dist")).records


def test_stock_drops_the_momentum_of_sgd(tmp_path):
    save_each_step(f"{DENSE} --optimizer sgd", tmp_path)
    broken = resume(
        f"{DENSE} --optimizer sgd --no-patch compat.give_sgd_a_state_to_load_into", tmp_path, succeeds=False
    )
    assert "NoneType" in broken.output


def test_a_save_before_the_first_update_resumes(tmp_path):
    """With this loss scale the first step overflows."""
    command = f"{DENSE} --fp16 --initial-loss-scale 1e9 --hysteresis 1"
    unbroken = save_each_step(command, tmp_path / "repaired")
    assert resume(command, tmp_path / "repaired").losses == unbroken.losses[-2:]
    save_each_step(f"{command} --no-patch compat.save_state_before_the_first_update", tmp_path / "stock")
    assert not resume(command, tmp_path / "stock", succeeds=False).records


def test_a_run_that_saves_no_optimizer_restarts_twice_as_advised(tmp_path):
    command = f"{DENSE} --no-save-optim --exit-interval 1 --save {tmp_path}"
    train(command)
    assert_refused(train(command, succeeds=False), "Add --no-load-optim")
    assert [train(f"{command} --no-load-optim").records[0]["step"] for _ in range(2)] == [2, 3]
    (tmp_path / "iter_0000001/yunmo_manifest.json").unlink()
    assert_refused(resume(DENSE, tmp_path, succeeds=False), "Add --no-load-optim")
    assert resume(f"{DENSE} --no-patch compat.refuse_unfit_optimizer_state", tmp_path, succeeds=False).statuses == [1]


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_a_run_that_saves_no_random_state_restarts(tmp_path, form):
    command = f"{DENSE} --no-save-rng --ckpt-format {form} --exit-interval 1 --save {tmp_path}"
    assert [train(f"{command} --no-load-rng").records[0]["step"] for _ in range(2)] == [1, 2]
    assert "was saved under --no-save-rng" in train(command, succeeds=form != "torch").output


def test_flags_about_the_checkpoint_on_a_start_without_one(tmp_path):
    command = f"{DENSE} --exit-interval 1 --load {tmp_path} --save {tmp_path} --use-checkpoint-args"
    assert_refused(train(f"{command} --exit-on-missing-checkpoint", succeeds=False), "no checkpoint to start from")
    assert [train(command + more).records[0]["step"] for more in ("", " --exit-on-missing-checkpoint")] == [1, 2]


@pytest.fixture(scope="module")
def adam(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adam")
    save_each_step(DENSE, folder)
    return folder


@pytest.fixture
def stock_adam(adam, tmp_path):
    """Without manifests, as stock Megatron saves."""
    return shutil.copytree(adam, tmp_path / "stock", ignore=shutil.ignore_patterns("yunmo_manifest.json"))


@pytest.mark.parametrize("change", ["--optimizer sgd", "--patch muonclip", "--bf16"])
def test_a_state_that_does_not_fit_needs_a_fresh_optimizer(adam, stock_adam, change):
    for folder in (adam, stock_adam):
        assert_refused(resume(f"{DENSE} {change} --allow-change all", folder, succeeds=False), "add --no-load-optim")
    assert len(resume(f"{DENSE} {change} --no-load-optim", adam).records) == 2


def test_another_rate_on_a_stock_checkpoint_needs_the_override(stock_adam):
    command = f"{DENSE} --lr 1e-4"
    assert_refused(resume(command, stock_adam, succeeds=False), "add --override-opt-param-scheduler")
    assert resume(f"{command} --override-opt-param-scheduler", stock_adam).records[0]["lr"] == pytest.approx(1e-4, 1e-3)


def save_flat_buffers():
    """As stock does by default."""
    from yunmo_megatron.planning.plan import Plan

    default = Plan.default
    Plan.default = lambda plan, flag, *value: "reshardable" in flag or default(plan, flag, *value)


def test_flat_buffers_move_to_another_layout_only_as_advised(tmp_path):
    command, split = f"{EXPERTS} {SHARDED}", (2, f"{EP} 2")
    unbroken = train(f"{command} --save {tmp_path}/flat --save-interval 1", prepare=save_flat_buffers)
    assert_refused(resume(command, tmp_path / "flat", split, succeeds=False), "expert-model-parallel-size was 1")
    rebucketed = f"{command} --overlap-grad-reduce --ddp-bucket-size 1000"
    assert_refused(resume(rebucketed, tmp_path / "flat", succeeds=False), "buckets had other sizes")
    moving = f"{command} --dist-ckpt-optim-fully-reshardable --save {tmp_path}/moved"
    resume(f"{moving} --exit-interval 2", tmp_path / "flat")
    assert train(f"{moving} {split[1]}", 2).losses == pytest.approx(unbroken.losses[2:], rel=1e-5)


def test_a_file_for_each_rank_moves_to_another_layout_only_as_advised(tmp_path):
    old_format, split = f"{DENSE} --ckpt-format torch", (2, f"{TP} 2")
    unbroken = save_each_step(old_format, tmp_path / "old")
    assert_refused(resume(old_format, tmp_path / "old", split, succeeds=False), "--auto-detect-ckpt-format")
    moving = f"{DENSE} --ckpt-format torch_dist --auto-detect-ckpt-format --save {tmp_path}/moved"
    resume(f"{moving} --exit-interval 2", tmp_path / "old")
    assert train(f"{moving} {split[1]}", 2).losses == pytest.approx(unbroken.losses[2:], rel=1e-5)
    (tmp_path / "old/iter_0000001/yunmo_manifest.json").unlink()  # stock then ends with status 0
    assert "Loading" in resume(old_format, tmp_path / "old", split, succeeds=False).output


@pytest.mark.parametrize(
    ("flags", "advice", "mended"),
    [
        (f"--optimizer sgd {SHARDED}", f"Drop {SHARDED}", "--optimizer sgd"),
        ("--optimizer soap", "--no-save-optim", "--optimizer soap --no-save-optim"),
        (f"--optimizer lion {SHARDED}", "--no-save-optim", f"--optimizer lion {SHARDED} --no-save-optim"),
        (f"--optimizer muon --muon-scalar-optimizer lion {SHARDED}", "without the distributed", "--optimizer lion"),
    ],
    ids=["sgd", "soap", "lion", "muon-lion"],
)
def test_a_run_that_could_not_save_is_refused_at_its_start(tmp_path, flags, advice, mended):
    command = f"{DENSE} --train-iters 1 --save {tmp_path}"
    assert_refused(train(f"{command} {flags}", succeeds=False), advice)
    assert "Saved step 1" in train(f"{command} {mended}").output


def test_other_data_at_the_same_path_is_a_change_of_training(tmp_path):
    def check(old, new, *allowed):
        plan = training_plan([*load_recipe("tiny-dense"), command_line_recipe(["cpu"], [], [], [])])
        manifest = build_manifest(plan.selection) | {"megatron": json.loads(json.dumps(plan.flags))}
        check_resume(plan, Start(tmp_path / "iter_0000001", manifest | old), manifest | new, allowed)
        return " ".join(plan.notes)

    before, after = {"datasets": {"/data/a": "1", "/data/b": "2"}}, {"datasets": {"/data/a": "1", "/data/b": "3"}}
    with pytest.raises(ConfigError, match=r"datasets: was /data/b, now other data(.|\n)*--allow-change datasets"):
        check(before, after)
    assert "/data/b" in check(before, after, "datasets")
    assert "datasets" not in check({}, after) + check(before, {"datasets": {"/data/a": "1", "/data/c": "4"}})
