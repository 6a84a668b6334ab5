"""Setting a name in a module, or in any other dict, until a patch is undone."""

from contextlib import ExitStack
from typing import Any

ABSENT = object()


def set_until_undone(namespace: dict[str, Any], name: str, value: object, undo: ExitStack) -> None:
    """Unlike `Patch.assign`, this leaves alone all other names for the old value, and may add a name."""
    if namespace.get(name, ABSENT) is not value:
        undo.callback(restore, namespace, name, namespace.get(name, ABSENT))
        namespace[name] = value


def restore(namespace: dict[str, Any], name: str, value: object) -> None:
    if value is ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value
