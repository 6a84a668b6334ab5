"""Python values between real ranks."""

import torch.distributed as dist

from tests.ranks import on_ranks
from yunmo_megatron.gathering import distinct_values


def gather_three_times():
    rank = dist.get_rank()
    return [distinct_values(value) for value in ({"same": [1]}, ["b", "a", "b", None][rank], "x" * rank)]


def test_each_distinct_value_arrives_once_in_the_order_of_its_first_holder():
    assert on_ranks(gather_three_times, 4) == [[[{"same": [1]}], ["b", "a", None], ["", "x", "xx", "xxx"]]] * 4
    assert distinct_values(3) == [3]
