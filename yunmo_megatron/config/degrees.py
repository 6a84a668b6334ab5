"""How context-parallel ranks divide between the all-to-all and the ring."""

from collections.abc import Mapping
from typing import Any

from yunmo_megatron.errors import ConfigError

_RANKS_IN_A_NODE = 8


def ulysses_degree(options: Mapping[str, Any], ranks: int, heads: int) -> int:
    """The size of the all-to-all groups, from the options of `ulysses`. `heads` is one tensor-parallel rank's."""
    degree = options["degree"]
    if ranks == 1:
        return 1
    if options["algo"] == "ulysses_cp_algo":
        if degree not in (0, ranks):
            raise ConfigError(
                f"ulysses.degree={degree} leaves a ring across the {ranks} ranks. Set ulysses.algo=hybrid_cp_algo."
            )
        return ranks
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    if degree == 0:
        fitting = [size for size in sizes if size <= _RANKS_IN_A_NODE and heads % (size * options["head_groups"]) == 0]
        return max(fitting, default=1)
    if degree not in sizes:
        raise ConfigError(
            f"ulysses.degree={degree} does not divide the {ranks} context-parallel ranks. Use one of {sizes}."
        )
    return degree
