"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class YunmoError(Exception):
    """A problem whose message names the cause and the fix."""

    exit_status = 2
    """The status that the `yunmo` command exits with."""


class ConfigError(YunmoError, ValueError):
    """A recipe, flag, option or input file is wrong."""


class Problems(ConfigError):
    """All that is wrong with a run's settings, so that one attempt shows it all."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        listed = "".join(f"\n  - {problem}" for problem in self.problems)
        return self.problems[0] if len(self.problems) == 1 else f"These settings cannot be used:{listed}"


class PatchError(YunmoError, RuntimeError):
    """A chosen patch cannot be applied."""


class DriftError(PatchError):
    """The installed code is no longer what a patch was written for."""


class RankMismatchError(PatchError):
    """The ranks of one job were started with different settings, or some never arrived."""


class TrainingError(YunmoError, RuntimeError):
    """A run that had started cannot go on."""

    exit_status = 1


def refusal(patch: str, flag: str) -> ConfigError:
    """The error for a run that combines `patch` with a Megatron `flag` (named without `--`) that it cannot support."""
    return ConfigError(f"Patch '{patch}' cannot work with --{flag}. Drop the flag, or use --no-patch {patch}.")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to end an "unknown name" message: the nearest of the `known` names, or else all if they are few."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not choices:
        return "There are none to choose from."
    return f"Choose from: {', '.join(choices)}." if len(choices) <= 20 else "Check its spelling."
