"""Give `yunmo verify` set-ups that are right, and count its false alarms.

The set-ups are those of `scripts.sampler`: a model, an optimizer, a layout, patches and engine settings. Even numbers
run in fp32 and odd ones in bf16. Any that verifies as different makes the exit status 1.

    python -m scripts.verify_draws --count 60
    python -m scripts.verify_draws 17 42
"""

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter

from scripts.sampler.draws import draw
from yunmo_megatron import ConfigError
from yunmo_megatron.testing import NotEquivalent, Report, assert_equivalent


def verify_draw(number: int) -> Report:
    """Raises `NotEquivalent` on a false alarm, and `ConfigError` if the set-up is one that `train` refuses too."""
    drawn = draw(number)
    leg = drawn.legs[0]
    flags = f"{drawn.maths.replace('--audit-interval 1', '')} {leg.flags}" + " --bf16" * (number % 2)
    return assert_equivalent(flags, world_size=leg.world)


def main() -> int:
    parser = ArgumentParser(
        "python -m scripts.verify_draws", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="only these draws")
    parser.add_argument("--count", type=int, default=20, help="how many draws (default: %(default)s)")
    args = parser.parse_args()
    shares, refused, alarms = list[float](), list[int](), list[int]()
    for number in args.numbers or range(args.count):
        try:
            report = verify_draw(number)
        except ConfigError as error:
            refused.append(number)
            print(f"{number}: refused: {error}", flush=True)
        except NotEquivalent as alarm:
            alarms.append(number)
            print(f"{number}: FALSE ALARM\n{alarm}", flush=True)
        else:
            worst = max(report.checks, key=lambda check: check.share)
            shares.append(worst.share)
            nearest = f"{worst.share:.0%} of the tolerance for the {worst.kind} of {worst.tensor}"
            print(f"{number}: {draw(number).model}, {report.job.partition(', with')[0]}: {nearest}", flush=True)
    print(f"{len(shares)} equal, with errors of up to {max(shares, default=0):.0%} of a tolerance")
    print(f"{len(refused)} refused: {refused}\n{len(alarms)} false alarms: {alarms}")
    return int(bool(alarms))


if __name__ == "__main__":
    sys.exit(main())
