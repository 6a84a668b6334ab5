"""The `export-hf` command: from a Megatron checkpoint to a folder that transformers loads."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.checkpoints.origin import Origin
from yunmo_megatron.cli.converting import progress_bar
from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.config.files import whole_folder
from yunmo_megatron.data.tokenizers import Tokenizer, load_tokenizer
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.serving import SPECIAL_TOKENS, write_serving_files
from yunmo_megatron.hub.weights import export_weights
from yunmo_megatron.model.families import config_of, family_of
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.planning.flags import all_values, default_of, to_namespace
from yunmo_megatron.planning.plan import manifest_of_recipe
from yunmo_megatron.planning.review import bears_on, idle_flags
from yunmo_megatron.registry import Catalog
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION

_PREDICTION_FLAGS = "mtp-num-layers", "mtp-use-repeated-layer", "mtp-hybrid-override-pattern"


def export_hf(args: Namespace) -> None:
    """Write the weights, config and tokenizer of `args.checkpoint` to the folder `args.output`."""
    from transformers import AutoConfig

    if not args.max_shard_gib > 0:
        raise ConfigError(f"--max-shard-gib must be positive, got {args.max_shard_gib}.")
    path = args.checkpoint.resolve()
    checkpoint = path if (path / ".metadata").exists() else checkpoints.latest_checkpoint(path)
    if checkpoint is None:
        raise ConfigError(f"{args.checkpoint} holds no checkpoint. Name a folder that --save or import-hf wrote.")
    stored = checkpoints.read_manifest(checkpoint)
    if stored is None and args.recipe is None:
        raise ConfigError(f"{checkpoint} has no manifest to say what model it is. Describe it with --recipe.")
    manifest = stored or manifest_of_recipe(args.recipe)
    _check_third_party_patches([name for name in manifest["patches"] if name not in args.ignore_patch])
    tokenizer = _tokenizer_of(checkpoint, manifest, args.tokenizer)
    origin = Origin.of(checkpoint, stored)
    config = AutoConfig.for_model(**dict.fromkeys(SPECIAL_TOKENS) | _config_arguments(manifest, tokenizer, origin))
    config.architectures = [type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"]
    with whole_folder(args.output) as folder:
        if stored:
            checkpoints.check_sums(checkpoint, stored, checkpoints.checksums(checkpoint, stored["files"]))
        dtype = args.dtype and getattr(torch, args.dtype)
        shard_bytes, track = args.max_shard_gib * 2**30, progress_bar("Exporting")
        tied = not manifest["megatron"].get("untie-embeddings-and-output-weights")
        export_weights(checkpoint, config, folder, dtype, shard_bytes, _zero_centred(manifest), track, tied)
        notes = write_serving_files(folder, config, origin, tokenizer, was_named=bool(args.tokenizer))
    print(f"Exported {checkpoint} to {args.output} as {config.architectures[0]}.", *notes, sep="\n")
    if _geometry_of(manifest).mtp_depth:
        print("The head for multi-token prediction serves only training, and is left out.")
    if tokenizer is None:
        print("The run recorded no tokenizer, so the model has none. To add one, name it with --tokenizer.")


def _zero_centred(manifest: dict[str, Any]) -> Callable[[str], bool]:
    """Which keys are the scales of norms that `--apply-layernorm-1p` stores as offsets from one."""
    plain: tuple[str, ...] = (
        ("q_layernorm.weight", "kv_layernorm.weight") if manifest["model"].get("mla_latent_norm_eps") else ()
    )
    plain += ("out_norm.weight",) * bool(manifest["model"].get("gdn_plain_output_norm"))
    offsets = bool(manifest["megatron"].get("apply-layernorm-1p"))
    return lambda key: offsets and key.endswith(("norm.weight", "layer_norm_weight")) and not key.endswith(plain)


def _check_third_party_patches(names: list[str]) -> None:
    """Raise if one of the named patches is a third party's and may change what the model computes."""
    catalog = Catalog.installed()
    for name in (name for name in names if catalog.providers.get(name) != OUR_DISTRIBUTION):
        patch = catalog.patches.get(name)
        if patch is None or patch.changes_maths or any(option.changes_maths for option in patch.options.values()):
            raise ConfigError(
                f"The model was trained with the patch '{name}', which {'changes' if patch else 'may change'} the "
                f"maths and which transformers would not apply. If the forward pass is the same without it, add "
                f"--ignore-patch {name}."
            )


def _tokenizer_of(checkpoint: Path, manifest: dict[str, Any], named: str | None) -> Tokenizer | None:
    """The tokenizer to export: the one `named` by `--tokenizer`, or else the run's. It must match the run's."""
    record, copy = manifest["tokenizer"], checkpoint.parent / "tokenizer"
    if record is None:
        name = named or manifest["megatron"].get("tokenizer-model")
        return load_tokenizer(name) if name else None
    recorded = "bytes" if record["fingerprint"] == "bytes" else str(copy) if copy.is_dir() else record["name"]
    name = named or recorded
    tokenizer = load_tokenizer(name)
    if tokenizer.record()["fingerprint"] != record["fingerprint"]:
        raise ConfigError(f"The model was trained with the tokenizer {record['name']}, which is not {name}.")
    return tokenizer


def _flags_of(manifest: dict[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in manifest["megatron"].items() if value is not None}


def _geometry_of(manifest: dict[str, Any]) -> Geometry:
    return Geometry.of(to_namespace(_flags_of(manifest)), ModelGeometry(**manifest["model"]))


def _config_arguments(manifest: dict[str, Any], tokenizer: Tokenizer | None, origin: Origin) -> dict[str, Any]:
    """The arguments of `AutoConfig.for_model`, from the flags that the manifest records."""
    flags, geometry = _flags_of(manifest), _geometry_of(manifest)
    if not (geometry.vocabulary or tokenizer):
        raise ConfigError("The size of the vocabulary is not recorded. Name the tokenizer with --tokenizer.")
    derived = {
        "ffn-hidden-size": geometry.ffn,
        "moe-ffn-hidden-size": geometry.expert_ffn,
        "kv-channels": geometry.head_width,
        "vocab-size": geometry.vocabulary or (tokenizer and tokenizer.record()["vocab_size"]),
        "max-position-embeddings": max(flags.get("max-position-embeddings", 0), flags["seq-length"]),
        "hybrid-layer-pattern": geometry.layers if geometry.hybrid else None,
    }
    handled = {"apply-layernorm-1p", *_PREDICTION_FLAGS, *idle_flags(flags)}
    shaping = [flag for flag in flags.keys() - handled if bears_on(flag) == "model" and flags[flag] != default_of(flag)]
    fields = config_of(all_values(flags) | derived, geometry.model.to_dict(), shaping, origin.model_type)
    carried = family_of(fields["model_type"]).carried_fields
    return fields | {field: value for field, value in origin.fields.items() if field in carried}
