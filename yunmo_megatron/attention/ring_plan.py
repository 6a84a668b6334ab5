"""The schedule of ring attention: which tiles of the attention matrix a rank computes, and which keys it needs.

Nothing here communicates, so every rank can work out any other rank's schedule.
"""

from dataclasses import dataclass

from yunmo_megatron.sequence import Documents, zigzag_chunks


@dataclass(frozen=True)
class Tile:
    """A rectangle of the attention matrix: queries from one zigzag chunk against keys from one chunk.

    Both ranges count tokens of the whole sequence.
    """

    queries: range
    keys: range

    @property
    def diagonal(self) -> bool:
        """Whether the queries and keys are the same tokens. Only such a tile needs a mask."""
        return self.queries == self.keys


def plan_tiles(documents: Documents, query_rank: int, key_rank: int, ranks: int) -> list[Tile]:
    """The tiles in which one rank's queries may attend to another rank's keys.

    At most one document spans two different chunks, so a tile off the diagonal is trimmed to it and needs no mask.

    Args:
        documents: The packed documents of the whole sequence.
        query_rank: The rank that holds the queries.
        key_rank: The rank that holds the keys. It may be the same.
        ranks: The size of the ring.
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
    """The token ranges whose keys and values `key_rank` sends to `query_rank`, in ascending order.

    With `adaptive`, they are only those that some tile uses. Without it, they are all that a causal mask allows,
    whatever the documents. The other arguments are as for `plan_tiles`.
    """
    mask = documents if adaptive else Documents((0, documents.total))
    earliest: dict[int, int] = {}
    for tile in plan_tiles(mask, query_rank, key_rank, ranks):
        earliest[tile.keys.stop] = min(tile.keys.start, earliest.get(tile.keys.stop, tile.keys.start))
    return [range(start, stop) for stop, start in sorted(earliest.items())]
