"""What to add to a command line so that a run needs less device memory, the cheapest in speed first."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from yunmo_megatron.config.recipe import command_line_recipe
from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.mesh import AXIS_FLAGS
from yunmo_megatron.planning.footprint import estimate
from yunmo_megatron.planning.plan import Plan, make_plan
from yunmo_megatron.planning.stage import stages_of
from yunmo_megatron.registry import Catalog

_WORTHWHILE = 0.99
_MEGATRONS_OWN = {0: "--use-distributed-optimizer", 5: "--layer-wise-param-layout compact", 20: "--micro-batch-size 1"}
"""On the scale of `Patch.saves_memory`. Wider layouts come after all of these."""
_RANKS_IN_A_NODE = 8


def device_gib(plan: Plan, world: int) -> float:
    return estimate(stages_of(plan.describe(world), plan.selection.patches)).device_gib


def remedies(plan: Plan, world: int, limit_gib: float = 0.0) -> Iterator[tuple[str, float]]:
    """Words to add, each on top of those before, and the estimate in GiB with them; until the run fits."""
    catalog, needed = plan.catalog, device_gib(plan, world)
    by_cost = defaultdict(list)
    for offers in (_MEGATRONS_OWN, *(patch.saves_memory for patch in catalog)):
        for cost, words in offers.items():
            by_cost[cost].append(words)
    steps = [by_cost[cost] for cost in sorted(by_cost)]
    steps += [[words] for words in _wider_layouts(plan.describe(world), catalog)]
    for step in steps:
        if needed <= limit_gib:
            return
        step = [words for words in step if with_words(plan, [words], world)]  # the others do not suit this run
        best = with_words(plan, step, world) if step else None
        if best is None or best[1] >= _WORTHWHILE * needed:
            continue
        for words in list(step):  # leave out what adds nothing
            fewer = [other for other in step if other != words]
            if fewer and (trial := with_words(plan, fewer, world)) and trial[1] <= best[1]:
                step, best = fewer, trial
        plan, needed = best
        yield " ".join(step), needed


def _wider_layouts(run: Run, catalog: Catalog) -> Iterator[str]:
    spreading = next((f" --patch {patch.name}" for patch in catalog if "context-parallelism" in patch.provides), "")
    extras = {"expert": "", "tensor": " --sequence-parallel", "context": spreading, "pipeline": ""}
    for axis, extra in extras.items():
        largest = _RANKS_IN_A_NODE if axis == "tensor" else run.mesh.world
        sizes = (run.mesh.sizes[axis] * factor for factor in (2, 4, 8))
        yield from (f"--{AXIS_FLAGS[axis]} {size}{extra}" for size in sizes if size <= largest)


def with_words(plan: Plan, additions: Sequence[str], world: int) -> tuple[Plan, float] | None:
    """The plan with these words added, and its estimate; None if that would be refused."""
    items = [item.split() for item in " ".join(additions).removeprefix("--").split(" --")]
    patches, settings = ([item[1] for item in items if item[0] == ours] for ours in ("patch", "set"))
    flags = [word for item in items if item[0] not in ("patch", "set") for word in (f"--{item[0]}", *item[1:])]
    try:
        layers = [*plan.layers, command_line_recipe(patches, [], settings, flags)]
        changed = make_plan(layers, lambda: plan.selection.device, lambda trial: trial.check(world))
        changed.chosen = plan.chosen
        return changed, device_gib(changed, world)
    except ConfigError:
        return None
