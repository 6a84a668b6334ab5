"""The registry with the built-in patches, on the installed Megatron and on real ranks."""

import sys
import time

import pytest

import yunmo_megatron
from tests.ranks import in_a_process, launch
from tests.runs import PP, SMALL, train, yunmo
from yunmo_megatron.cli import main
from yunmo_megatron.registry import Catalog
from yunmo_megatron.registry.targets import locate


def apply_and_undo_everything(left_out):
    def snapshot():
        found = {c.target: locate(c.target, may_inherit=True).stored for p in patches for c in p.changes}
        found |= {f"{target} code": getattr(stored, "__code__", None) for target, stored in found.items()}
        modules = {name: own for name, own in sys.modules.items() if name.startswith("megatron.")}
        return found | {(name, key): value for name, own in modules.items() for key, value in vars(own).items()}

    patches = [patch for patch in Catalog.installed() if patch.device != "cuda" and patch.name != left_out]
    yunmo_megatron.apply(patches).undo()  # which imports all that the patches need
    before = snapshot()
    with yunmo_megatron.apply(patches), yunmo_megatron.apply(patches):
        during = snapshot()
    after = snapshot()
    return [[key for key in before | own if before.get(key) is not own.get(key)] for own in (during, after)]


@pytest.mark.parametrize("left_out", ["fp8", "tp-2d"])
def test_undo_gives_back_every_object_of_megatron(left_out):
    """Those two conflict."""
    during, after = in_a_process(apply_and_undo_everything, left_out)
    assert len(during) > 100 and after == []


def apply_after_building():
    from megatron.core.transformer import MegatronModule

    model = MegatronModule(None)
    with pytest.raises(yunmo_megatron.PatchError) as raised:
        yunmo_megatron.apply("cpu")
    return model.config, str(raised.value)


def test_patching_after_a_megatron_module_was_built_is_refused():
    assert "too late" in in_a_process(apply_after_building)[1]


def test_doctor_and_explain():
    assert yunmo("doctor")[0] == [0]
    (status,), output = yunmo("explain rotary-variable-seq")
    assert status == 0 and "lengths" in output and "rope_utils:apply_rotary_pos_emb" in output
    assert any(line.startswith("+") and "fit_table(" in line for line in output.splitlines())


def test_firing_is_counted_over_all_ranks_and_an_idle_patch_gets_a_warning():
    stages = f"--hybrid-layer-pattern +-|K- {PP} 2"
    run = train(f"--recipe tiny {SMALL} --train-iters 1 {stages} --patch kda-serial,rotary-variable-seq,ulysses", 2)
    fired = next(line for line in run.output.splitlines() if line.startswith("Fired:"))
    assert "kda-serial" in fired and "ulysses" not in fired
    assert "WARNING: patch 'ulysses'" in run.output and "WARNING: patch 'kda-serial'" not in run.output


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("--patch kda-serial", "patches.kda-serial: on on rank 2, but absent on ranks 0, 1"),
        ("--set fused-loss.chunk_tokens=7", "patches.fused-loss.chunk_tokens: 7 on rank 2, but 4096"),
        ("--set engine.cross_entropy_backend=pytorch", 'engine.cross_entropy_backend: "pytorch" on rank 2'),
        ("--patch ulyses", "Rank 2 could not start: Unknown patch 'ulyses'"),
    ],
)
def test_ranks_that_disagree_all_stop_and_name_the_difference(odd, message):
    common = "train --recipe tiny --global-batch-size 6"
    statuses, output = yunmo([common, common, f"{common} {odd}"], 3, environment={"LOCAL_WORLD_SIZE": "1"})
    assert statuses == [2, 2, 2] and output.count(message) >= 2 and "Traceback" not in output


def train_unless_last(rank_that_stays_away):
    import os

    if os.environ["RANK"] == rank_that_stays_away:
        from yunmo_megatron.training.meeting import Meeting

        Meeting()
        return time.sleep(4)
    return main(["train", "--recipe", "tiny"])


def test_a_rank_that_never_sends_its_manifest_is_named():
    statuses, output = launch(train_unless_last, 2, "1", environment={"YUNMO_MEET_TIMEOUT_SECONDS": "3"})
    assert statuses[0] == 2 and "Rank 1 did not start within 3 s" in output
