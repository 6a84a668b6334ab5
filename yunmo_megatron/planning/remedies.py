"""Settings that would make a run need less device memory."""

from collections.abc import Iterator
from contextlib import suppress

from yunmo_megatron.config.recipe import command_line_recipe
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.defaults import check_plan
from yunmo_megatron.planning.footprint import estimate
from yunmo_megatron.planning.plan import Plan, make_plan

_WORTHWHILE = 0.99
_CHEAPEST_FIRST = (
    "--use-distributed-optimizer",
    "--patch fused-loss,attention-init",
    "--micro-batch-size 1",
    "--patch activation-checkpointing --set activation-checkpointing.keep_layers=0",
    "--patch kda-serial,chunked-ffn --set engine.feed_forward_serial_backward=true",
    "--patch activation-offload",
    "--set attention-init.segment_tokens=131072",
    "--patch kda-serial",
)


def remedies(plan: Plan, world: int, limit_gib: float = 0.0) -> Iterator[tuple[str, float]]:
    """Words to add to the command line, each on top of those before, and the estimate with them; until it fits."""
    needed = estimate(plan, world).device_gib
    for words in (*_CHEAPEST_FIRST, *_wider_layouts(plan, world)):
        if needed <= limit_gib:
            return
        words = words if "K" in plan.flags.get("hybrid-layer-pattern", "") else words.replace("kda-serial,", "")
        with suppress(ConfigError):  # it does not suit this model or layout
            changed = _with(plan, words, world)
            if (less := estimate(changed, world).device_gib) < _WORTHWHILE * needed:
                plan, needed = changed, less
                yield words, needed


def _wider_layouts(plan: Plan, world: int) -> Iterator[str]:
    for kind, extra in (
        ("expert-model", ""),
        ("tensor-model", " --sequence-parallel"),
        ("context", " --patch ulysses"),
        ("pipeline-model", ""),
    ):
        size = plan.flags.get(f"{kind}-parallel-size", 1)
        sizes = (size * factor for factor in (2, 4, 8) if size * factor <= (8 if kind == "tensor-model" else world))
        yield from (f"--{kind}-parallel-size {wider}{extra}" for wider in sizes)


def _with(plan: Plan, words: str, world: int) -> Plan:
    items = [item.split() for item in words.removeprefix("--").split(" --")]
    patches, settings = ([item[1] for item in items if item[0] == ours] for ours in ("patch", "set"))
    flags = [word for item in items if item[0] not in ("patch", "set") for word in (f"--{item[0]}", *item[1:])]
    layers = [*plan.layers, command_line_recipe(patches, [], settings, flags)]
    changed = make_plan(layers, lambda: plan.selection.device, lambda own: check_plan(own, world))
    changed.chosen = plan.chosen
    return changed
