"""Flags of MindSpeed and of older Megatron releases, and what each is here."""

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


type Meaning = str | Mapping[str, Any] | Dropped | Refused | Callable[[str], Meaning]
"""Today's name for the flag; or flags in its place; or one of these chosen by the flag's value."""


def _each(flags: str, meaning: Meaning) -> dict[str, Meaning]:
    return dict.fromkeys(flags.split(), meaning)


def _if_zero(otherwise: Meaning) -> Meaning:
    return lambda value: Dropped("Zero is what Megatron now does.") if value == "0" else otherwise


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
    "attention-mask-type": lambda kind: (
        Dropped("Attention is causal; --reset-attention-mask keeps documents apart.")
        if kind in ("causal", "general")
        else Refused("causal")
    ),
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
    "n-shared-experts": Refused("--moe-shared-expert-intermediate-size, as that many times an expert's width"),
    "add-dense-bias": Refused("biases on all linear layers, or --add-qkv-bias alone"),
    "rope-scaling-type": Refused("--use-rope-scaling for Llama 3's scaling, or --rope-type yarn with MLA"),
    "schedules-method": Refused("--num-layers-per-virtual-pipeline-stage"),
    "fix-router": "moe-router-force-load-balancing",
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
    **_each("encoder-tensor-model-parallel-size encoder-pipeline-model-parallel-size", _if_zero(Refused("0"))),
    **_each("hybrid-attention-ratio hybrid-mlp-ratio", Refused("--hybrid-layer-pattern, which names every layer")),
    "use-legacy-models": Refused("a checkpoint of Megatron Core's models, without the flag"),
    "moe-extended-tp": Refused("--expert-tensor-parallel-size"),
    "moe-token-dropping": Refused("--moe-expert-capacity-factor"),
}

MEANINGS = _MINDSPEED | _OLDER_MEGATRON
_RING = {"ulysses-degree-in-cp": "1"}
_VALUES: dict[tuple[str, str], Mapping[str, Any]] = {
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
    for flag, value in flags.items():
        meaning = MEANINGS[flag] if flag in foreign else _VALUES.get((flag, _text(value)))
        if meaning is None or value is False or value is None:
            continue
        while callable(meaning):
            meaning = meaning(_text(value))
        typed = _words({flag: value})
        if isinstance(meaning, Refused):
            result.problems.append(f"{typed} has no exact equivalent here. Use {meaning.instead}.")
        elif isinstance(meaning, Dropped):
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
