"""Cutting a job down to a few layers, experts and tokens, with every kind of layer and every parallel axis kept.

Heads keep their widths, and other sizes their remainder by 128, so that the same kernels run.
"""

import math
import re
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

from yunmo_megatron.config.lengths import parse_lengths
from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.geometry import per_layer_values
from yunmo_megatron.model.layers import layer_kind
from yunmo_megatron.model.mesh import AXIS_FLAGS
from yunmo_megatron.planning.flags import Flags
from yunmo_megatron.verification.documents import on_random_documents
from yunmo_megatron.verification.plain import DATA_FLAGS, TOKENIZER_FLAGS
from yunmo_megatron.verification.setups import UNEVEN_STAGES, VIRTUAL_STAGES, Setup


class _Sizes(NamedTuple):
    hidden: int
    tokens: int


_SIZES = {"cpu": _Sizes(hidden=128, tokens=256), "cuda": _Sizes(hidden=512, tokens=1024)}
_TILE, _VOCABULARY, _EXPERTS = 128, 1024, 8
_BY_LAYER = "moe-layer-freq", "no-rope-freq", "window-attn-skip-freq", "linear-attention-freq"
"""Each is a period, or a list with a value for each layer."""
_CHUNKS = ("attention-init", "segment_tokens"), ("fused-loss", "chunk_tokens")
_KEPT_LAYERS = {"keep_layers": 1, "keep_more_per_stage": 0}
_ENGINE_CHUNKS = "feed_forward_chunk_tokens", "recurrent_segment_tokens"


def shrunk(job: Setup, ranks: int | None) -> tuple[Setup, list[str]]:
    """The small job, and sentences on what was cut.

    Args:
        ranks: The most that it may have; None for any number.
    """
    before = job.run
    small = _with_fewer_ranks(job, before, ranks)
    layout = small.run
    flags = _layers(before, layout) | _widths(layout) | _heads(layout) | _experts(layout) | _batch(layout)
    small = _with_smaller_chunks(small.with_flags(flags), before)
    vocabulary = _narrowed(before.geometry.vocabulary or _VOCABULARY + 1, _VOCABULARY, _TILE)
    small = on_random_documents(small, vocabulary)
    return small, [
        f"Shrunk: {'; '.join(_cuts(job, small)) or 'nothing needed it'}.",
        "The shrunk model reads random tokens, in documents of random lengths.",
    ]


def _with_fewer_ranks(job: Setup, run: Run, ranks: int | None) -> Setup:
    """Each axis keeps its smallest factor; context parallelism one for its all-to-all, and one for its ring."""
    sizes = {axis: _smallest_factor(run.mesh.sizes[axis]) for axis in AXIS_FLAGS}
    patches = {name: dict(options) for name, options in job.patches.items()}
    flags: Flags = {}
    if (degree := patches.get("ulysses", {}).get("degree", 0)) > 1 and run.mesh.tensor_y > 1:
        sizes["context"] = run.mesh.context  # the degree may need any factor of it, or of Y
    elif degree > 1:
        patches["ulysses"]["degree"] = _smallest_factor(degree)
        sizes["context"] = _smallest_factor(degree) * _smallest_factor(run.mesh.context // degree)
    for patch in job.catalog:
        if patch.tensor_axes and patch.name in patches:
            x, y = _smallest_factor(run.mesh.tensor_x), run.mesh.tensor_y
            y = y if degree > 1 else _smallest_factor(y)
            patches[patch.name] |= zip(patch.tensor_axes, (x, y), strict=True)
            sizes["tensor"] = x * y
    if levels := job.flags.get("hierarchical-context-parallel-sizes"):
        flags["hierarchical-context-parallel-sizes"] = levels = list(map(_smallest_factor, levels))
        sizes["context"] = math.prod(levels)
    flags |= {AXIS_FLAGS[axis]: size for axis, size in sizes.items() if size > 1}
    if expert_tensor := run.mesh.fixed_expert_tensor:
        flags["expert-tensor-parallel-size"] = _smallest_factor(expert_tensor)
    replicas = min(run.mesh.data, 2)
    if run.args.num_distributed_optimizer_instances > 1:
        flags["num-distributed-optimizer-instances"], replicas = 2, 2
    small = replace(job.with_flags(flags), patches=patches, replicas=replicas)
    if ranks and small.world > ranks:
        small = small.without_axis("data")
    if ranks and small.world > ranks:
        raise ConfigError(
            f"With all its parallel axes, the shrunk job needs {small.world} ranks, and there are {ranks}. Start that "
            "many; or start `yunmo verify` alone, and it starts them itself."
        )
    return small


def _layers(before: Run, run: Run) -> Flags:
    args, geometry, stages = before.args, before.geometry, run.mesh.pipeline
    parts = (
        len(geometry.pattern_parts) if geometry.hybrid else (args.pipeline_model_parallel_layout or "").count("|") + 1
    )
    interleaves = parts > before.mesh.pipeline or any(flag in before.flags for flag in VIRTUAL_STAGES[:2])
    chunks = stages * (1 + interleaves)
    flags: Flags = dict.fromkeys((*UNEVEN_STAGES, *VIRTUAL_STAGES))
    by_layer = {flag: per_layer_values(before.flags[flag]) for flag in _BY_LAYER if flag in before.flags}
    if geometry.hybrid:
        mixers = "".join(re.escape(symbol) for symbol in geometry.symbols if layer_kind(symbol).is_mixer) or " "
        blocks = re.findall(f"[{mixers}][^{mixers}]*|[^{mixers}]+", geometry.layers)
        kinds = list(dict.fromkeys(blocks))
        kept = list(islice(cycle(kinds), max(len(kinds), chunks, min(2, len(blocks)))))
        edges = [len(kept) * chunk // chunks for chunk in range(chunks + 1)]
        pattern = "|".join("".join(kept[edges[chunk] : edges[chunk + 1]]) for chunk in range(chunks))
        _, slash, predictions = (args.hybrid_layer_pattern or args.hybrid_override_pattern).partition("/")
        flags |= {"hybrid-layer-pattern": pattern + slash + predictions, "hybrid-override-pattern": None}
        flags["num-layers"], count = None, len("".join(kept))
    else:
        # The shortest run of first layers in which every value occurs.
        firsts = [own if isinstance(own, int) else max(map(own.index, own)) + 1 for own in by_layer.values()]
        count = max(min(max([2, *firsts]), len(geometry.layers) // 2), 1)
        flags["num-layers"] = count = math.ceil(count / chunks) * chunks
        flags["num-virtual-stages-per-pipeline-rank"] = 2 if interleaves else None
    lists = {flag: own for flag, own in by_layer.items() if isinstance(own, list)}
    return flags | {flag: str(list(islice(cycle(own), count))).replace(" ", "") for flag, own in lists.items()}


def _widths(run: Run) -> Flags:
    geometry, hidden = run.geometry, _SIZES[run.device].hidden
    unit = math.lcm(_TILE, run.mesh.tensor, run.mesh.expert_tensor)
    flags = {"hidden-size": _narrowed(geometry.hidden, hidden, unit)}
    flags["ffn-hidden-size"] = _narrowed(geometry.ffn, 3 * hidden, unit)
    for flag in ("moe-ffn-hidden-size", "moe-shared-expert-intermediate-size", "kv-lora-rank", "q-lora-rank"):
        if flag in run.flags:
            flags[flag] = _narrowed(run.flags[flag], hidden, unit)
    return flags


def _heads(run: Run) -> Flags:
    geometry, args = run.geometry, run.args
    unit = run.mesh.tensor * run.mesh.context * run.patches.get("ulysses", {}).get("head_groups", 1)
    flags: Flags = {"num-attention-heads": _fewer(geometry.heads, unit, 4)}
    if "*" in geometry.symbols:
        flags["kv-channels"] = geometry.head_width
    if args.group_query_attention:
        groups = flags["num-query-groups"] = _fewer(geometry.groups, unit, 2)
        each = _fewer(geometry.heads // geometry.groups, unit // math.gcd(unit, groups), 4)
        flags["num-attention-heads"] = groups * each
    if {"K", "G"} & set(geometry.symbols) or args.experimental_attention_variant:
        keys = flags["linear-num-key-heads"] = _fewer(args.linear_num_key_heads, unit, 4)
        flags["linear-num-value-heads"] = keys * args.linear_num_value_heads // args.linear_num_key_heads
    return flags


def _experts(run: Run) -> Flags:
    args, groups = run.args, _smallest_factor(run.args.moe_router_num_groups or 1)
    if not args.num_experts:
        return {}
    experts = _fewer(args.num_experts, run.mesh.expert * groups, _EXPERTS)
    flags: Flags = {"num-experts": experts, "moe-router-topk": min(args.moe_router_topk, 2 if groups > 1 else 4)}
    if groups > 1 and args.moe_router_group_topk:
        flags |= {"moe-router-num-groups": groups, "moe-router-group-topk": 1}
    return flags


def _batch(run: Run) -> Flags:
    args, mesh = run.args, run.mesh
    length = _narrowed(args.seq_length, _SIZES[run.device].tokens, math.lcm(_TILE, mesh.sequence_multiple))
    samples = min(args.micro_batch_size, 2)
    flags: Flags = {"seq-length": length, "micro-batch-size": samples}
    flags |= {"global-batch-size": samples * mesh.data * max(2, mesh.pipeline)}
    flags |= dict.fromkeys(("step-batch-size-schedule", "rampup-batch-size", "padded-vocab-size"))
    flags |= dict.fromkeys(("eval-global-batch-size", "eval-micro-batch-size"))
    if "max-position-embeddings" in run.flags:
        flags["max-position-embeddings"] = min(args.max_position_embeddings, 2 * length)
    if window := args.window_size:
        sides = [int(side) for side in re.findall(r"-?\d+", str(window))]
        flags["window-size"] = ",".join(str(min(side, length // 4)) for side in sides)
    if args.overlap_grad_reduce:  # a few buckets to a layer
        flags |= {"ddp-bucket-size": _SIZES[run.device].hidden ** 2, "ddp-num-buckets": None}
    return flags


def _with_smaller_chunks(job: Setup, before: Run) -> Setup:
    """What went by several chunks or segments still does, and few layers are spared their recompute."""
    length, tokens = job.flags["seq-length"], before.args.seq_length * before.args.micro_batch_size
    chunk = max(64, length // 256 * 64)
    patches = {name: dict(options) for name, options in job.patches.items()}
    for name, option in _CHUNKS:
        if chunk < before.patches.get(name, {}).get(option, 0) < tokens:
            patches[name][option] = chunk
    for option, most in _KEPT_LAYERS.items():
        if before.patches.get("activation-checkpointing", {}).get(option, 0) > most:
            patches["activation-checkpointing"][option] = most
    if parse_lengths(patches.get("rotary-variable-seq", {}).get("lengths", "")):
        multiple = job.run.mesh.sequence_multiple
        patches["rotary-variable-seq"]["lengths"] = f"1:{length // 2 // multiple * multiple},2:{length}"
    engine = {key: chunk for key in _ENGINE_CHUNKS if chunk < getattr(before.engine, key) < tokens}
    return replace(job, patches=patches, engine={**job.engine, **engine})


def _cuts(job: Setup, small: Setup) -> list[str]:
    def settings(setup: Setup) -> dict[str, Any]:
        own = {f"--{flag}": value for flag, value in setup.flags.items() if flag not in (*DATA_FLAGS, *TOKENIZER_FLAGS)}
        own |= {f"engine.{key}": value for key, value in setup.run.engine.to_dict().items()}
        own |= {f"{name}.{key}": value for name, options in setup.run.patches.items() for key, value in options.items()}
        return {"ranks": setup.world, "data-parallel ranks": setup.run.mesh.data} | own

    old, new = settings(job), settings(small)
    changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [f"{name} {old.get(name, 'unset')} -> {new.get(name, 'unset')}" for name in changed]


def _smallest_factor(number: int) -> int:
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 1)


def _fewer(count: int, unit: int, least: int) -> int:
    """The smallest divisor of `count`, from `least` on, that `unit` divides as far as it divides `count`."""
    sizes = range(min(least, count), count + 1)
    return next(size for size in sizes if count % size == size % math.gcd(count, unit) == 0)


def _narrowed(size: int, about: int, unit: int) -> int:
    """A size near `about` with the same remainder by `unit`; never a larger one."""
    return min(size, math.ceil(about / unit) * unit + size % unit)
