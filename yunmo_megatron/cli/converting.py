"""`import-hf` and `export-hf`."""

import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import yaml

from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.config.files import whole_folder
from yunmo_megatron.config.recipe import RECIPE_FORMAT, load_recipe
from yunmo_megatron.data.tokenizers import Tokenizer, load_tokenizer
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.from_config import sections_of
from yunmo_megatron.hub.model_files import TensorFiles, fetch, read_config
from yunmo_megatron.hub.to_config import config_of
from yunmo_megatron.hub.weights import export_weights, import_weights
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.training import checkpoints
from yunmo_megatron.training.flag_kinds import kind_of_flag
from yunmo_megatron.training.flags import all_values, default_of, to_namespace
from yunmo_megatron.training.geometry import Geometry
from yunmo_megatron.training.plan import make_plan

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"
_CPU_UP_TO_PARAMETERS = 200_000_000
_TO_TRAIN_ON = {
    "hidden-dropout": 0,
    "attention-dropout": 0,
    "micro-batch-size": 1,
    "train-iters": 1000,
    "lr": 2e-5,
    "lr-decay-style": "constant",
    "weight-decay": 0.1,
    "adam-beta2": 0.95,
    "log-interval": 10,
}


def import_hf(args: Namespace) -> None:
    config = read_config(fetch(args.model, "config.json"))
    flags, model = sections_of(config)
    with whole_folder(args.output) as folder:
        source = fetch(args.model, "*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja")
        dtype = import_weights(TensorFiles(source), config, folder / "release")
        flags |= {"bf16": dtype != torch.float32, "seq-length": min(2048, config.max_position_embeddings)}
        flags |= _TO_TRAIN_ON | {"load": "{recipe_dir}"}
        record = _carry_tokenizer(source, folder / "tokenizer")
        if record:
            flags |= {"tokenizer-type": "HuggingFaceTokenizer", "tokenizer-model": "{recipe_dir}/tokenizer"}
        parameters = Geometry.of(to_namespace(flags), ModelGeometry(**model)).parameters
        patches = {"cpu": "auto"} if parameters <= _CPU_UP_TO_PARAMETERS else {}
        recipe = {"format": RECIPE_FORMAT, "patches": patches, "model": model, "megatron": flags}
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        manifest = _manifest_of(str(folder / "recipe.yaml")) | {"tokenizer": record and record | {"name": args.model}}
        checkpoints.write_manifest(folder / "release", manifest)
        (folder / checkpoints.TRACKER).write_text("release")
    print(f"Imported {parameters / 1e6:,.1f}M parameters. Train on with --recipe {args.output / 'recipe.yaml'}")


def _carry_tokenizer(source: Path, folder: Path) -> dict[str, Any] | None:
    try:
        if not any((source / name).exists() for name in _TOKENIZER_FILES):
            raise ConfigError("The model has no tokenizer files.")
        tokenizer = load_tokenizer(str(source))
    except ConfigError as error:
        print(f"{error} The recipe names no tokenizer, so the data is not checked against one.")
        return None
    tokenizer.save(folder)
    if (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
    return tokenizer.record()


def _manifest_of(recipe: str) -> dict[str, Any]:
    plan = make_plan(load_recipe(recipe), lambda: "cpu")
    flags = {flag: value for flag, value in plan.flags.items() if flag not in ("load", "tokenizer-model")}
    return build_manifest(plan.selection) | {"megatron": flags, "tokenizer": None}


def export_hf(args: Namespace) -> None:
    from transformers import AutoConfig, AutoTokenizer

    if not args.max_shard_gib > 0:
        raise ConfigError(f"--max-shard-gib must be positive, got {args.max_shard_gib}.")
    path = args.checkpoint.resolve()
    checkpoint = path if (path / ".metadata").exists() else checkpoints.latest_checkpoint(path)
    if checkpoint is None:
        raise ConfigError(f"{args.checkpoint} holds no checkpoint. Name a folder that --save or import-hf wrote.")
    stored = checkpoints.read_manifest(checkpoint)
    if stored is None and args.recipe is None:
        raise ConfigError(f"{checkpoint} has no manifest to say what model it is. Describe it with --recipe.")
    manifest = stored or _manifest_of(args.recipe)
    tokenizer = _tokenizer_of(checkpoint, manifest, args.tokenizer)
    config = AutoConfig.for_model(**_config_arguments(manifest, tokenizer))
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    with whole_folder(args.output) as folder:
        if stored:
            checkpoints.check_sums(checkpoint, stored, checkpoints.checksums(checkpoint, stored["files"]))
        export_weights(
            checkpoint, config, folder, args.dtype and getattr(torch, args.dtype), args.max_shard_gib * 2**30
        )
        if tokenizer:
            tokenizer.save(folder)
        saved = AutoTokenizer.from_pretrained(folder) if tokenizer else None
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(config, name, getattr(saved, name, None))
        config.save_pretrained(folder)
        if (generation := checkpoint.parent / "tokenizer" / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
    print(f"Exported {checkpoint} to {args.output} as {config.architectures[0]}.")
    if tokenizer is None:
        print("The run recorded no tokenizer, so the model has none. To add one, name it with --tokenizer.")


def _tokenizer_of(checkpoint: Path, manifest: dict[str, Any], named: str | None) -> Tokenizer | None:
    record, beside = manifest["tokenizer"], checkpoint.parent / "tokenizer"
    if record is None:
        name = named or manifest["megatron"].get("tokenizer-model")
        return load_tokenizer(name) if name else None
    own = "bytes" if record["fingerprint"] == "bytes" else str(beside) if beside.is_dir() else record["name"]
    tokenizer = load_tokenizer(named or own)
    if tokenizer.record()["fingerprint"] != record["fingerprint"]:
        raise ConfigError(f"The model was trained with the tokenizer {record['name']}, which is not {named or own}.")
    return tokenizer


def _config_arguments(manifest: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    flags = {flag: value for flag, value in manifest["megatron"].items() if value is not None}
    geometry = Geometry.of(to_namespace(flags), ModelGeometry(**manifest["model"]))
    if not (geometry.vocabulary or tokenizer):
        raise ConfigError("The size of the vocabulary is not recorded. Name the tokenizer with --tokenizer.")
    derived = {
        "ffn-hidden-size": geometry.ffn,
        "moe-ffn-hidden-size": geometry.expert_ffn,
        "kv-channels": geometry.head_width,
        "vocab-size": geometry.vocabulary or (tokenizer and tokenizer.record()["vocab_size"]),
        "max-position-embeddings": flags.get("max-position-embeddings", flags["seq-length"]),
    }
    shaping = [flag for flag, value in flags.items() if kind_of_flag(flag) == "model" and value != default_of(flag)]
    return config_of(all_values(flags) | derived, manifest["model"], shaping)
