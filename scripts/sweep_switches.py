"""Set each of Megatron's switches, one at a time, on a tiny recipe, and check that none goes wrong in a bad way.

A switch passes if `yunmo plan` accepts it and `yunmo train` trains a step, or if both refuse it with status 2 in
the same words. The exit status is 1 if any switch does neither. Run it from a checkout: the commands run in the
forked processes of the tests, which have Megatron imported already.

    python scripts/sweep_switches.py --sample 20 --seed 3
    python scripts/sweep_switches.py --recipe-flags "--recipe tiny-moe --hybrid-layer-pattern KE+E"
"""

import json
import random
import sys
import tempfile
from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from yunmo_megatron.planning.flags import TABLE
from yunmo_megatron.training.metrics import read_metrics

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for the package `tests`

DENSE = "--recipe tiny-dense --num-layers 1"
ONE_STEP = "--seq-length 32 --train-iters 1 --global-batch-size 2"
REACH_BEYOND_LOOPBACK = frozenset(
    {"adlr-autoresume", "enable-ft-package", "enable-msc", "log-straggler", "otel-enabled"}
    | {"run-workload-inspector-server"}
)
"""These listen on every interface, or call an outside service. They go to `train` only if `plan` refuses them."""
NO_STEP = frozenset({"skip-train"})
"""These ask for a run without a training step."""


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["trains", "refused", "not run", "FAILED"]
    detail: str = ""


def switches() -> list[str]:
    """The flags that take no value."""
    return [flag for flag, entry in json.loads(TABLE.read_text())["flags"].items() if entry["takes"] == 0]


def run_command(command: str) -> tuple[int | None, str]:
    """The exit status of one `yunmo` command, or None if it raised, hung or was killed; and what it printed."""
    from tests.runs import yunmo

    try:
        (status,), output = yunmo(command)
    except AssertionError as crash:
        return None, str(crash)
    return status, output


def error_message(output: str) -> str:
    """From "error: " to the end, without the line breaks, which depend on the terminal."""
    return " ".join(output.partition("error: ")[2].split())


def try_switch(switch: str, recipe_flags: str) -> Outcome:
    """Give `--switch`, on top of `recipe_flags`, to `plan` and to `train`, and judge the two answers."""
    flags = f"{ONE_STEP} {recipe_flags} --{switch}"
    plan_status, plan_output = run_command(f"plan {flags}")
    if plan_status not in (0, 2):
        return Outcome("FAILED", f"plan ended with status {plan_status}:\n{plan_output[-1500:]}")
    if plan_status == 0 and switch in REACH_BEYOND_LOOPBACK:
        return Outcome("not run", "it would reach beyond loopback")
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        status, output = run_command(f"train --metrics {metrics} --log-dir {folder} {flags}")
        stepped = metrics.exists() and bool(read_metrics(metrics))
    if status not in (0, 2) or "Traceback (most recent call last)" in output:
        return Outcome("FAILED", f"train ended with status {status}:\n{output[-1500:]}")
    if plan_status == status == 0:
        return Outcome("trains") if stepped or switch in NO_STEP else Outcome("FAILED", "train recorded no step")
    plan_says, train_says = error_message(plan_output), error_message(output)
    if plan_status == status and plan_says and plan_says == train_says:
        return Outcome("refused", plan_says)
    return Outcome("FAILED", f"they disagree.\n  plan: {plan_says or 'accepts'}\n  train: {train_says or 'accepts'}")


def main() -> int:
    parser = ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("switches", nargs="*", metavar="SWITCH", help="only these, without their dashes")
    parser.add_argument("--recipe-flags", default=DENSE, help="the model, as one quoted string (default: %(default)s)")
    parser.add_argument("--sample", type=int, metavar="N", help="try N switches, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="for --sample (default: %(default)s)")
    args = parser.parse_args()
    if unknown := sorted(set(args.switches) - set(switches())):
        parser.error(f"these are not switches of Megatron's: {', '.join(unknown)}")
    chosen = args.switches or switches()
    if args.sample is not None:
        if not 1 <= args.sample <= len(chosen):
            parser.error(f"--sample must be between 1 and {len(chosen)}")
        chosen = sorted(random.Random(args.seed).sample(chosen, args.sample))
    failed = []
    for switch in chosen:
        outcome = try_switch(switch, args.recipe_flags)
        print(f"--{switch}: {outcome.verdict}{f': {outcome.detail}' if outcome.detail else ''}", flush=True)
        if outcome.verdict == "FAILED":
            failed.append(f"--{switch}")
    print(f"{len(failed)} of {len(chosen)} switches failed. {' '.join(failed)}".strip())
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
