"""The layouts and flags that `ulysses` can serve."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from yunmo_megatron import ConfigError, Options, Run
from yunmo_megatron.config.degrees import ulysses_degree
from yunmo_megatron.errors import refusal
from yunmo_megatron.model.layers import LAYER_KINDS
from yunmo_patches.checks.layers import why_te_core_stays

if TYPE_CHECKING:
    from yunmo_megatron.planning.stage import Stage


def all_to_all_ranks(run: Run, options: Options) -> int:
    return ulysses_degree(options, run.mesh.token_shards, run.geometry.heads // run.mesh.tensor_x)


def megatron_flags(run: Run, options: Options) -> dict[str, list[str] | list[int] | None]:
    """The values under which Megatron makes the process groups that these options need."""
    ranks = run.mesh.context
    degree = ranks if run.mesh.two_dimensional else all_to_all_ranks(run, options)  # a grid makes its own groups
    sizes = [degree, ranks // degree] if 1 < degree < ranks else None
    kind = "a2a+p2p" if sizes else "a2a" if degree == ranks else "p2p"
    return {"cp-comm-type": [kind], "hierarchical-context-parallel-sizes": sizes}


def options_for_flags(run: Run, options: Options, is_named: bool) -> Options:
    """The ring that Megatron's flags ask for. Without any it has one too, and so works with any number of heads."""
    if (degree := _degree_in_flags(run)) is not None:
        return {} if degree == run.mesh.token_shards else {"algo": "hybrid_cp_algo", "degree": degree}
    hybrid = {"algo": "hybrid_cp_algo", "degree": 0}
    helps = not is_named and _first_problem(run, options) and not _first_problem(run, {**options, **hybrid})
    return hybrid if helps else {}


def _degree_in_flags(run: Run) -> int | None:
    """The ranks of an all-to-all, if `--cp-comm-type` is given. The first layer's kind stands for all."""
    if run.mesh.context == 1 or not (kinds := run.flags.get("cp-comm-type")):
        return None
    levels = run.flags.get("hierarchical-context-parallel-sizes") or [run.mesh.context]
    return {"a2a": run.mesh.token_shards, "a2a+p2p": levels[0] * run.mesh.tensor_y}.get(kinds[0], 1)


def context_problems(run: Run, options: Options) -> Iterator[str]:
    if problem := _first_problem(run, options):
        yield problem + _other_options(run, options)
    elif _degree_in_flags(run) not in (None, all_to_all_ranks(run, options)):
        yield "--cp-comm-type contradicts ulysses.algo and ulysses.degree. Drop the flag."
    levels = run.flags.get("hierarchical-context-parallel-sizes")
    if levels and run.mesh.context > 1 and (len(levels) != 2 or math.prod(levels) != run.mesh.context):
        yield f"--hierarchical-context-parallel-sizes takes two sizes whose product is CP={run.mesh.context}."
    if run.mesh.token_shards > 1:
        refused = run.weight_sharding_flags + ["dynamic-context-parallel"] * run.args.dynamic_context_parallel
        yield from (str(refusal("ulysses", flag)) for flag in refused)
        if {run.args.linear_cp_layout, run.args.attention_cp_layout} != {"zigzag"}:
            yield "Patch 'ulysses' works on zigzag shards. Drop --linear-cp-layout and --attention-cp-layout."


def estimate_exchange(stage: Stage, options: Options) -> None:
    stage.execution.all_to_all_ranks = all_to_all_ranks(stage.run, options)
    stage.execution.recurrence_exchanges_heads = options["kda_mode"] == "headwise"


def _first_problem(run: Run, options: Options) -> str | None:
    geometry, tensor, context = run.geometry, run.mesh.tensor_x, run.mesh.token_shards
    across, along = ("X", "(Y x CP)") if run.mesh.two_dimensional else ("TP", "CP")
    try:
        degree = all_to_all_ranks(run, options)
    except ConfigError as error:
        return str(error)
    if {"*", "+"} & set(geometry.symbols):
        if geometry.heads % (tensor * degree * options["head_groups"]):
            rounds = f" in {options['head_groups']} head groups" * (options["head_groups"] > 1)
            ranks = f"{across}={tensor} x {degree} Ulysses ranks"
            return f"{geometry.heads} attention heads do not divide among {ranks}{rounds}."
        if (
            run.backend.uses_te
            and (reason := why_te_core_stays(run.args))
            and (lack := _te_lacks(run, options, degree))
        ):
            return f"With {reason}, the run has Transformer Engine's core attention, which {lack}."
    for kind in (LAYER_KINDS[symbol] for symbol in geometry.symbols if symbol in "KG"):
        heads = run.args.linear_num_key_heads
        if options["kda_mode"] == "headwise" and heads % (tensor * context):
            return f"{heads} {kind.name} heads do not divide among {across}={tensor} x {along}={context} ranks."
        if options["kda_mode"] == "chunkwise" and context > 1 and run.precision.quantization:
            return f"Chunk-wise {kind.name} reads the weights of its projections, so it cannot run them in FP8 or FP4."
    return None


def _te_lacks(run: Run, options: Options, degree: int) -> str | None:
    groups = run.geometry.groups if "*" in run.geometry.symbols else run.geometry.heads
    if options["algo"] == "hybrid_adaptive_cp_algo" or options["head_groups"] > 1:
        return "has neither the adaptive ring nor head groups"
    if max(1, groups // run.mesh.tensor) % degree:
        return f"cannot spread {groups} key-value heads over TP={run.mesh.tensor} x {degree} Ulysses ranks"
    if run.mesh.context > 1 and run.packing_flag and not run.own_script:
        return "cannot take packed documents under context parallelism"
    return None


def _other_options(run: Run, options: Options) -> str:
    """A sentence, after a space, with the fewest changes of options under which the same layout works."""
    rings: list[Options] = [{}, *({"algo": "hybrid_cp_algo", "degree": degree} for degree in (0, 4, 2, 1))]
    modes: list[Options] = [{}, {"kda_mode": "chunkwise"}, {"kda_mode": "headwise"}]
    rounds: list[Options] = [{}, {"head_groups": 1}]
    candidates = ({**ring, **mode, **groups} for groups in rounds for mode in modes for ring in rings)
    for changes in candidates:
        if not _first_problem(run, {**options, **changes}):
            words = [f"--set ulysses.{name}={value}" for name, value in changes.items() if options[name] != value]
            return f" This layout works with {' '.join(words)}."
    return ""
