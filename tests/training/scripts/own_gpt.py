"""A script of the usual kind: one tensor-parallel rank reads, Megatron's functions spread the batch, and it is cut."""

import os
from functools import partial

import torch
from megatron.core import mpu, utils
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import argument_utils, arguments, global_vars, pretrain
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func

KEYS = "tokens", "labels", "loss_mask", "position_ids"


def cut_by_hand(batch):
    rank, ranks = mpu.get_context_parallel_rank(), mpu.get_context_parallel_world_size()
    chunks = {key: batch[key].chunk(2 * ranks, 1) for key in KEYS}
    return batch | {key: torch.cat([parts[rank], parts[-1 - rank]], 1) for key, parts in chunks.items()}


def forward_step(samples, model):
    shared = [next(samples) if mpu.get_tensor_model_parallel_rank() == 0 else None]
    torch.distributed.broadcast_object_list(
        shared, mpu.get_tensor_model_parallel_src_rank(), mpu.get_tensor_model_parallel_group()
    )
    batch, packed = utils.flatten_batch_for_packed_sequences(shared[0]), None
    if os.environ.get("CUT") == "by hand":
        batch = cut_by_hand(batch)
    else:
        group = mpu.get_context_parallel_group()
        batch = utils.get_batch_on_this_cp_rank(batch, False, group, use_per_sequence_balancing=True)
    if batch.get("cu_seqlens") is not None:
        edges, longest = batch["cu_seqlens"].squeeze(0), int(batch["max_seqlen"])
        packed = PackedSeqParams("thd", edges, edges, max_seqlen_q=longest, max_seqlen_kv=longest)
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    losses = model(*inputs, labels=batch["labels"], packed_seq_params=packed)
    return losses, partial(build_loss_func(config), batch["loss_mask"], model=model)


def datasets(counts, vp_stage=None):
    return build_gpt_datasets(counts, vp_stage, built_on_rank=lambda **_: mpu.get_tensor_model_parallel_rank() == 0)


datasets.is_distributed = True
args = arguments.parse_and_validate_args(args_defaults={"tokenizer_type": "NullTokenizer"})
config = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=argument_utils.gpt_data_config_from_args(args))
global_vars.set_run_config(config)
pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
