"""The drill's seeded list of faults, and the hooks by which a rank meets each at its moment."""

import json
import os
import random
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from yunmo_megatron.checkpoints.files import MANIFEST, TRACKER

STEPS_A_FAULT = 4
KINDS = {"kill": 5, "node": 1, "stop": 3, "hang": 1, "link": 3, "disk": 3, "batch": 4}
"""How many of every twenty faults are of each kind."""
_SHARE, _LAST_FILES = "_0.distcp", (".metadata.tmp", MANIFEST, TRACKER)
"""What a rank's thread writes in an asynchronous save, and what rank 0 then completes it with."""


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int
    """A bad batch is that of this step. Any other fault comes once, at its first chance from this step on."""
    file: str | None
    """It comes as a save opens this file; with None, in a forward pass."""

    def __str__(self) -> str:
        moment = f"saving {self.file.lstrip('._0')} from" if self.file else "at"
        return f"{self.kind}, rank {self.rank}, {moment} step {self.step}"


def draw_faults(count: int, seed: int, ranks_per_node: int, *, can_cut: bool) -> list[Fault]:
    rng, kinds, faults = random.Random(seed), list[str](), []
    while len(kinds) < count:
        kinds += rng.sample(list(KINDS), sum(KINDS.values()), counts=list(KINDS.values()))
    for index, drawn in enumerate(kinds[:count]):
        kind, rank = "kill" if drawn == "link" and not can_cut else drawn, rng.randrange(2 * ranks_per_node)
        if kind in ("node", "link"):  # of a node's ranks the first is named; a cut leaves the store on the first node
            rank = ranks_per_node if kind == "link" else rank - rank % ranks_per_node
        file = rng.choice([_SHARE, *_LAST_FILES]) if rank == 0 else _SHARE
        in_a_save = kind == "disk" or (rng.random() < 0.5 and kind not in ("hang", "batch"))
        faults.append(Fault(kind, rank, STEPS_A_FAULT * index + rng.randint(3, 4), file if in_a_save else None))
    return faults


def write_faults(folder: Path, faults: list[Fault]) -> None:
    (folder / "faults.json").write_text(json.dumps([asdict(fault) for fault in faults]))


def call_of(folder: Path, fault: Fault) -> Path:
    """A link to its own process id, by which the victim says that the moment has come."""
    return folder / f"fault-{fault.step}.due"


def answer_to(folder: Path, fault: Fault) -> Path:
    return folder / f"fault-{fault.step}.done"


def arm(folder: Path) -> None:
    """In a rank that is starting. It meets every bad batch, and of the other faults only the next."""
    import torch
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
    from megatron.training.global_vars import get_train_state

    faults, rank = [Fault(**own) for own in json.loads((folder / "faults.json").read_text())], int(os.environ["RANK"])
    bad_steps = {fault.step for fault in faults if fault.kind == "batch" and fault.rank == rank}
    to_come = [fault for fault in faults if fault.kind != "batch" and not answer_to(folder, fault).exists()]
    armed, steps = [fault for fault in to_come[:1] if fault.rank == rank], set[int]()

    def meet(file: str | None) -> None:
        if not (armed and len(steps) > 1 and max(steps) >= armed[0].step):  # no stall is watched for in a first step
            return
        if file.endswith(armed[0].file) if file and armed[0].file else file == armed[0].file:
            fault = armed.pop()
            call_of(folder, fault).symlink_to(str(os.getpid()))
            while fault.kind == "hang" or not answer_to(folder, fault).exists():
                time.sleep(0.01)
            if fault.kind == "disk" and file:
                os.symlink("/dev/full", file)

    def in_a_forward_pass(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(module, LanguageModelEmbedding):
            return None
        steps.add(step := get_train_state().iteration + 1)
        meet(None)
        return output * torch.nan if step in bad_steps else None

    def on_opening(event: str, args: tuple[str, str, int]) -> None:
        if event == "open" and args[2] & os.O_CREAT:
            meet(str(args[0]))

    torch.nn.modules.module.register_module_forward_hook(in_a_forward_pass)
    sys.addaudithook(on_opening)
