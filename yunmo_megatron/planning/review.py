"""What a run's Megatron flags will really do, from the reviewed columns of the table of flags.

`flags` maps a flag's name, without its dashes, to True for a switch, else to its value or list of values. A flag that
is set to its default asks for nothing, and is passed over. `Review` describes the columns and their conditions.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from yunmo_megatron.planning.flags import BearsOn, Review, default_of, review_of

# Flags that Megatron's validation turns into another flag's value.
_STANDS_FOR: dict[str, tuple[str, object]] = {
    "recompute-activations": ("recompute-granularity", "selective"),
    "use-rotary-position-embeddings": ("position-embedding-type", "rope"),
    "enable-cuda-graph": ("cuda-graph-impl", "local"),
    "external-cuda-graph": ("cuda-graph-impl", "transformer_engine"),
    "use-megatron-fsdp": ("use-distributed-optimizer", True),
}
# Flags whose default is another flag's value.
_DEFAULTS_TO = {
    "tensor-parallel-num-weight-shards": "tensor-model-parallel-size",
    "expert-tensor-parallel-size": "tensor-model-parallel-size",
    "expert-tensor-parallel-num-weight-shards": "expert-tensor-parallel-size",
}
_LATENT_ATTENTION_LAYERS = frozenset("+DCHW")
"""The symbols of --hybrid-layer-pattern that switch --multi-latent-attention on."""


@dataclass(frozen=True)
class Findings:
    """Whole sentences for the user, each naming the flag and what to do about it."""

    refusals: list[str]
    """Why the run cannot start."""
    notices: list[str]
    """The flags that are accepted and change nothing."""


def bears_on(flag: str) -> BearsOn:
    """What changes with the flag. An unknown one counts as the model's, so that a resume does not wave it through."""
    return review_of(flag).get("bears_on", "model")


def te_flags(flags: Mapping[str, object]) -> list[str]:
    """Those of `flags` that only Transformer Engine's layers honour, `--transformer-impl transformer_engine` too."""
    in_force = _with_implied(flags)
    return [
        flag
        for flag, review in _reviews(flags, in_force)
        if review.get("status") == "needs_te" and not _is_idle(review, in_force)
    ]


def idle_flags(flags: Mapping[str, object]) -> list[str]:
    """Those of `flags` that do nothing, on any layers, without another that is not there."""
    in_force = _with_implied(flags)
    return [flag for flag, review in _reviews(flags, in_force) if _is_idle(review, in_force)]


def unmet_flags(flags: Mapping[str, object]) -> list[str]:
    """Those of `flags` that bear only on execution, and that Megatron refuses without another that is not there."""
    in_force = _with_implied(flags)
    return [
        flag
        for flag, review in _reviews(flags, in_force)
        if review.get("bears_on") == "execution"
        and not all(_holds(own, in_force) for own in review.get("requires", []))
    ]


def review_flags(
    flags: Mapping[str, object], *, on_te: bool, device: Literal["cpu", "cuda"], own_script: bool = False
) -> Findings:
    """All that Megatron would stop on or ignore among `flags`, except for what `te_flags` lists.

    Args:
        flags: The flags that the user set, without those that a patch has taken as its options.
        on_te: Whether the run uses Transformer Engine's layers.
        device: What the ranks compute on.
        own_script: Whether the flags go to a user's script under `yunmo run`, and not to `yunmo train`.
    """
    in_force, findings = _with_implied(flags), Findings([], [])
    for flag, review in _reviews(flags, in_force):
        name = _as_typed(flag, flags[flag])
        left_to_the_script = own_script and review.get("except_in_script", False)
        status = "works" if left_to_the_script else review.get("status")
        idle = not left_to_the_script and _is_idle(review, in_force)
        refusals = list(_broken_rules(name, review, in_force))
        if status == "refused":
            refusals = [f"{name} cannot be used. {review['why']}"]
        elif not idle:
            refusals += _missing_resources(name, review, device)
        if refusals:
            findings.refusals.extend(refusals)
        elif idle:
            wanted = _in_words("|".join(review["only_with"]))
            findings.notices.append(f"{name} has no effect without {wanted}. Add that, or drop the flag.")
        elif status == "no_effect" and not (on_te and review.get("except_on_te")):
            findings.notices.append(f"{name} has no effect. {review['why']}")
    return findings


def _reviews(flags: Mapping[str, object], in_force: Mapping[str, object]) -> Iterator[tuple[str, Review]]:
    """Each flag that asks for something, with the columns that hold beside the other flags."""
    for flag in flags:
        if _is_set(flag, flags):
            review = review_of(flag)
            for condition, columns in review.pop("when", {}).items():
                if _holds(condition, in_force):
                    review |= columns
            yield flag, review


def _is_idle(review: Review, in_force: Mapping[str, object]) -> bool:
    conditions = review.get("only_with", [])
    return bool(conditions) and not any(_holds(condition, in_force) for condition in conditions)


def _broken_rules(name: str, review: Review, in_force: Mapping[str, object]) -> Iterator[str]:
    if missing := [condition for condition in review.get("requires", []) if not _holds(condition, in_force)]:
        wanted = ", and ".join(map(_in_words, missing))
        yield f"{name} needs {wanted}. Add {'that' if len(missing) == 1 else 'those'}, or drop the flag."
    for condition in review.get("conflicts", []):
        if _holds(condition, in_force):
            yield f"{name} does not work together with {_in_words(condition)}. Drop one of the two."


def _missing_resources(name: str, review: Review, device: Literal["cpu", "cuda"]) -> Iterator[str]:
    if review.get("needs_gpu") and device == "cpu":
        yield f"{name} needs a GPU. To run on CPU, drop the flag."
    elif (package := review.get("needs_package")) and find_spec(package) is None:
        yield f"{name} needs the package {package.replace('_', '-')}. Install it, or drop the flag."


def _with_implied(flags: Mapping[str, object]) -> dict[str, object]:
    """The flags, and those that Megatron sets because of them."""
    in_force = dict(flags) | dict(implied for flag, implied in _STANDS_FOR.items() if flags.get(flag))
    pattern = str(flags.get("hybrid-layer-pattern") or "")
    if _LATENT_ATTENTION_LAYERS.intersection(pattern):
        in_force["multi-latent-attention"] = True
    if "/" in pattern:  # each slash begins one depth of multi-token prediction
        in_force["mtp-num-layers"] = pattern.count("/")
    return in_force


def _holds(condition: str, flags: Mapping[str, object]) -> bool:
    for flag, has_value, value in (alternative.partition("=") for alternative in condition.split("|")):
        if _comparable(value)[0] in _comparable(flags.get(flag)) if has_value else _is_set(flag, flags):
            return True
    return False


def _is_set(flag: str, flags: Mapping[str, object]) -> bool:
    value = flags.get(flag)
    if value is None or isinstance(value, bool):
        return bool(value)
    if flag in ("num-experts", "mtp-num-layers") and value == 0:  # Megatron reads that as none
        return False
    return _comparable(value) != _comparable(_default(flag, flags))


def _default(flag: str, flags: Mapping[str, object]) -> object:
    if other := _DEFAULTS_TO.get(flag):
        return flags.get(other) or _default(other, flags)
    return "local" if flag == "transformer-impl" else default_of(flag)


def _comparable(value: object) -> list[float | str]:
    """A value's items in one form, since the table, a recipe and a command line may spell a number differently."""
    if isinstance(value, list):
        return [item for part in value for item in _comparable(part)]
    try:
        return [float(str(value))]
    except ValueError:
        return [str(value)]


def _as_typed(flag: str, value: object) -> str:
    values = [] if value is True else value if isinstance(value, list) else [value]
    return " ".join([f"--{flag}", *map(str, values)])


def _in_words(condition: str) -> str:
    """`a|b=c` as "--a or --b c"."""
    words = []
    for flag, has_value, value in (alternative.partition("=") for alternative in condition.split("|")):
        if has_value:
            words.append(f"--{flag} {value}")
        elif flag == "multi-latent-attention":
            words.append(f"--{flag} (which a + in --hybrid-layer-pattern implies)")
        else:
            words.append(f"--{flag} above 1" if default_of(flag) == 1 else f"--{flag}")
    return " or ".join(words)
