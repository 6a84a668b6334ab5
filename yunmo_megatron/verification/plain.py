"""The plain model of a job: the same maths on one rank, in fp32, with no patch that it can do without."""

from dataclasses import replace

from yunmo_megatron.description import Device, Options
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.plan import DATA_SOURCES
from yunmo_megatron.planning.review import bears_on
from yunmo_megatron.registry import Patch
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION
from yunmo_megatron.verification.setups import Setup

PRECISION_FLAGS = (
    *("bf16", "fp16", "fp32-residual-connection", "grad-reduce-in-bf16", "fp16-lm-cross-entropy", "loss-scale"),
    *("output-logit-dtype", "batch-invariant-mode", "moe-combine-bwd-dtype", "moe-dispatch-fwd-dtype", "muon-use-syrk"),
    *("fp8-format", "fp8-recipe", "fp8-param-gather", "fp8-output-proj", "fp4-format", "fp4-param-gather"),
    *("first-last-layers-bf16", "keep-mtp-in-bf16", "te-precision-config-file", "cross-entropy-mxfp8-grad"),
)
TOKENIZER_FLAGS = (
    *("tokenizer-type", "tokenizer-model", "tokenizer-metadata", "tokenizer-special-tokens", "trust-remote-code"),
    *("vocab-file", "merge-file", "tiktoken-pattern", "tiktoken-num-special-tokens", "tokenizer-hf-no-use-fast"),
    *("tokenizer-sentencepiece-legacy", "null-tokenizer-eod-id", "null-tokenizer-pad-id"),
)
DATA_FLAGS = (
    *(*DATA_SOURCES, "valid-data-path", "test-data-path", "split", "data-cache-path", "mid-level-dataset-surplus"),
    *("per-dataset-sequences-path", "object-storage-cache-path", "enable-msc", "sft-tokenizer-prompt-format"),
)
_KEPT = (
    *(*DATA_FLAGS, *TOKENIZER_FLAGS, "micro-batch-size", "train-iters", "eval-iters", "eval-interval", "num-workers"),
    *("max-position-embeddings", "make-vocab-size-divisible-by", "padded-vocab-size", "no-pad-vocab-size"),
    *("no-bias-gelu-fusion", "no-bias-swiglu-fusion", "no-bias-dropout-fusion", "no-masked-softmax-fusion"),
    *("no-rope-fusion", "enable-experimental", "log-interval", "no-one-logger"),
)
"""Flags that bear only on execution, and that decide the batches, shape a weight, or are plainer than the default."""


def plain_model(job: Setup) -> Setup:
    """On the CPU, where no kernel takes part; unless the model has layers that need a GPU."""
    plain = _plain_on("cpu", job)
    try:
        plain.plan()
    except ConfigError as error:
        if job.device == "cpu":
            raise ConfigError(f"This job has no plain model on one rank to be compared with. {error}") from None
        plain = _plain_on(job.device, job)
        plain.plan()
    return plain


def shared_code(job: Setup, reference: Setup) -> list[str]:
    """The patches and the user's files that run on both sides, where a fault may cancel out."""
    left_out = {change.partition(".")[0] for change in reference.switched_off - job.switched_off}
    patches = [name + " (in part)" * (name in left_out) for name in job.patches if name in reference.patches]
    script = [str(job.script.path)] if job.script and job.script == reference.script else []
    spec = job.flags.get("spec")
    return patches + script + (["--spec"] if spec and spec == reference.flags.get("spec") else [])


def needed_patches(job: Setup, device: Device) -> set[str]:
    """Those without which the job's model cannot be built, or read its batches.

    They are all built in. Another package's patch that offers the same is what is to be checked.
    """
    catalog, run = job.catalog, job.run
    packs = "packed-documents" in run.features if job.script else bool(run.packing_flag)
    return {
        patch.name
        for patch in (patch for patch in catalog if catalog.providers[patch.name] == OUR_DISTRIBUTION)
        if "script-checks" in patch.provides
        or patch.device == device == "cpu"
        or ("packed-documents" in patch.provides and packs)
        or any(key in job.model for key in patch.model_keys)
    }


def _plain_on(device: Device, job: Setup) -> Setup:
    catalog = job.catalog
    maths = {name for name, options in job.patches.items() if _changes_maths(catalog[name], options)}
    names = needed_patches(job, device) | maths
    while required := {other for name in names for other in catalog[name].requires} - names:
        names |= required
    flags = {
        flag: value
        for flag, value in job.without_patches(job.patches.keys() - names).without_axis("pipeline").flags.items()
        if flag in _KEPT or (bears_on(flag) != "execution" and flag not in PRECISION_FLAGS)
    }
    if "moe-expert-capacity-factor" in flags:
        flags["moe-token-dispatcher-type"] = "alltoall"
    kept = [patch for patch in catalog if patch.name in names]
    fast = {f"{patch.name}.{change}" for patch in kept for change in patch.fast_paths}
    return replace(
        job,
        flags=flags,
        patches={patch.name: _maths_options(patch, job.patches.get(patch.name, {})) for patch in kept},
        switched_off=frozenset(fast | {change for change in job.switched_off if change.partition(".")[0] in maths}),
        engine={},
        device=device,
        replicas=1,
    )


def _changes_maths(patch: Patch, options: Options) -> bool:
    """FP8 is a precision, and the plain model has another."""
    return "fp8" not in patch.provides and (patch.changes_maths or bool(_maths_options(patch, options)))


def _maths_options(patch: Patch, options: Options) -> Options:
    if patch.changes_maths:  # it may not have marked its options too
        return options
    declared = patch.options
    return {key: own for key, own in options.items() if declared[key].changes_maths and own != declared[key].default}
