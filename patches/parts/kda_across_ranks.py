"""KDA under context parallelism: the part of `ulysses` that concerns the recurrent layers."""

from collections.abc import Iterator
from typing import Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import KDA

changes = Changes()


@changes.before(f"{KDA}.__init__", "config", proof=False, name="spread_kda")
def allow_fewer_kda_heads_than_ranks(arguments: dict[str, Any], settings: Settings) -> None:
    if settings.options["kda_mode"] == "chunkwise":
        arguments["config"].linear_cp_mode = "chunkwise"  # on this layer's own copy, so that the layout stays zigzag


@changes.setup
def spread_kda(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.kda import AcrossRanks

    settings.offer(AcrossRanks(settings))
    yield
