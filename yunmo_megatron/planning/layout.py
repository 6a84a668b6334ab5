"""Whether Megatron can split a model over ranks as asked, and if not, the nearest way that it can."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from yunmo_megatron.description import Run
from yunmo_megatron.model.layers import layer_kind
from yunmo_megatron.model.mesh import AXIS_FLAGS, GRID_FLAGS, Mesh
from yunmo_megatron.planning.batch_sizes import batch_schedule


def layout_problems(run: Run) -> list[str]:
    """The first reason why the run's mesh cannot work, if there is one. Others would mostly follow from it."""
    return list(islice(_problems(run), 1))


def suggest_layout(run: Run, works: Callable[[Mesh], bool]) -> str:
    """A sentence, after a space, that names the nearest mesh of as many ranks that `works`; else nothing."""
    asked = run.mesh

    def distance(mesh: Mesh) -> tuple[float, int]:
        doublings = sum(abs(math.log2(size / asked.sizes[axis])) for axis, size in mesh.sizes.items())
        return doublings, -mesh.ranks_per_replica

    nearest = next(filter(works, sorted(_meshes(run), key=distance)), None)
    if nearest is None:
        return ""
    flags = AXIS_FLAGS | GRID_FLAGS
    changed = [f"--{flags[axis]} {size}" for axis, size in nearest.sizes.items() if size != asked.sizes[axis]]
    return f" The nearest layout that works on {asked.world} rank{'s' * (asked.world > 1)} is {' '.join(changed)}."


def _meshes(run: Run) -> Iterator[Mesh]:
    world = run.mesh.world
    for mesh in _tensor_splits(run):
        tensor = mesh.tensor
        for pipeline in divisors(world // tensor):
            for context in divisors(math.gcd(world // tensor // pipeline, run.args.seq_length)):
                for expert in divisors(math.gcd(world // pipeline, run.args.num_experts or 1)):
                    yield replace(mesh, pipeline=pipeline, context=context, expert=expert)


def _tensor_splits(run: Run) -> Iterator[Mesh]:
    mesh = run.mesh
    for x in divisors(math.gcd(mesh.world, run.geometry.heads)):
        if mesh.two_dimensional:
            yield from (mesh.on_grid(x, y) for y in divisors(math.gcd(mesh.world // x, run.geometry.hidden)))
        else:
            yield replace(mesh, tensor=x)


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _problems(run: Run) -> Iterator[str]:
    args, geometry, mesh = run.args, run.geometry, run.mesh
    tensor, world = mesh.tensor, mesh.world
    if world % mesh.smallest_world:
        experts = f" with EP={mesh.expert}" * (mesh.expert > 1)
        yield (
            f"TP={tensor} x PP={mesh.pipeline} x CP={mesh.context}{experts} needs "
            f"a multiple of {mesh.smallest_world} ranks, and there {'is 1' if world == 1 else f'are {world}'}."
        )
    samples = mesh.data * args.micro_batch_size
    if uneven := [size for size in batch_schedule(run.flags).values() if size % samples]:
        yield (
            f"The batch size {uneven[0]}, which the schedule passes through, does not divide into micro-batches of "
            f"{args.micro_batch_size} on {mesh.data} data-parallel ranks."
        )
    if args.global_batch_size and args.global_batch_size % samples:
        yield (
            f"--global-batch-size {args.global_batch_size} does not divide into micro-batches of "
            f"{args.micro_batch_size} on {mesh.data} data-parallel ranks; "
            f"{math.ceil(args.global_batch_size / samples) * samples} would."
        )
    yield from _data_parallel_problems(run)
    yield from _tensor_parallel_problems(run)
    if (args.num_experts or 1) % mesh.expert:
        yield f"{args.num_experts or 0} experts do not divide among {mesh.expert} expert-parallel ranks."
    if args.num_experts and tensor > 1 and not mesh.sequence_parallel:
        yield "Experts under tensor parallelism need --sequence-parallel."
    if run.packing_flag and geometry.mtp_depth and mesh.context > 1:
        yield "Multi-token prediction on packed documents needs --context-parallel-size 1."
    yield from _pipeline_problems(run)
    if args.seq_length % mesh.sequence_multiple:
        yield f"A sequence of {args.seq_length} tokens must be a multiple of {mesh.sequence_multiple} in this layout."


def _tensor_parallel_problems(run: Run) -> Iterator[str]:
    geometry, mesh, x = run.geometry, run.mesh, run.mesh.tensor_x
    ranks = f"{x} ranks of --tp-x" if mesh.two_dimensional else f"{x} tensor-parallel ranks"
    sizes = {"attention heads": geometry.heads}
    for kind in map(layer_kind, geometry.symbols):
        sizes |= kind.grid_sizes(geometry) if mesh.two_dimensional else kind.tensor_parallel_sizes(geometry)
    for what, count in sizes.items():
        if count % x:
            yield f"{count} {what} do not divide among {ranks}."
    groups = geometry.groups
    if "*" in geometry.symbols and (geometry.heads % groups or (groups % x and x % groups)):
        yield f"{groups} query groups fit neither {geometry.heads} heads nor {ranks}."
    if geometry.hidden % mesh.tensor_y:
        yield f"The hidden size, {geometry.hidden}, does not divide among {mesh.tensor_y} ranks of --tp-y."
    for what, width, count in (
        ("shared expert's", run.args.moe_shared_expert_intermediate_size or 0, mesh.tensor),
        ("routed experts'", geometry.expert_ffn, mesh.expert_tensor),
    ):
        if "E" in geometry.symbols and width % count:
            yield f"The {what} {width} channels do not divide among {count} tensor-parallel ranks."


def _data_parallel_problems(run: Run) -> Iterator[str]:
    args, mesh = run.args, run.mesh
    micro = args.eval_micro_batch_size or args.micro_batch_size
    if (batch := args.eval_global_batch_size or args.global_batch_size) and batch % (mesh.data * micro):
        yield (
            f"The evaluation's batch of {batch} does not divide into micro-batches of {micro} on {mesh.data} "
            "data-parallel ranks. Change --eval-global-batch-size or --eval-micro-batch-size."
        )
    instances = args.num_distributed_optimizer_instances
    if (copies := mesh.data * mesh.context) % max(instances, 1):
        yield f"--num-distributed-optimizer-instances {instances} must divide the number of replicas, {copies}."


def _pipeline_problems(run: Run) -> Iterator[str]:
    args, geometry, stages = run.args, run.geometry, run.mesh.pipeline
    parts = len(geometry.pattern_parts)
    ends = [size for size in (args.decoder_first_pipeline_num_layers, args.decoder_last_pipeline_num_layers) if size]
    count = len(geometry.layers) // geometry.symbols_per_layer
    count += args.account_for_embedding_in_pipeline_split + args.account_for_loss_in_pipeline_split
    if parts > 1:
        if parts % stages or stages == 1:
            yield f"The {parts} parts of --hybrid-layer-pattern do not divide among {stages} pipeline stages."
        return
    if args.pipeline_model_parallel_layout:  # Megatron checks such a layout against the layers
        return
    layers, others = count - sum(ends), stages - len(ends)
    if ends and (others < 0 or layers < 0 or bool(layers) != bool(others) or layers % max(others, 1)):
        yield (
            f"With {' and '.join(map(str, ends))} of the {count} layers in the first or last pipeline stage, the rest "
            f"do not divide among the other {max(others, 0)} stages. Change --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers."
        )
    elif layers % max(others, 1):
        yield f"{count} layers do not divide among {stages} pipeline stages."
    for flag in ("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"):
        divisor = run.flags.get(flag) or 1
        if stages == 1 and flag in run.flags and (divisor > 1 if "stages" in flag else divisor < layers):
            yield f"--{flag} interleaves the stages of a pipeline. Add --pipeline-model-parallel-size, or drop it."
        if uneven := [size for size in (*ends, layers // max(others, 1)) if size % divisor]:
            yield f"--{flag} {divisor} does not divide a pipeline stage's {uneven[0]} layers."
