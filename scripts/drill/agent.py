"""What the drill's launchers find as `torchrun`: PyTorch's own agent, with its rendezvous and its restarts.

Only the birth of a rank differs. It is forked from a process that has Megatron imported, which saves most of a
restart's time, and it arms the drill's faults.
"""

import multiprocessing
import os
import sys
from pathlib import Path

from scripts.drill.faults import arm

FOLDER = "YUNMO_DRILL_FOLDER"


def run_a_rank(*arguments: str) -> None:
    from yunmo_megatron.cli import main

    multiprocessing.set_start_method("fork", force=True)
    arm(Path(os.environ[FOLDER]))
    if status := main(arguments):
        sys.exit(status)


if __name__ == "__main__":
    from torch.distributed.launcher.api import elastic_launch
    from torch.distributed.run import config_from_args, parse_args

    options = parse_args(["--start-method", "forkserver", *sys.argv[1:]])
    multiprocessing.set_forkserver_preload(["tests.preload"])
    elastic_launch(config_from_args(options)[0], run_a_rank)(*options.training_script_args)
