"""A job on transformers + Liger: `dense-1b` in pure bf16, with fused AdamW and `Trainer`'s gradient clipping."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.jobs import Job, Result

SEQUENCES, TOKENS = 16, 4096
CONFIG = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=TOKENS,
    tie_word_embeddings=False,
    use_cache=False,
)


def run(job: Job, folder: Path, wait_for_turn: Callable[[], object]) -> tuple[list[float], int, Result]:
    apply_liger_kernel_to_llama()
    wait_for_turn()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16, attn_implementation="sdpa").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    ends = [time.perf_counter()]
    for _ in range(job.warm_up + job.steps):
        for tokens in torch.randint(CONFIG.vocab_size, (SEQUENCES, TOKENS), device="cuda").split(int(job.arguments)):
            (model(input_ids=tokens, labels=tokens).loss * len(tokens) / SEQUENCES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return ends, SEQUENCES * TOKENS, {}
