"""Passing Python values between all the ranks of a job. Every rank must make the same calls."""

import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from yunmo_megatron.errors import YunmoError


def from_all_ranks[T](value: T) -> list[T]:
    """Each rank's value. Every rank unpickles them all, so on a large job's usual path prefer `distinct_values`."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def distinct_values[T](value: T) -> list[T]:
    """The ranks' values without repeats, in the order of the first rank that holds each.

    The ranks compare digests, and one holder of each value sends it. Equal values that pickle differently both count.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    digest = int.from_bytes(hashlib.blake2b(pickle.dumps(value), digest_size=8).digest(), signed=True)
    own = torch.tensor([digest], device=dist.distributed_c10d._get_object_coll_device())
    digests = own.new_empty(dist.get_world_size())
    dist.all_gather_into_tensor(digests, own)
    first_holders: dict[int, int] = {}
    for rank, held in enumerate(digests.tolist()):
        first_holders.setdefault(held, rank)
    return [value] if len(first_holders) == 1 else [_from_rank(rank, value) for rank in first_holders.values()]


def from_rank_zero[T](work: Callable[[], T]) -> T:
    """Rank 0 alone does the `work`. All ranks get its result, or raise its `YunmoError`."""
    outcome: Any = None
    if dist.get_rank() == 0:
        try:
            outcome = work()
        except YunmoError as error:
            outcome = error
    if isinstance(outcome := _from_rank(0, outcome), YunmoError):
        raise outcome
    return outcome


def _from_rank[T](rank: int, value: T) -> T:
    sent = [value]
    dist.broadcast_object_list(sent, rank)
    return sent[0]
