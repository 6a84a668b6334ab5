"""The `verify` command: whether a job computes what the plain model does."""

import json
import signal
import sys
from argparse import Namespace

from yunmo_megatron.cli.training import launch_options, recipe_layers
from yunmo_megatron.errors import ConfigError, YunmoError
from yunmo_megatron.planning.flags import is_megatron_flag
from yunmo_megatron.planning.options import own_flags
from yunmo_megatron.registry import Catalog
from yunmo_megatron.training.meeting import rank, world_size
from yunmo_megatron.verification.requests import Against, Request, sides_of
from yunmo_megatron.verification.setups import Script
from yunmo_megatron.verification.wording import report_lines


def verify(args: Namespace) -> int:
    """Returns 0 if the job and its reference are equal, and 1 if they differ."""
    request = _request(args)
    sides = sides_of(request)

    from yunmo_megatron.verification.verifier import Verifier, crew_at_work

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwinding ends the trials' ranks
    with crew_at_work(args.log_dir) as crew:
        if rank() > 0:
            return crew.follow()
        status = 1
        try:
            report = Verifier(request, sides, crew, lambda line: print(line, file=sys.stderr, flush=True)).verify()
            print(json.dumps(report.to_json(), indent=1) if args.json else "\n".join(report_lines(report)), flush=True)
            status = int(not report.equal)
        except YunmoError as error:  # shown here, before torchrun sees another rank end
            print(f"error: {error}", file=sys.stderr, flush=True)
            status = error.exit_status
        finally:
            crew.dismiss(status)
        return status


def _request(args: Namespace) -> Request:
    if args.world_size is not None and (args.world_size < 1 or world_size() not in (1, args.world_size)):
        raise ConfigError("--world-size must be at least 1, and is for a start without torchrun. Drop it.")
    if args.verbose:
        raise ConfigError("`yunmo verify` starts several runs, and keeps their output apart. Use --log-dir DIR.")
    script = Script(args.script, _take_the_scripts_own_flags(args)) if args.script else None
    options = launch_options(args)
    return Request(
        layers=recipe_layers(args),
        against=None if args.against is None else Against.of(args.against, script),
        world=world_size() if world_size() > 1 else args.world_size,
        steps=args.steps,
        shrink=args.shrink,
        blame=args.blame,
        script=script,
        allowed_changes=options.allowed_changes,
        stall_seconds=options.stall_seconds,
    )


def _take_the_scripts_own_flags(args: Namespace) -> tuple[str, ...]:
    """Take the flags that neither Megatron nor a patch knows, with their values, out of `args.flags`."""
    of_patches = {flag for patch in Catalog.installed() for flag in own_flags(patch)}
    known, others, is_known = list[str](), list[str](), False
    for word in args.flags:
        if word.startswith("--"):
            flag = word[2:].partition("=")[0].replace("_", "-")
            is_known = is_megatron_flag(flag) or flag in of_patches
        (known if is_known else others).append(word)
    args.flags = known
    return tuple(others)
