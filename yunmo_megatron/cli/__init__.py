"""The `yunmo` command. Each subcommand imports what it needs, so that the quick ones stay quick."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from yunmo_megatron.cli.parser import parse_command_line
from yunmo_megatron.errors import RankMismatchError, YunmoError
from yunmo_megatron.training.environment import adopt_slurm_step
from yunmo_megatron.training.meeting import Meeting, spans_nodes

_SPEAKING_SECONDS = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a user's mistake, 1 for a run that failed."""
    command = None
    adopt_slurm_step()
    try:
        args = parse_command_line(sys.argv[1:] if argv is None else list(argv))
        command = args.command
        module, function = args.handler
        return getattr(import_module(f"yunmo_megatron.cli.{module}"), function)(args) or 0
    except YunmoError as error:
        _report(error, tell_others=command in ("train", "run") and not isinstance(error, RankMismatchError))
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `yunmo plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141


def _report(error: YunmoError, *, tell_others: bool) -> None:
    """A node's ranks mostly fail alike, so its first speaks. torchrun then ends the others before they do."""
    speaks = int(os.environ.get("LOCAL_RANK", 0)) == 0
    if speaks:
        print(f"error: {error}", file=sys.stderr, flush=True)
    if tell_others and spans_nodes():
        with suppress(RankMismatchError):
            Meeting().agree({"error": str(error)})
    if not speaks:
        time.sleep(_SPEAKING_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
