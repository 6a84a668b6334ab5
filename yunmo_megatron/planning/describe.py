"""Working out a run's description from its flags and its patches."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from yunmo_megatron.config import ModelGeometry, TrainingEngineConfig
from yunmo_megatron.description import Device, Options, Precision, Run
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.mesh import Mesh
from yunmo_megatron.planning.backend import choose_backend, unserved_flags
from yunmo_megatron.planning.batch_sizes import batch_schedule
from yunmo_megatron.planning.flags import Flags
from yunmo_megatron.registry import Patch


def describe(
    flags: Flags,
    args: Namespace,
    patches: Sequence[Patch],
    *,
    options: Mapping[str, Options],
    engine: TrainingEngineConfig,
    model: ModelGeometry,
    device: Device,
    world: int | None,
    own_script: bool = False,
) -> Run:
    """The description, not yet checked.

    Args:
        flags: The Megatron flags that the user set.
        args: All of Megatron's flags, as its parser gives them.
        options: The options of each of `patches`.
        world: The job's ranks; None for the fewest that the layout needs.
    """
    if schedule := batch_schedule(flags):
        args.global_batch_size = max(schedule.values())
    geometry, unserved = Geometry.of(args, model), unserved_flags(flags, patches)
    grids = ((options[p.name][p.tensor_axes[0]], options[p.name][p.tensor_axes[1]]) for p in patches if p.tensor_axes)
    return Run(
        backend=choose_backend(unserved, geometry),
        geometry=geometry,
        mesh=Mesh.of(args, world, next(grids, None)),
        precision=Precision(
            "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32",
            "fp8" if args.fp8 and "fp8-format" in unserved else "fp4" if args.fp4 else None,
        ),
        device=device,
        engine=engine,
        patches=options,
        features=frozenset(feature for patch in patches for feature in patch.provides),
        flags=flags,
        own_script=own_script,
    )
