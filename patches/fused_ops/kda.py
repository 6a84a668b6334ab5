"""The KDA layer on our own kernels, with no copies between its projections and them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings
from yunmo_patches import KDA

if TYPE_CHECKING:
    from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention

changes = Changes()


@changes.setup
def kda_without_copies(settings: Settings) -> Iterator[None]:
    from yunmo_megatron.kda.kernels import fla_only
    from yunmo_patches.mcore.kda import WithoutCopies

    settings.offer(WithoutCopies(settings))
    with nullcontext() if settings.options["kda_kernels"] else fla_only():
        yield


@changes.after(f"{KDA}.__init__", proof=False)
def kda_kernels(mixer: KimiDeltaAttention, settings: Settings) -> None:
    from fla.ops.kda import chunk_kda as flas

    from yunmo_megatron.kda import chunk_kda
    from yunmo_patches.mcore.kda import kernels_of

    if mixer.gated_delta_rule is flas:  # otherwise it goes by segments, and those make the same choice
        mixer.gated_delta_rule = chunk_kda
    settings.note(f"KDA on {kernels_of(mixer, settings)}")
