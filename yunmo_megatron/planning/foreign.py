"""Flags of MindSpeed, MindSpeed-LLM, Pai-Megatron-Patch and older Megatron releases, and what each is here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from yunmo_megatron.planning.flags import Flags


@dataclass(frozen=True)
class Dropped:
    """The run is the same without the flag, for the reason given."""

    why: str


@dataclass(frozen=True)
class Refused:
    """The flag asks for something that we lack; `instead` names the nearest that we have."""

    instead: str


type Meaning = str | Mapping[str, Any] | Dropped | Refused | Callable[[str, Mapping[str, str]], Meaning]
"""Today's name for the flag; or flags in its place; or one of these chosen by its value and the other flags'."""


def _each(flags: str, meaning: Meaning) -> dict[str, Meaning]:
    return dict.fromkeys(flags.split(), meaning)


def _only(usual: str, instead: str) -> Meaning:
    """For a flag of which Megatron has one value built in."""
    built_in = Dropped("That is what Megatron does.")
    return lambda value, flags: built_in if value.removesuffix(".0") == usual else Refused(instead)


def _mask_type(kind: str, flags: Mapping[str, str]) -> Meaning:
    causal = Dropped("Attention is causal; --reset-attention-mask keeps documents apart.")
    return causal if kind in ("causal", "general") else Refused("causal")


def _shared_experts(count: str, flags: Mapping[str, str]) -> Meaning:
    width = next(filter(None, map(flags.get, ("moe-ffn-hidden-size", "moe-intermediate-size", "ffn-hidden-size"))), "")
    if count == "0" or "moe-shared-expert-intermediate-size" in flags:
        return Dropped("--moe-shared-expert-intermediate-size alone decides the shared experts.")
    if not (count.isdecimal() and width.isdecimal()):
        return Refused("--moe-shared-expert-intermediate-size, as that many times an expert's width")
    return {"moe-shared-expert-intermediate-size": int(count) * int(width)}


def _first_dense_layers(count: str, flags: Mapping[str, str]) -> Meaning:
    layers = flags.get("num-layers", "")
    if count in ("0", "-1"):
        return Dropped("--moe-layer-freq alone decides which layers have experts.")
    if count.isdecimal() and layers.isdecimal() and flags.get("moe-layer-freq", "1") in ("1", "-1"):
        return {"moe-layer-freq": f"[0]*{count}+[1]*{int(layers) - int(count)}"}
    return Refused("--moe-layer-freq with a 0 or 1 for each layer, as in '[0]*3+[1]*58'")


def _normalized_top_k(value: str, flags: Mapping[str, str]) -> Meaning:
    if flags.keys() & {"moe-router-pre-softmax", "moe-router-topk-scaling-factor", "routed-scaling-factor"}:
        return Refused("Megatron's router, whose top-k weights sum to 1 without a pre-softmax or a scaling factor")
    return Dropped("Megatron's router makes the top-k weights sum to 1.")


def _rope_scaling(kind: str, flags: Mapping[str, str]) -> Meaning:
    if kind != "yarn":
        return Refused("--use-rope-scaling, which is Llama 3's scaling")
    if _has_mla(flags):
        return Refused("--rope-type yarn, with --rotary-scaling-factor and --original-max-position-embeddings")
    return Refused("--position-embedding-type yarn, with --rotary-scaling-factor and the --yarn-* flags")


def _yarn_beta(name: str, usual: str) -> Meaning:
    def meaning(value: str, flags: Mapping[str, str]) -> Meaning:
        return _only(usual, f"--set model.mla_yarn_beta_{name}={value}") if _has_mla(flags) else f"yarn-beta-{name}"

    return meaning


def _has_mla(flags: Mapping[str, str]) -> bool:
    return bool(flags.keys() & {"multi-latent-attention", "multi-head-latent-attention"})


_MINDSPEED: dict[str, Meaning] = {
    "tokenizer-name-or-path": "tokenizer-model",
    "tokenizer-not-use-fast": "tokenizer-hf-no-use-fast",
    "multi-head-latent-attention": "multi-latent-attention",
    "qk-nope-head-dim": "qk-head-dim",
    "qk-rope-head-dim": "qk-pos-emb-head-dim",
    "rope-scaling-mscale": "mscale",
    "rope-scaling-mscale-all-dim": "mscale-all-dim",
    "npu-deterministic": "deterministic-mode",
    "disable-gloo-group": "disable-gloo-process-groups",
    "variable-seq-lengths": Refused("--patch rotary-variable-seq"),
    **_each("attention-mask-type cp-attention-mask-type", _mask_type),
    **_each(
        "use-fused-rmsnorm use-fused-swiglu use-fused-rotary-pos-emb use-fused-moe-token-permute-and-unpermute "
        "gemm-gradient-accumulation-fusion",
        Dropped("On a GPU the patch 'fused-ops' is on by default."),
    ),
    **_each(
        "use-fusion-attn-v2 sparse-mode shape-order attention-mask-on-cpu",
        Dropped("The patch 'attention-init' chooses the attention kernel, and builds no mask."),
    ),
    **_each(
        "use-cp-send-recv-overlap cp-window-size use-fused-ring-attention-update megatron-cp-in-bnsd "
        "use-ulysses-allgather-kv context-parallel-kv-cache-policy context-parallel-cache-interval "
        "adaptive-cp-without-coarse adaptive-cp-dynamic-attn-mask adaptive-cp-only-reschedule",
        Dropped("The patch 'ulysses' schedules its own exchanges, with the same result."),
    ),
    **_each(
        "enable-overlap-ag-with-matmul enable-overlap-matmul-with-rs enable-backward-overlap-ag-with-matmul",
        Dropped("The patch 'tp-2d' always overlaps its collectives and products; see its option chunks."),
    ),
    **_each(
        "reuse-fp32-param swap-optimizer swap-optimizer-times",
        Dropped("The master weights stay on the GPU, as a copy of their own; `yunmo plan` estimates the memory."),
    ),
    **_each(
        "use-ascend-mc2 use-ascend-coc coc-fused-kernel coc-mode coc-parallel-num hccl-group-buffer hccl-op-mode "
        "hccl-group-buffer-adaptive hccl-slice-size jit-compile op-cal-tflops optimization-level "
        "param-and-grad-buffer-pad reset-bucket-group-order optimize-send-recv-comm optimize-vpp-send-recv-comm "
        "moe-permutation-async-comm moe-alltoall-overlap-comm moe-allgather-overlap-comm moe-tp-extend-ep "
        "profile-level profile-with-cpu profile-with-memory profile-with-stack profile-save-path async-log-allreduce",
        Dropped("It tunes MindSpeed on Ascend devices, and changes no result."),
    ),
    **_each(
        "recompute-activation-function recompute-activation-function-num-layers recompute-norm "
        "recompute-norm-num-layers recompute-in-advance recompute-in-bubble enable-recompute-layers-per-pp-rank "
        "moe-zero-memory moe-zero-memory-num-layers adaptive-memory-optimization",
        Dropped("The patch 'activation-checkpointing' decides what is recomputed; its option keep_layers does less."),
    ),
    **_each("swap-attention swap-modules smart-swap swap-layer-input", Refused("--patch activation-offload")),
    **_each("num-layer-list noop-layers", Refused("--pipeline-model-parallel-layout")),
    **_each("enable-zero3 layerzero layerzero-config", Refused("--use-megatron-fsdp")),
    **_each("pre-tockens next-tockens", Refused("--window-size, if they describe a sliding window")),
    "n-shared-experts": _shared_experts,
    "add-dense-bias": Refused("biases on all linear layers, or --add-qkv-bias alone"),
    "rope-scaling-type": _rope_scaling,
    "schedules-method": Refused("--num-layers-per-virtual-pipeline-stage"),
    "fix-router": "moe-router-force-load-balancing",
}

_MINDSPEED_LLM: dict[str, Meaning] = {
    "use-deter-comp": "deterministic-mode",
    "moe-intermediate-size": "moe-ffn-hidden-size",
    "n-group": "moe-router-num-groups",
    "topk-group": "moe-router-group-topk",
    "routed-scaling-factor": "moe-router-topk-scaling-factor",
    "shared-expert-gate": "moe-shared-expert-gate",
    "router-gating-in-fp32": {"moe-router-dtype": "fp32"},
    "first-k-dense-replace": _first_dense_layers,
    "norm-topk-prob": _normalized_top_k,
    "handler-name": _only("GeneralPretrainHandler", "plain text, made into a dataset by `yunmo prepare`"),
    "low-freq-factor": _only("1", "1, as in Llama 3"),
    "high-freq-factor": _only("4", "4, as in Llama 3"),
    **_each("beta-fast rope-scaling-beta-fast", _yarn_beta("fast", "32")),
    **_each("beta-slow rope-scaling-beta-slow", _yarn_beta("slow", "1")),
    "rope-scaling-original-max-position-embeddings": "original-max-position-embeddings",
    "no-shared-storage": Dropped("Each node builds the indices that it lacks. --save must be a folder that all see."),
    **_each("workers tokenizer-padding-side", Dropped("The data is tokenized already, by `yunmo prepare`.")),
    **_each("model-type-hf hf-cfg-dir", Dropped("`yunmo import-hf` and `export-hf` find the model's type themselves.")),
    **_each("loss-compute-mode loss-chunk-size mtp-mem-efficient-logits", Dropped("It only saves the logits' memory.")),
    **_each(
        "use-mc2 moe-fb-overlap mla-fa-without-pad mla-mm-split mla-zero-memory mla-swap-core-attn-out",
        Dropped("It tunes MindSpeed on Ascend devices, and changes no result."),
    ),
    "enable-hf2mg-convert": Refused("`yunmo import-hf MODEL --output DIR` once, and then --load DIR"),
    "enable-mg2hf-convert": Refused("`yunmo export-hf` on a checkpoint"),
    "seq-aux": Refused("--moe-router-load-balancing-type seq_aux_loss"),
    "topk-softmax-in-fp32": Refused("--moe-router-dtype fp32"),
    "add-rmsnorm-offset": Refused("--apply-layernorm-1p"),
    "partial-rotary-factor": Refused("--rotary-percent"),
    "enable-mhc": Refused("--enable-mhc-connections"),
    "o2-optimizer": Refused("--use-precision-aware-optimizer, with its types for Adam's moments"),
    "o2-gradient": Refused("--grad-reduce-in-bf16"),
}

_PAI: dict[str, Meaning] = {
    "dataset": _only("MMAP", "an indexed dataset, such as `yunmo prepare` makes"),
    "train-mode": _only("pretrain", "a script of your own, under `yunmo run`"),
    "max-padding-length": Dropped("The samples of an indexed dataset all have --seq-length tokens."),
    "patch-tokenizer-type": Refused("--tokenizer-type HuggingFaceTokenizer, with the folder as --tokenizer-model"),
    "extra-vocab-size": Refused("--padded-vocab-size, which is the number of the embedding's rows"),
}

_OLDER_MEGATRON: dict[str, Meaning] = {
    "layernorm-epsilon": "norm-epsilon",
    "muon-use-nesterov": "muon-nesterov",
    "s3-cache-path": "object-storage-cache-path",
    "tiktoken-special-tokens": "tokenizer-special-tokens",
    "use-custom-fsdp": "use-megatron-fsdp",
    "keep-fp8-transpose-cache-when-using-custom-fsdp": "keep-fp8-transpose-cache",
    "standalone-embedding-stage": "account-for-embedding-in-pipeline-split",
    "checkpoint-activations": {
        "recompute-granularity": "full",
        "recompute-method": "uniform",
        "recompute-num-layers": 1,
    },
    "warmup": "lr-warmup-fraction",
    "batch-size": "micro-batch-size",
    "model-parallel-size": "tensor-model-parallel-size",
    **_each(
        "no-query-key-layer-scaling no-async-tensor-model-parallel-allreduce no-contiguous-buffers-in-local-ddp "
        "no-scatter-gather-tensors-in-pipeline overlap-p2p-communication no-delay-grad-reduce delay-param-gather "
        "DDP-impl data-impl mmap-warmup enable-one-logger one-logger-entity log-batch-size-to-tensorboard "
        "no-log-learnig-rate-to-tensorboard renormalize-blend-weights tokenizer-hf-use-fast legacy-tokenizer "
        "tokenizer-hf-include-special-tokens moe-use-legacy-grouped-gemm",
        Dropped("Megatron has dropped it, and trains the same without."),
    ),
    **_each("encoder-tensor-model-parallel-size encoder-pipeline-model-parallel-size", _only("0", "0")),
    **_each("hybrid-attention-ratio hybrid-mlp-ratio", Refused("--hybrid-layer-pattern, which names every layer")),
    "use-legacy-models": Refused("a checkpoint of Megatron Core's models, without the flag"),
    "moe-extended-tp": Refused("--expert-tensor-parallel-size"),
    "moe-token-dropping": Refused("--moe-expert-capacity-factor"),
}

MEANINGS = _MINDSPEED | _MINDSPEED_LLM | _PAI | _OLDER_MEGATRON
_RING = {"ulysses-degree-in-cp": "1"}
_VALUES: dict[tuple[str, str], Meaning] = {
    ("async-strategy", "mcore"): {"async-strategy": "nvrx"},
    ("moe-layer-freq", "-1"): Dropped("Layers have experts unless a flag says otherwise."),
    ("spec", "mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec"): Dropped("These are Megatron's usual layers."),
    ("tokenizer-type", "PretrainedFromHF"): {"tokenizer-type": "HuggingFaceTokenizer"},
    ("tokenizer-type", "HFTokenizer"): {"tokenizer-type": "HuggingFaceTokenizer"},
    ("moe-token-dispatcher-type", "alltoall_seq"): {"moe-token-dispatcher-type": "alltoall"},
    ("context-parallel-algo", "megatron_cp_algo"): {"context-parallel-algo": "hybrid_cp_algo"} | _RING,
    ("context-parallel-algo", "kvallgather_cp_algo"): {"context-parallel-algo": "hybrid_cp_algo"} | _RING,
    ("context-parallel-algo", "adaptive_cp_algo"): {"context-parallel-algo": "hybrid_adaptive_cp_algo"} | _RING,
}
"""Values that have another name here, of flags that do not."""


@dataclass(frozen=True)
class Translation:
    flags: Flags
    notes: list[str]
    problems: list[str]


def translate(flags: Mapping[str, Any], taken: Collection[str] = ()) -> Translation:
    """One recipe's flags, or a command line's, in today's terms. Those in `taken` are a patch's own, and stay."""
    foreign = {flag for flag in flags if flag in MEANINGS and flag not in taken}
    result = Translation({flag: value for flag, value in flags.items() if flag not in foreign}, [], [])
    spans_all_ranks = _text(flags.get("context-parallel-algo")) == "ulysses_cp_algo"
    if spans_all_ranks and result.flags.pop("ulysses-degree-in-cp", None):
        result.notes.append("--ulysses-degree-in-cp has no effect with ulysses_cp_algo, which spans all ranks.")
    texts = {flag: _text(value) for flag, value in flags.items() if value is not False and value is not None}
    for flag, value in flags.items():
        meaning = MEANINGS[flag] if flag in foreign else _VALUES.get((flag, _text(value)))
        if meaning is None or flag not in texts:
            continue
        while callable(meaning):
            meaning = meaning(texts[flag], texts)
        typed = _words({flag: value})
        if isinstance(meaning, Refused):
            result.problems.append(f"{typed} has no exact equivalent here. Use {meaning.instead}.")
        elif isinstance(meaning, Dropped):
            if result.flags.get(flag) is value:  # one of Megatron's, unless another flag has replaced its value
                del result.flags[flag]
            result.notes.append(f"{typed} is not needed. {meaning.why}")
        elif isinstance(meaning, str) and _text(flags.get(meaning, value)) != _text(value):
            result.problems.append(f"{typed} contradicts --{meaning}, which is its name here. Drop one.")
        else:
            new = {meaning: value} if isinstance(meaning, str) else meaning
            result.flags.update(new)
            result.notes.append(f"{typed} is taken as {_words(new)}.")
    return result


def _words(flags: Mapping[str, Any]) -> str:
    return " ".join(f"--{flag} {_text(value)}".strip() for flag, value in flags.items())


def _text(value: object) -> str:
    return "" if value is True else " ".join(map(str, value)) if isinstance(value, list) else str(value)
