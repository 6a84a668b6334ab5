"""Megatron's optimizer flags under `muonclip`: each is mapped to an option or refused, and none is ignored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from yunmo_megatron import Options, Run
from yunmo_megatron.errors import refusal
from yunmo_megatron.model.layers import share_sent

if TYPE_CHECKING:
    from yunmo_megatron.planning.stage import Stage

COEFFICIENTS = {"simple": "keller", "polar_express": "polar_express"}
"""The values of --muon-coefficient-type that have a counterpart in `newton_schulz_coefficients`."""
ALREADY_SO = {"muon-scalar-optimizer": "adam", "muon-scale-mode": "spectral", "qk-clip-alpha": 0.5}
"""Flags that may be given with the value that `muonclip` has anyway."""


def muon_problems(run: Run, options: Options) -> Iterator[str]:
    yield from (str(refusal("muonclip", flag)) for flag in run.weight_sharding_flags)
    if run.flags.get("optimizer", "muon") not in ("muon", "dist_muon"):
        yield f"--optimizer {run.flags['optimizer']} contradicts the patch 'muonclip'. Drop one of the two."
    for flag, value in run.flags.items():
        if flag == "muon-coefficient-type":
            if value not in COEFFICIENTS:
                yield f"With 'muonclip', --muon-coefficient-type is one of {', '.join(COEFFICIENTS)}."
            elif options["newton_schulz_coefficients"] not in ("keller", COEFFICIENTS[value]):
                yield f"--muon-coefficient-type {value} contradicts muonclip.newton_schulz_coefficients. Drop one."
        elif flag.startswith(("muon-", "qk-clip")) and value != ALREADY_SO.get(flag):
            yield (
                f"--{flag} belongs to Megatron's own Muon, and has no counterpart in 'muonclip'. Drop it; "
                "`yunmo explain muonclip` lists the options."
            )


def estimate_muon(stage: Stage, options: Options) -> None:
    """One moment in place of Adam's two. A matrix that is split over ranks goes to one of them and back, in 16 bits."""
    mesh = stage.run.mesh
    stage.execution.matrix_state_bytes, stage.execution.matrix_buffers = 4, options["buffer_layout"]
    entries = stage.matrices * share_sent(mesh.tensor) + stage.experts * share_sent(mesh.expert_tensor)
    stage.execution.extra_sent_bytes["muonclip"] = 2 * 2 * entries
