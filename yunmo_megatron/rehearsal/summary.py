"""A rehearsal's figures as JSON data, with what was measured kept apart from what is projected or estimated."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from yunmo_megatron.description import Run
from yunmo_megatron.model.layers import CannotEstimate
from yunmo_megatron.planning.footprint import Footprint, estimate
from yunmo_megatron.planning.stage import GIB, micro_batches_of, stages_of, virtual_stages_of
from yunmo_megatron.registry import Patch
from yunmo_megatron.rehearsal.projection import Network, WholeStep, job_seconds, sent_bytes
from yunmo_megatron.rehearsal.results import Measurement, Step, Traffic

REHEARSAL_FORMAT = "yunmo-rehearsal-v1"


def summarize(
    run: Run,
    patches: Sequence[Patch],
    measurements: Sequence[Measurement],
    failures: Mapping[int, str],
    network: Network,
) -> dict[str, Any]:
    """`docs/rehearsing.md` describes each key.

    Args:
        run: The real job's.
        failures: The error of each rank that did not finish. With any, the job's step time is not projected.
    """
    mesh, micro_batches, planned = run.mesh, micro_batches_of(run), {}
    with suppress(CannotEstimate):
        planned = {index: _planned(estimate([stage])) for index, stage in enumerate(stages_of(run, patches))}
    wholes = [WholeStep(measurement, micro_batches) for measurement in measurements]
    serial, overlapped = job_seconds(wholes, network, (mesh.pipeline - 1) / virtual_stages_of(run))
    tokens = micro_batches * run.args.micro_batch_size * mesh.data * run.args.seq_length
    job = {"step_seconds": serial, "overlapped_step_seconds": overlapped, "tokens_per_second": tokens / serial}
    return {
        "format": REHEARSAL_FORMAT,
        "device": run.device,
        "device_name": measurements[0].device_name,
        "layout": {"world": mesh.world, "data": mesh.data, **mesh.sizes},
        "micro_batches": micro_batches,
        "network": asdict(network),
        "ranks": [
            {
                "rank": measurement.rank,
                "stage": measurement.stage,
                "measured": _measured(measurement, whole),
                "projected": _projected(whole, network),
                "planned": planned.get(measurement.stage),
            }
            for measurement, whole in zip(measurements, wholes, strict=True)
        ],
        "failed": [{"rank": rank, "error": error} for rank, error in failures.items()],
        "projected": None if failures else job,
    }


def _planned(footprint: Footprint) -> dict[str, float]:
    return {"device_gib": footprint.device_gib, **asdict(footprint)}


def _measured(measurement: Measurement, whole: WholeStep) -> dict[str, Any]:
    return {
        "peak_memory_gib": measurement.peak_bytes / GIB,
        "host_peak_memory_gib": measurement.host_peak_bytes / GIB,
        "state_gib": {part: size / GIB for part, size in measurement.state_bytes.items()},
        "device_memory_gib": {moment: size / GIB for moment, size in measurement.device_bytes.items()},
        "micro_batch_seconds": whole.micro_batch_seconds,
        "update_seconds": whole.update_seconds,
        "steps": [_step(step) for step in measurement.steps[1:]],
    }


def _step(step: Step) -> dict[str, Any]:
    return {"micro_batches": step.micro_batches, "compute_seconds": step.seconds, "collectives": _rows(step.traffic)}


def _projected(whole: WholeStep, network: Network) -> dict[str, Any]:
    traffic = whole.traffic()
    rows = _rows(traffic)
    for row, kind in zip(rows, sorted(traffic.calls), strict=True):
        row["sent_bytes"] = round(sent_bytes(kind, row["bytes"]))
        row["seconds"] = network.seconds(kind, whole.rank, row["calls"], row["bytes"])
    return {
        "compute_seconds": whole.compute_seconds,
        "communication_seconds": sum(row["seconds"] for row in rows),
        "collectives": rows,
    }


def _rows(traffic: Traffic) -> list[dict[str, Any]]:
    return [
        {
            "operation": kind.operation,
            "group": kind.group,
            "ranks": len(kind.ranks),
            "peer": kind.ranks[1] if kind.operation in ("send", "receive") else None,
            "calls": traffic.calls[kind],
            "bytes": traffic.bytes[kind],
        }
        for kind in sorted(traffic.calls)
    ]
