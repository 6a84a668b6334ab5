"""Our KDA kernels with no GPU: their results under Triton's interpreter, and the plan by which they are launched."""

import os
import random
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from yunmo_megatron.kda.chunks.plan import plan_chunks


def test_the_kernels_match_fp64():
    done = subprocess.run(
        [sys.executable, "-m", "tests.kda.interpreting"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_takes_every_token_once_and_links_the_pieces_of_a_document(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 63, 64, 65, rng.randrange(40_000)]) for _ in range(rng.randint(1, 6))] + [1]
    bounds = 0, *accumulate(lengths)
    plan = plan_chunks(bounds, rng.choice([0, 1, 2, 8, 66]), torch.device("cpu"))
    chunks, at, open_cut, cuts = plan.chunks.tolist(), 0, -1, []
    assert [t for start, size, *_ in chunks for t in range(start, start + size)] == list(range(bounds[-1]))
    assert all(start - before in bounds and start + onward in bounds for start, _, before, onward in chunks)
    for start, tokens, chunk, document, before, after in sorted(plan.pieces.tolist(), key=lambda p: (p[3], p[0])):
        assert (start, before) == (at, open_cut) and (tokens == 0 or chunks[chunk][0] == start)
        at, open_cut = at + tokens, after
        assert (before < 0) == (start == bounds[document]) and (after < 0) == (at == bounds[document + 1])
        cuts += [after] * (after >= 0)
    assert at == bounds[-1] and cuts == list(range(plan.cuts))
    assert [cut for first, last in plan.runs.tolist() for cut in range(first, last + 1)] == cuts
