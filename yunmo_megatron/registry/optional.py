"""Optional libraries that are installed and do not load.

Megatron guards such imports against `ImportError` alone, while a binary built for another CUDA raises other errors.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec

load_failures: dict[str, str] = {}
"""Each package that has been hidden, and its error."""


def hide_broken(modules: Iterable[str]) -> list[str]:
    """Import each module, and make the package of one that fails look absent. Returns a warning for each of those."""
    warnings = []
    for module in modules:
        package = module.partition(".")[0]
        if module in sys.modules or find_spec(package) is None:
            continue
        try:
            import_module("torch")  # such libraries link against it
            import_module(module)
        except Exception as error:
            for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
                del sys.modules[name]
            sys.modules[package] = None  # type: ignore[assignment]
            load_failures[package] = " ".join(f"{type(error).__name__}: {error}".split())
            warnings.append(
                f"WARNING: {package} is installed but cannot load, so it is not used ({load_failures[package]})."
            )
    return warnings
