"""What an imported model brought beside its weights. Each manifest passes it on, from the import to the export."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from yunmo_megatron.errors import ConfigError

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, kw_only=True)
class Origin:
    model_type: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """Those of `config.json` that no flag decides, the special tokens' ids among them."""
    generation: dict[str, Any] | None = None
    """The contents of `generation_config.json`."""
    chat_template: str | dict[str, str] | None = None
    tokenizer: str | None = None
    """Its fingerprint."""
    tokens: dict[str, str | None] = field(default_factory=dict)
    """What that tokenizer calls each id that `fields` and `generation` name."""

    @classmethod
    def of(cls, checkpoint: Path | None, manifest: Mapping[str, Any] | None) -> Self:
        """That of a checkpoint. The first release kept only the generation config, beside its copy of the tokenizer."""
        if manifest and "origin" in manifest:
            return cls(**manifest["origin"])
        return cls(generation=read_generation_config(checkpoint.parent / "tokenizer") if checkpoint else None)

    def manifest_entries(self) -> dict[str, Any]:
        return {} if self == Origin() else {"origin": vars(self)}


def read_generation_config(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / GENERATION_CONFIG).exists():
        return None
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {path} as a JSON object: {error}. Mend it, or remove it.") from None
