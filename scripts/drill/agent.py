"""A node of the drill: PyTorch's own agent, with its rendezvous and its restarts, as the launcher would start it.

Only the birth of the processes differs. The agent and its ranks are forked from a process that has Megatron imported,
which saves most of a restart's time, and each rank arms the drill's faults.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from scripts.drill.faults import arm
from scripts.drill.nodes import Node

TORCHRUN = f"""#!/bin/sh
exec "{sys.executable}" -S -c 'import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))' "$@"
"""
"""What the drill's launchers find as `torchrun`. It only prints its arguments and its environment."""


@dataclass
class ForkedNode(Node):
    """Its log lies in the folder that lists the faults."""

    fork: BaseProcess | None = None

    def start(self) -> None:
        from tests.ranks import FORKS

        arguments, environment = json.loads(subprocess.check_output(self.command))
        self.fork = FORKS.Process(target=_run_the_agent, args=(arguments, environment, self.host.namespace, self.log))
        self.log.touch()
        self.fork.start()
        self.pid = self.fork.pid

    @property
    def status(self) -> int | None:
        assert self.fork is not None
        return self.fork.exitcode


def _run_the_agent(arguments: list[str], environment: dict[str, str], namespace: str | None, log: Path) -> None:
    from torch.distributed.launcher.api import elastic_launch
    from torch.distributed.run import config_from_args, parse_args

    os.environ.update(environment)
    if namespace:
        with open(f"/var/run/netns/{namespace}") as handle:
            os.setns(handle, os.CLONE_NEWNET)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    multiprocessing.set_start_method("fork", force=True)  # for the data loader's workers, as under torchrun
    options = parse_args(["--start-method", "fork", *arguments])
    elastic_launch(config_from_args(options)[0], _run_a_rank)(log.parent, *options.training_script_args)


def _run_a_rank(folder: Path, *arguments: str) -> None:
    from yunmo_megatron.cli import main

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the agent's handler has come along
    arm(folder)
    if status := main(arguments):
        sys.exit(status)
