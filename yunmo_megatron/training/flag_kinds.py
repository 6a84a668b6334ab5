"""What each of Megatron's flags bears on: the function that a model computes, how it learns, or neither."""

import re
from typing import Literal

Kind = Literal["execution", "training", "model"]

_EXECUTION = re.compile(
    r"parallel|pipeline|virtual|overlap|distributed|ddp-|bucket|nccl|gloo|cp-|fusion|recompute|offload|cuda-graph|"
    r"^micro-batch|(^|-)log(-|ging)|tensorboard|wandb|timing|profil|straggler|save|load|ckpt|checkpoint|finetune|"
    r"eval|exit|workers|data-(cache-)?path|data-args|mock-data|^split$|mmap|tokenizer|rerun|nan|one-logger|"
    r"^train-(iters|samples)$|scheduler$|transformer-impl|attention-backend|dispatcher|grouped-gemm|deterministic|"
    r"initialization|init-method|manual-gc|empty-unused|persist|local-rank|divisible-by|max-position|param-layout|"
    r"iterations-to-skip"
)
_TRAINING = re.compile(
    r"(^|-)lr($|-)|optimizer$|adam|sgd|muon|lion|weight-decay|clip|batch|^seq-length|seed|dropout|loss|bf16|fp16|"
    r"fp32|fp8|reset-|bias-update"
)


def kind_of_flag(flag: str) -> Kind:
    """A flag that is not known here counts as the model's, so that it is refused and not waved through."""
    if re.search("original-max-position|relative-attention|moe-shortcut", flag):
        return "model"
    if re.search("inter-document|load-balancing|kd-loss|dataloader-type", flag):
        return "training"
    return "execution" if _EXECUTION.search(flag) else "training" if _TRAINING.search(flag) else "model"
