"""Kill a rank or a whole node of a two-node CPU job at seeded moments, and check that nothing was lost.

The nodes are two agents started by `launch_multinode.sh`: in network namespaces of their own where this user may
make them, else on loopback. As a scheduler would, the drill starts a node again whenever it ends in failure.
At the end the losses and the last checkpoint must equal, bit for bit, those of an unbroken run on one node.
"""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from yunmo_megatron.checkpoints.files import SAVING, latest_checkpoint
from yunmo_megatron.training.metrics import read_metrics

SCRIPTS = Path(__file__).resolve().parent
JOB = (
    "--recipe tiny --patch ulysses,kda-serial,muonclip --context-parallel-size 2 --hidden-dropout 0.1 "
    "--set engine.recurrent_segment_tokens=64 --set muonclip.qk_clip_tau=0.2 --global-batch-size 2 --save-interval 2"
)
STEPS_A_KILL, PATIENCE_SECONDS = 4, 400
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@dataclass
class Node:
    command: list[str]
    log: Path
    agent: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("a") as log:
            self.agent = subprocess.Popen(self.command, stdout=log, stderr=log)

    @property
    def status(self) -> int | None:
        assert self.agent is not None
        return self.agent.poll()

    def kill(self, agent_too: bool = True) -> None:
        if self.agent is None or self.status is not None:
            return
        agent = psutil.Process(self.agent.pid)
        for process in [*[agent] * agent_too, *agent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def two_hosts() -> Iterator[list[tuple[str, list[str]]]]:
    """Each host's address, and the words that run a command on it."""
    names = [f"yunmo{os.getpid()}{side}" for side in "ab"]

    def ip(words: str, check: bool = True) -> bool:
        return subprocess.run(["ip", *words.split()], check=check, capture_output=True).returncode == 0

    if not (shutil.which("ip") and ip(f"netns add {names[0]}", check=False)):
        print("Nodes on loopback: this user cannot make network namespaces.")
        yield [(f"127.0.0.{last}", ["env", "GLOO_SOCKET_IFNAME=lo"]) for last in (1, 2)]
        return
    with ExitStack() as stack:
        stack.callback(ip, f"netns delete {names[0]}")
        ip(f"netns add {names[1]}")
        stack.callback(ip, f"netns delete {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        hosts = []
        for last, name in enumerate(names, 1):
            for words in (f"address add 10.77.0.{last}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
            hosts.append((f"10.77.0.{last}", ["ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=wire"]))
        print("Nodes in two network namespaces.")
        yield hosts


@contextmanager
def two_nodes(folder: Path, arguments: list[list[str]], restarts: int) -> Iterator[list[Node]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with two_hosts() as hosts, ExitStack() as stack:
        nodes = []
        for (address, on_host), own in zip(hosts, arguments, strict=True):
            options = f"--nodes 2 --rendezvous {hosts[0][0]}:{port} --address {address} --ranks-per-node 1"
            command = [*on_host, str(SCRIPTS / "launch_multinode.sh"), *options.split(), f"--restarts={restarts}", *own]
            nodes.append(Node(command, folder / f"node{len(nodes)}.log"))
            nodes[-1].start()
            stack.callback(nodes[-1].kill)
        yield nodes


def supervise(nodes: list[Node], done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not done():
        if time.monotonic() > deadline:
            sys.exit("The job did not recover:\n" + "\n".join(node.log.read_text()[-3000:] for node in nodes))
        for node in (node for node in nodes if node.status):
            node.start()
        time.sleep(0.005)


def arguments_for(folder: Path, kills: int) -> list[str]:
    places = ["--save", str(folder / "saved"), "--metrics", str(folder / "metrics"), "--log-dir", str(folder)]
    return [*JOB.split(), "--train-iters", str(STEPS_A_KILL * (kills + 1)), *places]


def run_with_kills(folder: Path, kills: int, seed: int) -> None:
    """Victims take turns: a rank, then a node. Two kills in five wait for a save to be under way."""
    rng, saved = random.Random(seed), folder / "saved"

    def step() -> int:
        return len(read_metrics(folder / "metrics")) if (folder / "metrics").exists() else 0

    def saving() -> bool:
        return any(saved.glob(f"iter_{step():07d}/{SAVING}"))

    folder.mkdir()
    with two_nodes(folder, [arguments_for(folder, kills)] * 2, restarts=2 * kills) as nodes:
        for kill in range(kills):
            victim, in_a_save, whole = rng.randrange(2), kill % 5 in (0, 3), kill % 2 == 1
            moment = STEPS_A_KILL * kill + (2 if in_a_save else rng.randint(1, 2))
            moment = max(moment, step() + 1)
            supervise(nodes, lambda moment=moment, in_a_save=in_a_save: step() >= moment and saving() >= in_a_save)
            time.sleep(rng.uniform(0, 0.05 if in_a_save else 0.3))
            nodes[victim].kill(agent_too=whole)
            time.sleep(1)
            cut_short = " in a save" * saving()
            print(f"{kill + 1}: killed {'node' if whole else 'the rank of node'} {victim} at step {step()}{cut_short}")
        supervise(nodes, lambda: all(node.status == 0 for node in nodes))


def differences(first: Path, second: Path) -> list[str]:
    import torch

    from yunmo_megatron.hub.checkpoint_files import CheckpointReader

    runs = [[(own["step"], own["loss"]) for own in read_metrics(folder / "metrics")] for folder in (first, second)]
    one, other = (CheckpointReader(latest_checkpoint(folder / "saved")) for folder in (first, second))
    unequal = [key for key in one.shapes if not torch.equal(one.read(key), other.read(key))]
    return ["the losses"] * (runs[0] != runs[1]) + unequal


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        unbroken, broken = Path(name, "unbroken"), Path(name, "broken")
        one_node = [str(SCRIPTS / "launch.sh"), "--ranks-per-node=2", *arguments_for(unbroken, args.kills)]
        subprocess.run(one_node, check=True, stdout=subprocess.DEVNULL)
        run_with_kills(broken, args.kills, args.seed)
        if found := differences(unbroken, broken):
            sys.exit(f"These differ from the unbroken run: {', '.join(found)}")
    print(f"After {args.kills} kills, every loss, weight and optimizer state equals the unbroken run's.")


if __name__ == "__main__":
    main()
