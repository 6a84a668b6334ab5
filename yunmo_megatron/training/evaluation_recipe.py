"""From a checkpoint's manifest to the recipe that evaluates it, whatever layout and optimizer trained it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yunmo_megatron.checkpoints.files import step_of
from yunmo_megatron.config.recipe import Recipe, last_value
from yunmo_megatron.description import Device
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import Flags, default_of, normalize
from yunmo_megatron.planning.review import bears_on
from yunmo_megatron.registry import Catalog
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION

_FORWARD_FLAGS = (
    *("seq-length", "max-position-embeddings", "padded-vocab-size", "make-vocab-size-divisible-by"),
    *("dataloader-inter-document-masking", "reset-attention-mask", "reset-position-ids", "eod-mask-loss"),
    *("moe-router-load-balancing-type", "moe-aux-loss-coeff", "moe-router-quantile-balancing-estimation-scope"),
    *("moe-router-qb-num-bins", "moe-grouped-gemm", "null-tokenizer-eod-id", "null-tokenizer-pad-id"),
)
"""Flags that are not the model's, and that a forward pass, or the shape of what is loaded, depends on."""
_PRECISION_FLAGS = "bf16", "fp16", "fp32-residual-connection", "attention-softmax-in-fp32"
_TOKENIZER_FLAGS = (
    *("tokenizer-type", "tokenizer-model", "vocab-file", "merge-file", "tokenizer-special-tokens"),
    *("tiktoken-pattern", "tiktoken-num-special-tokens", "tokenizer-sentencepiece-legacy", "tokenizer-metadata"),
)
_NO_TRAINING = {"skip-train": True, "finetune": True, "no-load-optim": True, "no-load-rng": True}
_UNUSED = {"train-iters": 1, "lr": 0.0}
"""Megatron's checks ask for them even when nothing is trained."""


def evaluation_recipe(checkpoint: Path, manifest: Mapping[str, Any], typed: Recipe, device: Device) -> Recipe:
    """The recipe that goes under the command line's.

    Args:
        typed: The command line, on whose layout and length some of the settings depend.
        device: On CPU the model computes in fp32, and on a GPU as it was trained.
    """

    def given(flag: str) -> Any:
        return normalize(flag, last_value([typed], flag)) or default_of(flag)

    flags = _model_flags(manifest, device)
    if pattern := flags.get("hybrid-layer-pattern"):
        stages = given("pipeline-model-parallel-size")
        flags["hybrid-layer-pattern"] = pattern if pattern.count("|") + 1 == stages else pattern.replace("|", "")
    positions, length = flags.get("max-position-embeddings") or flags.get("seq-length"), given("seq-length") or 0
    learned = flags.get("position-embedding-type", default_of("position-embedding-type")) == "learned_absolute"
    if positions and not (learned and "use-rotary-position-embeddings" not in flags):
        positions = max(positions, length)
    elif positions and length > positions:
        raise ConfigError(f"The model has learned embeddings for {positions} positions. Lower --seq-length {length}.")
    flags |= _NO_TRAINING | _UNUSED | {"load": str(checkpoint.parent), "ckpt-step": step_of(checkpoint) or None}
    flags |= {"max-position-embeddings": positions, "micro-batch-size": 1, "num-workers": 0, "split": "0,100,0"}
    flags |= {"multiple-validation-sets": True, "full-validation": not last_value([typed], "eval-iters")}
    if flags.get("num-experts") and given("tensor-model-parallel-size") > 1:
        flags["sequence-parallel"] = True
    if given("context-parallel-size") > 1 and last_value([typed], "transformer-impl") != "transformer_engine":
        flags["context-parallel-algo"] = "hybrid_cp_algo"  # the one that serves any number of heads
    recipe = Recipe(megatron=flags, model=dict(manifest["model"]))
    _choose_patches(recipe, manifest, typed)
    return recipe


def _model_flags(manifest: Mapping[str, Any], device: Device) -> Flags:
    recorded = {flag: value for flag, value in manifest["megatron"].items() if value is not None}
    kept = {*_FORWARD_FLAGS, *(_PRECISION_FLAGS if device == "cuda" else ())}
    # Where the size of the vocabulary is on record, tokenized text needs no tokenizer, whose files may have moved.
    kept.update(_TOKENIZER_FLAGS if "vocab-size" not in recorded else ())
    flags = {flag: value for flag, value in recorded.items() if flag in kept or bears_on(flag) == "model"}
    if tokenizer := manifest.get("tokenizer"):
        flags["null-tokenizer-eod-id"] = tokenizer["eod"]
    return flags


def _choose_patches(recipe: Recipe, manifest: Mapping[str, Any], typed: Recipe) -> None:
    """Those that the device needs, and a third party's that may have changed what the model computes."""
    catalog = Catalog.installed()
    for patch in (patch for patch in catalog if catalog.providers[patch.name] == OUR_DISTRIBUTION):
        if patch.device == "cpu":
            recipe.switches[patch.name] = "auto"
    for name, options in manifest["patches"].items():
        if catalog.providers.get(name) == OUR_DISTRIBUTION or typed.switches.get(name) == "off":
            continue
        if name not in catalog.patches:
            raise ConfigError(
                f"The model was trained with the patch '{name}', which is not installed. Install it. If the forward "
                f"pass is the same without it, add --no-patch {name}."
            )
        patch = catalog[name]
        changes_maths = patch.changes_maths or any(option.changes_maths for option in patch.options.values())
        if (changes_maths or patch.model_keys) and "optimizer" not in patch.provides:
            recipe.switches[name], recipe.options[name] = "on", dict(options)
