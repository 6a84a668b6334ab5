"""The forward step: from a dataset's samples to this rank's share of a batch, and on to the loss.

Every rank reads the batch for itself. That costs less than a broadcast, and leaves document edges on the host.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MegatronModule
from megatron.core.utils import get_attr_wrapped_model, make_viewless_tensor
from megatron.training import get_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import get_tokenizer, get_train_state
from megatron.training.losses import build_loss_func
from torch import Tensor

from yunmo_megatron.config.lengths import length_at
from yunmo_megatron.planning.blends import prefixes
from yunmo_megatron.planning.dataset import check_ids, tokenizer_records
from yunmo_megatron.planning.flags import flags_of_namespace
from yunmo_megatron.planning.tokenizer_flags import check_against_records
from yunmo_megatron.sequence import Documents, zigzag_shard
from yunmo_megatron.sequence.documents import upload


def build_datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    args, tokenizer = get_args(), get_tokenizer()
    if args.tokenizer_type not in ("NullTokenizer", "HuggingFaceTokenizer"):  # only Megatron can load it
        records = tokenizer_records(prefixes(flags_of_namespace(args, ())))
        check_against_records(records, f"--tokenizer-type {args.tokenizer_type}", tokenizer.vocab_size, tokenizer.eod)
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **_: True)


build_datasets.is_distributed = True  # type: ignore[attr-defined]


class ForwardStep:
    """Megatron's `forward_step_func`. `lengths` maps a step to the length that samples are cut to from there on."""

    def __init__(self, config: PretrainConfigContainer, lengths: dict[int, int], device: torch.device) -> None:
        self.loss_function, self.lengths, self.device = build_loss_func(config), lengths, device
        self.tokens = self.attended = 0
        """Since the monitor last looked: tokens read, and the sum of their documents' lengths."""

    def __call__(
        self, samples: Iterator[dict[str, Tensor]], model: MegatronModule
    ) -> tuple[Tensor, Callable[..., Any]]:
        args, batch = get_args(), next(samples)
        length = (
            length_at(self.lengths, get_train_state().iteration + 1, args.seq_length)
            if model.training
            else args.seq_length
        )
        tokens, labels, mask, positions = (
            batch[key][:, :length] for key in ("tokens", "labels", "loss_mask", "position_ids")
        )
        self._check_ids(tokens, labels)
        rows, documents, packed = len(tokens), None, None
        if "cu_seqlens" in batch or args.reset_attention_mask:
            documents = _documents(batch["cu_seqlens"], length) if "cu_seqlens" in batch else _between_eods(tokens)
            tokens, labels, mask, positions = (part.reshape(1, -1) for part in (tokens, labels, mask, positions))
            packed = _packed(documents, self.device)
        if model.training and not get_attr_wrapped_model(model, "vp_stage"):
            self.tokens += tokens.numel()
            self.attended += sum(n * n for n in documents.lengths) if documents else rows * length**2

        group = parallel_state.get_context_parallel_group()
        tokens, labels, mask, positions = (
            upload(zigzag_shard(part, group.rank(), group.size(), dim=1).contiguous(), self.device)
            for part in (tokens, labels, mask, positions)
        )
        # Pipeline stages pass `[s, b, h]`; inside a stage, packed samples lie end to end as `[s * b, 1, h]`.
        decoder, reshaped = get_attr_wrapped_model(model, "decoder"), packed is not None and rows > 1
        if reshaped and decoder.input_tensor is not None:
            decoder.set_input_tensor(decoder.input_tensor.flatten(0, 1).unsqueeze(1))
        output = model(
            tokens,
            positions,
            None,
            labels=labels,
            loss_mask=mask,
            packed_seq_params=packed,
            output_processor_context={"token_weights": mask},
        )
        if reshaped and not decoder.post_process:
            output = make_viewless_tensor(
                output.view(-1, rows, output.shape[-1]), output.requires_grad, keep_graph=True
            )
        return output, partial(self._loss, mask, model)

    def _loss(self, mask: Tensor, model: MegatronModule, losses: Tensor) -> Any:
        loss, count, report = self.loss_function(mask, losses, model=model)
        # A loss that is not finite makes the gradients so too, and the step guard stops the run on those.
        return loss * torch.where(loss.detach().isfinite(), 1.0, torch.nan), count, report

    @staticmethod
    def _check_ids(*parts: Tensor) -> None:
        size = max(get_args().vocab_size or 0, get_tokenizer().vocab_size)
        for part in parts:
            smallest, largest = part.aminmax()
            check_ids("The data", int(smallest), int(largest), size)


def _documents(edges: Tensor, length: int) -> Documents:
    """Each row of `edges` is one sample's, padded by repeating its end. The samples go end to end."""
    offsets = torch.arange(len(edges))[:, None] * length
    return Documents(tuple((edges.clamp(max=length) + offsets).unique_consecutive().tolist()))


def _between_eods(tokens: Tensor) -> Documents:
    """What `--reset-attention-mask` keeps apart in `[samples, length]` tokens. The samples go end to end."""
    is_last = tokens == get_tokenizer().eod
    is_last[:, -1] = True
    return Documents((0, *(is_last.flatten().nonzero().flatten() + 1).tolist()))


def _packed(documents: Documents, device: torch.device) -> PackedSeqParams:
    edges = documents.tagged(device)
    longest = 1 << (max(documents.lengths) - 1).bit_length()  # a rotary table is cached for each value
    return PackedSeqParams(
        qkv_format="thd", cu_seqlens_q=edges, cu_seqlens_kv=edges, max_seqlen_q=longest, max_seqlen_kv=longest
    )
