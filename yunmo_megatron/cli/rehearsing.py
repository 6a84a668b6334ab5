"""The command `yunmo rehearse`."""

import json
import math
import os
import sys
import time
from argparse import Namespace
from dataclasses import fields

from yunmo_megatron.api import visible_device
from yunmo_megatron.cli.training import prefer_expandable_segments, recipe_layers
from yunmo_megatron.errors import ConfigError, TrainingError
from yunmo_megatron.model.mesh import Mesh
from yunmo_megatron.planning.dataset import choose_data
from yunmo_megatron.planning.defaults import choose_flags, require_a_device
from yunmo_megatron.planning.plan import make_plan
from yunmo_megatron.planning.stage import micro_batches_of
from yunmo_megatron.rehearsal.projection import Network
from yunmo_megatron.rehearsal.rank import rehearse_rank
from yunmo_megatron.rehearsal.shortening import micro_batches_of_steps, rehearsal_plan
from yunmo_megatron.rehearsal.summary import summarize
from yunmo_megatron.rehearsal.tables import show
from yunmo_megatron.training.meeting import world_size


def rehearse(args: Namespace) -> int:
    """Figures go to standard output, and progress to standard error. Returns 1 if a rank did not finish."""
    _check_arguments(args)
    layers = recipe_layers(args)
    prefer_expandable_segments(layers)
    plan = make_plan(layers, visible_device, lambda trial: trial.check(args.world_size))
    require_a_device(plan)
    choose_data(plan)
    choose_flags(plan)
    run = plan.describe(args.world_size)
    steps = micro_batches_of_steps(run, micro_batches_of(run), args.timed_steps, whole_steps=args.whole_steps)
    shortened = rehearsal_plan(plan, run, steps)
    logs = None if args.verbose else (args.log_dir, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    for note in plan.notes:
        print(note, file=sys.stderr)
    measurements, failures = [], {}
    for rank in _first_ranks(run.mesh, run.args.use_tp_pp_dp_mapping) if args.rank is None else [args.rank]:
        print(f"Rehearsing rank {rank} of {args.world_size}, on {run.device}.", file=sys.stderr, flush=True)
        try:
            measurements.append(rehearse_rank(shortened, run, rank, logs))
        except TrainingError as error:  # another stage may still fit
            failures[rank] = str(error)
            print(error, file=sys.stderr)
    if not measurements:
        return 1
    network = Network(**{field.name: getattr(args, field.name) for field in fields(Network)})
    summary = summarize(run, plan.selection.patches, measurements, failures, network)
    if args.json:
        print(json.dumps(summary, indent=1))
    else:
        show(summary)
    return int(bool(failures))


def _check_arguments(args: Namespace) -> None:
    if world_size() > 1:
        raise ConfigError("`yunmo rehearse` is one process. Start it without torchrun or srun.")
    for name in ("world_size", "timed_steps", "gpus_per_node", "intra_node_bandwidth", "inter_node_bandwidth"):
        if not 0 < getattr(args, name) < math.inf:
            raise ConfigError(f"--{name.replace('_', '-')} must be a positive number, got {getattr(args, name)}.")
    if not 0 <= args.latency_us < math.inf:
        raise ConfigError(f"--latency-us must be 0 or a positive number, got {args.latency_us}.")
    if args.rank is not None and not 0 <= args.rank < args.world_size:
        raise ConfigError(f"--rank must be from 0 to {args.world_size - 1}, got {args.rank}.")
    if args.json and args.verbose:
        raise ConfigError("--verbose would mix Megatron's output into that of --json. Drop one of the two.")


def _first_ranks(mesh: Mesh, pipeline_before_data: bool) -> range:
    """The first rank of each pipeline stage, in either of Megatron's orders of ranks."""
    stride = mesh.tensor * mesh.context * (1 if pipeline_before_data else mesh.data)
    return range(0, stride * mesh.pipeline, stride)
