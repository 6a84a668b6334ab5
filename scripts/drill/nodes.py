"""Two nodes on one machine: in network namespaces of their own where this user may make them, else on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Host:
    address: str
    namespace: str | None

    def command(self, *words: str) -> list[str]:
        enter = ["ip", "netns", "exec", self.namespace] if self.namespace else []
        path = f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return [*enter, "env", f"GLOO_SOCKET_IFNAME={'wire' if self.namespace else 'lo'}", path, *words]

    def set_link(self, *, up: bool) -> None:
        _ip(f"-n {self.namespace} link set wire {'up' if up else 'down'}")


@dataclass
class Node:
    host: Host
    command: list[str]
    log: Path
    agent: subprocess.Popen[bytes] | None = None
    pid: int | None = None

    def start(self) -> None:
        with self.log.open("a") as log:
            self.agent = subprocess.Popen(self.command, stdout=log, stderr=log)
        self.pid = self.agent.pid

    @property
    def status(self) -> int | None:
        assert self.agent is not None
        return self.agent.poll()

    def kill(self) -> None:
        if self.pid is None or self.status is not None:
            return
        agent = psutil.Process(self.pid)
        for process in [agent, *agent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _ip(words: str, check: bool = True) -> bool:
    return subprocess.run(["ip", *words.split()], check=check, capture_output=True).returncode == 0


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    names = [f"yunmo{os.getpid()}{side}" for side in "ab"]
    if not (shutil.which("ip") and _ip(f"netns add {names[0]}", check=False)):
        print("Nodes on loopback, where no link can be cut: this user cannot make network namespaces.")
        yield [Host(f"127.0.0.{last}", None) for last in (1, 2)]
        return
    with ExitStack() as stack:
        stack.callback(_ip, f"netns delete {names[0]}")
        _ip(f"netns add {names[1]}")
        stack.callback(_ip, f"netns delete {names[1]}")
        _ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for last, name in enumerate(names, 1):
            for words in (f"address add 10.77.0.{last}/24 dev wire", "link set wire up", "link set lo up"):
                _ip(f"-n {name} {words}")
        print("Nodes in two network namespaces.")
        yield [Host(f"10.77.0.{last}", name) for last, name in enumerate(names, 1)]


@contextmanager
def two_nodes(
    hosts: Sequence[Host],
    folder: Path,
    arguments: Sequence[Sequence[str]],
    environment: Sequence[str] = (),
    kind: type[Node] = Node,
) -> Iterator[list[Node]]:
    """Each started by `launch_multinode.sh`, with its own `arguments`. `environment` holds words like `A=b`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        nodes: list[Node] = []
        for host, own in zip(hosts, arguments, strict=True):
            options = f"--nodes 2 --rendezvous {hosts[0].address}:{port} --address {host.address}"
            command = host.command(*environment, str(SCRIPTS / "launch_multinode.sh"), *options.split(), *own)
            nodes.append(kind(host, command, folder / f"node{len(nodes)}.log"))
            nodes[-1].start()
            stack.callback(nodes[-1].kill)
        yield nodes
