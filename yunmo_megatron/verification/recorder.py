"""The Megatron callback that records what each rank computes, and leaves it all in one file."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from yunmo_megatron.description import Run
from yunmo_megatron.gathering import from_all_ranks
from yunmo_megatron.registry import Handle
from yunmo_megatron.tp2d import Grid
from yunmo_megatron.verification.activations import Activations
from yunmo_megatron.verification.guide import Guide, unmatched_weights
from yunmo_megatron.verification.overrides import refuse_overrides
from yunmo_megatron.verification.recordings import Key, Piece, Recording
from yunmo_megatron.verification.results import Kind
from yunmo_megatron.verification.rounding import Noise
from yunmo_megatron.verification.shards import find_shards


class Recorder(Callback):
    """It only reads the job, at moments when no reduction or gather is under way, and waits for none.

    Args:
        run: What the flags describe.
        path: Where rank 0 saves the `Recording`.
        follows: On rank 0 of a reference, the job's recording.
        noise: Perturbs a reference.
    """

    def __init__(self, handle: Handle, run: Run, path: Path, follows: Recording | None, noise: Noise | None) -> None:
        self.handle, self.run, self.path, self.follows, self.noise = handle, run, path, follows, noise
        self.kept: list[tuple[Key, Piece]] = []
        self.step = 0
        self.backward_order: dict[int, int] = {}

    def on_train_start(self, context: CallbackContext) -> None:
        models, optimizer, shared = unwrap_model(list(context.model)), context.optimizer, [self.follows]
        if dist.get_world_size() > 1:
            dist.broadcast_object_list(shared)
        refuse_overrides(self.run, models)
        self.shards = find_shards(models, optimizer)
        if shared[0] and (unmatched := unmatched_weights(shared[0], self.shards)):
            self._save(Recording(unmatched=unmatched))
            raise SystemExit(0)
        self.guide = guide = Guide(shared[0], self.shards, self.noise) if shared[0] else None
        grid = next((grid for settings in self.handle.settings.values() for grid in settings.offered(Grid)), None)
        self.activations = Activations(models, self._keep, self.noise, guide.logits if guide else None, grid)
        for shard in (shard for shard in self.shards if guide and shard.is_trained):
            shard.tensor.register_post_accumulate_grad_hook(self._note_the_order)
        optimizer.step = partial(self._step_optimizer, optimizer.step, lambda: float(optimizer.get_loss_scale()))
        self._keep_masters()

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.step += 1
        self.activations.next_step()
        if self.guide:
            self.guide.begin_step(self.step)

    def on_train_step_end(self, context: CallbackContext) -> None:
        for name, loss in (context.loss_dict or {}).items():
            self._keep_figure("loss", name, loss)
        if context.grad_norm or get_args().clip_grad > 0:  # without clipping, some optimizers take no norm
            self._keep_figure("norm", "gradient norm", context.grad_norm or 0)
        self._keep_masters()

    def on_train_end(self, context: CallbackContext) -> None:
        self._save(Recording(unfired=self._unfired()))

    def _note_the_order(self, weight: Tensor) -> None:
        self.backward_order.setdefault(id(weight), len(self.backward_order))

    def _step_optimizer(self, step: Callable[..., Any], loss_scale: Callable[[], float], *args: Any) -> Any:
        self.shards.sort(key=lambda shard: self.backward_order.get(id(shard.tensor), len(self.shards)))
        scale, finite = loss_scale(), True
        for shard in (shard for shard in self.shards if shard.is_trained):
            weight = shard.tensor
            if type(weight) is torch.nn.Parameter:  # not one that is held in FP8, whose rounding depends on its scales
                self._keep_all("weight", shard.pieces(weight))
            if shard.master is not None:
                gradient = weight.main_grad.view(-1)[shard.owned or slice(None)].float() / scale  # type: ignore[attr-defined]
                finite &= bool(gradient.isfinite().all())
                self._keep_all("gradient", shard.pieces(gradient, shard.owned))
        follows_a_stop = self.guide and not self.guide.job.has_update(self.step)
        if not all(from_all_ranks(finite)) or follows_a_stop:  # the launcher would stop the run, and all would be lost
            self._save(Recording(unfired=self._unfired()))
            raise SystemExit(0)
        if self.guide:
            self.guide.before_update(scale)
        return step(*args)

    def _keep_masters(self) -> None:
        for shard in self.shards:
            if shard.master is not None:
                self._keep_all("update", shard.pieces(shard.master, shard.owned))
            elif not shard.is_trained:
                self._keep_all("update", shard.pieces(shard.tensor))

    def _keep_figure(self, kind: Kind, name: str, value: Tensor | float) -> None:
        self._keep(kind, name, Piece((1,), (slice(1),), torch.tensor([float(value)])))

    def _keep_all(self, kind: Kind, pieces: Iterable[tuple[str, Piece]]) -> None:
        for name, piece in pieces:
            self._keep(kind, name, piece)

    def _keep(self, kind: Kind, name: str, piece: Piece) -> None:
        self.kept.append((Key(self.step, kind, name), piece))

    def _save(self, recording: Recording) -> None:
        for key, piece in _on_rank_zero(self.kept):
            recording.pieces.setdefault(key, []).append(piece)
        if dist.get_rank() == 0:
            torch.save(recording, self.path)

    def _unfired(self) -> dict[str, str]:
        own = {
            f"{name}.{change}": (fired, settings.idle.get(change, ""))
            for name, settings in self.handle.settings.items()
            for change, fired in settings.fired_changes().items()
            if change not in settings.switched_off
        }
        ranks = from_all_ranks(own)
        unfired = [change for change in own if not any(rank[change][0] for rank in ranks)]
        return {change: max(rank[change][1] for rank in ranks) for change in unfired}


def _on_rank_zero(kept: list[tuple[Key, Piece]]) -> list[tuple[Key, Piece]]:
    """All ranks' pieces. Of copies that are equal in every bit, only one is sent."""
    if dist.get_world_size() == 1:
        return kept
    digests = [_digest(key, piece) for key, piece in kept]
    earlier = {digest for rank in from_all_ranks(digests)[: dist.get_rank()] for digest in rank}
    gathered: list[Any] = [[] for _ in range(dist.get_world_size())]
    new = [item for item, digest in zip(kept, digests, strict=True) if digest not in earlier]
    dist.gather_object(new, gathered if dist.get_rank() == 0 else None)
    return [item for rank in gathered for item in rank]


def _digest(key: Key, piece: Piece) -> bytes:
    digest = hashlib.sha256(repr(key).encode())
    for part in (*piece.where, piece.values, piece.held):
        is_tensor = isinstance(part, Tensor)
        digest.update(part.contiguous().view(torch.uint8).numpy().data if is_tensor else repr(part).encode())  # type: ignore[union-attr]
    return digest.digest()
