"""What a run's tensor-parallel ranks would send in one dimension, and as each grid of two."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.mesh import GRID_FLAGS
from yunmo_megatron.planning.layout import divisors, layout_problems
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.remedies import with_words
from yunmo_megatron.planning.stage import stages_of
from yunmo_megatron.planning.traffic import between_nodes_gib, traffic_gib

_AXES = "tensor", *GRID_FLAGS, "context"


@dataclass(frozen=True)
class Split:
    """One way to split the ranks, and the GiB that one of them sends in a step for tensor and context parallelism."""

    flags: str
    """Empty for one dimension."""
    sent_gib: float
    between_nodes_gib: float


def tensor_splits(plan: Plan, world: int, gpus_per_node: int) -> Iterator[Split]:
    """Those that work for this run, one dimension first."""

    def split(flags: str, planned: Plan, run: Run) -> Split:
        stages = stages_of(run, planned.selection.patches)
        tables = traffic_gib(stages), between_nodes_gib(stages, gpus_per_node)
        return Split(flags, *(sum(table.get(axis, 0) for axis in _AXES) for table in tables))

    run = plan.describe(world)
    if (ranks := run.mesh.tensor) == 1:
        return
    flat = replace(run, mesh=replace(run.mesh, two_dimensional=False, tensor_y=1))
    with suppress(ConfigError):  # an option may fit only the grid
        yield from () if layout_problems(flat) else [split("", plan, flat)]
    for y in divisors(ranks)[1:]:
        flags = f"--{GRID_FLAGS['tensor_x']} {ranks // y} --{GRID_FLAGS['tensor_y']} {y}"
        if trial := with_words(plan, [flags], world):
            yield split(flags, trial[0], trial[0].describe(world))


def advice_on(splits: list[Split], *, two_dimensional: bool) -> str | None:
    """A sentence, if a grid sends less than one dimension does; or if the run has a grid, and none does."""
    if len(splits) < 2 or splits[0].flags:
        return None
    flat, best = splits[0], min(splits[1:], key=lambda split: split.sent_gib)
    if best.sent_gib >= flat.sent_gib and not two_dimensional:
        return None
    return (
        f"In two dimensions, at best with --tp-2d {best.flags}, tensor and context parallelism send "
        f"{'less' if best.sent_gib < flat.sent_gib else 'no less'} than in one: {best.sent_gib:,.2f} GiB against "
        f"{flat.sent_gib:,.2f}. Between nodes, it is {best.between_nodes_gib:,.2f} against "
        f"{flat.between_nodes_gib:,.2f}."
    )
