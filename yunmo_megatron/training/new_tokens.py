"""Rows for the tokens that a run's vocabulary has and its checkpoint's has not. Megatron would leave them at zero."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from megatron.training import get_args, get_tokenizer
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.checkpoint_files import CheckpointReader
from yunmo_megatron.model.families.links import EMBEDDING, OUTPUT

_NOISE = 0.1
"""As a share of the old rows' spread: enough to tell new tokens apart, and too little to make one likely."""
_ROWS_AT_A_TIME = 4096


class NewTokens(Callback):
    """Each new row is the mean of the old ones, which leaves the old tokens' probabilities nearly as they were.

    Args:
        tokenizer: The record of the run's tokenizer, if its data has one.
    """

    def __init__(self, run: Run, start: Start, tokenizer: Mapping[str, Any] | None, say: Callable[[str], None]) -> None:
        self.run, self.start, self.tokenizer, self.say = run, start, tokenizer, say

    def on_train_start(self, context: CallbackContext) -> None:
        self.context, manifest = context, self.start.manifest or {}
        rows = _vocabulary_of(manifest)
        checkpoint = self.start.checkpoint
        if rows is None and self.start.weights_only and checkpoint and (checkpoint / ".metadata").exists():
            rows = CheckpointReader(checkpoint).shapes.get(EMBEDDING, [None])[0]
        stated, tokens = get_args().vocab_size, get_tokenizer().vocab_size if rows else 0
        if checkpoint and checkpoint.name == "release" and stated and stated < tokens:  # Megatron follows the tokenizer
            raise ConfigError(
                f"The tokenizer has {tokens} tokens, and the imported model {rows}. To give the others rows, add "
                f"--vocab-size {tokens} --allow-change vocab-size."
            )
        self._grow_from(rows)
        was, now = manifest.get("tokenizer"), self.tokenizer
        if rows and was and now and (spare := min(rows, now["vocab_size"]) - was["vocab_size"]) > 0:
            self.say(f"{spare:,} new tokens take spare rows of the checkpoint, which need not be initialized.")

    def on_rollback(self, step: int, manifest: Mapping[str, Any]) -> None:
        self._grow_from(_vocabulary_of(manifest))

    def _grow_from(self, old: int | None) -> None:
        args = get_args()
        if old is None or (new := args.vocab_size or get_tokenizer().vocab_size) <= old:
            return
        if sharding := self.run.weight_sharding_flags:
            raise ConfigError(
                f"Under --{sharding[0]} new tokens cannot be given rows. Train one step without it first."
            )
        for table in _tables(unwrap_model(list(self.context.model))):
            _fill(table, old, new, args.seed)
        self.context.optimizer.reload_model_params()
        self.say(
            f"The vocabulary has grown from {old:,} to {new:,} tokens. The new rows are initialized to the mean of the "
            "old ones, with a little noise."
        )


def _vocabulary_of(manifest: Mapping[str, Any]) -> int | None:
    return manifest.get("megatron", {}).get("vocab-size")


def _tables(models: Sequence[MegatronModule]) -> Iterator[Tensor]:
    """This rank's shards of the embedding and of the output layer."""
    for model in models:
        for name, weight in model.named_parameters():
            if name in (EMBEDDING, OUTPUT):
                yield weight


@torch.no_grad()
def _fill(table: Tensor, old: int, new: int, seed: int) -> None:
    """The result is the same at any layout, and so in each copy of a tied embedding."""
    group = parallel_state.get_tensor_model_parallel_group()
    first = group.rank() * len(table)
    sums = table.new_zeros(2, table.shape[1], dtype=torch.float64)
    for rows in table[: max(old - first, 0)].split(_ROWS_AT_A_TIME):
        sums += torch.stack([rows.double().sum(0), rows.double().square().sum(0)])
    dist.all_reduce(sums, group=group)
    mean, square = (sums / old).cpu()
    spread, generator = (square - mean.square()).clamp(min=0).sqrt(), torch.Generator()
    for token in range(max(old, first), min(new, first + len(table))):
        noise = torch.randn(len(mean), dtype=torch.float64, generator=generator.manual_seed(seed + token))
        table[token - first] = mean + _NOISE * spread * noise
