"""Running one rank's rehearsal, in a process of its own: Megatron can start only once in a process."""

import multiprocessing
import os
import sys
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from yunmo_megatron.description import Run
from yunmo_megatron.errors import TrainingError, YunmoError
from yunmo_megatron.planning.flags import to_argv
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.registry import Catalog, Request, install, resolve
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION
from yunmo_megatron.registry.optional import hide_broken
from yunmo_megatron.rehearsal.results import Measurement
from yunmo_megatron.training.display import Display
from yunmo_megatron.training.environment import set_cuda_environment
from yunmo_megatron.training.failures import describe_failure
from yunmo_megatron.training.hooks import indices

_PARTING_SECONDS = 10


def rehearse_rank(plan: Plan, run: Run, rank: int, logs: tuple[Path | None, str] | None) -> Measurement:
    """Train as `rank` of the job. The calling process must not have started CUDA.

    Args:
        plan: From `rehearsal_plan`.
        logs: The folder for Megatron's output, and a name for one in the default place. None leaves it in the terminal.

    Raises:
        TrainingError: This rank failed, and another might not. The message is ready to print.
    """
    forks = multiprocessing.get_context("fork")
    results, sender = forks.Pipe(duplex=False)
    process = forks.Process(target=_report, args=(plan, run, rank, logs, sender))
    process.start()
    sender.close()
    try:
        result = results.recv()
        process.join(_PARTING_SECONDS)  # it ends its data loader's workers, which would keep its GPU memory in use
    except EOFError:
        process.join()
        raise TrainingError(
            f"error: the process of rank {rank} ended with status {process.exitcode}. If that is -9, the host has "
            "probably run out of memory."
        ) from None
    finally:
        process.kill()
        process.join()
    if isinstance(result, YunmoError):
        raise result
    return result


def _report(plan: Plan, run: Run, rank: int, logs: tuple[Path | None, str] | None, sender: Connection) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(run.mesh.world), LOCAL_RANK="0")
    display, result = Display(rank, notes_to_stderr=True), None
    try:
        if logs:
            display.capture(*logs)
        result = _train(plan, run, rank, display)
    except BaseException as error:  # Megatron's parser ends the process
        if display.log:
            traceback.print_exc()
        message, status = describe_failure(error, plan, rank, display.log)
        failure = TrainingError(message) if status == 1 else YunmoError(message.removeprefix("error: "))
    sys.stdout.flush()
    sender.send(result or failure)


def _train(plan: Plan, run: Run, rank: int, display: Display) -> Measurement:
    set_cuda_environment(plan.flags, run.device, layout_is_known=True)
    sys.argv = ["yunmo", *to_argv(plan.final_flags)]
    for warning in hide_broken(module for patch in plan.selection.patches for module in patch.optional_imports):
        display.say(warning, style="yellow")

    import torch.distributed as dist

    from yunmo_megatron.rehearsal import hooks
    from yunmo_megatron.rehearsal.recording import Recorder
    from yunmo_megatron.rehearsal.stand_in import register_backend

    catalog, recorder = Catalog(), Recorder(rank, on_gpu=run.device == "cuda")
    for patch in (indices.patch, hooks.patch):
        catalog.add(patch, OUR_DISTRIBUTION)
    selection = resolve(Request(named=list(catalog.patches)), catalog, lambda: run.device)
    selection = replace(selection, engine=plan.selection.engine, model=plan.selection.model)
    register_backend(recorder.count)
    with install(plan.selection, run), install(selection, run) as rehearsal:
        from yunmo_megatron.training.pretrain import configure, pretrain

        rehearsal.settings[hooks.patch.name].offer(recorder)
        pretrain(*configure(plan, {}), dist.HashStore())
    return recorder.finish()
