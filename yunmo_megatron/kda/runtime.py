"""Attaching the serial engine to one mixer, and to no other."""

import functools
import inspect
from types import FunctionType
from typing import Any

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.kda.serial import serial_chunk_kda

RUNTIME_FORMAT = "yunmo-next-kda-training-engine-v1"


def configure_kda_mixer_runtime[M](mixer: M, engine: TrainingEngineConfig) -> M:
    """Make `mixer`, FLA's or Megatron's KDA layer, run `serial_chunk_kda` as `engine` says. Returns the mixer.

    Everything is stored on the instance, so other mixers, threads and FLA's module are untouched. A later call
    replaces an earlier one.
    """
    if not isinstance(engine, TrainingEngineConfig):
        raise TypeError(f"engine must be a TrainingEngineConfig, not {type(engine).__name__}")
    installed = engine.recurrent_segment_tokens > 0
    arguments = {
        "segment_size": engine.recurrent_segment_tokens,
        "allow_packed_documents": engine.recurrent_packed_documents,
        "official_forward_serial_backward": engine.recurrent_official_forward_serial_backward,
    }
    if installed and not all(arguments.values()):
        raise RuntimeError(
            "a positive recurrent_segment_tokens needs both recurrent_packed_documents and "
            "recurrent_official_forward_serial_backward to be true"
        )
    state = vars(mixer)
    # Megatron's layer calls an attribute of its own; FLA's calls a global of its module.
    name = "gated_delta_rule" if hasattr(mixer, "gated_delta_rule") else "forward"
    if installed:
        kernel = functools.partial(serial_chunk_kda, **arguments)
        replacement = _ScopedForward(mixer, kernel) if name == "forward" else kernel
        if name == "forward" and name in state and not isinstance(state[name], _ScopedForward):
            raise RuntimeError("this mixer's forward is already overridden on the instance; configure it first")
        state.setdefault("_yunmo_kda_replaced", state.get(name))
        state[name] = replacement
    elif "_yunmo_kda_replaced" in state:
        state[name] = state.pop("_yunmo_kda_replaced")
        if state[name] is None:
            del state[name]
    record: dict[str, Any] = {"format": RUNTIME_FORMAT, "installed": installed, **arguments}
    state["_yunmo_kda_training_engine"] = record | ({"dispatch": "instance_scoped"} if installed else {})
    return mixer


def segment_tokens_of(mixer: object) -> int:
    """The segment size, in tokens, that `configure_kda_mixer_runtime` gave `mixer`; 0 if it gave none."""
    record = getattr(mixer, "_yunmo_kda_training_engine", None)
    return record["segment_size"] if record else 0


class _ScopedForward:
    """The class's `forward`, run with globals of its own in which `chunk_kda` is the serial kernel.

    An object rather than a closure, so that a deep copy or a pickle of the mixer gets one bound to the copy.
    """

    def __init__(self, mixer: Any, kernel: functools.partial[Any]) -> None:
        forward = getattr(type(mixer), "forward", None)
        if not inspect.isfunction(forward) or "chunk_kda" not in forward.__code__.co_names:
            raise TypeError(
                f"{type(mixer).__name__} is not a KDA mixer that can be configured: it has no gated_delta_rule, "
                "and its own forward does not call chunk_kda"
            )
        self.mixer, self.kernel = mixer, kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.mixer).forward
        scope = forward.__globals__ | {"chunk_kda": self.kernel}
        scoped = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
        scoped.__kwdefaults__ = forward.__kwdefaults__
        return scoped(self.mixer, *args, **kwargs)
