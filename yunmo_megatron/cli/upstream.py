"""For `yunmo doctor`: every name that our source imports from Megatron and the kernel libraries must exist."""

import ast
import pkgutil
from collections.abc import Iterator
from importlib import import_module, resources
from pathlib import Path

_UPSTREAM = ("megatron", "fla", "liger_kernel", "emerging_optimizers")
_OPTIONAL = ("transformer_engine",)


def missing_upstream_names() -> list[str]:
    """Hooks import lazily, so without this a moved name would only show once a run reached it."""
    libraries = [*_UPSTREAM, *filter(_imports, _OPTIONAL)]
    problems = []
    for package in ("yunmo_megatron", "yunmo_patches"):
        root = Path(str(resources.files(package)))
        for path in sorted(root.rglob("*.py")):
            for name in _imported_names(path):
                if name.partition(".")[0].partition(":")[0] in libraries and not _exists(name):
                    problems.append(f"{name}, which {package}/{path.relative_to(root)} imports, does not exist")
    return problems


def _imported_names(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return _imports(name.replace(":", "."))  # a submodule that nothing has imported yet
    return True


def _imports(module: str) -> bool:
    try:
        import_module(module)
    except ImportError:
        return False
    return True
