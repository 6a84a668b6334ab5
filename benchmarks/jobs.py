"""Training runs, each in a process of its own, so that none inherits another's memory, patches or compiled code."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

Result = dict[str, Any]
LIBRARIES = "transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda", "fused_layer_norm_cuda"
_ENVIRONMENT = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NVTE_USE_CUTLASS_GROUPED_GEMM": "1"}


@dataclass(frozen=True)
class Job:
    name: str
    arguments: str
    """Those of `yunmo train`; for transformers, the micro-batch size."""
    trainer: str = "megatron"
    warm_up: int = 2
    steps: int = 5
    profile: bool = False
    """Profile one more step, after the timed ones."""
    hide_libraries: bool = False
    """Run as if Transformer Engine and apex were not installed."""
    is_peer: bool = False
    """Fail unless the model has Transformer Engine's layers, and none of our kernels."""


def run_jobs(jobs: Sequence[Job], together: bool = False) -> Iterator[Result]:
    """One after the other, while the next two get as far as building their model; or all at once, if not timed."""
    environment = _ENVIRONMENT | dict(os.environ)
    with tempfile.TemporaryDirectory() as name:

        def begin(index: int) -> tuple[Job, Path, subprocess.Popen[bytes]]:
            folder = Path(name, str(index))
            folder.mkdir()
            with (folder / "output").open("w") as output:
                command = [sys.executable, "-m", "benchmarks.jobs", json.dumps(asdict(jobs[index])), str(folder)]
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
                )
            return jobs[index], folder, process

        waiting = map(begin, range(len(jobs)))
        begun = deque(islice(waiting, len(jobs) if together else 3))
        try:
            while begun:
                for *_, process in islice(begun, None if together else 1):
                    assert process.stdin is not None
                    process.stdin.close()  # its signal to start
                job, folder, process = begun[0]
                process.wait()
                begun.popleft()
                begun.extend(islice(waiting, 1))
                yield _result(job, folder)
        finally:
            for *_, process in begun:
                process.kill()


def _result(job: Job, folder: Path) -> Result:
    if (folder / "result").exists():
        result = json.loads((folder / "result").read_text())
        print(f"{job.name}: {result['tokens/s']:,.0f} tokens/s", flush=True)
        return result
    output = "".join(path.read_text() for path in (*folder.glob("*.log"), folder / "output"))
    failure = "out of memory" if "out of memory" in output else "failed"
    print(f"{job.name}: {failure}\n{output[-3000 if failure == 'failed' else -600 :]}", flush=True)
    return {"trainer": job.name, "failure": failure, "job": asdict(job)}


def _main(job: Job, folder: Path) -> None:
    import torch

    sys.modules.update(dict.fromkeys(LIBRARIES if job.hide_libraries else ()))
    trainer = import_module(f"benchmarks.{job.trainer}_job")
    ends, tokens, extras = trainer.run(job, folder, sys.stdin.read)
    seconds = [stop - start for start, stop in pairwise(ends)]
    result = {
        "trainer": job.name,
        "tokens/s": tokens / statistics.median(seconds[job.warm_up : job.warm_up + job.steps]),
        "device GiB": torch.cuda.max_memory_allocated() / 2**30,
        "host GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    (folder / "result").write_text(json.dumps(result | extras | {"seconds": seconds, "job": asdict(job)}))
    os._exit(0)  # unpinning and freeing would only take time


if __name__ == "__main__":
    _main(Job(**json.loads(sys.argv[1])), Path(sys.argv[2]))
