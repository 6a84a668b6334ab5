import itertools
import random

import pytest
import torch
import torch.distributed as dist

from tests import oracles
from tests.attention import cases
from tests.compare import assert_close, random_lengths, with_gradients
from tests.ranks import collectives, on_ranks
from yunmo_megatron.attention import Documents, FusedAttention, RingAttention, UlyssesAttention
from yunmo_megatron.attention.ring_plan import plan_tiles, plan_transfer
from yunmo_megatron.sequence import zigzag_shard


@pytest.mark.parametrize(("world", "count"), [(2, 72), (4, 90)])
def test_every_algorithm_matches_one_rank(world, count):
    assert on_ranks(cases.check_spread, world, 96, 5) == [count] * world


@pytest.mark.parametrize(("world", "window", "count"), [(2, 31, 24), (4, 5, 30), (4, 30, 30)])
def test_every_algorithm_takes_a_sliding_window(world, window, count):
    assert on_ranks(cases.check_spread, world, 96, 1, "cpu", window) == [count] * world


def test_the_rings_tiles_are_exactly_the_window_and_only_their_keys_travel():
    for seed in range(200):
        rng = random.Random(seed)
        ranks = rng.randint(1, 4)
        total = 2 * ranks * rng.randint(1, 7)
        lengths, window = rng.choice([[total], random_lengths(rng, total)]), rng.randint(1, total)
        documents, zeros = Documents.from_lengths(lengths), torch.zeros(total, 1, 1, 1)
        allowed, covered = oracles.logits(zeros, zeros, lengths, window=window)[0, 0] == 0, torch.zeros(total, total)
        for pair in itertools.product(range(ranks), repeat=2):
            tiles = plan_tiles(documents, *pair, ranks, window)
            for tile in tiles:
                place = slice(tile.queries.start, tile.queries.stop), slice(tile.keys.start, tile.keys.stop)
                ones = torch.ones_like(covered[place])
                covered[place] += allowed[place] if tile.diagonal else ones.triu() if tile.edge else ones
            sent = [key for keys in plan_transfer(documents, *pair, ranks, True, window) for key in keys]
            assert sent == sorted({key for tile in tiles for key in tile.keys})
        assert torch.equal(covered, allowed.float())


def route_tagged_elements(zigzag):
    rank, world = dist.get_rank(), dist.get_world_size()
    q, k = torch.arange(16 * 3 * 8 * 2.0).view(16, 3, 8, 2), -torch.arange(16 * 3 * 2 * 2.0).view(16, 3, 2, 2)

    def core(own_q, own_k, own_v, marker):
        assert marker == "passed on"
        assert torch.equal(own_q, q[:, :, 2 * rank : 2 * rank + 2])
        assert torch.equal(own_k, k[:, :, rank // 2, None]) and torch.equal(own_v, own_k)  # one head, not two copies
        return own_q.flatten(2)

    def shard(x):
        return zigzag_shard(x, rank, world) if zigzag else x.chunk(world)[rank]

    out = UlyssesAttention(core, dist.group.WORLD, zigzag=zigzag)(shard(q), shard(k), shard(k), "passed on")
    return torch.equal(out, shard(q).flatten(2))


@pytest.mark.parametrize("zigzag", [True, False])
def test_every_element_of_a_batch_lands_where_it_should(zigzag):
    assert all(on_ranks(route_tagged_elements, 4, zigzag))


def count_collectives(head_groups):
    own = [x.requires_grad_() for x in cases.inputs("mla", 16)]
    with collectives() as forward:
        out = UlyssesAttention(FusedAttention(), dist.group.WORLD, head_groups=head_groups)(*own)
    with collectives() as backward:
        out.sum().backward()
    return forward, backward


@pytest.mark.parametrize("head_groups", [1, 2])
def test_two_all_to_alls_each_way_for_each_head_group(head_groups):
    expected = ["alltoall_base_"] * 2 * head_groups
    assert on_ranks(count_collectives, 2, head_groups) == [(expected, expected)] * 2


def count_transfers():
    own, counts = cases.inputs("mla", 8), []
    for adaptive in (False, True):
        with collectives() as names:
            RingAttention(dist.group.WORLD, adaptive=adaptive)(*own, documents=Documents.from_lengths([4] * 8))
        counts.append(names.count("send"))
    return counts


def test_the_adaptive_ring_sends_nothing_when_no_document_crosses_a_chunk():
    assert on_ranks(count_transfers, 4) == [[3, 0]] * 4


def megatrons_packed_layout():
    rank, lengths = dist.get_rank(), [8, 20, 4]
    whole, documents = cases.inputs("grouped", 32), Documents.of(torch.tensor([0, 8, 28, 32]))

    def shard(x):
        return torch.cat([zigzag_shard(part, rank, 2) for part in x.split(lengths)])

    out = UlyssesAttention(FusedAttention(), dist.group.WORLD)(*map(shard, whole), documents=documents)
    assert_close(out, shard(oracles.attention(*whole, lengths)), 1e-5)
    with pytest.raises(ValueError, match="whole sample"):
        RingAttention(dist.group.WORLD)(*map(shard, whole), documents=documents)


def test_ulysses_also_takes_documents_that_are_zigzagged_one_by_one():
    on_ranks(megatrons_packed_layout, 2)


def test_head_groups_serve_on_one_rank():
    tensors = cases.inputs("grouped", 40, 2)
    actual = with_gradients(UlyssesAttention(FusedAttention(), head_groups=4), *tensors)
    assert_close(actual, with_gradients(oracles.attention, *tensors), 1e-5)
    with pytest.raises(ValueError, match="8 heads do not divide"):
        UlyssesAttention(FusedAttention(), head_groups=3)(*tensors)
