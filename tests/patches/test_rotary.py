"""`rotary-variable-seq` on Megatron's own tables, against rotation by complex numbers."""

import pytest
import torch
import torch.distributed as dist

import yunmo_megatron
from tests.compare import assert_close, with_gradients
from tests.ranks import on_ranks
from yunmo_megatron.sequence import zigzag_shard

LENGTHS = [5, 1, 12, 6]


def rotated(x, positions):
    angles = positions[:, None] * 10_000 ** -(torch.arange(4).double() / 4)
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles).view(len(x), *[1] * (x.dim() - 2), 4)
    return torch.cat([turned.real, turned.imag], -1)


def check_tables(patched):
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings import RotaryEmbedding, rope_utils
    from megatron.core.transformer import TransformerConfig

    rank, world = dist.get_rank(), dist.get_world_size()
    yunmo_megatron.apply(["cpu", *["rotary-variable-seq"] * patched], defaults=False)
    parallel_state.initialize_model_parallel(context_parallel_size=world)
    config, tables = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1), RotaryEmbedding(8, 1.0)

    def ours(table, **packing):
        return lambda x: rope_utils.apply_rotary_pos_emb(x, table, config, **packing)

    def plain(rows):
        x, positions = torch.randn(24 // world, 2, 3, 8), zigzag_shard(torch.arange(24), rank, world)
        assert_close(with_gradients(ours(tables(rows)), x), with_gradients(lambda x: rotated(x, positions), x), 1e-6)

    def packed(rows):
        x, positions = torch.randn(24, 3, 8), torch.cat([torch.arange(length) for length in LENGTHS])
        edges = torch.tensor([0, *LENGTHS]).cumsum(0).int()
        actual = with_gradients(ours(tables(rows, packed_seq=True), cu_seqlens=edges, max_seqlen=12), x)
        assert_close(actual, with_gradients(lambda x: rotated(x, positions), x), 1e-6)

    plain(24)
    if not patched:
        packed(12)
        with pytest.raises(RuntimeError):
            plain(64)
        with pytest.raises(AssertionError):  # it runs, and is wrong
            packed(64)
        return True
    plain(64)
    with pytest.raises(ValueError, match="too few"):
        plain(16)
    for rows in (12, 16, 24, 64) if world == 1 else ():
        packed(rows)
    return True


@pytest.mark.parametrize("world", [1, 2])
def test_a_longer_table_gives_the_result_of_an_exact_one(world):
    assert all(on_ranks(check_tables, world, True))


def test_stock_fails_on_a_longer_table_or_is_silently_wrong():
    assert all(on_ranks(check_tables, 1, False))
