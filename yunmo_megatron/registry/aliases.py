"""Module aliases. An import that failed without the alias, inside a `try`, is run again once it is there."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from yunmo_megatron.errors import DriftError
from yunmo_megatron.registry.changes import Alias
from yunmo_megatron.registry.namespaces import ABSENT, restore, set_until_undone


def check_alias(alias: Alias) -> None:
    parent = alias.name.rpartition(".")[0]
    for name in filter(None, (alias.source, parent, *alias.importers)):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise DriftError(f"{name} cannot be imported ({error})") from error


def install_aliases(aliases: Sequence[Alias], undo: ExitStack) -> None:
    needed = [a for a in aliases if a.name not in sys.modules and importlib.util.find_spec(a.name) is None]
    for alias in needed:
        set_until_undone(sys.modules, alias.name, sys.modules[alias.source], undo)
        parent, _, child = alias.name.rpartition(".")
        if parent and child not in vars(sys.modules[parent]):
            set_until_undone(vars(sys.modules[parent]), child, sys.modules[alias.source], undo)
    retried = {alias.name for alias in needed}
    for importer in dict.fromkeys(name for alias in needed for name in alias.importers):
        _retry_imports(sys.modules[importer], retried, undo)
        retried.add(importer)


def _retry_imports(module: ModuleType, changed_modules: set[str], undo: ExitStack) -> None:
    """Run again the module's statements that import from a changed module, and those built on their names."""
    namespace, statements = vars(module), ast.parse(inspect.getsource(module)).body

    def imports_changed(statement: ast.stmt) -> bool:
        nodes = _run_at_import(statement)
        return any(name in changed_modules for node in nodes for name in _imported_modules(node, module.__package__))

    # In `found = True; try: import x; except ImportError: found = False`, the first statement has to run again too.
    guards = (statement for statement in statements if isinstance(statement, ast.Try) and imports_changed(statement))
    fallbacks = {name for guard in guards for handler in guard.handlers for name in _names(handler, ast.Store)}
    stale: set[str] = set()
    for statement in statements:
        read = _names(statement, ast.Load)
        if not (imports_changed(statement) or read & stale or _names(statement, ast.Store) & fallbacks):
            continue
        before = dict(namespace)
        for table in [namespace[name] for name in read if type(namespace.get(name)) is dict]:
            undo.callback(_refill, table, dict(table))
        try:
            exec(compile(ast.Module([statement], []), inspect.getfile(module), "exec"), namespace)
        finally:
            for name in [name for name, value in namespace.items() if before.get(name, ABSENT) is not value]:
                stale.add(name)
                undo.callback(restore, namespace, name, before.get(name, ABSENT))


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in _run_at_import(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _run_at_import(child)


def _imported_modules(node: ast.AST, package: str | None) -> list[str]:
    if isinstance(node, ast.Import):
        return [item.name for item in node.names]
    if isinstance(node, ast.ImportFrom):
        return [importlib.util.resolve_name("." * node.level + (node.module or ""), package)]
    return []


def _refill(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)
