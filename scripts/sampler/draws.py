"""A draw: a model, an optimizer, events, and a layout with its patches for each start. Its number decides all of it."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from scripts.sampler.models import COMMON, EXPERTS, GLOBAL_BATCH, HEADS, MODELS, OPTIMIZERS, STEPS, Model

_WORLDS = {1: 6, 2: 57, 3: 6, 4: 28, 6: 1, 8: 2}
_EVENTS = {"none": 1, "skip": 2, "evaluate": 2, "resume": 2, "resume elsewhere": 4}


@dataclass(frozen=True)
class Leg:
    """One start of `yunmo train`."""

    world: int
    flags: str
    """Settings that must not change the result: the layout, patches, the engine and evaluation."""


@dataclass(frozen=True)
class Draw:
    number: int
    model: str
    """A key of `MODELS`."""
    events: tuple[str, ...]
    maths: str
    """The flags that decide the result. The reference has them too."""
    reference: Leg
    legs: tuple[Leg, ...]
    stop: int | None
    """The step after which the first of two legs saves and exits."""


def plain_leg(model: Model, micro_batch: int = GLOBAL_BATCH) -> Leg:
    """One rank, without the default patches that only save memory."""
    pattern = f" --hybrid-layer-pattern {model.pattern}" if model.pattern else ""
    return Leg(1, f"--micro-batch-size {micro_batch} --no-patch activation-checkpointing,fused-loss{pattern}")


def draw(number: int) -> Draw:
    rng = random.Random(number)
    name = rng.choice(list(MODELS))
    model, optimizer = MODELS[name], _pick(rng, {"adam": 4, "muonclip": 4, "sgd": 1, "muon": 1})
    events = sorted({_pick(rng, _EVENTS) for _ in range(rng.choice((1, 1, 2)))} - {"none"})
    maths, packed = [COMMON, model.flags, OPTIMIZERS[optimizer]], rng.random() < 0.4
    if packed:
        maths.append("--dataloader-inter-document-masking --eod-mask-loss")
    if "skip" in events:
        maths.append(f"--iterations-to-skip {rng.randint(1, STEPS - 1)}")
    if rng.random() < 0.08:
        maths.append("--patch rotary-variable-seq --set rotary-variable-seq.lengths=1:48,2:96,4:48")
    if rng.random() < 0.08:
        maths.append("--decoupled-lr 3e-2 --decoupled-min-lr 2e-3")
    shared = ["--use-distributed-optimizer"] if rng.random() < (0.1 if optimizer == "sgd" else 0.5) else []
    if "evaluate" in events:
        shared.append(f"--eval-iters {rng.randint(1, 2)} --eval-interval {rng.randint(1, 2)}")

    meshes = [_mesh(rng, model) for _ in range(1 + ("resume elsewhere" in events))]
    largest = min(2, GLOBAL_BATCH // max(mesh["data"] * mesh["pipeline"] for mesh in meshes)) or 1
    sizes = 1, largest, largest  # fewer micro-batches cost less
    fixed = rng.choice(sizes) if model.has_micro_batch_means else None
    legs = []
    for mesh in meshes:
        micro_batch = fixed or rng.choice(sizes)
        flags = [
            f"--micro-batch-size {micro_batch}",
            *shared,
            *_layout(rng, model, mesh, GLOBAL_BATCH // mesh["data"] // micro_batch),
            *_execution(rng, model, mesh, packed, distributed="--use-distributed-optimizer" in shared),
        ]
        legs.append(Leg(math.prod(mesh.values()), " ".join(flags)))
    resumes = any(event.startswith("resume") for event in events)
    return Draw(
        number,
        name,
        tuple(events),
        " ".join(maths),
        plain_leg(model, fixed or GLOBAL_BATCH),
        (legs[0], legs[-1]) if resumes else (legs[0],),
        rng.randint(1, STEPS - 2) if resumes else None,  # the first update after a resume shows only a step later
    )


def _pick[Choice](rng: random.Random, weights: Mapping[Choice, int]) -> Choice:
    return rng.choices(list(weights), list(weights.values()))[0]


def _mesh(rng: random.Random, model: Model) -> dict[str, int]:
    """The world's factors of 2 go to any axis, at most two to each. Only the sequence divides by 3."""
    world = _pick(rng, _WORLDS)
    axes, twos = ("data", "tensor", "pipeline", "context"), (world & -world).bit_length() - 1
    places = [*axes, *(axis for axis in axes if axis != "pipeline" or model.layers == 4)]
    doublings = Counter(rng.sample(places, twos))
    return {axis: 2 ** doublings[axis] * (3 if axis == "context" and world % 3 == 0 else 1) for axis in axes}


def _layout(rng: random.Random, model: Model, mesh: Mapping[str, int], micro_batches: int) -> Iterator[str]:
    tensor, stages = mesh["tensor"], mesh["pipeline"]
    if tensor > 1:
        yield f"--tensor-model-parallel-size {tensor}"
        if model.has_experts or rng.random() < 0.5:
            yield "--sequence-parallel"
    if mesh["context"] > 1:
        yield from _context(rng, model, mesh["context"], HEADS // tensor)
    if model.has_experts:
        ranks = math.gcd(math.prod(mesh.values()) // stages, EXPERTS)
        expert = rng.choice([size for size in (1, 2, 2, 4) if ranks % size == 0])
        expert_tensor = rng.choice([size for size in (1, 2, 4) if ranks // expert % size == 0])
        yield f"--expert-model-parallel-size {expert} --expert-tensor-parallel-size {expert_tensor}"
        if rng.random() < 0.3:
            yield "--moe-token-dispatcher-type allgather"
    virtual = stages * 2 == model.layers and stages > 1 and micro_batches % stages == 0 and rng.random() < 0.45
    if stages > 1:
        yield f"--pipeline-model-parallel-size {stages}"
    if model.pattern:
        cuts = rng.sample(range(1, model.layers), stages * (1 + virtual) - 1) if virtual or rng.random() < 0.6 else []
        yield "--hybrid-layer-pattern " + "".join("|" * (i in cuts) + kind for i, kind in enumerate(model.pattern))
    elif virtual:
        yield "--num-layers-per-virtual-pipeline-stage 1"
    elif stages == 2 and model.layers == 4 and rng.random() < 0.4:
        yield f"--decoder-first-pipeline-num-layers {rng.choice((1, 3))}"


def _context(rng: random.Random, model: Model, ranks: int, heads: int) -> Iterator[str]:
    """`heads` is the count on one tensor-parallel rank."""
    yield f"--context-parallel-size {ranks} --patch ulysses"
    degree = rng.choice([size for size in (1, 2, 4) if ranks % size == heads % size == 0])
    if degree < ranks or rng.random() < 0.3:
        algorithm = rng.choice(("hybrid_cp_algo", "hybrid_adaptive_cp_algo"))
        yield f"--context-parallel-algo {algorithm} --ulysses-degree-in-cp {degree}"
    if heads % (2 * degree) == 0 and rng.random() < 0.25:
        yield "--set ulysses.head_groups=2"
    if model.has_kda and (heads % ranks or rng.random() < 0.5):
        yield "--linear-cp-mode chunkwise"


def _execution(
    rng: random.Random, model: Model, mesh: Mapping[str, int], packed: bool, *, distributed: bool
) -> Iterator[str]:
    """Patches and engine settings, none of which may change the maths."""

    def sometimes(chance: float, *flags: str) -> Iterator[str]:
        if rng.random() < chance:
            yield rng.choice(flags)

    yield from sometimes(
        0.5,
        "--no-patch activation-checkpointing",
        "--no-patch activation-checkpointing --recompute-granularity full --recompute-method uniform "
        "--recompute-num-layers 1",
        "--set activation-checkpointing.keep_layers=1",
        "--set activation-checkpointing.by_segments=false",
        "--patch activation-offload",
    )
    yield from sometimes(0.4, "--no-patch fused-loss", "--set fused-loss.chunk_tokens=40")
    chunks = f"--set engine.feed_forward_chunk_tokens={rng.choice((16, 40))}"
    yield from sometimes(0.35, chunks, f"{chunks} --set engine.feed_forward_serial_backward=true")
    if model.has_kda:
        segments = "--set engine.recurrent_segment_tokens=64"
        of_documents = f"{segments} --set engine.recurrent_packed_documents=true"
        replayed = f"{of_documents} --set engine.recurrent_official_forward_serial_backward=true"
        yield from sometimes(0.5, segments, of_documents, replayed, f"{replayed} --set kda-serial.whole_layer=false")
    if packed and mesh["context"] == mesh["tensor"] == 1:
        yield from sometimes(0.4, "--set attention-init.segment_tokens=64")
    yield from sometimes(0.15, "--patch rotary-variable-seq")
    overlaps = ["--overlap-grad-reduce", "--overlap-grad-reduce --ddp-bucket-size 2000"]
    yield from sometimes(0.35, *overlaps, *(f"{flags} --overlap-param-gather" for flags in overlaps if distributed))
