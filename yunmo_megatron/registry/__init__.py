"""What a patch is, and how patches are chosen, checked, applied and undone.

Imports neither torch nor Megatron: targets are named by strings and imported only when checked.
"""

from yunmo_megatron.registry.catalog import Catalog
from yunmo_megatron.registry.changes import Changes
from yunmo_megatron.registry.install import Handle, check, install
from yunmo_megatron.registry.options import Option
from yunmo_megatron.registry.patch import Patch
from yunmo_megatron.registry.resolve import Request, Selection, resolve
from yunmo_megatron.registry.settings import Settings

__all__ = [
    "Catalog",
    "Changes",
    "Handle",
    "Option",
    "Patch",
    "Request",
    "Selection",
    "Settings",
    "check",
    "install",
    "resolve",
]
