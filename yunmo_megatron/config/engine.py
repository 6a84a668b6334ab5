"""A recipe's `engine` section: how each rank executes the model, as opposed to what the model is."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

KDA_CHUNK_TOKENS = 64
"""The chunk length of KDA's kernels. A segment is a whole number of chunks."""


@dataclass(frozen=True)
class TrainingEngineConfig:
    """Settings that change memory and speed, never the loss or its gradients."""

    feed_forward_chunk_tokens: int = 0
    """Tokens that a feed-forward block processes at a time; 0 processes them all at once."""
    feed_forward_serial_backward: bool = False
    """Recompute each feed-forward chunk in the backward pass instead of keeping its activations."""
    recurrent_segment_tokens: int = 0
    """Tokens in a segment, the part of a sequence that a KDA layer processes at a time; 0 uses no segments."""
    recurrent_packed_documents: bool = False
    """Use segments on packed sequences too, where a document may span several of them."""
    recurrent_official_forward_serial_backward: bool = False
    """Run FLA's unmodified forward pass, and recompute it one segment at a time in the backward pass."""
    activation_checkpointing: bool = True
    """Keep only each layer's input, and recompute the rest in the backward pass."""
    activation_checkpoint_mode: str = "non_reentrant"
    """The variant of PyTorch's activation checkpointing. Only "non_reentrant" is supported."""
    cross_entropy_backend: str = "liger"
    """The kernel that turns a chunk of logits into losses: "liger" or "pytorch"."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, expected = getattr(self, field.name), type(field.default)
            if type(value) is not expected:
                raise TypeError(f"{field.name} must be {expected.__name__}, not {type(value).__name__} ({value!r})")
        for name in ("feed_forward_chunk_tokens", "recurrent_segment_tokens"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative, got {getattr(self, name)}; 0 turns it off")
        if remainder := self.recurrent_segment_tokens % KDA_CHUNK_TOKENS:
            raise ValueError(
                f"recurrent_segment_tokens must be a multiple of {KDA_CHUNK_TOKENS}, got "
                f"{self.recurrent_segment_tokens}; try "
                f"{self.recurrent_segment_tokens - remainder + KDA_CHUNK_TOKENS}"
            )
        for switch, needed, wording in (
            ("feed_forward_serial_backward", "feed_forward_chunk_tokens", "to be positive"),
            ("recurrent_packed_documents", "recurrent_segment_tokens", "to be positive"),
            ("recurrent_official_forward_serial_backward", "recurrent_packed_documents", "to be true"),
        ):
            if getattr(self, switch) and not getattr(self, needed):
                raise ValueError(f"{switch} needs {needed} {wording}")
        if self.activation_checkpoint_mode != "non_reentrant":
            raise ValueError(
                f"activation_checkpoint_mode must be 'non_reentrant', got {self.activation_checkpoint_mode!r}"
            )
        if self.cross_entropy_backend not in ("liger", "pytorch"):
            raise ValueError(f"cross_entropy_backend must be 'liger' or 'pytorch', got {self.cross_entropy_backend!r}")

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, as a recipe or a manifest stores them."""
        return asdict(self)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. `mapping` must have every field and no other key: no default fills a gap."""
        if not isinstance(mapping, Mapping):
            raise TypeError(f"a training engine config must be a mapping, not {type(mapping).__name__}")
        missing = [name for name in TRAINING_ENGINE_CONFIG_FIELDS if name not in mapping]
        extra = sorted(str(name) for name in mapping if name not in TRAINING_ENGINE_CONFIG_FIELDS)
        if missing or extra:
            raise ValueError(f"training engine config fields do not match: missing={missing}, extra={extra}")
        return cls(**mapping)


TRAINING_ENGINE_CONFIG_FIELDS: tuple[str, ...] = tuple(field.name for field in fields(TrainingEngineConfig))
