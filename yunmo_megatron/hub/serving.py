"""The files that decide how a model is served: its config, generation config and tokenizer, on the way in and out."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yunmo_megatron.checkpoints.origin import GENERATION_CONFIG, Origin, read_generation_config
from yunmo_megatron.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from yunmo_megatron.model.families import family_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SPECIAL_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"
_TEMPLATE = "chat_template.jinja"
_FIELDS_WITH_IDS = *SPECIAL_TOKENS, "suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id"


def origin_of(source: Path, config: PreTrainedConfig, tokenizer: HuggingFaceTokenizer | None) -> Origin:
    """What is to go out again with the model in the folder `source`."""
    family, generation = family_of(config.model_type), read_generation_config(source)
    fields = {name: getattr(config, name) for name in (*family.carried_fields, *SPECIAL_TOKENS)}
    if generation is None and (sampling := _sampling_in_config(source)):
        generation = sampling | {name: fields[name] for name in SPECIAL_TOKENS}
    if tokenizer is None:
        return Origin(
            model_type=family.model_type, fields=fields, generation=generation, chat_template=_template_in(source)
        )
    named = {token for own in (fields, generation or {}) for name in _FIELDS_WITH_IDS for token in _ids(own.get(name))}
    spellings = _spellings(tokenizer)
    return Origin(
        model_type=family.model_type,
        fields=fields,
        generation=generation,
        chat_template=tokenizer.tokenizer.chat_template,
        tokenizer=tokenizer.record()["fingerprint"],
        tokens={str(token): spellings.get(token) for token in sorted(named)},
    )


def write_serving_files(
    folder: Path, config: PreTrainedConfig, origin: Origin, tokenizer: Tokenizer | None, *, was_named: bool
) -> list[str]:
    """Write all but the weights, and return what the user should know.

    Args:
        was_named: The user chose the tokenizer for this export, so its chat template goes before the origin's.
    """
    special, generation = {name: origin.fields.get(name) for name in SPECIAL_TOKENS}, dict(origin.generation or {})
    notes = list[str]()
    if tokenizer:
        is_the_same = tokenizer.record()["fingerprint"] == origin.tokenizer
        saved = _write_tokenizer(folder, tokenizer, origin, prefer_origin=is_the_same and not was_named)
        if not is_the_same:
            notes += _fit_ids(special, generation, origin, saved)
        if not is_the_same or special["eos_token_id"] is None:
            special = {name: getattr(saved.tokenizer, name) if own is None else own for name, own in special.items()}
    elif isinstance(origin.chat_template, str):
        (folder / _TEMPLATE).write_text(origin.chat_template, encoding="utf-8")
    config.update(special)
    contents = json.loads(config.to_json_string()) | family_of(config.model_type).other_spellings(config)
    _write_json(folder / "config.json", contents | {"torch_dtype": contents["dtype"]})
    if origin.generation is not None:
        _write_json(folder / GENERATION_CONFIG, generation)
    if tokenizer and HuggingFaceTokenizer(str(folder)).record() != saved.record():  # now it sees the config too
        notes.append(
            f"AutoTokenizer gives a {config.model_type} that family's own tokenizer class, which splits text otherwise "
            "than this tokenizer. Load it with PreTrainedTokenizerFast.from_pretrained."
        )
    return notes


def _write_tokenizer(
    folder: Path, tokenizer: Tokenizer, origin: Origin, *, prefer_origin: bool
) -> HuggingFaceTokenizer:
    """As files that transformers 4 and 5 read alike."""
    tokenizer.save(folder)
    saved = HuggingFaceTokenizer(str(folder))
    own = saved.tokenizer
    if origin.chat_template and (prefer_origin or not own.chat_template) and own.chat_template != origin.chat_template:
        own.chat_template = origin.chat_template
        own.save_pretrained(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_bytes())
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 takes that key for a mapping
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if (folder / "tokenizer.json").exists():  # it says everything; each version's own classes would change it
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": own.padding_side}
        settings |= {"model_input_names": ["input_ids", "attention_mask"]}
    _write_json(path, settings)
    return saved


def _fit_ids(
    special: dict[str, Any], generation: dict[str, Any], origin: Origin, tokenizer: HuggingFaceTokenizer
) -> Iterator[str]:
    """For another tokenizer than came in: keep the ids that mean what they did, and stop at its end of a document."""
    spellings = _spellings(tokenizer)
    stale = {int(token) for token, was in origin.tokens.items() if spellings.get(int(token)) != was}
    for fields in (special, generation):
        for name in (name for name in _FIELDS_WITH_IDS if fields.get(name) is not None):
            kept = [token for token in _ids(fields[name]) if token not in stale]
            kept += [tokenizer.eod] * (name == "eos_token_id" and tokenizer.eod not in kept)
            fields[name] = kept if isinstance(fields[name], list) or len(kept) > 1 else next(iter(kept), None)
    if stale:
        yield f"The ids {sorted(stale)} mean other tokens than when the model came in, so they are no longer special."


def _sampling_in_config(source: Path) -> dict[str, Any]:
    """Older models keep their defaults for generation in `config.json`, and have no file for them."""
    from transformers import GenerationConfig, PreTrainedConfig

    names = GenerationConfig().to_dict().keys() - PreTrainedConfig().to_dict().keys() - {"use_cache", *SPECIAL_TOKENS}
    stored = json.loads((source / "config.json").read_bytes())
    return {name: stored[name] for name in sorted(names) if not name.startswith("_") and stored.get(name) is not None}


def _template_in(source: Path) -> str | None:
    """That of a tokenizer which cannot be loaded, as Kimi's cannot without running its code."""
    with suppress(OSError, ValueError, AttributeError):
        if (source / _TEMPLATE).exists():
            return (source / _TEMPLATE).read_text(encoding="utf-8-sig")
        template = json.loads((source / "tokenizer_config.json").read_bytes()).get("chat_template")
        return template if isinstance(template, str) else None
    return None


def _ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _spellings(tokenizer: HuggingFaceTokenizer) -> dict[int, str]:
    return {token: spelling for spelling, token in tokenizer.tokenizer.get_vocab().items()}


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")
