import random

import pytest
import torch
import torch.distributed as dist

from tests import oracles
from tests.compare import assert_close
from tests.optim import cases
from tests.ranks import collectives, on_ranks
from yunmo_megatron.optim import newton_schulz
from yunmo_megatron.optim.coefficients import schedule
from yunmo_megatron.optim.iteration import iterate
from yunmo_megatron.optim.plan import Matrix, flops, plan_matrices


@pytest.mark.parametrize("shape", [(32, 32), (16, 100), (100, 16), (1, 9), (9, 1), (7, 13), (3, 20, 50), (2, 3, 30, 8)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5), (torch.bfloat16, 5e-3)]
)
def test_any_shape_in_the_inputs_precision(shape, dtype, tolerance):
    matrix = torch.randn(shape).to(dtype)
    kept, result = matrix.clone(), newton_schulz(matrix)
    assert result.dtype == dtype and torch.equal(matrix, kept)
    assert_close(result, oracles.newton_schulz(matrix), tolerance)


@pytest.mark.parametrize("steps", [1, 2, 3, 6, 10])
@pytest.mark.parametrize("name", ["keller", "polar_express"])
def test_other_step_counts_and_coefficients(steps, name):
    matrix = torch.randn(12, 60, dtype=torch.float64)
    assert_close(
        newton_schulz(matrix, steps, coefficients=name), oracles.newton_schulz(matrix, schedule(name, steps)), 1e-10
    )


def test_polar_express_converges_to_the_polar_factor_and_matches_the_published_table():
    from emerging_optimizers.orthogonalized_optimizers.muon_utils import _COEFFICIENT_SETS

    matrix = torch.randn(20, 50, dtype=torch.float64)
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    assert_close(newton_schulz(matrix, 10, coefficients="polar_express"), u @ vt, 1e-6)
    assert schedule("polar_express", 8) == _COEFFICIENT_SETS["polar_express"]


def test_scale_does_not_matter_and_zero_stays_zero():
    matrix = torch.randn(8, 24)
    assert_close(
        newton_schulz(torch.stack([matrix * 1e-12, matrix * 1e12])), newton_schulz(matrix).expand(2, 8, 24), 1e-4
    )
    assert not newton_schulz(torch.zeros(4, 9)).any()
    with pytest.raises(ValueError, match="real matrices"):
        newton_schulz(torch.ones(4))


@pytest.mark.parametrize("columns", [256, 1024])
def test_fp16_holds_on_a_decaying_spectrum(columns):
    u, v = torch.linalg.qr(torch.randn(256, 256)).Q, torch.linalg.qr(torch.randn(columns, 256)).Q
    matrix = u / torch.arange(1, 257) @ v.T
    assert_close(
        iterate((matrix / matrix.norm()).half()[None], schedule("keller", 5))[0], oracles.newton_schulz(matrix), 1e-2
    )


def test_a_plan_gives_each_matrix_one_place_within_the_bucket_size():
    for seed in range(100):
        rng = random.Random(seed)
        ranks, limit = rng.choice([1, 2, 3, 8]), rng.choice([1, 1 << 22, 1 << 27])
        shapes = [(ranks * rng.choice([8, 512, 4096]), rng.choice([64, 2048])) for _ in range(rng.randint(0, 30))]
        matrices = [Matrix(rows, columns, 0, (rows // ranks,) * ranks) for rows, columns in shapes]
        plan = plan_matrices(matrices, ranks, bucket_elements=limit)
        assert plan == plan_matrices(list(matrices), ranks, bucket_elements=limit)
        owned = [own for bucket in plan.buckets for own in bucket]
        assert sorted([*plan.shared, *(i for own in owned for i in own)]) == list(range(len(matrices)))
        assert all(len(own) <= 1 or sum(shapes[i][0] * shapes[i][1] for i in own) <= limit for own in owned)
        costs = [flops(matrix) for matrix in matrices]
        assert max(plan.loads) <= (sum(costs) / ranks + max(costs, default=0)) * (1 + 1e-9)


def test_32_layers_at_tp_8_are_balanced_within_a_tenth():
    shapes = [
        (4096, 4096, 0),
        (1024, 4096, 0),
        (1024, 4096, 0),
        (4096, 4096, 1),
        (14336, 4096, 0),
        (14336, 4096, 0),
        (4096, 14336, 1),
    ]
    matrices = [Matrix(*shape, (shape[shape[2]] // 8,) * 8) for shape in shapes * 32]
    plan = plan_matrices(matrices, 8)
    assert not plan.shared and max(plan.loads) <= 1.1 * sum(map(flops, matrices)) / 8


def test_a_few_large_matrices_are_shared_so_that_no_rank_idles():
    plan = plan_matrices([Matrix(32768, 2048, 0, (4096,) * 8)], 8)
    assert plan.shared == (0,) and max(plan.loads) < flops(Matrix(32768, 2048)) / 2


@pytest.mark.parametrize("world", [1, 2, 4])
def test_each_logical_matrix_is_orthogonalized_whole_on_any_number_of_ranks(world):
    replicas = on_ranks(cases.check_sharded, world)
    assert all(replica == replicas[0] for replica in replicas)


def share_the_gram_matrix():
    optimizer, expected = cases.sharded_optimizer([((32768, 128), 0, None)], 1 << 27)
    with collectives() as names:
        optimizer.step()
    assert_close(list(optimizer.layouts), expected, 1e-4)
    return names


def test_a_shared_matrix_takes_only_all_reduces():
    assert on_ranks(share_the_gram_matrix, 2) == [["allreduce_"] * 3] * 2


def count_collectives():
    counts = []
    for matrices, per_bucket in ((8, 100), (64, 100), (64, 8)):
        optimizer, _ = cases.sharded_optimizer([((16, 32), 1, None)] * matrices, per_bucket * 16 * 32)
        with collectives() as names:
            optimizer.step()
        assert set(names) == {"alltoall_base_"} and dist.get_world_size() == 2
        counts.append(len(names))
    return counts


def test_collectives_grow_with_buckets_and_not_with_matrices():
    assert on_ranks(count_collectives, 2) == [[2, 2, 8]] * 2
