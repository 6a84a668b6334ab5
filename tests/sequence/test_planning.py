import random
from itertools import pairwise

import pytest
import torch

from tests.compare import random_lengths
from yunmo_megatron.attention.packed import LONG_DOCUMENT_TOKENS, plan_runs, standard_length
from yunmo_megatron.attention.ring_plan import plan_tiles, plan_transfer
from yunmo_megatron.sequence import Documents, plan_segments, zigzag_shard
from yunmo_megatron.sequence.zigzag import zigzag_order

SEEDS = range(200)


def test_segments_cover_the_documents_and_cut_long_ones_from_their_own_start():
    for seed in SEEDS:
        rng = random.Random(seed)
        documents, limit = (Documents.from_lengths(random_lengths(rng, rng.randint(1, 900))), rng.choice([64, 128]))
        segments = plan_segments(documents.bounds, limit)
        assert (segments[0].start, segments[-1].stop) == (0, documents.total)
        assert all(a.stop == b.start and a.pauses == b.resumes for a, b in pairwise(segments))
        for segment in segments:
            assert 0 < segment.stop - segment.start <= limit
            assert segment.resumes == (segment.start not in documents.bounds)
            assert (segment.start - documents.around(segment.start)[0]) % limit == 0
            assert len(documents.window(segment.start, segment.stop)) == len(segment.documents)
            assert len(segment.documents) == 1 or not (segment.resumes or segment.pauses)
        whole = plan_segments(documents.bounds, limit, split_documents=False)
        assert {edge for segment in whole for edge in (segment.start, segment.stop)} <= set(documents.bounds)


def test_ring_tiles_cover_exactly_what_the_mask_allows_and_transfers_hold_their_keys():
    for seed in SEEDS:
        rng = random.Random(seed)
        ranks = rng.randint(1, 5)
        documents = Documents.from_lengths(random_lengths(rng, 2 * ranks * rng.randint(1, 9)))
        document = torch.repeat_interleave(torch.tensor(documents.lengths))
        allowed = (document[:, None] == document).tril()
        covered = torch.zeros_like(allowed, dtype=torch.int)
        for queries, keys in ((a, b) for a in range(ranks) for b in range(ranks)):
            needed = set()
            for tile in plan_tiles(documents, queries, keys, ranks):
                place = slice(tile.queries.start, tile.queries.stop), slice(tile.keys.start, tile.keys.stop)
                covered[place] += allowed[place] if tile.diagonal else 1
                needed |= set(tile.keys)
            sent = [
                {t for part in plan_transfer(documents, queries, keys, ranks, mode) for t in part}
                for mode in (True, False)
            ]
            assert sent[0] == needed <= sent[1]
        assert torch.equal(covered, allowed.int())


def test_runs_cover_the_documents_in_few_standard_lengths():
    for seed in SEEDS:
        documents = Documents.from_lengths(random_lengths(random.Random(seed), 100_000))
        runs = plan_runs(documents.bounds)
        assert [run.start for run in runs] + [documents.total] == [0] + [run.stop for run in runs]
        for run in runs:
            lengths = documents.window(run.start, run.stop).lengths
            if run.stretched:
                assert len(lengths) == 1 and lengths[0] <= run.stretched <= 1.25 * lengths[0]
            else:
                assert max(lengths) < LONG_DOCUMENT_TOKENS
    assert len({standard_length(tokens) for tokens in range(4097, 131_073, 7)}) == 20


def test_zigzag_is_megatrons():
    assert zigzag_shard(torch.arange(16), 1, 4).tolist() == [2, 3, 12, 13]
    per_document = Documents((0, 8, 12), "document")
    places, inverse = zigzag_order(12, 2, torch.device("cpu"), per_document)
    assert places.tolist() == [0, 1, 6, 7, 8, 11, 2, 3, 4, 5, 9, 10]
    assert places[inverse].tolist() == list(range(12))
    with pytest.raises(ValueError, match="4 equal chunks"):
        zigzag_shard(torch.arange(10), 0, 2)


def test_documents_follow_their_tensor():
    documents = Documents.from_lengths([2, 3, 1])
    assert documents.positions().tolist() == [0, 1, 0, 1, 2, 0]
    edges = documents.tagged("cpu")
    assert Documents.of(edges) is documents
    edges[1] = 5
    assert Documents.of(edges) == Documents((0, 5, 6), "document")
    with pytest.raises(ValueError, match="rise"):
        Documents((0, 4, 2))
