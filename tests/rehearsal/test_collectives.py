"""A rehearsed rank makes the collectives of the real one, with the same bytes."""

from collections import Counter

import pytest

from tests.rehearsal.runs import fill_new_memory_with_nan, real_collectives, rehearse, totals
from tests.runs import CP, EP, PP, TP

SHORT = "--seq-length 32 --micro-batch-size 1"
JOBS = {
    "kimi-linear's layout": (
        f"--recipe tiny-moe --hybrid-layer-pattern KE|+E --patch muonclip,ulysses {PP} 2 {CP} 2 {EP} 2 "
        "--use-distributed-optimizer --overlap-grad-reduce --dataloader-inter-document-masking --global-batch-size 5"
    ),
    "tensor and data": (
        f"--recipe tiny-dense --num-layers 1 --patch muonclip {TP} 2 --sequence-parallel --global-batch-size 10 "
        "--use-distributed-optimizer --layer-wise-param-layout compact"
    ),
    "interleaved, tied, with Adam": (
        f"--recipe tiny-dense {PP} 2 --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 12 "
        "--set megatron.untie-embeddings-and-output-weights=false --use-distributed-optimizer --overlap-grad-reduce "
        "--overlap-param-gather"
    ),
}
ROUTED = "all_to_all", "expert_model_parallel", 2, None, "bytes"


@pytest.mark.parametrize("job", JOBS)
def test_a_whole_step_projected_from_short_ones_is_that_of_real_ranks(job):
    flags = f"{JOBS[job]} {SHORT}"
    real, answer = real_collectives(flags, 4), rehearse(f"{flags} --world-size 4")
    assert [own["stage"] for own in answer["ranks"]] == list(range(answer["layout"]["pipeline"]))
    for own in answer["ranks"]:
        assert max(step["micro_batches"] for step in own["measured"]["steps"]) < answer["micro_batches"]
        expected = Counter(real[own["rank"]])
        if ROUTED in expected:  # real routers are not balanced, but what one rank lacks the other has
            expected[ROUTED] = (expected[ROUTED] + real[own["rank"] + 1][ROUTED]) / 2
        assert len(expected) > 6 and dict(totals(own["projected"]["collectives"])) == dict(expected)


def test_any_rank_in_whole_steps_of_a_ring():
    flags = (
        f"--recipe tiny-dense --num-layers 1 {SHORT} --global-batch-size 5 --patch ulysses {CP} 2 "
        "--context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 1"
    )
    (own,) = rehearse(f"{flags} --world-size 2 --rank 1 --whole-steps")["ranks"]
    (step,) = own["measured"]["steps"]
    assert step["micro_batches"] == 5 and dict(totals(step["collectives"])) == dict(real_collectives(flags, 2)[1])


@pytest.mark.parametrize(
    "job",
    [
        f"--recipe tiny-moe --hybrid-layer-pattern KE|+E {PP} 2 {TP} 2 --sequence-parallel {EP} 2 --rank 14",
        f"--recipe tiny-dense --num-layers 1 {TP} 4 --tp-2d --tp-x 2 --tp-y 2 --rank 3",
    ],
    ids=["muon's uneven exchange", "a shard of padding"],
)
def test_what_absent_ranks_would_send_keeps_the_gradient_finite(job):
    flags = f"{job} {SHORT} --patch muonclip --use-distributed-optimizer --world-size 16 --global-batch-size 16"
    assert not rehearse(flags, prepare=fill_new_memory_with_nan)["failed"]
