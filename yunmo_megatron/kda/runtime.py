"""Switching one KDA mixer, the token-mixing module of a layer, to `serial_chunk_kda` without affecting any other."""

import functools
import inspect
from types import FunctionType
from typing import Any

from torch import Tensor

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.kda.serial import serial_chunk_kda

RUNTIME_FORMAT = "yunmo-next-kda-training-engine-v1"


def configure_kda_mixer_runtime[M](mixer: M, engine: TrainingEngineConfig) -> M:
    """Make `mixer` run its delta rule one segment at a time, and return it.

    The change is stored on the instance, so other mixers, other threads and FLA's module are unaffected. A later call
    replaces an earlier one.

    Args:
        mixer: FLA's or Megatron's `KimiDeltaAttention`.
        engine: Its `recurrent_segment_tokens` is the segment size in tokens; 0 restores the original kernel. A
            positive size needs `recurrent_packed_documents` and `recurrent_official_forward_serial_backward`.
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
    # Megatron's layer calls the kernel through an instance attribute; FLA's calls a global of its module.
    name = "gated_delta_rule" if hasattr(mixer, "gated_delta_rule") else "forward"
    if installed:
        kernel = functools.partial(serial_chunk_kda, **arguments)
        replacement = _ScopedForward(mixer, kernel) if name == "forward" else kernel
        if name == "forward" and name in state and not isinstance(state[name], _ScopedForward):
            raise RuntimeError(
                "this mixer's forward is already overridden on the instance; "
                "call configure_kda_mixer_runtime before overriding it"
            )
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
    """The `forward` of the mixer's class, run with a copy of its globals in which `chunk_kda` is the serial kernel.

    It is an object rather than a closure so that a deep copy or a pickle of the mixer gets one bound to the copy.
    """

    def __init__(self, mixer: object, kernel: functools.partial[tuple[Tensor, Tensor | None]]) -> None:
        forward = getattr(type(mixer), "forward", None)
        if not inspect.isfunction(forward) or "chunk_kda" not in forward.__code__.co_names:
            raise TypeError(
                f"{type(mixer).__name__} is not a KDA mixer that can be configured: it has no gated_delta_rule, "
                "and its own forward does not call chunk_kda"
            )
        self.mixer, self.kernel = mixer, kernel

    def __call__(self, *args: object, **kwargs: object) -> object:
        forward = type(self.mixer).forward  # type: ignore[attr-defined]
        scope = forward.__globals__ | {"chunk_kda": self.kernel}
        scoped = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
        scoped.__kwdefaults__ = forward.__kwdefaults__
        return scoped(self.mixer, *args, **kwargs)
