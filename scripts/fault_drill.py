"""Put a two-node CPU job through seeded faults, and check that it names each culprit and loses nothing.

The faults: a killed rank, a killed node, a stopped process, a rank that hangs, a cut link, a full disk, and a batch
that is not finite. Many come during an asynchronous save. The drill does only what a scheduler and a network would:
it starts a node again whose agent has failed, and brings a cut link back. At the end every loss and the last
checkpoint must equal, bit for bit, those of an unbroken run that skips the same batches. Run it from a checkout.
"""

import os
import re
import shlex
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.drill.agent import TORCHRUN, ForkedNode
from scripts.drill.faults import STEPS_A_FAULT, Fault, answer_to, call_of, draw_faults, write_faults
from scripts.drill.nodes import Host, Node, two_hosts, two_nodes
from yunmo_megatron.training.metrics import read_metrics

JOB = (
    "--recipe tiny --hybrid-layer-pattern K-+- --seq-length 32 --micro-batch-size 1 --hidden-dropout 0.1 "
    "--patch muonclip --set muonclip.qk_clip_tau=0.2 --use-distributed-optimizer --spike-sigmas inf"
)
UNATTENDED = "--async-save --save-interval 2 --keep-checkpoints 2 --on-bad-step rollback"
PATIENCE_SECONDS = 600
_VERDICT = re.compile(r"(?m)^(?:error: |Rank \d+ stops).*")
_NAMED = re.compile(r"Rank (\d+) on \S+(?: \(and \d+ more\))? has stopped|has lost rank (0)|failed for rank (\d+)")


class Drill:
    """Deals the faults to a running job, and reads what its nodes say."""

    def __init__(self, folder: Path, hosts: Sequence[Host], nodes: Sequence[Node], ranks_per_node: int) -> None:
        self.folder, self.hosts, self.nodes, self.ranks_per_node = folder, hosts, nodes, ranks_per_node
        self.read_to = [0, 0]

    def run(self, faults: Sequence[Fault]) -> list[str]:
        """Returns what was named wrongly, or not at all."""
        problems, began = [], time.monotonic()
        for last, fault in zip([None, *faults], [*faults, None], strict=True):
            self._wait_for(
                lambda fault=fault: self._ended() or bool(fault and call_of(self.folder, fault).is_symlink())
            )
            said = self._verdicts()
            self.read_to = [node.log.stat().st_size for node in self.nodes]
            if not _names_rightly(last, said):
                problems.append(f"after {last or 'no fault'} the nodes said {said}")
            if last or any(said):
                print(
                    f"{time.monotonic() - began:5.0f} s  {last}: {[line for own in said for line in own]}", flush=True
                )
            if fault and self._ended():
                return [*problems, f"the job ended before {fault}"]
            if fault:
                self._deal(fault)
        return problems

    def _deal(self, fault: Fault) -> None:
        side, process = fault.rank // self.ranks_per_node, int(os.readlink(call_of(self.folder, fault)))
        if fault.kind in ("kill", "stop"):
            os.kill(process, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        elif fault.kind == "node":
            self.nodes[side].kill()
        elif fault.kind == "link":
            self.hosts[side].set_link(up=False)
        answer_to(self.folder, fault).touch()
        if fault.kind == "link":
            self._wait_for(lambda: all(self._verdicts()))
            self.hosts[side].set_link(up=True)

    def _ended(self) -> bool:
        return all(node.status == 0 for node in self.nodes)

    def _verdicts(self) -> list[list[str]]:
        """Each node's, since the last fault."""
        texts = (node.log.read_bytes()[start:] for node, start in zip(self.nodes, self.read_to, strict=True))
        return [_VERDICT.findall(text.decode(errors="replace")) for text in texts]

    def _wait_for(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not done():
            if time.monotonic() > deadline:
                sys.exit("The job did not recover:\n" + "\n".join(node.log.read_text()[-3000:] for node in self.nodes))
            for node in (node for node in self.nodes if node.status):
                node.start()
            time.sleep(0.05)


def _names_rightly(fault: Fault | None, said: list[list[str]]) -> bool:
    """The victim is named, no other rank is, and no other error shows."""
    lines = [line for own in said for line in own]
    if fault and fault.kind == "link":  # the far side cannot tell a cut from a dead host, and must say so
        lines = [*said[0], *(line for line in said[1] if "is cut off from it" not in line)]
    named = {int(found[found.lastindex or 0]) if (found := _NAMED.search(line)) else None for line in lines}
    return named == ({fault.rank} if fault else set())


def differences(unbroken: Path, broken: Path, faults: Sequence[Fault]) -> list[str]:
    from tests.runs import tensors

    expected, records = (read_metrics(folder / "metrics") for folder in (unbroken, broken))
    runs = [[(own["step"], own["loss"]) for own in run if own["loss"] is not None] for run in (expected, records)]
    problems = ["the losses differ"] * (runs[0] != runs[1])
    named = {own["step"]: own["bad_step"]["ranks"] for own in records if "bad_step" in own}
    if named != {fault.step: [fault.rank] for fault in faults if fault.kind == "batch"}:
        problems.append(f"the bad steps and their ranks were {named}")
    one, other = (tensors(folder / "saved") for folder in (unbroken, broken))
    return problems + [f"{key} differs" for key in one if not one[key].equal(other[key])]


def drill(folder: Path, count: int, seed: int, ranks_per_node: int = 1, stall_seconds: float = 10) -> list[str]:
    """Returns all that went wrong."""
    from tests.runs import yunmo

    def arguments(place: Path, more: str) -> list[str]:
        size = f"--train-iters {STEPS_A_FAULT * (count + 2)} --global-batch-size {2 * ranks_per_node}"
        places = ["--save", str(place / "saved"), "--metrics", str(place / "metrics"), "--log-dir", str(place)]
        return [*f"{JOB} {size} {more}".split(), *places]

    (broken := folder / "broken").mkdir(parents=True)
    (torchrun := broken / "torchrun").write_text(TORCHRUN)
    torchrun.chmod(0o755)
    environment = [f"PATH={broken}{os.pathsep}{os.environ['PATH']}"]
    own = [f"--ranks-per-node={ranks_per_node}", f"--restarts={3 * count}"]
    own += arguments(broken, f"{UNATTENDED} --stall-seconds {stall_seconds}")
    with two_hosts() as hosts:
        write_faults(broken, faults := draw_faults(count, seed, ranks_per_node, can_cut=bool(hosts[1].namespace)))
        with two_nodes(hosts, broken, [own, own], environment, ForkedNode) as nodes:
            problems = Drill(broken, hosts, nodes, ranks_per_node).run([one for one in faults if one.kind != "batch"])
    skipped = " ".join(str(fault.step) for fault in faults if fault.kind == "batch")
    command = shlex.join(["train", *arguments(folder / "unbroken", skipped and f"--iterations-to-skip {skipped}")])
    statuses, output = yunmo(command, 2 * ranks_per_node, timeout=PATIENCE_SECONDS + 10 * count)
    if any(status != 0 for status in statuses):
        sys.exit(f"The unbroken run failed:\n{output[-3000:]}")
    in_saves = sum(fault.file is not None for fault in faults)
    print(f"{count} faults, of which {len(skipped.split())} were bad batches and {in_saves} came during a save.")
    return problems + differences(folder / "unbroken", broken, faults)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks-per-node", type=int, default=1)
    parser.add_argument("--stall-seconds", type=float, default=10, help="raise it on a busy machine")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the logs and checkpoints")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = (args.keep or Path(name)).resolve()
        if problems := drill(folder, args.faults, args.seed, args.ranks_per_node, args.stall_seconds):
            sys.exit("The drill failed:" + "".join(f"\n  - {problem}" for problem in problems))
    print("Each named the right rank. Every loss, weight and optimizer state equals the unbroken run's.")


if __name__ == "__main__":
    main()
