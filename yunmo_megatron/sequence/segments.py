"""Splitting a long sequence into segments, for layers that process one segment at a time to save memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Segment:
    """The tokens `[start, stop)` of a sequence: either whole documents, or one piece of a long document."""

    start: int
    stop: int
    documents: range
    """The indices of the documents that the segment overlaps."""
    resumes: bool = False
    """Whether it starts in the middle of a document, and so needs the previous segment's state."""
    pauses: bool = False
    """Whether it ends in the middle of a document, and so passes its state to the next segment."""

    @property
    def rows(self) -> slice:
        """The slice that selects its tokens."""
        return slice(self.start, self.stop)


def plan_segments(bounds: Sequence[int], segment_tokens: int, *, split_documents: bool = True) -> list[Segment]:
    """Split a packed sequence into segments, filling each greedily from the left with whole documents.

    A document longer than a segment is split at multiples of `segment_tokens` from its start, and its pieces share
    no segment with other documents. So a kernel that works in chunks sees the same chunks as without the split, and
    at most one recurrent state passes from a segment to the next.

    Args:
        bounds: Token offsets: 0, then the end of each document.
        segment_tokens: The most tokens in a segment.
        split_documents: If False, a long document becomes one oversized segment, as attention needs.
    """
    segments: list[Segment] = []
    for index, (start, stop) in enumerate(pairwise(bounds)):
        document, last = range(index, index + 1), segments[-1] if segments else None
        if last and not last.resumes and stop - last.start <= segment_tokens:
            segments[-1] = Segment(last.start, stop, range(last.documents.start, index + 1))
        elif stop - start <= segment_tokens or not split_documents:
            segments.append(Segment(start, stop, document))
        else:
            for first in range(start, stop, segment_tokens):
                end = min(stop, first + segment_tokens)
                segments.append(Segment(first, end, document, resumes=first > start, pauses=end < stop))
    return segments
