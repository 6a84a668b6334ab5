"""Every valid combination of engine settings gives the loss and gradients of the plain path."""

import os
import re
from functools import partial
from itertools import accumulate, product

import pytest
import torch

from tests.compare import assert_close
from tests.runs import CP, PP, SMALL, TP, cached_gradients, gradients, train
from yunmo_megatron.cli.parser import parse_command_line
from yunmo_megatron.cli.training import recipe_layers
from yunmo_megatron.planning.plan import make_plan
from yunmo_megatron.planning.stage import stages_of

HYBRID = "--recipe tiny --hybrid-layer-pattern K-+-"
PLAIN = "--no-patch activation-checkpointing,fused-loss"
CHUNKS = "--set engine.feed_forward_chunk_tokens=70"
SERIAL_CHUNKS = f"{CHUNKS} --set engine.feed_forward_serial_backward=true"
SEGMENTS = "--set engine.recurrent_segment_tokens=64"
ALL = f"{SERIAL_CHUNKS} {SEGMENTS} --patch activation-offload"
FEED_FORWARD = {"whole": "", "chunks": CHUNKS, "serial": SERIAL_CHUNKS}
RECURRENT = {"whole": "", "segments": SEGMENTS}
RECOMPUTE = {"keep": "--set engine.activation_checkpointing=false", "recompute": ""}
LAYOUTS = [
    (2, "--overlap-grad-reduce"),
    (2, f"{TP} 2 --sequence-parallel"),
    (2, f"{PP} 2"),
    (2, f"{CP} 2 --patch ulysses --overlap-grad-reduce"),
    (2, f"{TP} 2"),
]


def assert_plain(start, model, flags, world=1, common=""):
    expected_run, expected = cached_gradients(f"{model} {SMALL} {common} {PLAIN}", start(model))
    run, actual = gradients(f"{model} {SMALL} {common} {flags}", start(model), world)
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)
    assert "Not fired" not in run.output


@pytest.mark.parametrize(
    ("index", "choices"),
    list(enumerate(product(FEED_FORWARD, RECURRENT, RECOMPUTE))),
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else value,
)
def test_each_combination_with_the_layouts_in_turn(start, index, choices):
    """On CPU both loss backends run PyTorch's, so they too take turns."""
    flags = [kind[choice] for kind, choice in zip((FEED_FORWARD, RECURRENT, RECOMPUTE), choices, strict=True)]
    world, layout = LAYOUTS[index % len(LAYOUTS)]
    backend = f"--set engine.cross_entropy_backend={('liger', 'pytorch')[index // 3 % 2]}"
    assert_plain(start, HYBRID, f"{' '.join(flags)} {backend} --set fused-loss.chunk_tokens=50 {layout}", world)


@pytest.mark.parametrize(
    ("model", "world", "flags"),
    [
        (HYBRID, 4, f"{ALL} {TP} 2 --sequence-parallel --overlap-grad-reduce --use-distributed-optimizer"),
        (HYBRID, 4, f"{ALL} {PP} 2 {CP} 2 --patch ulysses --overlap-grad-reduce"),
        (HYBRID, 1, f"{SEGMENTS} --set kda-serial.whole_layer=false --set activation-checkpointing.keep_layers=2"),
        (
            "--recipe tiny-moe --hybrid-layer-pattern K+E --moe-router-load-balancing-type aux_loss "
            "--moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01 --moe-token-dispatcher-type alltoall",
            1,
            f"{ALL} --set engine.feed_forward_chunk_tokens=20",
        ),
        ("--recipe tiny-dense --num-layers 1 --mtp-num-layers 1", 1, f"{SERIAL_CHUNKS} --patch activation-offload"),
    ],
    ids=["tp-dp", "pp-cp", "options", "experts", "mtp"],
)
def test_everything_at_once(start, model, world, flags):
    assert_plain(start, model, flags, world)


def announce_each_mlp():
    def announce(module, _):
        if type(module).__name__ == "MLP":
            os.write(1, f"an MLP of rank {os.environ['RANK']};".encode())

    torch.nn.modules.module.register_module_forward_pre_hook(announce)


def test_a_later_stage_recomputes_less():
    flags = f"--recipe tiny-dense --num-layers 6 {PP} 2 --seq-length 16 --micro-batch-size 1 --global-batch-size 1"
    flags += " --patch activation-checkpointing --set activation-checkpointing.keep_layers=1"
    run = train(
        f"{flags} --set activation-checkpointing.keep_more_per_stage=1 --train-iters 1", 2, prepare=announce_each_mlp
    )
    assert [run.log.count(f"an MLP of rank {rank};") for rank in (0, 1)] == [3 + 2, 3 + 1]


def announce_layers_in_flight():
    from megatron.core.transformer.transformer_layer import TransformerLayer

    waiting = set()

    def announce(module, _, outputs):
        if isinstance(module, TransformerLayer):
            waiting.add(key := object())
            outputs[0].register_hook(lambda _: waiting.remove(key))
            os.write(1, f"rank {os.environ['RANK']} holds {len(waiting)};".encode())

    torch.nn.modules.module.register_module_forward_hook(announce)


def test_plan_knows_what_an_interleaved_pipeline_holds():
    flags = f"--recipe tiny-dense --num-layers 6 {PP} 3 --num-layers-per-virtual-pipeline-stage 1 --seq-length 16"
    flags += " --micro-batch-size 1 --global-batch-size 9 --train-iters 1"
    run = train(f"{flags} {PLAIN}", 3, prepare=announce_layers_in_flight)
    held = [max(map(int, re.findall(rf"rank {rank} holds (\d+);", run.log))) for rank in range(3)]
    flags += " --patch activation-checkpointing --set activation-checkpointing.keep_layers=1"
    plan = make_plan(
        recipe_layers(parse_command_line(["plan", *flags.split()])), lambda: "cpu", lambda own: own.check(3)
    )
    stages = stages_of(plan.describe(3), plan.selection.patches)
    assert [2 * stage.in_flight for stage in stages] == held and stages[0].execution.kept_layers == 2


def test_recomputing_draws_the_same_dropout(start):
    assert_plain(start, HYBRID, ALL, common="--hidden-dropout 0.2 --attention-dropout 0.2")


def drop_inside_the_mlp():
    """As a sharded adapter does, from Megatron's own random stream."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker
    from megatron.core.transformer.mlp import MLP

    def drop(_, args):
        with get_cuda_rng_tracker().fork():
            return torch.nn.functional.dropout(args[0], 0.3)

    def hooked(self, *args, real=MLP.__init__, **kwargs):
        real(self, *args, **kwargs)
        self.linear_fc2.register_forward_pre_hook(drop)

    MLP.__init__ = hooked


def test_replayed_chunks_draw_the_same_dropout(start):
    model = "--recipe tiny-dense"
    kept, replayed = (
        gradients(f"{model} {SMALL} {flags}", start(model), prepare=drop_inside_the_mlp)[1]
        for flags in (f"{CHUNKS} {PLAIN}", SERIAL_CHUNKS)
    )
    assert_close(replayed, kept, 1e-5)


def test_the_number_of_chunks_changes_between_steps_under_overlapped_reduction(start):
    varying = "--patch rotary-variable-seq --set rotary-variable-seq.lengths=1:96,2:16,3:64,4:96"
    common = f"--recipe tiny-dense --load {start('--recipe tiny-dense')} --finetune {SMALL} {varying} --train-iters 4"
    plain = train(f"{common} {PLAIN}")
    for flags in (CHUNKS, SERIAL_CHUNKS):
        train(f"{common} {flags} --overlap-grad-reduce --ddp-bucket-size 9000", 2).assert_losses_match(plain, 1e-6)


def record_memory(path):
    """Appends the first step's peak, and what its backward pass left behind, in bytes."""
    from megatron.training import training

    def measured(*args, **kwargs):
        with torch.profiler.profile(profile_memory=True) as profile:
            result = stock(*args, **kwargs)
        events = [own for own in profile.profiler.kineto_results.events() if own.name() == "[memory]"]
        levels = list(accumulate(own.nbytes() for own in sorted(events, key=lambda own: own.start_ns())))
        path.write_text(f"{max(levels)} {levels[-1]}")
        return result

    def measuring(*args, **kwargs):
        nonlocal stock
        stock = choose(*args, **kwargs)
        return measured

    stock, choose = None, training.get_forward_backward_func
    training.get_forward_backward_func = measuring


@pytest.mark.parametrize(("recipe", "pair"), [("tiny", "K-"), ("tiny-moe", "+E")])
def test_a_layer_costs_only_its_input_and_the_backward_pass_leaves_nothing(tmp_path, recipe, pair):
    """Counted in hidden states. On CPU the offloaded inputs count too, and stay for the next step."""
    measured = []
    for pairs in (1, 5):
        model = f"--recipe {recipe} --hybrid-layer-pattern {pair * pairs} --seq-length 512 --global-batch-size 2"
        train(f"{model} {ALL} --train-iters 1", prepare=partial(record_memory, tmp_path / "bytes"))
        measured.append([int(word) / (512 * 2 * 64 * 4) for word in (tmp_path / "bytes").read_text().split()])
    assert all((deep - shallow) / 4 < 2.5 for shallow, deep in zip(*measured, strict=True)), measured
