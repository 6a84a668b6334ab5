"""The grid's layers against plain PyTorch in fp64, and what they send."""

import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.collectives import Counting
from tests.compare import assert_close, with_gradients
from tests.ranks import collectives, on_ranks
from yunmo_megatron import tp2d
from yunmo_megatron.memory import checkpoint
from yunmo_megatron.sequence import zigzag_shard
from yunmo_megatron.tp2d.grid import inner_positions, outer_positions

TOKENS, BATCH, HIDDEN, INNER, LATENT = 72, 2, 12, 18, 5


def block(grid, rows=None, columns=None):
    return tp2d.Block(rows=rows, columns=columns, x=grid.x, y=grid.y, rank=grid.group.rank())


def _check_a_block(grid, centred):
    """Its middle depends on each token's position, so a token in the wrong place shows."""
    torch.manual_seed(0)
    shapes = (TOKENS, BATCH, HIDDEN), (HIDDEN,), (HIDDEN,), (2 * INNER, HIDDEN), (HIDDEN, INNER), (LATENT, HIDDEN)
    x, *weights = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    blocks = block(grid, "y"), block(grid, "y"), block(grid, "x", "y"), block(grid, "y", "x"), block(grid, None, "y")
    sections, places = (1, 1, 2, 1, 1), torch.arange(TOKENS).view(-1, 1, 1).cos()
    seeds = torch.randn_like(x), torch.randn(TOKENS, BATCH, LATENT, dtype=x.dtype)

    def glu(inner, rows):
        return torch.mul(*inner.chunk(2, -1)) * rows

    def own_tokens(whole):
        return whole.chunk(grid.group.size())[grid.group.rank()]

    def inner_tokens(whole):
        return zigzag_shard(whole, grid.y_group.rank(), grid.y)

    def own_latents(whole):
        return inner_tokens(whole).chunk(grid.x)[grid.x_group.rank()]

    def plain(x, scale, bias, first, last, down):
        normed = (
            F.layer_norm(x, [HIDDEN], scale, bias, 1e-5) if centred else F.rms_norm(x + bias, [HIDDEN], scale, 1e-5)
        )
        return F.linear(glu(F.linear(normed, first), places), last), F.linear(normed, down)

    def split(x, scale, bias, first, last, down):
        x, group = tp2d.split_channels(x, grid), grid.y_group
        normed = (
            tp2d.layer_norm(x, scale, bias, 1e-5, group) if centred else tp2d.rms_norm(x + bias, scale, 1e-5, group)
        )
        out = tp2d.outward_linear(glu(tp2d.inward_linear(normed, first, grid), inner_tokens(places)), last, grid)
        return tp2d.join_channels(out, grid), tp2d.down_projection(normed, down, grid)

    def local(x, *weights):
        return [own_tokens(x), *(own.of(w, count) for own, w, count in zip(blocks, weights, sections, strict=True))]

    leaves, own_leaves = ([t.clone().requires_grad_() for t in given] for given in ([x, *weights], local(x, *weights)))
    expected, actual = plain(*leaves), checkpoint(split, *own_leaves)
    assert_close(actual, [own_tokens(expected[0]), own_latents(expected[1])], 1e-12)
    gradients = torch.autograd.grad(actual, own_leaves, [own_tokens(seeds[0]), own_latents(seeds[1])])
    for gradient, own in zip(gradients[1:], blocks, strict=True):
        if own.copied_along:
            dist.all_reduce(gradient, group=grid.x_group)
    assert_close(gradients, local(*torch.autograd.grad(expected, leaves, seeds)), 1e-12)


def _check_traffic(grid):
    x, y = grid.x, grid.y
    first, last = torch.randn(2 * INNER // x, HIDDEN // y), torch.randn(HIDDEN // y, INNER // x)
    with Counting() as counted:
        inner = tp2d.inward_linear(torch.randn(TOKENS // x, BATCH, HIDDEN // y), first, grid)
        tp2d.outward_linear(inner[..., : INNER // x], last, grid)
    assert counted.counts["bytes"] * x * y == 4 * TOKENS * BATCH * (2 * HIDDEN * (x - 1) + (y - 1) * 3 * INNER)


def _check_all(sizes):
    for x, y, chunks in sizes:
        grid = tp2d.Grid.of_world(x, y, chunks)
        _check_a_block(grid, centred=False)
        _check_a_block(grid, centred=True)
        _check_traffic(grid)


def test_layers_and_bytes_on_grids_of_up_to_six_ranks():
    on_ranks(_check_all, 6, [(3, 2, 2), (2, 3, 4), (1, 3, 5), (2, 1, 3), (1, 1, 2), (1, 6, 1)])


def _order_of_work():
    grid, names = tp2d.Grid.of_world(2, 2, chunks=3), []

    class Watching(Counting):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append({"_allgather_base_": "G", "mm": "M", "_reduce_scatter_base_": "S"}.get(operator._opname, ""))
            return super().__torch_dispatch__(operator, types, args, kwargs)

    x, weight = torch.randn(12, 1, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    with Watching():
        out = checkpoint(lambda x: tp2d.inward_linear(x * x, weight, grid), x)
    with collectives() as backward:
        out.sum().backward()
    return "".join(names), Counter(backward)


def test_a_gather_starts_before_the_product_it_overlaps_and_a_checkpoint_skips_its_last_linear_layer():
    for forward, backward in on_ranks(_order_of_work, 4):
        assert forward == "GGMSGMSMS"
        assert backward == {"_allgather_base_": 6, "_reduce_scatter_base_": 3}


def _in_16_bits():
    grid, x = tp2d.Grid.of_world(1, 2), torch.randn(8, 2, 512, generator=torch.Generator().manual_seed(0)) + 100
    x, weight = x.bfloat16(), torch.linspace(0.5, 2, 512).bfloat16()
    own = [whole.chunk(2, -1)[dist.get_rank()] for whole in (x, weight)]
    actual = with_gradients(lambda x, w: tp2d.layer_norm(x, w, w, 1e-5, grid.y_group), *own)
    expected = F.layer_norm(x.double(), [512], weight.double(), weight.double()).chunk(2, -1)[dist.get_rank()]
    assert {tensor.dtype for tensor in actual} == {torch.bfloat16}
    assert_close(actual[0], expected, 4e-3)


def test_a_norm_in_16_bits_sums_in_32():
    on_ranks(_in_16_bits, 2)


@pytest.mark.parametrize("seed", range(20))
def test_each_token_has_one_place_and_the_zigzags_of_y_and_cp_compose(seed):
    rng = random.Random(seed)
    x, y, context, chunks = (rng.randint(1, 4) for _ in range(4))
    tokens = 2 * x * y * chunks * rng.randint(1, 3)
    assert outer_positions(tokens, x, y, chunks).flatten().sort().values.tolist() == list(range(tokens))
    whole = torch.arange(tokens * context)
    for rank in range(context):
        for place, positions in enumerate(inner_positions(tokens, y)):
            assert zigzag_shard(whole, rank, context)[positions].equal(
                zigzag_shard(whole, rank * y + place, context * y)
            )
