"""KDA and GDN under context parallelism: the part of `ulysses` that concerns the recurrent layers."""

from collections.abc import Callable, Iterator
from typing import Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import DELTA_LAYER, KDA

changes = Changes()


@changes.before(f"{KDA}.__init__", "config", proof=False, name="spread_kda")
def allow_fewer_kda_heads_than_ranks(arguments: dict[str, Any], settings: Settings) -> None:
    if settings.options["kda_mode"] == "chunkwise":
        arguments["config"].linear_cp_mode = "chunkwise"  # on this layer's own copy, so that the layout stays zigzag


@changes.wrap(f"{DELTA_LAYER}._validate_runtime_cp_size", proof=False, name="spread_kda")
def allow_fewer_gdn_heads_than_ranks(
    original: Callable[..., None], settings: Settings, self: object, cp_size: int
) -> None:
    from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet

    keeps_heads = settings.options["kda_mode"] == "chunkwise" and isinstance(self, GatedDeltaNet)
    original(self, 1 if keeps_heads else cp_size)


@changes.setup
def spread_kda(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.kda import AcrossRanks

    settings.offer(AcrossRanks(settings))
    yield
