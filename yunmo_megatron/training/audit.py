"""The Megatron callback that stops a run whose ranks have come apart: in the batch that they read, or in a weight."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training import get_args, training
from megatron.training.callbacks import Callback, CallbackContext

from yunmo_megatron.errors import TrainingError
from yunmo_megatron.gathering import from_all_ranks
from yunmo_megatron.training.checksums import any_rank, differ, odd_ones_out
from yunmo_megatron.training.replicas import Replicas

_FIELDS = "tokens", "labels", "loss_mask", "cu_seqlens"


class BatchLedger:
    """Running checksums of what each of this rank's data iterators has given since `clear`."""

    def __init__(self) -> None:
        self.sums: dict[int, dict[str, int]] = defaultdict(dict)

    def record(self, iterator: object, batch: Mapping[str, object]) -> None:
        sums = self.sums[id(iterator)]
        for field in _FIELDS:
            if isinstance(tensor := batch.get(field), torch.Tensor) and tensor.is_cpu:
                sums[field] = zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data, sums.get(field, 0))

    def bounds(self) -> torch.Tensor:
        """`[2, fields]`: the largest checksum, and minus the smallest. A maximum over ranks passes over unread ones."""
        rows = [[sums[field] for sums in self.sums.values() if field in sums] for field in _FIELDS]
        return torch.tensor([[max(row), -min(row)] if row else [-(1 << 40)] * 2 for row in rows]).T.contiguous()

    def clear(self) -> None:
        self.sums.clear()


class Audit(Callback):
    """Compares batches at every step; and weights at the start, every `interval` steps and before each save.

    Args:
        device: Where the process groups reduce.
        whole_weights: False if a rank holds only a part of each weight between its uses, as under FSDP.
    """

    def __init__(self, interval: int, device: str, *, whole_weights: bool) -> None:
        self.interval, self.device, self.whole_weights = interval, device, whole_weights
        self.ledger, self.groups = BatchLedger(), list[dist.ProcessGroup]()
        self.replicas: Replicas | None = None
        self.audited_step: int | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        # A script with process groups of its own, or a loader of its own, divides the data in ways that we do not know.
        if not parallel_state.is_initialized():
            return
        if get_args().dataloader_type != "external":
            groups = parallel_state.get_model_parallel_group(), parallel_state.get_context_parallel_group()
            self.groups = [group for group in groups if group.size() > 1]
        if self.whole_weights and dist.get_world_size() > 1:
            self.context, self.replicas = context, Replicas(context.model, self.device)

    def on_train_start(self, context: CallbackContext) -> None:
        self.check_weights(context.train_state.iteration)

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._check_batches(f"in step {context.train_state.iteration + 1}")

    def on_eval_step_end(self, context: CallbackContext) -> None:
        self._check_batches(f"in the evaluation after step {context.train_state.iteration}")

    on_test_step_end = on_eval_step_end

    def record(self, iterator: object, batch: object) -> None:
        if self.groups and isinstance(batch, Mapping) and isinstance(tokens := batch.get("tokens"), torch.Tensor):
            args = get_args()
            if args.context_parallel_size == 1 or tokens.shape[-1] >= args.seq_length:  # else it comes already split
                self.ledger.record(iterator, batch)

    def after_step(self, step: int) -> None:
        if self.replicas and step % self.interval == 0:
            if training.should_disable_forward_pre_hook(get_args(), self.context.optimizer):
                training.force_param_sync(self.context.model, optimizer=self.context.optimizer)
            self.check_weights(step)

    def forget_checks(self) -> None:
        """After a rollback, a step of the same number has other weights."""
        self.audited_step = None

    def check_weights(self, step: int) -> None:
        """An overlapped gather of the weights must have ended."""
        if self.replicas and step != self.audited_step:
            if differences := self.replicas.differences():
                raise TrainingError(
                    f"After step {step}, copies of a weight that must be equal differ:{_listed(differences)}\n"
                    "Nothing was saved from this state. The same command resumes from the last checkpoint. If it "
                    "happens again on the same rank, suspect that GPU; if on all, a gradient that is not summed over "
                    "those ranks. --no-audit switches this check off."
                )
            self.audited_step = step

    def _check_batches(self, when: str) -> None:
        if not self.groups:
            return
        if any_rank(differ(self.ledger.bounds().to(self.device), self.groups).any()):
            raise TrainingError(
                f"Ranks that must read the same batch read different ones {when}:{_listed(self._odd_batches())}\n"
                "Nothing was saved from this step. Check that every node has the same data files, and that no patch "
                "or script reads ahead on some ranks. --no-audit switches this check off."
            )
        self.ledger.clear()

    def _odd_batches(self) -> list[str]:
        readers: dict[tuple[int, str], list[tuple[int, int]]] = defaultdict(list)
        mine = parallel_state.get_data_parallel_rank(), list(self.ledger.sums.values())
        for rank, (replica, iterators) in enumerate(from_all_ranks(mine)):
            for field, value in (item for sums in iterators for item in sums.items()):
                readers[replica, field].append((rank, value))
        return [f"{field}: {odd}" for (_, field), values in readers.items() if (odd := odd_ones_out(values))]


def _listed(lines: Sequence[str]) -> str:
    shown = [*lines[:8], *[f"and {len(lines) - 8} more"] * (len(lines) > 8)]
    return "".join(f"\n  - {line}" for line in shown)
