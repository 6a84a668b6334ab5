"""Whether a model can be split over ranks as asked, and if not, the nearest way that it can. Pure."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

from yunmo_megatron.config.degrees import ulysses_degree
from yunmo_megatron.config.lengths import parse_lengths
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.geometry import Geometry

Patches = Mapping[str, Mapping[str, Any]]
_FLAGS = (
    "tensor-model-parallel-size",
    "pipeline-model-parallel-size",
    "context-parallel-size",
    "expert-model-parallel-size",
)


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1

    @classmethod
    def of(cls, args: Namespace) -> Layout:
        sizes = [getattr(args, flag.replace("-", "_")) for flag in _FLAGS]
        for flag, size in zip(_FLAGS, sizes, strict=True):
            if size < 1:
                raise ConfigError(f"--{flag} must be at least 1, got {size}.")
        return cls(*sizes)

    @property
    def replica(self) -> int:
        """Ranks that one copy of the model takes."""
        return self.tensor * self.pipeline * self.context

    def expert_tensor(self, args: Namespace) -> int:
        return args.expert_tensor_parallel_size or self.tensor

    def smallest_world(self, args: Namespace) -> int:
        return math.lcm(self.replica, self.expert_tensor(args) * self.expert * self.pipeline)

    def flags(self) -> dict[str, int]:
        return dict(zip(_FLAGS, astuple(self), strict=True))


def check_layout(geometry: Geometry, world: int, patches: Patches, *, needs_ulysses: bool = True) -> None:
    """`needs_ulysses` is False where Transformer Engine may do the context parallelism."""
    asked = Layout.of(geometry.args)
    if asked.context > 1 and needs_ulysses and "ulysses" not in patches:
        raise ConfigError(f"--context-parallel-size {asked.context} needs --patch ulysses.")
    problem = next(problems(geometry, asked, world, patches), None)
    if problem is None:
        return
    advice = ""
    if "ulysses" in patches:  # the same ranks may do, used another way
        ways = {"algo": "hybrid_cp_algo", "degree": 0}, {"kda_mode": "chunkwise"}, {"head_groups": 1}
        for changes in (*ways, ways[0] | ways[1]):
            if not advice and not any(
                problems(geometry, asked, world, {**patches, "ulysses": {**patches["ulysses"], **changes}})
            ):
                changed = [f"--set ulysses.{k}={v}" for k, v in changes.items() if patches["ulysses"][k] != v]
                advice = f" This layout works with {' '.join(changed)}."

    def distance(layout: Layout) -> tuple[float, int]:
        steps = [abs(math.log2(new / old)) for new, old in zip(astuple(layout), astuple(asked), strict=True)]
        return sum(steps), -layout.replica

    if nearest := min(workable_layouts(geometry, world, patches), key=distance, default=None):
        changed = [f"--{flag} {size}" for flag, size in nearest.flags().items() if size != asked.flags()[flag]]
        advice += f" The nearest layout that works on {world} rank{'s' * (world > 1)} is {' '.join(changed)}."
    raise ConfigError(problem + advice)


def workable_layouts(geometry: Geometry, world: int, patches: Patches) -> Iterator[Layout]:
    def divisors(number: int) -> list[int]:
        return [size for size in range(1, number + 1) if number % size == 0]

    for tensor in divisors(math.gcd(world, geometry.heads)):
        for pipeline in divisors(world // tensor):
            for context in divisors(world // tensor // pipeline) if "ulysses" in patches else [1]:
                for expert in divisors(math.gcd(world // pipeline, geometry.args.num_experts or 1)):
                    layout = Layout(tensor, pipeline, context, expert)
                    if not any(problems(geometry, layout, world, patches)):
                        yield layout


def problems(geometry: Geometry, layout: Layout, world: int, patches: Patches) -> Iterator[str]:
    """Each reason why the layout cannot work. Stop at the first: later checks take the earlier for granted."""
    args, layers, (tensor, pipeline, context, expert) = geometry.args, geometry.layers, astuple(layout)
    if world % layout.smallest_world(args):
        yield (
            f"TP={tensor} x PP={pipeline} x CP={context}{f' with EP={expert}' * (expert > 1)} needs a multiple of "
            f"{layout.smallest_world(args)} ranks, and there {'is 1' if world == 1 else f'are {world}'}."
        )
    attends, replicas = bool(set(layers) & set("*+")), max(1, world // layout.replica)
    if args.global_batch_size and args.global_batch_size % (replicas * args.micro_batch_size):
        whole = replicas * args.micro_batch_size
        next_size = math.ceil(args.global_batch_size / whole) * whole
        yield (
            f"--global-batch-size {args.global_batch_size} does not divide into micro-batches of "
            f"{args.micro_batch_size} on {replicas} data-parallel ranks; {next_size} would."
        )
    for count, what, present in (
        (geometry.heads, "attention heads", True),
        (args.linear_num_key_heads, "KDA heads", "K" in layers),
        (geometry.ffn, "feed-forward channels", "-" in layers),
        (args.kv_lora_rank + args.qk_pos_emb_head_dim, "channels of MLA's latent and shared key", "+" in layers),
    ):
        if present and count % tensor:
            yield f"{count} {what} do not divide among {tensor} tensor-parallel ranks."
    if "*" in layers and (geometry.heads % geometry.groups or (geometry.groups % tensor and tensor % geometry.groups)):
        yield f"{geometry.groups} query groups fit neither {geometry.heads} heads nor {tensor} tensor-parallel ranks."
    if (args.num_experts or 1) % expert:
        yield f"{args.num_experts or 0} experts do not divide among {expert} expert-parallel ranks."
    if args.num_experts and tensor > 1 and not args.sequence_parallel:
        yield "Experts under tensor parallelism need --sequence-parallel."
    yield from _pipeline_problems(geometry, pipeline)

    multiple = (2 * context if context > 1 else 1) * (tensor if args.sequence_parallel else 1)
    multiple = math.lcm(2 * context, context * tensor) if context > 1 and args.sequence_parallel else multiple
    schedule = parse_lengths(patches.get("rotary-variable-seq", {}).get("lengths", ""))
    for length in (args.seq_length, *schedule.values()):
        if length % multiple or length > args.seq_length:
            yield f"A sequence of {length} tokens must be a multiple of {multiple} here, and at most --seq-length."
    if options := patches.get("ulysses"):
        try:
            degree = ulysses_degree(options, context, geometry.heads // tensor)
        except ConfigError as error:
            yield str(error)
            return
        if attends and geometry.heads % (tensor * degree * options["head_groups"]):
            rounds = f" in {options['head_groups']} head groups" * (options["head_groups"] > 1)
            yield f"{geometry.heads} attention heads do not divide among TP={tensor} x {degree} Ulysses ranks{rounds}."
        if "K" in layers and options["kda_mode"] == "headwise" and args.linear_num_key_heads % (tensor * context):
            yield f"{args.linear_num_key_heads} KDA heads do not divide among TP={tensor} x CP={context} ranks."


def _pipeline_problems(geometry: Geometry, stages: int) -> Iterator[str]:
    args = geometry.args
    segments = len(geometry.pattern_parts)
    uneven = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout")
    counted = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
    count = len(geometry.layers) // (1 if geometry.hybrid else 2) + sum(getattr(args, name) for name in counted)
    if segments > 1:
        if segments % stages or stages == 1:
            yield f"The {segments} parts of --hybrid-layer-pattern do not divide among {stages} pipeline stages."
    elif count % stages and not any(getattr(args, name) for name in uneven):
        yield f"{count} layers do not divide among {stages} pipeline stages."
