import importlib
import sys
import textwrap

import pytest

from yunmo_megatron import Handle, apply


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module for patches to aim at, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source, load=True):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name) if load else None

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def applied():
    """Applies only the given patches, and undoes them after the test."""
    handles: list[Handle] = []

    def only(*patches, **arguments):
        handles.append(apply(patches, defaults=False, **arguments))
        return handles[-1]

    yield only
    for handle in handles:
        handle.undo()
