"""Draw training runs at random, and hold each against one unbroken, plain rank.

A draw is a model, an optimizer, a layout, patches, engine settings and events: a skipped step, evaluation, a resume, or
a resume at another layout. It passes if the loss, the gradient norm and the learning rate of each step are within 1e-5
(relative) of those of one rank that starts from the same checkpoint and skips the same step. It is refused if every
rank exits with status 2 before its first step. Anything else is a failure, and makes the exit status 1.

Some settings have another meaning on each layout, and are handled so:

- Megatron's auxiliary loss for experts, and the loss of multi-token prediction, are means over each micro-batch. For
  such a model the reference and every start have one micro-batch size. All else about the layout is drawn freely.
- Dropout draws from each rank's own random stream, so it is off. tests/training/test_resume.py has it on.
- Rounding to 16 bits depends on the order of sums, so all runs are in fp32.

Run it from a checkout. The ranks are the forked processes of the tests.

    python -m scripts.sampler --count 300
    python -m scripts.sampler 17 42 --verbose
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import Counter
from pathlib import Path

from scripts.sampler.draws import Draw, draw
from scripts.sampler.trials import Outcome, Trials


def describe(drawn: Draw) -> str:
    lines = [f"all runs: {drawn.maths}", f"reference: {drawn.reference.flags}"]
    lines += [f"{leg.world} ranks: {leg.flags}" for leg in drawn.legs]
    return "".join(f"\n  {line}" for line in lines) + (f"\n  resumes after step {drawn.stop}" if drawn.stop else "")


def summary(outcomes: dict[int, Outcome]) -> str:
    verdicts = Counter(outcome.verdict for outcome in outcomes.values())
    reasons = Counter(outcome.detail for outcome in outcomes.values() if outcome.verdict == "refused")
    largest = max((outcome.error for outcome in outcomes.values() if outcome.verdict == "passed"), default=0.0)
    failed = "".join(f" {number}" for number, outcome in outcomes.items() if outcome.verdict == "FAILED")
    lines = [f"{verdicts['passed']} passed, with differences up to {largest:.1e}", f"{verdicts['refused']} refused"]
    lines += [f"  {count} x {reason}" for reason, count in reasons.most_common()]
    return "\n".join([*lines, f"{verdicts['FAILED']} failed{':' * bool(failed)}{failed}"])


def main() -> int:
    parser = ArgumentParser(
        "python -m scripts.sampler", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="only these draws")
    parser.add_argument("--first", type=int, default=0, help="the first draw's number (default: %(default)s)")
    parser.add_argument("--count", type=int, default=20, help="how many draws (default: %(default)s)")
    parser.add_argument("--verbose", action="store_true", help="show the flags of every draw, not only of a failed one")
    args, outcomes = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["YUNMO_CACHE_DIR"] = f"{folder}/cache"
        trials = Trials(Path(folder))
        for drawn in map(draw, args.numbers or range(args.first, args.first + args.count)):
            outcome = outcomes[drawn.number] = trials.judge(drawn)
            ranks = " then ".join(str(leg.world) for leg in drawn.legs)
            line = (
                f"{drawn.number}: {drawn.model} on {ranks}; {', '.join(drawn.events) or 'no event'}: {outcome.verdict}"
            )
            line += f" ({outcome.error:.0e})" if outcome.verdict == "passed" else ""
            line += describe(drawn) if args.verbose or outcome.verdict == "FAILED" else ""
            print(line + (f"\n  {outcome.detail}" if outcome.detail else ""), flush=True)
    print(summary(outcomes))
    return int(any(outcome.verdict == "FAILED" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
