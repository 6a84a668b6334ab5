"""Start-up costs a rank the same in a job of any size, and needs nothing that the nodes share but the store."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from filelock import FileLock

from tests.conftest import cut_text
from tests.runs import train, yunmo
from yunmo_megatron.errors import RankMismatchError
from yunmo_megatron.registry.agreement import agree
from yunmo_megatron.training.environment import first_host, max_connections
from yunmo_megatron.training.meeting import join_attempt
from yunmo_megatron.training.metrics import MetricsFile, read_metrics

D = "--recipe tiny-dense --num-layers 1 --seq-length 32 --global-batch-size 4 --train-iters 2"


def meet(store, ranks, world, manifest_of, seconds=20):
    """What each of these ranks ends with: its attempt's name, or its error."""

    def start(rank):
        try:
            attempt = join_attempt(store, rank, world, seconds)
            agree(dist.PrefixStore(attempt, store), rank, world, manifest_of(rank), seconds)
        except RankMismatchError as error:
            return str(error)
        return attempt

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(start, ranks))


def test_ranks_meet_again_in_a_store_that_outlives_them_and_name_the_one_that_differs():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    first, second = ({*meet(store, range(40), 40, lambda rank: {"lr": 1})} for _ in range(2))
    assert len(first) == len(second) == 1 and first != second and first.pop().startswith("yunmo/")
    (message,) = {*meet(store, range(40), 40, lambda rank: {"lr": 1 + (rank == 17)})}
    assert "lr: 2 on rank 17, but 1 on ranks 0, 1" in message


def test_a_rank_that_never_comes_is_named():
    assert meet(dist.HashStore(), [0, 1, 3], 4, lambda rank: {}, 1)[0].startswith("Rank 2 did not start")
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        errors = [pool.submit(agree, store, rank, 4, {}, 0.5) for rank in (0, 2, 3)]
    assert all(str(error.exception()).startswith("Rank 1 did not start") for error in errors)


def test_a_blend_trains_on_nodes_that_share_no_cache_and_a_hit_takes_no_lock(tmp_path, short_documents):
    flags = f"{D} --data-path 0.5 {short_documents} 0.5 {cut_text(tmp_path, [90])}"
    commands = [f"train {flags} --log-dir {tmp_path} --data-cache-path {tmp_path}/cache{rank}" for rank in (0, 1)]
    statuses, output = yunmo(commands, 2)
    assert statuses == [0, 0] and list((tmp_path / "cache1").glob("*BlendedDataset*")), output[-3000:]
    keys = {path.name.partition("-")[0] for path in (tmp_path / "cache1").glob("*description.txt")}
    locks = [FileLock(tmp_path / "cache1" / f"{key}.lock") for key in keys]
    held = [lock.acquire() for lock in locks]
    assert len(held) == 3 and len(train(f"{flags} --data-cache-path {tmp_path}/cache1").losses) == 2


def test_a_cache_that_cannot_be_written_is_named():
    run = train(f"{D} --data-cache-path /proc/cache", succeeds=False)
    assert run.statuses == [2] and "Give a --data-cache-path" in run.output


def as_a_task_of_srun():
    rank = os.environ.pop("RANK")
    for name in ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    step = {"PROCID": rank, "LOCALID": "0", "NODEID": rank, "JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2"}
    step |= {"STEP_TASKS_PER_NODE": "1(x2)", "STEP_NODELIST": "127.0.0.[1-2]"}
    os.environ.update({f"SLURM_{name}": value for name, value in step.items()})


def test_the_tasks_of_srun_are_the_ranks_of_one_job():
    run = train(f"{D} --tensor-model-parallel-size 2", 2, prepare=as_a_task_of_srun)
    assert [record["step"] for record in run.records] == [1, 2]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[007-009,12],b", "gpu007"), ("r[2,4]n[01-08]", "r2n01"), ("a-1,b[1-2]", "a-1")],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("flags", "connections"),
    [
        ({"pipeline-model-parallel-size": 4, "expert-model-parallel-size": 8}, None),
        ({"tensor-model-parallel-size": 2}, 1),
        ({"context-parallel-size": 2}, 1),
        ({"tensor-model-parallel-size": 2, "use-megatron-fsdp": True}, None),
        ({"overlap-moe-expert-parallel-comm": True}, 32),
    ],
)
def test_only_layouts_that_need_it_get_one_hardware_queue(flags, connections):
    assert max_connections(flags) == connections


@pytest.mark.parametrize("damage", [b'{"step": 3, "lo', b"\0" * 40, b'{"st\0\0\0', b'{"step": 3, "lo\n'])
def test_a_metrics_file_is_read_past_what_a_crash_left(tmp_path, damage):
    file = MetricsFile(tmp_path / "metrics")
    file.append({"step": 1, "validation": {"a": 1}})
    file.path.write_bytes(file.path.read_bytes() + damage)
    assert [record["step"] for record in read_metrics(file.path)] == [1]
    file.append({"step": 2})
    assert [record["step"] for record in read_metrics(file.path)] == [1, 2]
