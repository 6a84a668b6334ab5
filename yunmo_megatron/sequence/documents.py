"""The document boundaries of a packed sequence, kept on the host so that reading them never waits for the GPU."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy the CPU tensor `host` to a CUDA `device` without waiting for the GPU. Other devices get `host` itself."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


@dataclass(frozen=True)
class Documents:
    """The documents that are packed end to end in one sequence: Megatron's `cu_seqlens`, as a Python value."""

    bounds: tuple[int, ...]
    """Token offsets: 0, then the end of each document. No document may be empty."""
    zigzag: Literal["sample", "document"] = "sample"
    """What context parallelism splits into `2 * ranks` chunks: the whole sample, or each document as Megatron does."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if len(self.bounds) < 2 or self.bounds[0] != 0 or any(a >= b for a, b in pairwise(self.bounds)):
            raise ValueError(f"document bounds must start at 0 and rise strictly, got {self.bounds[:16]}")

    @classmethod
    def from_lengths(cls, lengths: Iterable[int]) -> Documents:
        """Documents with these `lengths`, in tokens."""
        return cls((0, *accumulate(lengths)))

    @classmethod
    def of(cls, cu_seqlens: Tensor) -> Documents:
        """The documents that `cu_seqlens`, an integer tensor `[documents + 1]`, describes.

        A tensor from `tagged` gives back the object that made it. Any other tensor is copied to the host once, loses
        its empty documents, and is taken to have Megatron's layout, `zigzag="document"`.
        """
        version, documents = getattr(cu_seqlens, "_documents", (None, None))
        if documents is None or version != cu_seqlens._version:
            documents = cls(tuple(dict.fromkeys(cu_seqlens.tolist())), "document")
            cu_seqlens._documents = cu_seqlens._version, documents  # type: ignore[attr-defined]
        return documents

    @property
    def total(self) -> int:
        """The number of tokens in all documents together."""
        return self.bounds[-1]

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each document."""
        return self.cached("lengths", lambda: [stop - start for start, stop in pairwise(self.bounds)])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def around(self, token: int) -> tuple[int, int]:
        """The offsets `(start, stop)` of the document that contains the token at offset `token`."""
        index = bisect_right(self.bounds, token)
        return self.bounds[index - 1], self.bounds[index]

    def window(self, start: int, stop: int) -> Documents:
        """The documents within tokens `[start, stop)`, trimmed to that range and with offsets counted from `start`."""

        def trim() -> Documents:
            inside = self.bounds[bisect_right(self.bounds, start) : bisect_left(self.bounds, stop)]
            return Documents((0, *(edge - start for edge in inside), stop - start))

        return self if (start, stop) == (0, self.total) else self.cached(("window", start, stop), trim)

    def cu_seqlens(self, device: torch.device | str = "cpu") -> Tensor:
        """The bounds as int32 `[documents + 1]` on `device`. Always the same tensor, since FLA caches by identity."""
        device = torch.device(device)
        return self.cached(("cu", device), lambda: upload(torch.tensor(self.bounds, dtype=torch.int32), device))

    def tagged(self, device: torch.device | str) -> Tensor:
        """A new `cu_seqlens` tensor on `device`, from which `Documents.of` recovers this object without a copy.

        Use it to pass documents through code that takes only tensors, such as Megatron's `PackedSeqParams`.
        """
        tensor = self.cu_seqlens(device).clone()
        tensor._documents = tensor._version, self  # type: ignore[attr-defined]
        return tensor

    def positions(self, device: torch.device | str = "cpu") -> Tensor:
        """Each token's position within its document, as int64 `[total]` on `device`."""

        def count() -> Tensor:
            edges = self.cu_seqlens(device).long()
            starts = edges[:-1].repeat_interleave(edges.diff(), output_size=self.total)
            return torch.arange(self.total, device=device) - starts

        return self.cached(("positions", torch.device(device)), count)

    def cached[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make()`, computed once for each `key` and kept on this object.

        All layers share a batch's `Documents`, so work that depends only on the bounds is done once per batch.
        """
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]
