"""A command line that was written for another Megatron: its flags are mapped, and all its problems come at once."""

import json
import math
import random
import shlex
from itertools import pairwise

import pytest
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

from yunmo_megatron import ConfigError
from yunmo_megatron.cli import main
from yunmo_megatron.planning.batch_sizes import batch_schedule, schedule_flags
from yunmo_megatron.planning.blends import prefixes
from yunmo_megatron.planning.flags import is_megatron_flag
from yunmo_megatron.planning.foreign import MEANINGS
from yunmo_megatron.planning.splits import split_documents

BARE = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --micro-batch-size 1 --train-iters 9"
BARE += " --lr 1e-3 --mock-data --bf16"


@pytest.fixture
def plan(capsys):
    def run(flags):
        status = main(["plan", "--json", "--device", "cuda", *shlex.split(flags)])
        said = capsys.readouterr()
        return json.loads(said.out) if status == 0 else said.err

    return run


def test_mindspeeds_flags_and_older_ones_are_mapped(plan):
    answer = plan(
        f"{BARE} --use-fused-rmsnorm --use-fused-swiglu --use-cp-send-recv-overlap --cp-window-size 1 "
        "--attention-mask-type causal --reuse-fp32-param --layernorm-epsilon 1e-6 --data-impl mmap "
        "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo"
    )
    assert answer["megatron"]["norm-epsilon"] == 1e-6 and "layernorm-epsilon" not in answer["megatron"]
    assert answer["patches"]["ulysses"].items() >= {"algo": "hybrid_cp_algo", "degree": 1}.items()
    assert sum("is not needed" in note for note in answer["notes"]) == 7


def test_mindspeed_llms_experts_are_mapped(plan):
    experts = "--num-experts 4 --moe-intermediate-size 48 --n-shared-experts 2 --norm-topk-prob --moe-layer-freq -1"
    flags = f"{BARE} --num-layers 3 {experts} --handler-name GeneralPretrainHandler --no-shared-storage"
    flags += " --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec"
    given = plan(f"{flags} --first-k-dense-replace 1")["megatron"]
    assert (given["moe-layer-freq"], given["moe-shared-expert-intermediate-size"]) == ("[0]*1+[1]*2", 96)
    assert not {"moe-layer-freq", "spec"} & plan(f"{flags} --first-k-dense-replace -1")["megatron"].keys()
    said = plan(f"{flags} --first-k-dense-replace 1 --moe-layer-freq 2 --moe-router-pre-softmax --handler-name Alpaca")
    assert said.count("has no exact equivalent") == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr-warmup-iters 9", "less than --train-iters 9"),
        ("--lr-warmup-iters 5 --lr-decay-iters 4", "less than --lr-decay-iters 4"),
        ("--lr-decay-iters 0", "at least 1"),
        ("--lr-warmup-fraction 1", "less than 1"),
        ("--lr-warmup-init 1", "is above --lr"),
        ("--train-samples 3 --global-batch-size 4", "less than one global batch"),
        ("--train-samples 30 --lr-warmup-samples 30", "less than --train-samples 30"),
        ("--train-samples 30 --lr-decay-iters 3", "does not work together"),
        ("--global-batch-size 4 --eval-micro-batch-size 3", "The evaluation's batch of 4"),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", "must divide"),
        ("--spec nowhere.specs layer_spec", "needs the package nowhere"),
        ("--seed 0", "--seed must be at least 1"),
        ("--lr nan", "--lr must be a number"),
        ("--eval-iters -1", "not negative"),
        ("--hidden-dropout 10", "less than 1"),
        ("--adam-beta2 95", "less than 1"),
        ("--position-embedding-type rope --rotary-percent 25", "a share from 0 to 1"),
        ("--iterations-to-skip 0 5", "counts steps from 1"),
        ("--num-layers 2 --num-layers-per-virtual-pipeline-stage 1", "Add --pipeline-model-parallel-size"),
        ("--num-layers 2 --num-virtual-stages-per-pipeline-rank 2", "Add --pipeline-model-parallel-size"),
        ("--spec local", "a module and the name"),
        ("--dist-ckpt-strictness return_all", "Use log_all"),
    ],
)
def test_plan_refuses_what_megatron_would_fail_on(plan, flags, message):
    bare = BARE.replace("--train-iters 9", "") if "--train-samples" in flags else BARE
    assert message in plan(f"{bare} {flags}")


def test_data_flags_that_megatron_would_ignore_or_misread_are_refused(plan, tmp_path, short_documents):
    bare, data = BARE.replace("--mock-data", ""), short_documents
    (tmp_path / "blend").write_text(str(data))
    (tmp_path / "splits").write_text(json.dumps({"train": str(data), "valid": str(data), "test": None}))
    for flags, message in {
        f"--data-args-path {tmp_path}/blend --valid-data-path {data}": "does not work together",
        f"--per-split-data-args-path {tmp_path}/splits --data-path {data}": "does not work together",
        f"--train-data-path {data} --split 98,2,0": "does not work together",
        f"--valid-data-path {data} --eval-iters 1": "Add --train-data-path",
        f"--data-path '{f'0.5 {data} ' * 200}'": "as one word",
        f"--data-path {data},{data}": "as one word",
    }.items():
        assert message in plan(f"{bare} {flags}")
    assert (
        plan(f"{bare} --per-split-data-args-path {tmp_path}/splits --eval-interval 5")["megatron"]["eval-iters"] == 100
    )


def test_each_new_name_is_a_flag_of_megatrons():
    names = [meaning for meaning in MEANINGS.values() if isinstance(meaning, str)]
    names += [flag for meaning in MEANINGS.values() if isinstance(meaning, dict) for flag in meaning]
    assert len(names) > 15 and all(map(is_megatron_flag, names))


def test_one_attempt_lists_every_problem_and_hints_only_where_likely(plan):
    said = plan(
        f"{BARE} --swap-attention --use-fused-whatever --hiden-dropout 0 --seed x --sft --no-swiglu "
        "--layernorm-epsilon 1e-6 --norm-epsilon 1e-5 --moe-router-topk 3 --num-experts 2"
    )
    for part in ("--patch activation-offload", "--use-fused-whatever", "--seed must", "--sft cannot", "contradicts"):
        assert part in said
    assert said.count("\n  - ") == 8 and said.count("Did you mean") == 1 and "'--hidden-dropout'?" in said


@pytest.mark.parametrize(
    ("flag", "patch"),
    [
        ("--recompute-activations", "activation-checkpointing"),
        ("--window-size 8,2", "attention-init"),
        ("--fp16 --fp16-lm-cross-entropy", "fused-loss"),
    ],
)
def test_a_default_steps_aside_and_a_named_patch_stops_the_run(plan, flag, patch):
    flags = f"{BARE.removesuffix('--bf16')} {flag}"
    answer = plan(flags)
    assert list(answer["stepped_aside"]) == [patch] and patch not in answer["patches"]
    assert flag.split()[-1 if patch == "fused-loss" else 0] in answer["stepped_aside"][patch]
    assert f"--no-patch {patch}" in plan(f"{flags} --patch {patch}")


def test_a_default_stays_if_the_run_needs_it(plan):
    assert "has no --window-size" in plan(f"{BARE} --window-size 8,2 --dataloader-inter-document-masking")
    assert "Selective" in plan(f"{BARE} --recompute-activations --set engine.activation_checkpointing=true")


def test_a_bare_command_line_gets_the_patch_that_its_flags_need(plan):
    assert plan(f"{BARE} --context-parallel-size 2")["reasons"]["ulysses"] == "--context-parallel-size 2"
    assert "needs --patch ulysses" in plan(f"{BARE} --context-parallel-size 2 --no-patch ulysses")


@pytest.mark.parametrize(
    ("flags", "algo", "degree"),
    [
        ("4 --cp-comm-type a2a", "ulysses_cp_algo", 0),
        ("4 --cp-comm-type p2p", "hybrid_cp_algo", 1),
        ("4 --cp-comm-type all_gather --patch ulysses", "hybrid_cp_algo", 1),
        ("4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2", "hybrid_cp_algo", 2),
        ("8", "hybrid_cp_algo", 0),  # more ranks than heads
    ],
)
def test_megatrons_own_context_parallelism_sets_the_options_of_ulysses(plan, flags, algo, degree):
    options = plan(f"{BARE} --context-parallel-size {flags}")["patches"]["ulysses"]
    assert (options["algo"], options["degree"]) == (algo, degree)


def test_options_that_the_user_set_are_not_chosen_anew(plan):
    flags = f"{BARE} --patch ulysses --context-parallel-size"
    assert "contradicts" in plan(f"{flags} 4 --cp-comm-type p2p --set ulysses.algo=ulysses_cp_algo")
    assert "do not divide" in plan(f"{flags} 8")


def test_a_ramp_becomes_the_schedule_that_has_its_batch_sizes():
    rng = random.Random(0)
    for _ in range(200):
        first, increment, steps, samples = (rng.randint(1, top) for top in (8, 8, 12, 300))
        flags = {"rampup-batch-size": [first, increment, samples], "seq-length": rng.choice([1, 32, 100])}
        flags["global-batch-size"] = first + steps * increment
        text = schedule_flags(flags)["step-batch-size-schedule"]
        megatrons = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, -1, text, flags["seq-length"])
        assert dict(megatrons.schedule) == batch_schedule(
            {"step-batch-size-schedule": text, "seq-length": flags["seq-length"]}
        )
        for consumed in range(0, samples + 5, 3):
            megatrons.update(consumed, True)
            assert megatrons.get_current_global_batch_size() == first + increment * min(
                steps, consumed * steps // samples
            )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step-batch-size-schedule '64:2 128:4'", "start at 0"),
        ("--step-batch-size-schedule '0:4 1K:2'", "may not lower"),
        ("--step-batch-size-schedule 0:two", "TOKENS:SIZE"),
        ("--step-batch-size-schedule '0:2 1K:3' --world-size 2", "batch size 3"),
        ("--rampup-batch-size 2 3 100 --global-batch-size 4", "cannot get from 2"),
        ("--rampup-batch-size 2 2 100", "needs --global-batch-size"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused(plan, flags, message):
    assert message in plan(f"{BARE} {flags}")


def test_a_blend_names_the_datasets_that_megatron_reads_in_it():
    rng = random.Random(0)
    for _ in range(200):
        names = [f"data/{rng.choice(['a', '1e', '0.5x', 'b.c'])}{i}" for i in range(rng.randint(1, 4))]
        weights = [rng.choice(["1", "0.5", ".5", "1e-1", "3E2", "+2", "1_0"]) for _ in names]
        words = rng.choice([names, [word for pair in zip(weights, names, strict=True) for word in pair]])
        assert list(map(str, prefixes({"data-path": words}))) == get_blend_from_list(words)[0] == names


@pytest.mark.parametrize("words", ["0.5 a b", "0.5 a b c", "0 a 1 b", "nan a"])
def test_a_blend_with_a_missing_or_useless_weight_is_refused(words):
    with pytest.raises(ConfigError, match="weight"):
        prefixes({"data-path": words.split()})


def test_the_splits_share_all_documents_and_move_only_to_fill_an_empty_one():
    rng = random.Random(0)
    for _ in range(500):
        edges, documents = [0, *sorted(rng.choice([0.5, 0.98, 0.9999, 1]) for _ in range(2)), 1], rng.randint(3, 200)
        spans = [(start, stop) if start < stop else None for start, stop in pairwise(edges)]
        stock, filled = (split_documents(spans, documents, [read] * 3) for read in (False, True))
        assert sum(stock) == sum(filled) == documents and [n > 0 for n in filled] == [
            span is not None for span in spans
        ]
        assert filled == stock or math.prod(n for n, span in zip(stock, spans, strict=True) if span) == 0
