"""Where a long sequence is cut for work that goes one segment at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Segment:
    """Tokens `[start, stop)`: either whole documents, or one piece of a long document."""

    start: int
    stop: int
    documents: range
    """Indices of the documents that it touches."""
    resumes: bool = False
    """It takes over from the segment before, in the middle of a document."""
    pauses: bool = False
    """The next segment takes over from it."""

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


def plan_segments(bounds: Sequence[int], segment_tokens: int, *, split_documents: bool = True) -> list[Segment]:
    """Cover documents with as few segments of at most `segment_tokens` as a pass from the left gives.

    A long document is cut at multiples of `segment_tokens` from its own start, so a kernel that works in chunks
    sees the chunks that it would have seen uncut, and only one state ever crosses a cut. Without
    `split_documents` it becomes one oversized segment.
    """
    segments: list[Segment] = []
    for index, (start, stop) in enumerate(pairwise(bounds)):
        own, last = range(index, index + 1), segments[-1] if segments else None
        if last and not last.resumes and stop - last.start <= segment_tokens:
            segments[-1] = Segment(last.start, stop, range(last.documents.start, index + 1))
        elif stop - start <= segment_tokens or not split_documents:
            segments.append(Segment(start, stop, own))
        else:
            for first in range(start, stop, segment_tokens):
                end = min(stop, first + segment_tokens)
                segments.append(Segment(first, end, own, resumes=first > start, pauses=end < stop))
    return segments
