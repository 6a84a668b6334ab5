"""Parsing recipe files and `--set` values, with line numbers for errors and limits on size and depth.

PyYAML parses the structure. Scalars get their types here, because its YAML 1.1 rules read `3e-4` as text, `010`
as eight and `1:30` as ninety, and let a repeated key overwrite the first.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from yunmo_megatron.errors import ConfigError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 16, 20_000
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?")


class Section(dict[str, Any]):
    """A YAML mapping, with its keys spelled with dashes. `lines` gives each key's line number, from 1."""

    lines: dict[str, int]


def parse_scalar(text: str) -> Any:
    """The value of an unquoted scalar: None, a bool, an int, a float, or else `text` itself.

    Raises `ValueError` for an integer with a leading zero, which could be meant as octal.
    """
    lowered = text.lower()
    if lowered in ("", "~", "null"):
        return None
    if lowered in _BOOLEANS:
        return _BOOLEANS[lowered]
    if lowered in (".inf", ".nan", "-.inf"):
        return float(lowered.replace(".", ""))
    if len(text) > 64 or not _NUMBER.fullmatch(text):
        return text
    if re.fullmatch(r"[-+]?0[0-9_]+", text):
        raise ValueError(f"'{text}' may be decimal or octal. Drop the leading zero, or quote it if it is text")
    return float(text) if re.search(r"[.eE]", text) else int(text)


def parse_value(text: str) -> Any:
    """The value of `--set KEY=text`: a scalar, quoted text, or a list of scalars in brackets."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        return [parse_scalar(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else parse_scalar(text)


def load_yaml(path: Path) -> Any:
    """The one document in a YAML or JSON file, with each mapping as a `Section`; None if the file is empty.

    Raises `ConfigError`, with the line, if the file is malformed or exceeds a limit.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB. Is it a recipe?")
    try:
        text = raw.decode(json.detect_encoding(raw))  # YAML's rule for encodings is the same as JSON's
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    # PyYAML rejects tabs that indent JSON or that end a line, so those are removed first.
    text = re.sub(r"\r\n?", "\n", text)
    text = text.replace("\t", " ") if text.lstrip().startswith("{") else re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)
    reader = _Reader(text)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        line = getattr(error.problem_mark, "line", reader.line - 1) + 1
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        hint = " Quote a value that begins with * or &." if "alias" in str(error.context) else hint
        raise ConfigError(f"{path}, line {line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path}, line {reader.line}: {str(error).splitlines()[0]}.") from None


class _Reader:
    """Builds values from PyYAML's events. An alias counts towards `MAX_VALUES` with all that it stands for."""

    def __init__(self, text: str) -> None:
        self.events = yaml.parse(text, yaml.SafeLoader)
        self.line, self.count = 1, 0
        self.anchors: dict[str, tuple[object, int]] = {}

    def document(self) -> Any:
        documents = [
            self._value(self._next(), 0)
            for event in iter(self._next, None)
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [document for document in documents if document is not None]
        if len(documents) > 1:
            raise ValueError("the file holds several documents; keep one")
        return documents[0] if documents else None

    def _next(self) -> Any:
        event: Any = next(self.events, None)
        if event is not None and not isinstance(event, yaml.StreamEndEvent):
            self.line = event.start_mark.line + 1
        return event

    def _value(self, event: yaml.AliasEvent | yaml.ScalarEvent | yaml.CollectionStartEvent, depth: int) -> Any:
        value: Any
        first, self.count = self.count, self.count + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise ValueError(f"*{event.anchor} refers to nothing. Quote a value that begins with *")
            value, size = self.anchors[event.anchor]
            self.count += size
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise ValueError(f"it exceeds the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES} values")
        if isinstance(event, yaml.AliasEvent):
            return value
        if event.tag is not None:
            raise ValueError(f"tags such as {event.tag} are not allowed")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else parse_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := self._next(), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - first
        return value

    def _mapping(self, depth: int) -> Section:
        section = Section()
        section.lines = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise ValueError("a key must be a plain name")
            key = event.value.lstrip("-").replace("_", "-")
            if key in section:
                raise ValueError(f"'{event.value}' is repeated; it is already set on line {section.lines[key]}")
            section.lines[key] = self.line
            section[key] = self._value(self._next(), depth + 1)
        return section
