"""The `import-hf` command: from a Hugging Face model to a Megatron checkpoint and a recipe that trains it."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import yaml

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.cli.converting import progress_bar
from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.config.files import whole_folder
from yunmo_megatron.config.recipe import RECIPE_FORMAT
from yunmo_megatron.data.tokenizers import HuggingFaceTokenizer
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.model_files import ADAPTER_CONFIG, TensorFiles, fetch, read_config
from yunmo_megatron.hub.serving import origin_of
from yunmo_megatron.hub.stored_weights import fp8_block
from yunmo_megatron.hub.weights import import_weights
from yunmo_megatron.model.families import sections_of
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.totals import count_parameters
from yunmo_megatron.planning.flags import to_namespace
from yunmo_megatron.planning.plan import manifest_of_recipe

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"
_MAX_CPU_PARAMETERS = 200_000_000
"""The recipe of a model up to this size also runs on a machine with no GPU."""
_TRAINING_DEFAULTS = {
    "hidden-dropout": 0,
    "micro-batch-size": 1,
    "train-iters": 1000,
    "lr": 2e-5,
    "lr-decay-style": "constant",
    "weight-decay": 0.1,
    "adam-beta2": 0.95,
    "log-interval": 10,
}


def import_hf(args: Namespace) -> None:
    """Write the checkpoint, recipe and tokenizer of `args.model` to the folder `args.output`."""
    config = read_config(fetch(args.model, "config.json", ADAPTER_CONFIG), _changes(args.set_config))
    flags, model = sections_of(config)
    fp8_block(config)  # any other quantization is refused before the download
    with whole_folder(args.output) as folder:
        source = fetch(args.model, "*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja")
        tokenizer = _copy_tokenizer(source, folder / "tokenizer")
        origin = origin_of(source, config, tokenizer)
        dtype = import_weights(TensorFiles(source), config, folder / "release", progress_bar("Importing"))
        flags |= {"bf16": dtype != torch.float32, "seq-length": min(2048, config.max_position_embeddings)}
        flags |= {"attention-dropout": config.attention_dropout or 0} | _TRAINING_DEFAULTS | {"load": "{recipe_dir}"}
        if tokenizer:
            flags |= {"tokenizer-type": "HuggingFaceTokenizer", "tokenizer-model": "{recipe_dir}/tokenizer"}
        parameters = count_parameters(Geometry.of(to_namespace(flags), ModelGeometry(**model)))
        patches = {"cpu": "auto"} if parameters <= _MAX_CPU_PARAMETERS else {}
        recipe = {"format": RECIPE_FORMAT, "patches": patches, "model": model, "megatron": flags}
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        manifest = manifest_of_recipe(str(folder / "recipe.yaml")) | {
            "tokenizer": tokenizer and tokenizer.record() | {"name": args.model},
            **origin.manifest_entries(),
        }
        checkpoints.write_manifest(folder / "release", manifest)
        (folder / checkpoints.TRACKER).write_text("release")
    if code := (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM"):
        print(f"The model's own code, {code}, was not read. It is imported as transformers' {config.model_type}.")
    if dtype == torch.float16:
        print("The weights are in fp16. The recipe trains in bf16, which rounds them as they load.")
    print(f"Imported {parameters / 1e6:,.1f}M parameters. Train on with --recipe {args.output / 'recipe.yaml'}")


def _changes(settings: list[str]) -> dict[str, Any]:
    changes = {}
    for setting in settings:
        field, _, value = setting.partition("=")
        try:
            changes[field] = json.loads(value)
        except ValueError:
            raise ConfigError(
                f"--set-config takes FIELD=VALUE in JSON, such as null, false or '\"silu\"'. Got {setting}."
            ) from None
    return changes


def _copy_tokenizer(source: Path, folder: Path) -> HuggingFaceTokenizer | None:
    """Save the tokenizer in `source` to `folder`. Returns None if the model has no usable one."""
    try:
        if not any((source / name).exists() for name in _TOKENIZER_FILES):
            raise ConfigError("The model has no tokenizer files.")
        tokenizer = HuggingFaceTokenizer(str(source))
    except ConfigError as error:
        print(f"{error} The recipe names no tokenizer, so the data is not checked against one.")
        return None
    tokenizer.save(folder)
    return tokenizer
