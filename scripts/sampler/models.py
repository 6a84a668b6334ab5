"""The models and optimizers that the sampler draws from. The pool is small, so that draws share their references."""

from dataclasses import dataclass

STEPS, GLOBAL_BATCH, EXPERTS, HEADS = 4, 4, 4, 4
COMMON = (
    f"--patch cpu --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads {HEADS} --hidden-dropout 0 "
    f"--attention-dropout 0 --seq-length 96 --global-batch-size {GLOBAL_BATCH} --train-iters {STEPS} --split 90,10,0 "
    "--lr 1e-2 --min-lr 1e-3 --lr-warmup-init 4e-3 --lr-warmup-iters 2 --lr-decay-style cosine --lr-decay-iters 6 "
    "--weight-decay 0.1 --num-workers 0 --audit-interval 1"
)
"""The learning rate is another at every step, and large enough for a wrong update to show in the next loss. The
audit compares the copies of every weight after every step, so a false alarm fails a draw."""


@dataclass(frozen=True)
class Model:
    flags: str
    pattern: str = ""
    """A hybrid's layers, without `|`. Empty for a GPT."""
    layers: int = 4
    has_experts: bool = False
    has_micro_batch_means: bool = False
    """Whether a term of its loss is by definition a mean over each micro-batch."""

    @property
    def has_kda(self) -> bool:
        return "K" in self.pattern


_LLAMA = "--normalization RMSNorm --swiglu --disable-bias-linear"
_UNTIED = "--untie-embeddings-and-output-weights"
_GROUPED = "--position-embedding-type rope --group-query-attention --num-query-groups 2"
_MLA = "--kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 8 --v-head-dim 12"
_KDA = "--linear-num-key-heads 4 --linear-num-value-heads 4 --linear-key-head-dim 8 --linear-value-head-dim 8"
_KIMI = (
    f"{_LLAMA} {_UNTIED} {_KDA} {_MLA} --rope-type rope --position-embedding-type none "
    "--set model.kda_two_stage_gates=true --set model.mla_rotary=false --set model.mla_latent_norm_eps=1e-6"
)
_ROUTED = f"--num-experts {EXPERTS} --moe-router-topk 2 --moe-ffn-hidden-size 16 --moe-router-dtype fp32"
_BIASED = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-load-balancing-type none"
_SHARED = "--moe-shared-expert-intermediate-size 16"
_LATENT_GPT = f"--num-layers 2 {_LLAMA} {_UNTIED} --multi-latent-attention {_MLA} --position-embedding-type rope"

MODELS = {
    "llama": Model(f"--num-layers 4 {_LLAMA} {_UNTIED} {_GROUPED} --qk-layernorm"),
    "gpt2": Model("--num-layers 2", layers=2),  # tied embeddings, biases, LayerNorm, GELU and learned positions
    "tied-mtp": Model(f"--num-layers 4 {_LLAMA} {_GROUPED} --mtp-num-layers 1", has_micro_batch_means=True),
    "mla": Model(f"{_LATENT_GPT} --rope-type rope --q-lora-rank 24 --qk-layernorm", layers=2),
    "mla-yarn": Model(f"{_LATENT_GPT} --rope-type yarn --rotary-scaling-factor 4", layers=2),
    "gpt-experts": Model(
        f"--num-layers 4 {_LLAMA} {_UNTIED} {_GROUPED} {_ROUTED} --moe-layer-freq [1,0,0,1] "
        "--moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.01",
        has_experts=True,
        has_micro_batch_means=True,
    ),
    "kda-mla": Model(_KIMI, "K-+-"),
    "kda-attention": Model(f"{_LLAMA} {_KDA} {_GROUPED}", "K-*-"),
    "kda-late-experts": Model(f"{_KIMI} {_ROUTED} {_BIASED} {_SHARED}", "K-+E", has_experts=True),
    "early-experts": Model(f"{_LLAMA} {_GROUPED} {_ROUTED} {_BIASED}", "*E*-", has_experts=True),
}

# Adam divides by a gradient's size. With its default epsilon, the rounding errors of a gradient that is truly zero
# would become whole steps. Megatron's Muon, by default, rounds each matrix to bf16 before it orthogonalizes.
OPTIMIZERS = {
    "adam": "--adam-eps 1e-5",
    "muonclip": "--adam-eps 1e-5 --patch muonclip --set muonclip.qk_clip_tau=0.5",
    "sgd": "--optimizer sgd",
    "muon": "--adam-eps 1e-5 --optimizer muon --muon-fp32-matmul-prec high",
}
