"""The KDA layer with no copies between its projections and FLA's kernels."""

from collections.abc import Iterator

from yunmo_megatron import Changes, Settings

changes = Changes()


@changes.setup
def kda_without_copies(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.kda import WithoutCopies

    settings.offer(WithoutCopies(settings))
    yield
