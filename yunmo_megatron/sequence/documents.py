"""The document edges of a packed sequence, held on the host so that reading them never stalls the GPU."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work queued there."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


@dataclass(frozen=True)
class Documents:
    bounds: tuple[int, ...]
    """0, then the end of each document."""
    zigzag: Literal["sample", "document"] = "sample"
    """What context parallelism cuts into 2 x ranks chunks: the whole sample, or each document by itself."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if len(self.bounds) < 2 or self.bounds[0] != 0 or any(a >= b for a, b in pairwise(self.bounds)):
            raise ValueError(f"document bounds must start at 0 and rise, got {self.bounds[:16]}")

    @classmethod
    def from_lengths(cls, lengths: Iterable[int]) -> Documents:
        return cls((0, *accumulate(lengths)))

    @classmethod
    def of(cls, cu_seqlens: Tensor) -> Documents:
        """The documents behind `tagged`. Any other tensor is read once, and taken to be cut Megatron's way."""
        version, documents = getattr(cu_seqlens, "_documents", (None, None))
        if documents is None or version != cu_seqlens._version:
            documents = cls(tuple(dict.fromkeys(cu_seqlens.tolist())), "document")
            cu_seqlens._documents = cu_seqlens._version, documents  # type: ignore[attr-defined]
        return documents

    @property
    def total(self) -> int:
        return self.bounds[-1]

    @property
    def lengths(self) -> list[int]:
        return self.cached("lengths", lambda: [stop - start for start, stop in pairwise(self.bounds)])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def around(self, token: int) -> tuple[int, int]:
        """Start and end of the document that holds `token`."""
        index = bisect_right(self.bounds, token)
        return self.bounds[index - 1], self.bounds[index]

    def window(self, start: int, stop: int) -> Documents:
        """The documents, or their parts, within `[start, stop)`, counted from `start`."""

        def cut() -> Documents:
            inside = self.bounds[bisect_right(self.bounds, start) : bisect_left(self.bounds, stop)]
            return Documents((0, *(edge - start for edge in inside), stop - start))

        return self if (start, stop) == (0, self.total) else self.cached(("window", start, stop), cut)

    def cu_seqlens(self, device: torch.device | str = "cpu") -> Tensor:
        """The bounds as int32. Always the same tensor, since FLA caches by identity."""
        device = torch.device(device)
        return self.cached(("cu", device), lambda: upload(torch.tensor(self.bounds, dtype=torch.int32), device))

    def tagged(self, device: torch.device | str) -> Tensor:
        """The bounds as a tensor from which `of` gets this object back, for code that passes only tensors."""
        tensor = self.cu_seqlens(device).clone()
        tensor._documents = tensor._version, self  # type: ignore[attr-defined]
        return tensor

    def positions(self, device: torch.device | str = "cpu") -> Tensor:
        """`[total]`: each token's position in its document."""

        def count() -> Tensor:
            edges = self.cu_seqlens(device).long()
            starts = edges[:-1].repeat_interleave(edges.diff(), output_size=self.total)
            return torch.arange(self.total, device=device) - starts

        return self.cached(("positions", torch.device(device)), count)

    def cached[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Work that depends on the edges alone is done once a batch, not once a layer."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]
