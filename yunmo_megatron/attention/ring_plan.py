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
    edge: bool = False
    """Whether it is a square on the far edge of a sliding window, in which query i sees the keys from i on."""

    @property
    def diagonal(self) -> bool:
        """Whether the queries and keys are the same tokens. Only such a tile, and an `edge`, needs a mask."""
        return self.queries == self.keys


def plan_tiles(
    documents: Documents, query_rank: int, key_rank: int, ranks: int, window: int | None = None
) -> list[Tile]:
    """The tiles in which one rank's queries may attend to another rank's keys.

    At most one document spans two different chunks, so a tile off the diagonal is trimmed to it and needs no mask.

    Args:
        documents: The packed documents of the whole sequence.
        query_rank: The rank that holds the queries.
        key_rank: The rank that holds the keys. It may be the same.
        ranks: The size of the ring.
        window: The number of tokens that a query sees, itself included, if that is limited.
    """
    tiles = []
    for queries in zigzag_chunks(documents.total, query_rank, ranks):
        start, stop = documents.around(queries.start)
        for keys in zigzag_chunks(documents.total, key_rank, ranks):
            if keys == queries:
                tiles.append(Tile(queries, keys))
            elif start < keys.stop <= queries.start:
                rows = range(queries.start, min(stop, queries.stop))
                tiles += within_window(rows, range(max(start, keys.start), keys.stop), window or documents.total)
    return tiles


def within_window(queries: range, keys: range, window: int) -> list[Tile]:
    """What the window leaves of a rectangle whose keys all come before its queries: an edge and two rectangles."""
    first_key, stop = max(keys.start, queries.start + 1 - window), min(queries.stop, keys.stop + window - 1)
    if first_key >= keys.stop:
        return []
    if stop <= first_key + window:
        return [Tile(range(queries.start, stop), range(first_key, keys.stop))]
    sliding = range(first_key + window - 1, stop)
    tiles = [
        Tile(range(queries.start, sliding.start), range(first_key, keys.stop)),
        Tile(sliding, range(first_key, first_key + len(sliding)), edge=True),
        Tile(sliding, range(first_key + len(sliding), keys.stop)),
    ]
    return [tile for tile in tiles if tile.queries and tile.keys]


def plan_transfer(
    documents: Documents, query_rank: int, key_rank: int, ranks: int, adaptive: bool, window: int | None = None
) -> list[range]:
    """The token ranges whose keys and values `key_rank` sends to `query_rank`, in ascending order.

    With `adaptive`, they are only those that some tile uses. Without it, they are all that the causal mask and the
    window allow, whatever the documents. The other arguments are as for `plan_tiles`.
    """
    mask = documents if adaptive else Documents((0, documents.total))
    earliest: dict[int, int] = {}
    for tile in plan_tiles(mask, query_rank, key_rank, ranks, window):
        stop = next(own.stop for own in zigzag_chunks(mask.total, key_rank, ranks) if tile.keys.start in own)
        earliest[stop] = min(tile.keys.start, earliest.get(stop, stop))
    return [range(start, stop) for stop, start in sorted(earliest.items())]
