"""Editing a function's source on its syntax tree.

The whole module is compiled again with the edit in place, and only the function's new code object is taken.
Swapping that into the existing function keeps its closure, its decorators, `super()`, every reference to it
and every line number.
"""

from __future__ import annotations

import ast
import builtins
import difflib
import functools
import inspect
import linecache
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from yunmo_megatron.errors import DriftError
from yunmo_megatron.registry.changes import Change

Definition = ast.FunctionDef | ast.AsyncFunctionDef


def innermost(function: Callable[..., object], name: str) -> FunctionType:
    """The function defined as `name`, inside whatever its decorators made of it."""
    pending, seen = [function], set()
    while pending:
        found = inspect.unwrap(pending.pop())
        if not inspect.isfunction(found) or id(found) in seen:
            continue
        seen.add(id(found))
        if found.__code__.co_name == name:
            return found
        # A decorator that does not use functools.wraps still holds the function in its closure.
        pending += [cell.cell_contents for cell in found.__closure__ or () if callable(cell.cell_contents)]
    found = inspect.unwrap(function)
    if inspect.isfunction(found):
        return found
    raise DriftError("it has no Python source to rewrite")


def global_name(change: Change, role: str) -> str:
    """The name under which rewritten code finds its `hook` or its `mark` in the module's globals."""
    return f"_yunmo_{role}_{id(change):x}"


@functools.lru_cache(maxsize=64)  # checking a patch and applying it ask for the same code
def rewritten_code(function: FunctionType, code: CodeType, changes: tuple[Change, ...]) -> CodeType:
    """`code`, which is the function's own, with the changes made."""
    module = _parse(function, code)
    if not _equivalent(_compile(module, code), code):
        raise DriftError(f"{code.co_filename} is not the source of the code that is loaded")
    definition = _definition(module, code)
    for change in changes:
        _edit(definition, change, function.__globals__, internal_names=True)
    if code.co_freevars:
        # The closure is reused, so it has to keep its size even if the edit dropped a variable's last use.
        keep = _snippet(f"if False: ({', '.join(code.co_freevars)},)", definition.body[-1])
        definition.body.extend(keep)
    new = _compile(module, code)
    if new.co_freevars != code.co_freevars:
        raise DriftError(f"the new code needs the closure {new.co_freevars}, not {code.co_freevars}")
    return new


def source_diff(function: FunctionType, code: CodeType, change: Change) -> str:
    definition = _definition(_parse(function, code), code)
    old = ast.unparse(definition).splitlines()
    _edit(definition, change, function.__globals__, internal_names=False)
    new = ast.unparse(definition).splitlines()
    return "\n".join(difflib.unified_diff(old, new, "installed", "patched", n=2, lineterm=""))


def _parse(function: FunctionType, code: CodeType) -> ast.Module:
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines:
        raise DriftError(f"its source file {code.co_filename} cannot be read")
    return ast.parse("".join(lines), code.co_filename)


def _definition(module: ast.Module, code: CodeType) -> Definition:
    for node in ast.walk(module):
        if isinstance(node, Definition) and node.name == code.co_name:
            first_line = min(item.lineno for item in (node, *node.decorator_list))
            if first_line == code.co_firstlineno:
                return node
    raise DriftError(f"{code.co_filename} does not define it at line {code.co_firstlineno}")


def _compile(module: ast.Module, like: CodeType) -> CodeType:
    pending = [compile(module, like.co_filename, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        if (code.co_qualname, code.co_firstlineno) == (like.co_qualname, like.co_firstlineno):
            return code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    raise DriftError(f"{like.co_filename} does not define it at line {like.co_firstlineno}")


def _equivalent(first: CodeType, second: CodeType) -> bool:
    return (first.co_code, first.co_names) == (second.co_code, second.co_names)


def _edit(definition: Definition, change: Change, scope: dict[str, Any], *, internal_names: bool) -> None:
    anchor = _statements(change.anchor)
    as_statements = list(_find_statements(definition, anchor))
    as_expression = []
    if not as_statements and len(anchor) == 1 and isinstance(anchor[0], ast.Expr):
        wanted, nodes = anchor[0].value, (node for line in definition.body for node in ast.walk(line))
        as_expression = [node for node in nodes if type(node) is type(wanted) and ast.dump(node) == ast.dump(wanted)]
    if (count := len(as_statements) + len(as_expression)) != 1:
        raise DriftError(f"the anchor `{change.anchor.strip()}` matches {count} times; it must match once")

    hook = change.hook.__name__ if change.hook else None
    known = {*_bound_names(definition), *scope, *vars(builtins), hook}
    mark = f"{global_name(change, 'mark')}()" if internal_names else ""

    def parse(source: str, at: ast.AST) -> list[ast.stmt]:
        nodes = _snippet(source, at)
        known.update(name for node in nodes for name in _bound_names(node))
        for name in (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name)):
            if name.id not in known:
                raise DriftError(f"the new code uses '{name.id}', which the function no longer has")
            if name.id == hook and internal_names:
                name.id = global_name(change, "hook")
        return nodes

    if as_statements:
        body, start = as_statements[0]
        old = body[start : start + len(anchor)]
        body[start : start + len(anchor)] = [
            *_snippet(mark, old[0]),
            *parse(change.before, old[0]),
            *(old if change.becomes is None else parse(change.becomes, old[0])),
            *parse(change.after, old[-1]),
        ]
        return
    if change.before or change.after or not change.becomes:
        raise DriftError(f"the anchor `{change.anchor}` is part of a statement, so it takes only becomes=")
    found = as_expression[0]
    values = [
        node.value for node in (*_snippet(mark, found), *parse(change.becomes, found)) if isinstance(node, ast.Expr)
    ]
    new = ast.copy_location(ast.BoolOp(ast.Or(), values), found) if mark else values[0]  # the mark gives None

    class Swap(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return new if node is found else self.generic_visit(node)

    Swap().visit(definition)


def _find_statements(definition: Definition, anchor: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], int]]:
    wanted = [ast.dump(statement) for statement in anchor]
    for node in ast.walk(definition):
        for _, body in ast.iter_fields(node):
            if isinstance(body, list) and body and isinstance(body[0], ast.stmt):
                starts = (i for i, statement in enumerate(body) if type(statement) is type(anchor[0]))
                yield from ((body, i) for i in starts if list(map(ast.dump, body[i : i + len(wanted)])) == wanted)


def _bound_names(tree: ast.AST) -> Iterator[str]:
    """Names that are certain to mean something in `tree`: it binds them, or uses them already."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0]
        elif isinstance(node, ast.Name) and (isinstance(tree, Definition) or isinstance(node.ctx, ast.Store)):
            yield node.id


def _statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(textwrap.dedent(source).strip()).body
    except SyntaxError as error:
        raise DriftError(f"`{source.strip()}` is neither whole statements nor an expression ({error.msg})") from None


def _snippet(source: str, at: ast.AST) -> list[ast.stmt]:
    """New statements, which a traceback shows at the place of `at`."""
    nodes = _statements(source)
    for node in nodes:
        for child in ast.walk(node):
            ast.copy_location(child, at)
    return nodes
