"""Updating 16-bit weights by a compensated (Kahan) sum.

A bf16 weight has 8 significant bits, so it rounds away any change under about 1/512 of its size, such as a step of
weight decay. A second 16-bit tensor, the compensation, keeps what was rounded away, and adds it to the next update.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor


def needs_compensation(param: Tensor) -> bool:
    return param.element_size() < 4


@contextmanager
def in_fp32(weight: Tensor, compensation: Tensor) -> Iterator[Tensor]:
    """Give their sum in fp32, to be changed in place, and then split it between the two again."""
    exact = weight.float().add_(compensation)
    yield exact
    weight.copy_(exact)
    compensation.copy_(exact.sub_(weight))
