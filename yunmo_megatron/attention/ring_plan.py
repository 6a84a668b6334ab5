"""Which blocks of the attention matrix a ring rank computes, and which keys it needs for them. Pure."""

from dataclasses import dataclass

from yunmo_megatron.sequence import Documents, zigzag_chunks


@dataclass(frozen=True)
class Tile:
    """Queries against keys of one chunk each. Both ranges count tokens of the whole sequence."""

    queries: range
    keys: range

    @property
    def diagonal(self) -> bool:
        return self.queries == self.keys


def plan_tiles(documents: Documents, query_rank: int, key_rank: int, ranks: int) -> list[Tile]:
    """The tiles that the mask leaves between two ranks' zigzag chunks.

    Off the diagonal only one document can span both chunks, so a tile there is a rectangle with no mask.
    """
    tiles = []
    for queries in zigzag_chunks(documents.total, query_rank, ranks):
        start, stop = documents.around(queries.start)
        for keys in zigzag_chunks(documents.total, key_rank, ranks):
            if keys == queries:
                tiles.append(Tile(queries, keys))
            elif start < keys.stop <= queries.start:
                rows = range(queries.start, min(stop, queries.stop))
                tiles.append(Tile(rows, range(max(start, keys.start), keys.stop)))
    return tiles


def plan_transfer(documents: Documents, query_rank: int, key_rank: int, ranks: int, adaptive: bool) -> list[range]:
    """The stretches of `key_rank`'s keys that go to `query_rank`, in order.

    Adaptive: only those that some tile uses. Otherwise all that the causal mask alone would allow.
    """
    mask = documents if adaptive else Documents((0, documents.total))
    earliest: dict[int, int] = {}
    for tile in plan_tiles(mask, query_rank, key_rank, ranks):
        earliest[tile.keys.stop] = min(tile.keys.start, earliest.get(tile.keys.stop, tile.keys.start))
    return [range(start, stop) for stop, start in sorted(earliest.items())]
