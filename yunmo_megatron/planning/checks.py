"""All that is checked before a run starts. `plan`, `train`, `run` and `apply` call the same function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from yunmo_megatron.description import Feature, Run
from yunmo_megatron.errors import Problems
from yunmo_megatron.model.geometry import require_positive
from yunmo_megatron.model.layers import layer_kind
from yunmo_megatron.model.mesh import Mesh
from yunmo_megatron.planning.backend import backend_problems, unserved_flags
from yunmo_megatron.planning.layout import layout_problems, suggest_layout
from yunmo_megatron.planning.review import review_flags
from yunmo_megatron.planning.values import value_problems
from yunmo_megatron.registry import Patch


def check_run(run: Run, patches: Sequence[Patch], installed: Iterable[Patch] = ()) -> list[str]:
    """Raise a ConfigError that lists why the run cannot start; else return notices about flags without effect.

    A user's script builds a model of its own, so its layout is left to Megatron and to the patches' checks.

    Args:
        patches: Those that are on.
        installed: Those that could be, for naming one that provides what is missing.
    """
    flags = unserved_flags(run.flags, patches)
    findings = review_flags(flags, on_te=run.backend.uses_te, device=run.device, own_script=run.own_script)
    problems = [*backend_problems(run.backend, flags, run.geometry, run.device), *findings.refusals]

    def problems_on(mesh: Mesh) -> list[str]:
        other = replace(run, mesh=mesh)
        found = patch_problems(other, patches, installed)
        return found if run.own_script else found + layout_problems(other)

    if not run.own_script:
        problems += _training_problems(run)
    if by_layout := problems_on(run.mesh):
        by_layout[-1] += "" if run.own_script else suggest_layout(run, lambda mesh: not problems_on(mesh))
    if problems or by_layout:
        raise Problems(problems + by_layout)
    return findings.notices


def _training_problems(run: Run) -> Iterator[str]:
    """What `yunmo train` needs of the flags, whatever the layout."""
    args, geometry = run.args, run.geometry
    require_positive("seq-length", args.seq_length)
    require_positive("micro-batch-size", args.micro_batch_size)
    for symbol in geometry.symbols:
        layer_kind(symbol)
    if geometry.hybrid and args.num_layers not in (None, len(geometry.layers)):
        yield f"--num-layers {args.num_layers} contradicts --hybrid-layer-pattern, which sets the layers."
    if geometry.hybrid and args.num_experts and "E" not in geometry.symbols:
        yield "--num-experts is set, but --hybrid-layer-pattern has no layer of experts, E."
    if not (args.train_iters or args.train_samples):
        yield "--train-iters must be set, and positive."
    if "lr" not in run.flags and "optimizer" not in run.features:
        yield "--lr must be set."
    yield from value_problems(run)


def patch_problems(run: Run, patches: Sequence[Patch], installed: Iterable[Patch]) -> list[str]:
    """What the patches that are on cannot serve, and what the run needs of those that are off."""
    problems = []
    for feature, flag in needed_features(run).items():
        providers = " or ".join(patch.name for patch in installed if feature in patch.provides)
        problems.append(f"{flag} needs --patch {providers}.")
    return problems + [problem for patch in patches for problem in patch.problems(run)]


def needed_features(run: Run) -> dict[Feature, str]:
    """What the flags need under `train` and no patch in force provides, each with the flag that needs it."""
    wanted: dict[Feature, str] = {}
    if run.mesh.context > 1:
        wanted["context-parallelism"] = f"--context-parallel-size {run.mesh.context}"
    if run.packing_flag:
        wanted["packed-documents"] = run.packing_flag
    # Transformer Engine has both, but not together on documents as `train` splits them among ranks.
    if run.own_script or (run.backend.uses_te and len(wanted) < 2):
        return {}
    return {feature: flag for feature, flag in wanted.items() if feature not in run.features}
